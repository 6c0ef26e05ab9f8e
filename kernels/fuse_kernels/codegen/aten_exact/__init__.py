"""Device functions and orders of summation that give the bits of ATen's CUDA kernels."""
