"""The two ends of a kernel on (sample, channel, ...) tensors: reading the sum, and placing the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fuse_kernels.sizes import Size, dimension_order, hint, same, spans

from . import formula
from .formula import Program
from .tiles import View, from_position, load_whole, store, view
from .unroll import evaluate

FEW_POSITIONS = 256  # below this, a tile of one sample is too small, or mostly padding


@dataclass(frozen=True)
class Sink:
    """Where a result goes: a window into `out`, once for each of the `copies`, and its last frames into `tail`."""

    out: Tensor
    start: Size
    strides: Sequence[Size]
    copies: tuple[Size, ...] = (0,)  # offsets
    tail: Tensor | None = None
    skipped: Size = 0  # the frames in front of the tail


@dataclass(frozen=True)
class Ends:
    """Where a kernel's tiles come from and where they go."""

    x: Tensor
    operands: list[Tensor]
    before: Program
    total: Tensor | None  # receives before(x)
    target: Sink
    frames: tuple[int, int] | None = None  # the first and the count, if the kernel is to see only those
    folded: tuple[int, ...] = ()  # see `tiles.view`

    def after(self, text: str, variables: str = "x") -> Program:
        return formula.for_store(formula.parse(text, len(self.operands), variables), self.target.out.dtype)

    @property
    def written(self) -> list[Tensor]:
        return [self.target.out] + ([] if self.target.tail is None else [self.target.tail])

    @property
    def samples(self) -> Size:
        return 1 if self.folded else self.x.shape[0]

    @property
    def positions(self) -> Size:
        if self.frames:
            return self.frames[1] * math.prod(self.x.shape[3:])
        return math.prod(self.x.shape[2:]) * (self.x.shape[0] if self.folded else 1)

    def across_samples(self) -> "Ends":
        """Let tiles span samples and follow memory where that pays. The kernel must treat all positions alike."""
        shape, usual = self.x.shape, [dim for dim in range(self.x.ndim) if dim != 1]
        guide = next((t for t in self.whole_tensors() if not _has_channels_innermost(t)), self.target.out)
        order = [dim for dim in dimension_order(guide) if dim != 1]
        few = hint(self.positions) < FEW_POSITIONS and hint(shape[0]) > 1
        if few and not _has_channels_innermost(guide):  # Triton must see the runs in a tile that spans samples
            few = isinstance(self.positions, int) and (self.positions % 4 == 0 or self.positions <= 2)
        if self.frames or not same(self.target.skipped, 0) or not (few or order != usual):
            return self
        return replace(self, folded=tuple(order))

    def _seen(self, tensor: Tensor, start: Size = 0, strides: Sequence[Size] | None = None) -> View:
        return from_position(view(tensor, self.x.shape, start, strides, self.folded), self._first_position)

    @property
    def _first_position(self) -> Size:
        return self.frames[0] * math.prod(self.x.shape[3:]) if self.frames else 0

    @property
    def source(self) -> tuple[Any, ...]:
        """Return the arguments of `gather` and `keep`."""
        total = () if self.total is None else self._seen(self.total)
        return self._seen(self.x), tuple(map(self._seen, self.operands)), total

    @property
    def sink(self) -> tuple[Any, ...]:
        """Return the arguments of `emit`: the window, the offset of each copy in it, and the tail with its first
        position.
        """
        target, tail = self.target, self.target.tail
        window = self._seen(target.out, target.start, target.strides)
        if tail is None:
            return window, target.copies, ()
        start = 0 if same(target.skipped, 0) else -target.skipped * tail.stride(2)
        first = target.skipped * math.prod(self.x.shape[3:]) - self._first_position
        return window, target.copies, (self._seen(tail, start, tail.stride()), first)

    def whole_operands(self) -> list[Tensor]:
        return [t for t in self.operands if spans(t.shape, self.x.shape)]

    def whole_tensors(self) -> list[Tensor]:
        """Return all tensors that are as large as x."""
        return [self.x, *self.whole_operands(), *self.written] + ([] if self.total is None else [self.total])

    def channels_innermost(self) -> set[bool]:
        """Return which of the two layouts occur among the tensors as large as x. Both mean a transposition."""
        return {True} if hint(self.positions) == 1 else set(map(_has_channels_innermost, self.whole_tensors()))


def _has_channels_innermost(tensor: Tensor) -> bool:
    return hint(tensor.stride(1)) == 1 and hint(tensor.shape[1]) > 1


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
