"""Elementwise formulas: how an op is told which arithmetic and which roundings surround its core.

A formula is a Python expression, or several joined by `;`, each of which gives the next its `x`:

    bf16(x * a + b); bf16(silu(x))

`a`, `b`, ... are the op's operands. An op that reduces also supplies `s`, the sum, and `n`, its number of terms.
Arithmetic is in fp32, and `bf16(...)` and `fp16(...)` are the only roundings.
"""

import ast
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from fuse_kernels.ir.primitives import BINARY, FUNCTIONS, INSTRUCTIONS, ROUNDINGS, TAKE_TWO

OPERAND_NAMES = "abcdefghijkl"
VARIABLES = "xsn"

# Each instruction appends one value to a list that starts as the VARIABLES. It is (number, value, 0),
# (operand, index, 0) or (function, i, j) with the places of its arguments in that list. Triton's tuples cannot hold
# strings, so the first item is a place in INSTRUCTIONS.
Program: TypeAlias = tuple[tuple[int, Any, int], ...]


@functools.cache
def parse(formula: str, operands: int, variables: str = "x") -> Program:
    """Raise ValueError unless the formula uses only `variables`, that many operands and known functions."""
    program: list[tuple[int, Any, int]] = []
    places = {name: VARIABLES.index(name) for name in variables}

    def append(name: str, first: Any, second: int = 0) -> int:
        program.append((INSTRUCTIONS.index(name), first, second))
        return len(VARIABLES) + len(program) - 1

    def visit(node: ast.AST) -> int:
        match node:
            case ast.Name(id=name) if name in places:
                return places[name]
            case ast.Name(id=name) if name in list(OPERAND_NAMES[:operands]):
                return append("operand", OPERAND_NAMES.index(name))
            case ast.Constant(value=int() | float() as value) if math.isfinite(value):
                return append("number", float(value))
            case ast.UnaryOp(op=ast.USub(), operand=inner):
                return append("neg", visit(inner))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in BINARY:
                return append(BINARY[type(op)], visit(left), visit(right))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in FUNCTIONS:
                if len(args) == 1 + (name in TAKE_TWO):
                    return append(name, *map(visit, args))
        raise ValueError(f"cannot use {ast.unparse(node)!r} in the formula {formula!r}")

    try:
        statements = ast.parse(formula).body
    except SyntaxError as error:
        raise ValueError(f"{formula!r} is not a formula") from error
    for statement in statements:
        places["x"] = visit(statement.value if isinstance(statement, ast.Expr) else statement)
    if program or places["x"]:
        append("result", places["x"])
    return tuple(program)


def operands_of(program: Program) -> list[int]:
    """Return the places of those that it reads."""
    return [first for code, first, _ in program if INSTRUCTIONS[code] == "operand"]


def for_store(program: Program, dtype: torch.dtype) -> Program:
    """Return the program less a last rounding to `dtype`, which storing in that dtype does anyway."""
    returns_last = len(program) > 1 and program[-1][1] == len(VARIABLES) + len(program) - 2
    if not returns_last or INSTRUCTIONS[program[-2][0]] != ROUNDINGS.get(dtype):
        return program
    return (*program[:-2], (program[-1][0], program[-2][1], 0))


def evaluate(
    program: Program, x: torch.Tensor, operands: Sequence[torch.Tensor], s: torch.Tensor | None = None, n: int = 0
) -> torch.Tensor:
    """This is the reference for `unroll.evaluate`, on fp32 `x` and `s`."""
    values: list[Any] = [x, s, x.new_full((), n)]
    for code, first, second in program:
        name = INSTRUCTIONS[code]
        if name == "number":
            values.append(x.new_full((), first))
        elif name == "operand":
            values.append(operands[first].float())
        elif name == "result":
            return values[first].expand_as(x)
        else:
            values.append(FUNCTIONS[name](*(values[place] for place in (first, second)[: 1 + (name in TAKE_TWO)])))
    return x
