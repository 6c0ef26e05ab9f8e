"""The row program of a depthwise filter along one axis of an image."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fuse_kernels.sizes import Size

from .images import load_replicated, nest_over, variables
from .nodes import Index, Program, Result, Store, Value, number


@dataclass(frozen=True)
class Filter:
    """With n phases, result `n * i + p` is the sum of `x[step * i + offset] * weight[tap]` over `phases[p]`."""

    axis: int
    step: int
    phases: tuple[tuple[tuple[int, int], ...], ...]  # Each has pairs of an offset and a tap.


def program(
    along: Filter,
    padded: Sequence[Size],
    edges: Sequence[int],
    result: Result,
    biased: bool,
    finish: Callable[[Value], Value],
) -> Program:
    """x0 has the shape `padded` once its `edges` are repeated. x1 is the weight, and x2 any bias."""
    axis, count = along.axis, len(along.phases)
    axes = variables([size // count if dim == axis else size for dim, size in enumerate(result.shape)])
    here = [Index.of(var) for var in axes]

    def plus_tap(total: Value, pair: tuple[int, int]) -> Value:
        read = [*here[:axis], here[axis] * along.step + pair[0], *here[axis + 1 :]]
        tap = (Index.of(pair[1] if dim == axis else 0) for dim in range(1, len(axes)))
        return Value("fma", load_replicated("x0", read, padded, edges), Value("load", "x1", here[1], *tap), total)

    stores = []
    for phase, pairs in enumerate(along.phases):
        total = functools.reduce(plus_tap, pairs, Value("load", "x2", here[1]) if biased else number(0))
        stores.append(Store("y0", (*here[:axis], here[axis] * count + phase, *here[axis + 1 :]), finish(total)))
    return Program({"y0": result}, (nest_over(axes, stores),))
