"""The pointwise functions that a kernel can compute.

The parser, the reference, the code generator and the matchers all read this table, so a new function is one row.
"""

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Primitive:
    reference: Callable[..., torch.Tensor]
    triton: str  # This expression has `{}` for each argument, and may call the device functions.

    @property
    def arity(self) -> int:
        return self.triton.count("{}")


def _comparison(compare: Callable[..., torch.Tensor], sign: str) -> Primitive:
    return Primitive(lambda x, y: compare(x, y).to(x.dtype), f"({{}} {sign} {{}})")


# ATen has an operator of each of these names, which the matchers take in.
UNARY = {
    "neg": Primitive(operator.neg, "{} * -1.0"),
    "abs": Primitive(torch.abs, "tl.abs({})"),
    "ceil": Primitive(torch.ceil, "tl.ceil({})"),
    "erf": Primitive(torch.erf, "tl.erf({})"),
    "exp": Primitive(torch.exp, "tl.exp({})"),
    "exp2": Primitive(torch.exp2, "exp2({})"),
    "log2": Primitive(torch.log2, "log2({})"),
    "round": Primitive(torch.round, "nearest({})"),
    "rsqrt": Primitive(torch.rsqrt, "tl.rsqrt({})"),
    "sigmoid": Primitive(torch.sigmoid, "sigmoid({})"),
    "silu": Primitive(torch.nn.functional.silu, "silu({})"),
    "sqrt": Primitive(torch.sqrt, "tl.sqrt({})"),
    "tanh": Primitive(torch.tanh, "tanh({})"),
}
COMPARISONS = {  # They give 0 or 1.
    name: _comparison(getattr(torch, name), sign)
    for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items()
}
# These slower forms have the bits of ATen's CUDA kernels.
EXACT_FUNCTIONS = {f"aten_{name}": name for name in ("div", "reciprocal", "sqrt", "rsqrt", "exp", "tanh")}
PRIMITIVES = {
    "add": Primitive(operator.add, "{} + {}"),
    "sub": Primitive(operator.sub, "{} - {}"),
    "mul": Primitive(operator.mul, "product({}, {})"),
    "div": Primitive(operator.truediv, "divided({}, {})"),
    "max": Primitive(torch.maximum, "larger({}, {})"),
    "min": Primitive(torch.minimum, "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)"),
    "fma": Primitive(lambda x, y, z: (x.double() * y + z).to(x.dtype), "tl.fma({}, {}, {})"),
    "where": Primitive(lambda chosen, x, y: x.where(chosen != 0, y), "tl.where({} != 0, {}, {})"),
    "log1p": Primitive(torch.log1p, "log1p({})"),
    "expm1": Primitive(torch.expm1, "expm1({})"),
    **UNARY,
    **COMPARISONS,
    **{
        exact: Primitive(getattr(torch, name), exact + ("({}, {})" if name == "div" else "({})"))
        for exact, name in EXACT_FUNCTIONS.items()
    },
}
ROUNDINGS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
BINARY: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}  # Each has a sign and a precedence.
