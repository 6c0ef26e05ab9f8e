"""Steps with the bits of ATen's CUDA kernels, subnormal numbers included."""

from fuse_kernels.codegen.device_functions import INTERPRETED, product
from fuse_kernels.toolchain import libdevice, tl, triton

from .welford import quarters, updated


@triton.jit
def assembled(TEXT: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """Triton's own forms of these instructions flush subnormal numbers."""
    return tl.inline_asm_elementwise(TEXT, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def aten_div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return x / y
    else:
        return tl.inline_asm_elementwise("div.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], tl.float32, is_pure=True, pack=1)


@triton.jit
def aten_reciprocal(x: tl.tensor) -> tl.tensor:
    return 1.0 / x if INTERPRETED else assembled("rcp.rn.f32 $0, $1;", x)


@triton.jit
def aten_sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if INTERPRETED else assembled("sqrt.rn.f32 $0, $1;", x)


@triton.jit
def aten_rsqrt(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x) if INTERPRETED else assembled("rsqrt.approx.f32 $0, $1;", x)


@triton.jit
def aten_exp(x: tl.tensor) -> tl.tensor:
    """It ends in a product, which a sum must not take into an FMA."""
    return tl.exp(x) if INTERPRETED else product(libdevice.exp(x), 1.0)


@triton.jit
def aten_tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return 2.0 / (1.0 + tl.exp(-2.0 * x)) - 1.0
    else:
        return tl.where(tl.abs(x) < 2.0**-64, x, libdevice.tanh(x))


# The steps of `ordered`. The last axis numbers ATen's threads, or the elements of their vectors.


@triton.jit
def vector_sums(x: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    if VECTOR == 8:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        evens, odds = quarters(even), quarters(odd)
        x = evens[0] + odds[0] + evens[1] + odds[1] + evens[2] + odds[2] + evens[3] + odds[3]
    elif VECTOR == 4:
        parts = quarters(x)
        x = parts[0] + parts[1] + parts[2] + parts[3]
    return x


@triton.jit
def with_squares(total: tl.tensor, x: tl.tensor) -> tl.tensor:
    parts = quarters(x)
    for place in tl.static_range(4):
        total = tl.fma(parts[place], parts[place], total)
    return total


@triton.jit
def with_moments(moments: tl.tuple, x: tl.tensor, SEEN: tl.constexpr, THREADS: tl.constexpr) -> tl.tuple:
    """Moments are a mean, a sum of squares around it and a count. Only the first `THREADS` have elements left."""
    mean, squares, count = moments
    parts = quarters(x)
    for place in tl.static_range(4):
        mean, squares = updated(mean, squares, parts[place], 1 / (SEEN + place + 1))
    busy = tl.arange(0, mean.shape[1])[None, :] < THREADS
    return tl.where(busy, mean, moments[0]), tl.where(busy, squares, moments[1]), tl.where(busy, count + 4, count)


@triton.jit
def joined_moments(lower: tl.tuple, upper: tl.tuple) -> tl.tuple:
    count = lower[2] + upper[2]
    share = aten_reciprocal(tl.maximum(count, 1.0))
    of_lower, gap = product(lower[2], share), lower[0] - upper[0]
    mean = tl.fma(product(upper[2], share), upper[0], product(of_lower, lower[0]))
    return mean, tl.fma(product(product(gap, gap), upper[2]), of_lower, lower[1] + upper[1]), count


@triton.jit
def one_side(moments: tl.tuple, chosen: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    mean = tl.sum(tl.where(chosen, moments[0], 0.0), AXIS, keep_dims=True)
    squares = tl.sum(tl.where(chosen, moments[1], 0.0), AXIS, keep_dims=True)
    return mean, squares, tl.sum(tl.where(chosen, moments[2], 0.0), AXIS, keep_dims=True)


@triton.jit
def either(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def as_column(x: tl.tensor, BITS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """A row's result, by way of its terms' shape. After a plain reshape Triton gives each thread a whole row."""
    if INTERPRETED:
        return tl.reshape(x, (ROWS, 1))
    else:
        x = tl.broadcast_to(x, BITS)
        for _ in tl.static_range(3):
            if x.numel < ROWS * LANES:
                x = tl.join(x, x)
        return tl.reduce(tl.reshape(x, (ROWS, LANES)), 1, either, keep_dims=True)
