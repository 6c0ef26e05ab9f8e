"""Products of a few rows with a weight, and the work around them that their kernel can do."""
