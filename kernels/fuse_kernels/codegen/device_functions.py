"""The device functions that generated kernels call.

Inductor copies a kernel's source together with the globals that it names, so these are called by bare name.
"""

import torch

from fuse_kernels.toolchain import libdevice, tl, triton

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
ROUND_BF16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;")  # a bf16 above 16 zero bits is its own fp32
ROUND_FP16 = tl.constexpr("{ .reg .b16 h; cvt.rn.f16.f32 h, $1; cvt.f32.f16 $0, h; }")
SIGMOID = tl.constexpr(
    "{ .reg .f32 t; mul.f32 t, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t; "  # the constant is -log2(e)
    "add.f32 t, t, 0f3F800000; rcp.approx.ftz.f32 $0, t; }"
)
# sm80 has no other packed bf16 arithmetic than the FMA. The constants are pairs of -0.0, 1.0 and -1.0.
PACKED_BF16 = tl.constexpr(
    (
        "{ .reg .b32 c; mov.b32 c, 0x80008000; fma.rn.bf16x2 $0, $1, $2, c; }",
        "{ .reg .b32 c; mov.b32 c, 0x3F803F80; fma.rn.bf16x2 $0, $2, c, $1; }",
        "{ .reg .b32 c; mov.b32 c, 0xBF80BF80; fma.rn.bf16x2 $0, $2, c, $1; }",
    )
)
PACKED_FP16 = tl.constexpr(("mul.rn.f16x2 $0, $1, $2;", "add.rn.f16x2 $0, $1, $2;", "sub.rn.f16x2 $0, $1, $2;"))
PACKED = ("mul", "add", "sub")
# Of -y; then of x, -y and 1/y. Where a correction gives zero or NaN, the first value has the right sign or infinity.
RECIPROCAL = tl.constexpr(
    "{ .reg .f32 r, e; .reg .pred p; neg.f32 r, $1; rcp.approx.ftz.f32 r, r; fma.rn.f32 e, r, $1, 0f3F800000; "
    "fma.rn.f32 e, e, r, r; setp.ne.f32 p, e, 0f00000000; selp.f32 $0, e, r, p; }"
)
CORRECTED = tl.constexpr(
    "{ .reg .f32 q, e; .reg .pred p; mul.rn.f32 q, $1, $3; fma.rn.f32 e, q, $2, $1; fma.rn.f32 e, e, $3, q; "
    "setp.ne.f32 p, e, 0f00000000; selp.f32 $0, e, q, p; }"
)
# Some releases of torch turn what is too large for fp8 into NaN, and some into the largest value, as the card does.
SATURATES = tl.constexpr(not torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().isnan().item())


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to a 16-bit float and widen again.

    With plain casts the compiler narrows the arithmetic around them and contracts a product and a sum into one
    FMA, which loses the rounding. It cannot see into assembly.
    """
    if INTERPRETED:
        return x.to(DTYPE).to(tl.float32)
    elif tl.bfloat16 == DTYPE:
        return tl.inline_asm_elementwise(ROUND_BF16, "=r,r", [x], tl.float32, is_pure=True, pack=1)
    else:
        return tl.inline_asm_elementwise(ROUND_FP16, "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Four instructions. Triton's own takes a dozen, to keep results below 1e-38 that this one flushes to zero."""
    if INTERPRETED or x.dtype == tl.float64:
        return 1.0 / (1.0 + tl.exp(-x))
    else:
        return tl.inline_asm_elementwise(SIGMOID, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2.0 * sigmoid(2.0 * x) - 1.0 if INTERPRETED else libdevice.tanh(x)


@triton.jit
def one_plus_tanh(x: tl.tensor) -> tl.tensor:
    """The sum, as in a GELU, hides the error of a small tanh, for which the library would branch to a polynomial."""
    return tl.fma(sigmoid(2.0 * x), 2.0, -1.0) + 1.0


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x) if INTERPRETED else libdevice.exp2(x)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    return tl.log2(x) if INTERPRETED else libdevice.log2(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return tl.log(1.0 + x.to(tl.float64)).to(x.dtype) if INTERPRETED else libdevice.log1p(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return (tl.exp(x.to(tl.float64)) - 1.0).to(x.dtype) if INTERPRETED else libdevice.expm1(x)


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """The nearest whole number, and of two the even one."""
    if INTERPRETED:
        below = tl.floor(x)
        rises = (x - below > 0.5) | ((x - below == 0.5) & (tl.floor(below * 0.5) * 2.0 != below))
        return tl.where(rises, below + 1.0, below)
    else:
        return libdevice.rint(x)


@triton.jit
def packed(CODE: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """One of PACKED on 16-bit floats, two at a time. It has the bits of the fp32 operation, rounded."""
    if INTERPRETED or x.numel * y.numel == 1:
        a, b = x.to(tl.float32), y.to(tl.float32)
        return rounded(a * b if CODE == 0 else a + b if CODE == 1 else a - b, x.dtype).to(x.dtype)
    elif x.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(PACKED_BF16[CODE], "=r,r,r", [x, y], tl.bfloat16, is_pure=True, pack=2)
    else:
        return tl.inline_asm_elementwise(PACKED_FP16[CODE], "=r,r,r", [x, y], tl.float16, is_pure=True, pack=2)


@triton.jit
def product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """An fp32 product that no sum can take into an FMA."""
    if INTERPRETED or x.dtype == tl.float64:
        return x * y
    else:
        return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], tl.float32, is_pure=True, pack=1)


@triton.jit
def divided(x: tl.tensor, y: tl.tensor, BY_POWER_OF_TWO: tl.constexpr = False) -> tl.tensor:
    """With the bits of `div_rn` unless `x` or the result is below 2^-100, and without its call, which costs registers.

    A product with the refined reciprocal needs one correction by its exact remainder. A row shares that reciprocal.
    """
    if INTERPRETED or x.dtype == tl.float64:  # The interpreter's FMA rounds twice.
        return x / y
    else:
        factor = tl.where(tl.abs(y) < 2.0**-64, 2.0**64, tl.where(tl.abs(y) > 2.0**64, 2.0**-8, 1.0))
        x, minus_y = x * factor, y * (factor * -1.0)  # so that the reciprocal is a normal number
        reciprocal = tl.inline_asm_elementwise(RECIPROCAL, "=f,f", [minus_y], tl.float32, is_pure=True, pack=1)
        if BY_POWER_OF_TWO:
            return product(x, reciprocal)
        else:
            operands = [x, minus_y, reciprocal]
            return tl.inline_asm_elementwise(CORRECTED, "=f,f,f,f", operands, tl.float32, is_pure=True, pack=1)


@triton.jit
def scalar(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A 0-d tensor. One on the CPU, which is how a dynamic Python float is traced, arrives as its value."""
    if tl.core.to_tensor(x).dtype.is_ptr():
        x = tl.load(x)
    return tl.cast(x, DTYPE)


@triton.jit
def e4m3(x: tl.tensor) -> tl.tensor:
    if not SATURATES:
        x = tl.where(tl.abs(x) > 464.0, float("nan"), x)
    return x.to(tl.float8e4nv)


@triton.jit
def int8(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, 0.0).to(tl.int32).to(tl.int8)


@triton.jit
def byte(x: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Of the bits of a float, counted from the lowest."""
    if x.dtype.primitive_bitwidth == 8:
        return x.to(tl.uint8, bitcast=True)
    else:
        bits = x.to(tl.core.get_int_dtype(x.dtype.primitive_bitwidth, False), bitcast=True)
        return (bits >> (8 * place).to(bits.dtype)).to(tl.uint8)


@triton.jit
def larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """NaN if any is, as in PyTorch."""
    if INTERPRETED:
        return tl.max(x, AXIS, keep_dims=True) + tl.sum(tl.where(x == x, 0.0, x), AXIS, keep_dims=True)
    else:
        return tl.reduce(x, AXIS, larger, keep_dims=True)


@triton.jit
def quotient(x: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Rounded down, where Triton's own is rounded towards zero."""
    return tl.where(x < 0, x - (size - 1), x) // size


@triton.jit
def remainder(x: tl.tensor, size: tl.tensor) -> tl.tensor:
    return x - quotient(x, size) * size
