"""A row's mean and variance with the bits of ATen's LayerNorm, for widths that are a power of two up to 128.

There each thread takes four neighbours by Welford's update. The second half of the threads is then merged into the
first, until one is left. Two parts are always equally long, so a variance stands for its sum of squares exactly.
"""

from fuse_kernels.codegen.device_functions import INTERPRETED, product
from fuse_kernels.toolchain import tl, triton


@triton.jit
def updated(mean: tl.tensor, squares: tl.tensor, x: tl.tensor, SHARE: tl.constexpr) -> tl.tuple:
    gap = x - mean
    mean = tl.fma(gap, SHARE, mean)
    return mean, tl.fma(gap, x - mean, squares)


@triton.jit
def quarters(x: tl.tensor) -> tl.tuple:
    """The first of each four neighbours, then the second, and so on."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def of_fours(x: tl.tensor) -> tl.tuple:
    first, second, third, fourth = quarters(x)
    mean, squares = updated(first, tl.zeros_like(first), second, 1 / 2)
    mean, squares = updated(mean, squares, third, 1 / 3)
    mean, squares = updated(mean, squares, fourth, 1 / 4)
    return mean, squares * 0.25


@triton.jit
def merged(mean: tl.tensor, variance: tl.tensor, other_mean: tl.tensor, other_variance: tl.tensor) -> tl.tuple:
    gap = mean - other_mean
    return (mean + other_mean) * 0.5, tl.fma(product(gap, gap), 0.25, (variance + other_variance) * 0.5)


@triton.jit
def halved(mean: tl.tensor, variance: tl.tensor) -> tl.tuple:
    shape: tl.constexpr = (mean.shape[0], 2, mean.shape[1] // 2)
    mean, variance = tl.reshape(mean, shape), tl.reshape(variance, shape)
    if INTERPRETED:  # which reduces by a function one element at a time
        mean, other_mean = tl.split(tl.permute(mean, (0, 2, 1)))
        variance, other_variance = tl.split(tl.permute(variance, (0, 2, 1)))
        return merged(mean, variance, other_mean, other_variance)
    else:
        return tl.reduce((mean, variance), 1, merged)
