"""Each module here avoids one bug of torch, and names the last release that is known to have it."""
