"""The steps that row kernels are written in, beside those of `fuse_kernels.steps`."""

import triton
import triton.language as tl

from ..steps import INTERPRETED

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


@triton.jit
def packed(CODE: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """One of PACKED on 16-bit floats, two at a time. It has the bits of the fp32 operation, rounded."""
    if INTERPRETED:
        a, b = x.to(tl.float32), y.to(tl.float32)
        return (a * b if CODE == 0 else a + b if CODE == 1 else a - b).to(x.dtype)
    elif x.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(PACKED_BF16[CODE], "=r,r,r", [x, y], tl.bfloat16, is_pure=True, pack=2)
    else:
        return tl.inline_asm_elementwise(PACKED_FP16[CODE], "=r,r,r", [x, y], tl.float16, is_pure=True, pack=2)


@triton.jit
def product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """An fp32 product that no sum can take into an FMA."""
    if INTERPRETED:
        return x * y
    else:
        return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], tl.float32, is_pure=True, pack=1)


@triton.jit
def scalar(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A 0-d tensor. One on the CPU, which is how a dynamic Python float is traced, arrives as its value."""
    if tl.core.to_tensor(x).dtype.is_ptr():
        x = tl.load(x)
    return tl.cast(x, DTYPE)
