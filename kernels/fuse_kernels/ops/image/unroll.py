"""A kernel unrolls a parsed formula as it is compiled."""

import triton
import triton.language as tl

from fuse_kernels.codegen.arithmetic import NAMES, function

from .tiles import load


@triton.jit
def evaluate(
    PROGRAM: tl.constexpr, x: tl.tensor, operands: tl.tuple, tile: tl.tuple, s: tl.tensor = 0.0, n: tl.tensor = 0
) -> tl.tensor:
    """A parsed formula on one tile. The loop is unrolled, so only the formula's own arithmetic is left."""
    values = (x, tl.cast(s, tl.float32), tl.cast(n, tl.float32))
    for i in tl.static_range(len(PROGRAM)):
        if NAMES[PROGRAM[i][0]] == "number":
            x = tl.full((1, 1), PROGRAM[i][1], tl.float32)
        elif NAMES[PROGRAM[i][0]] == "operand":
            x = load(operands[PROGRAM[i][1]], tile)
        else:
            x = function(PROGRAM[i][0], values[PROGRAM[i][1]], values[PROGRAM[i][2]])
        values += (x,)
    return tl.broadcast_to(x, values[0].shape)
