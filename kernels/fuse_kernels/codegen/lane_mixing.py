"""The device functions on vectors, which are tiles that hold whole rows.

Joins and splits only rename registers. A butterfly exchanges values between threads if its lanes lie in two.
"""

from fuse_kernels.toolchain import tl, triton

from .device_functions import INTERPRETED


@triton.jit
def cat(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(x, y), (0, 2, 1)), (x.shape[0], 2 * x.shape[1]))


@triton.jit
def interleave(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(x, y), (x.shape[0], 2 * x.shape[1]))


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def butterfly(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """The integer sum of a pair's bits, less a lane's own, is its partner's. The product with a sign is exact."""
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    bits = pairs.to(tl.int32, bitcast=True)
    partner = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    sign = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, None, :, None]
    return tl.reshape(tl.fma(pairs, sign, partner), x.shape)


@triton.jit
def matmul(x: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """The sum is in fp32. Factors in fp32 take three passes through the tensor cores, which keep 21 of their bits."""
    if INTERPRETED:
        return tl.dot(x.to(tl.float32), matrix.to(tl.float32), input_precision="ieee")
    elif x.dtype == tl.float32:
        return tl.dot(x, matrix, input_precision="tf32x3")
    else:
        return tl.dot(x, matrix)
