"""The pointwise functions that a kernel can compute, each with its reference in PyTorch."""

import ast
import operator
from collections.abc import Callable

import torch

ROUNDINGS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
BINARY: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}  # sign and precedence
FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": torch.maximum,
    "min": torch.minimum,
    "neg": operator.neg,
    "abs": torch.abs,
    "exp": torch.exp,
    "exp2": torch.exp2,
    "log2": torch.log2,
    "ceil": torch.ceil,
    "tanh": torch.tanh,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "sigmoid": torch.sigmoid,
    "silu": torch.nn.functional.silu,
    "bf16": lambda x: x.bfloat16().float(),
    "fp16": lambda x: x.half().float(),
}
TAKE_TWO = {*BINARY.values(), "max", "min"}
# A tuple in Triton cannot hold strings, so a kernel names a function by its place here.
INSTRUCTIONS = ("number", "operand", "result", *FUNCTIONS)
