"""The ops on (sample, channel, ...) tensors, whose kernels are written by hand."""
