"""A vector is all the lanes of a row at once, so that they can be mixed with each other.

    t0 = cat(vector(x0[h, j32], j32), vector(neg(x0[h, j32 + 32]), j32))
    y0[h, j64] = element(bf16(matmul(t0, x1[k64, c64])), j64)

`cat` and `interleave` join two vectors of one width. `butterfly(v, d)` turns each two lanes that are `d` apart into
their sum and their difference. `matmul` multiplies by a square matrix, whose rows `k` numbers and whose columns `c`;
it takes the vector in that matrix's dtype, and sums in fp32. Primitives and conversions work on vectors too. `element`
leads back to one value for each lane.
"""

from collections.abc import Iterable

import torch

from fuse_kernels.op import FLOATS

from .nodes import (
    BUTTERFLY,
    COLUMN,
    ELEMENT,
    JOINS,
    LANE,
    MATMUL,
    REDUCTIONS,
    TERM,
    VECTOR,
    Index,
    LoopNest,
    Value,
    Var,
    lanes_of,
    walk,
)

WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256)
MATRIX_WIDTHS = (16, 32, 64, 128)  # The tensor cores take no narrower one.
LARGEST_MATRIX = 2**15  # bytes; it has to fit the shared memory of every card, and in fp32 twice


def takes_matrix(width: int, dtype: torch.dtype) -> bool:
    return dtype in FLOATS and width * width * dtype.itemsize <= LARGEST_MATRIX


def widths(values: Iterable[Value]) -> dict[Value, int]:
    """Return the width of each vector among the values and their parts. Raise ValueError if one is malformed."""
    found: dict[Value, int] = {}
    for value in walk(values):
        given = [found.get(arg) for arg in value.args if isinstance(arg, Value)]
        width = next(filter(None, given), 0)
        if value.op == VECTOR:
            fits, width = not width and isinstance(value.args[1].extent, int), value.args[1].extent
        elif value.op in JOINS:
            fits, width = given[0] == given[1], 2 * width
        elif value.op == BUTTERFLY:
            fits = not value.args[1].terms and 2 * value.args[1].constant in WIDTHS[: width.bit_length() - 1]
        elif value.op == MATMUL:
            axes = {Var(TERM, width), Var(COLUMN, width)}
            fits = width in MATRIX_WIDTHS and value.args[1].op == "load" and value.args[1].free == axes
        elif value.op == ELEMENT:
            fits = value.args[1] == Index.of(Var(LANE, width))
        elif width:
            fits = value.op not in REDUCTIONS and not lanes_of(value) and set(given) <= {width, None}
        else:
            continue
        if not (fits and width in WIDTHS):
            raise ValueError(f"the lanes of its {value.op} are not those of one whole row")
        found |= {} if value.op == ELEMENT else {value: width}
    return found


def fault(nest: LoopNest) -> str | None:
    """Return why the vectors of the loop nest cannot be computed."""
    try:
        vectors = widths(nest.values)
    except ValueError as error:
        return str(error)
    loose = [var for store in nest.stores for part in store.parts for var in part.free if var.name in (TERM, COLUMN)]
    if loose or any(store.value in vectors for store in nest.stores):
        return "only the elements of a vector can be stored"
    lanes = [lane for part in (*nest.values, *(store.place for store in nest.stores)) for lane in lanes_of(part)]
    if vectors and (nest.across_heads or not all(isinstance(j.extent, int) and j.extent <= WIDTHS[-1] for j in lanes)):
        return f"lanes are mixed only in rows of up to {WIDTHS[-1]}"
    return None
