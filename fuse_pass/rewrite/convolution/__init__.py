"""The cheaper ways to ask the library for a convolution."""
