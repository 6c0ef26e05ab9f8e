"""The neighbours that an op on (sample, channel, ...) tensors takes in around its core."""
