"""A convolution, with the padding and the upsampling that its input has been through."""
