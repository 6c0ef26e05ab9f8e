"""The arithmetic that kernels share. All values are fp32.

Inductor copies a kernel's source together with the globals that it names, so these are imported by bare name.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fuse_kernels.ir.primitives import INSTRUCTIONS

NAMES = tl.constexpr(INSTRUCTIONS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
ROUND_BF16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;")  # a bf16 above 16 zero bits is its own fp32
ROUND_FP16 = tl.constexpr("{ .reg .b16 h; cvt.rn.f16.f32 h, $1; cvt.f32.f16 $0, h; }")
SIGMOID = tl.constexpr(
    "{ .reg .f32 t; mul.f32 t, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t; "  # the constant is -log2(e)
    "add.f32 t, t, 0f3F800000; rcp.approx.ftz.f32 $0, t; }"
)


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
    if INTERPRETED:
        return 1.0 / (1.0 + tl.exp(-x))
    else:
        return tl.inline_asm_elementwise(SIGMOID, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def function(CODE: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if NAMES[CODE] == "add":
        x = x + y
    elif NAMES[CODE] == "sub":
        x = x - y
    elif NAMES[CODE] == "mul":
        x = x * y
    elif NAMES[CODE] == "div":
        x = x * (1.0 / y) if y.numel < x.numel else x / y
    elif NAMES[CODE] == "max":
        x = tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)
    elif NAMES[CODE] == "min":
        x = tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)
    elif NAMES[CODE] == "neg":
        x = -x
    elif NAMES[CODE] == "abs":
        x = tl.abs(x)
    elif NAMES[CODE] == "exp":
        x = tl.exp(x)
    elif NAMES[CODE] == "exp2":
        x = tl.exp2(x) if INTERPRETED else libdevice.exp2(x)
    elif NAMES[CODE] == "log2":
        x = tl.log2(x) if INTERPRETED else libdevice.log2(x)
    elif NAMES[CODE] == "ceil":
        x = tl.ceil(x)
    elif NAMES[CODE] == "tanh":
        x = 2.0 * sigmoid(2.0 * x) - 1.0 if INTERPRETED else libdevice.tanh(x)
    elif NAMES[CODE] == "sqrt":
        x = tl.sqrt(x)
    elif NAMES[CODE] == "rsqrt":
        x = tl.rsqrt(x)
    elif NAMES[CODE] == "sigmoid":
        x = sigmoid(x)
    elif NAMES[CODE] == "silu":
        x = x * sigmoid(x)
    elif NAMES[CODE] == "bf16":
        x = rounded(x, tl.bfloat16)
    elif NAMES[CODE] == "fp16":
        x = rounded(x, tl.float16)
    else:
        tl.static_assert(NAMES[CODE] == "result")
    return x
