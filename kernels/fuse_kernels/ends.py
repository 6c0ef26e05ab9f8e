"""The two ends of a kernel on (sample, channel, ...) tensors: reading the sum, and placing the result."""

import math
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import formula
from .formula import Program
from .sizes import Size, hint, spans
from .steps import evaluate
from .tiles import from_position, load_whole, store, view


@dataclass(frozen=True)
class Ends:
    """Where a kernel's tiles come from and where they go."""

    x: Tensor
    operands: list[Tensor]
    before: Program
    total: Tensor | None  # receives before(x)
    sink: tuple[Any, ...]  # for `emit`: the window, the offset of each copy in it, and the tail with its first position
    written: list[Tensor]  # the tensors behind the sink
    frames: tuple[int, int] | None = None  # the first and the count, if the kernel is to see only those

    def after(self, text: str, variables: str = "x") -> Program:
        return formula.for_store(formula.parse(text, len(self.operands), variables), self.written[0].dtype)

    @property
    def positions(self) -> Size:
        return self.frames[1] * math.prod(self.x.shape[3:]) if self.frames else math.prod(self.x.shape[2:])

    def only(self, first: int, count: int) -> "Ends":
        """The ends of a run of frames."""
        (window, copies, tail), skipped = self.sink, first * math.prod(self.x.shape[3:])
        tail = tail and (from_position(tail[0], skipped), tail[1] - skipped)
        return replace(self, sink=(from_position(window, skipped), copies, tail), frames=(first, count))

    @property
    def source(self) -> tuple[Any, ...]:
        """For `gather` and `keep`."""
        skipped = self.frames[0] * math.prod(self.x.shape[3:]) if self.frames else 0

        def seen(tensor: Tensor) -> tuple[Any, ...]:
            return from_position(view(tensor, self.x.shape), skipped)

        return seen(self.x), tuple(map(seen, self.operands)), () if self.total is None else seen(self.total)

    def whole_operands(self) -> list[Tensor]:
        return [t for t in self.operands if spans(t.shape, self.x.shape)]

    def channels_innermost(self) -> set[bool]:
        """For the tensors as large as x: which of the two layouts occur. Both mean a transposition."""
        if hint(self.positions) == 1:
            return {True}
        tensors = [self.x, *self.whole_operands(), *self.written] + ([] if self.total is None else [self.total])
        return {hint(t.stride(1)) == 1 and hint(t.shape[1]) > 1 for t in tensors}


@triton.jit
def gather(source: tl.tuple, tile: tl.tuple, BEFORE: tl.constexpr) -> tl.tensor:
    """A tile of the sum."""
    return evaluate(BEFORE, load_whole(source[0], tile), source[1], tile)


@triton.jit
def keep(source: tl.tuple, tile: tl.tuple, total: tl.tensor) -> tl.tensor:
    """Store a tile of the sum, if the sum is a result."""
    if len(source[2]) > 0:
        store(source[2], tile, total)
    return total


@triton.jit
def emit(sink: tl.tuple, tile: tl.tuple, value: tl.tensor) -> None:
    for i in tl.static_range(len(sink[1])):
        store(sink[0], tile, value, sink[1][i])
    if len(sink[2]) > 0:
        store(sink[2][0], (tile[0], tile[1], tile[2], tile[3], tile[4] & (tile[2] >= sink[2][1])), value)
