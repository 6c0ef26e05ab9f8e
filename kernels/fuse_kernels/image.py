"""What the ops on (sample, channel, ...) tensors share: the sum before their core and the placing after it."""

import abc
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import formula, padding
from .formula import Program
from .op import FLOATS, Op
from .plan import Plan
from .sizes import Size, broadcasts_to, cdiv, dense_strides, hint, power_of_two, same, spans
from .steps import evaluate
from .tiles import channel_block, constant, from_position, index_type, load_whole, store, tile_at, view


@dataclass
class ImageOp(Op):
    """`pad(cat([history, after(core(before(x)))], 2))`, then optionally the sum and the tail as further results.

    The sum is `before(x)`. The tail is the last `tail` frames of `after(...)`, or all of it if `tail` is 0.
    An order lists a result's dimensions from the outermost in memory to the innermost.
    """

    variables: ClassVar[str] = "x"  # those that `after` may use

    operands: list[Tensor]  # each broadcasts to x
    before: str = ""
    after: str = ""
    dtype: torch.dtype | None = None  # x's by default
    order: list[int] = field(default_factory=list)  # contiguous by default
    sum_dtype: torch.dtype | None = None
    sum_order: list[int] = field(default_factory=list)  # empty: the sum is not returned
    history: Tensor | None = None
    pad: list[int] = field(default_factory=list)  # see padding.reference
    pad_modes: str = ""
    tail: int = 0
    tail_order: list[int] = field(default_factory=list)  # empty: the tail is not returned

    @abc.abstractmethod
    def core(self, total: Tensor) -> Tensor:
        """The reference from the fp32 sum to the fp32 result of `after`."""

    @abc.abstractmethod
    def plan_core(self, plan: Plan, ends: "Ends", multiprocessors: int) -> None:
        """Add the launches that read `ends.source` and fill `ends.total` and `ends.sink`."""

    def factors(self) -> list[int]:
        """How many times each value is repeated along each position axis."""
        return [1] * (self.x.ndim - 2)

    def program(self, text: str, variables: str = "x") -> Program:
        return formula.parse(text, len(self.operands), variables)

    def unsupported(self) -> str | None:
        x, history = self.x, self.history
        if x.ndim < 2:
            return f"x must have a sample and a channel axis, not the shape {tuple(x.shape)}"
        dtypes = [t.dtype for t in (x, *self.operands)] + [self.dtype or x.dtype, self.sum_dtype or x.dtype]
        if odd := [dtype for dtype in dtypes if dtype not in FLOATS]:
            return f"the kernels take fp16, bf16 and fp32, not {odd[0]}"
        if odd_shapes := [t.shape for t in self.operands if not broadcasts_to(t.shape, x.shape)]:
            return f"an operand of shape {tuple(odd_shapes[0])} does not broadcast to {tuple(x.shape)}"
        if len(self.operands) > len(formula.OPERAND_NAMES) - 2:  # a core may add two of its own
            return f"{len(self.operands)} operands are too many"
        for name in ("order", "sum_order", "tail_order"):
            if getattr(self, name) and sorted(getattr(self, name)) != list(range(x.ndim)):
                return f"{name} must list each of the {x.ndim} dimensions once"
        if history is not None and not (
            history.ndim == x.ndim > 2
            and history.dtype == (self.dtype or x.dtype)
            and spans(_but_frames(history.shape), _but_frames(self._core_shape()))
        ):
            return "history must have the result's dtype, and its shape except along axis 2"
        if self.tail and not (x.ndim > 2 and self.tail > 0):
            return "tail must be a positive number of frames"
        self.program(self.before), self.program(self.after, self.variables)  # raise if they are no formulas
        return self._unsupported_pad() if self.pad or self.pad_modes else None

    def _unsupported_pad(self) -> str | None:
        axes = self.x.ndim - 2
        if len(self.pad) != 2 * axes or len(self.pad_modes) != axes or min(self.pad) < 0:
            return f"pad needs two widths, none negative, and pad_modes one letter for each of {axes} axes"
        for axis, (size, mode) in enumerate(zip(self._inner_shape()[2:], self.pad_modes, strict=True)):
            widest = max(self.pad[2 * axis : 2 * axis + 2])
            if mode not in padding.MODES:
                return f"a pad mode is one of {', '.join(padding.MODES)}, not {mode!r}"
            if widest and hint(size) <= {"z": -1, "e": 0, "r": widest}[mode]:
                return f"axis {axis + 2} is too short for its padding"
        return None

    def _core_shape(self) -> list[Size]:
        return [size * factor for size, factor in zip(self.x.shape, [1, 1, *self.factors()], strict=True)]

    def _inner_shape(self) -> list[Size]:
        shape = self._core_shape()
        if self.history is not None:
            shape[2] += self.history.shape[2]
        return shape

    def outputs(self) -> list[Tensor]:
        def empty(shape: list[Size], order: list[int], dtype: torch.dtype | None) -> Tensor:
            strides = dense_strides(shape, order or range(len(shape)))
            return self.x.new_empty_strided(shape, strides, dtype=dtype or self.x.dtype)

        padded, tail = self._inner_shape(), list(self.x.shape)
        for place, width in enumerate(self.pad):
            padded[2 + place // 2] += width
        results = [empty(padded, self.order, self.dtype)]
        if self.sum_order:
            results.append(empty(list(self.x.shape), self.sum_order, self.sum_dtype))
        if self.tail_order:
            if self.tail:
                tail[2] = torch.sym_min(tail[2], self.tail)
            results.append(empty(tail, self.tail_order, self.dtype))
        return results

    def reference(self) -> list[Tensor]:
        total = formula.evaluate(self.program(self.before), self.x.float(), self.operands)
        value = placed = self.core(total)
        for axis, factor in enumerate(self.factors(), 2):
            placed = placed.repeat_interleave(factor, axis) if factor > 1 else placed
        if self.history is not None:
            placed = torch.cat([self.history.float(), placed], 2)
        results = [padding.reference(placed, self.pad, self.pad_modes)]
        if self.sum_order:
            results.append(total)
        if self.tail_order:
            results.append(value[:, :, -self.tail :] if self.tail else value)
        return results

    def plan(self, multiprocessors: int) -> Plan:
        plan = Plan(self.outputs())
        out, shape, factors = plan.outputs[0], self.x.shape, self.factors()
        corner: Size = sum(width * stride for width, stride in zip(self.pad[::2], out.stride()[2:], strict=False))
        if self.history is not None:
            frames = self.history.shape
            front = (view(out, frames, corner, out.stride()), (0,), ())
            plan_map(plan, Ends(self.history, [], (), None, front, [out]))
            corner += frames[2] * out.stride(2)
        steps = [stride * factor for stride, factor in zip(out.stride(), [1, 1, *factors], strict=True)]
        copies = tuple(
            sum(index * stride for index, stride in zip(indices, out.stride()[2:], strict=True))
            for indices in itertools.product(*map(range, factors))
        )
        tail: tuple[Any, ...] = ()
        written = [out]
        if self.tail_order:
            written.append(kept := plan.outputs[-1])
            skipped = shape[2] - kept.shape[2] if self.tail else 0
            start = -skipped * kept.stride(2) if self.tail else 0
            tail = (view(kept, shape, start, kept.stride()), skipped * math.prod(shape[3:]))
        if not same(self.x.numel(), 0):
            sink = (view(out, shape, corner, steps), copies, tail)
            total = plan.outputs[1] if self.sum_order else None
            ends = Ends(self.x, self.operands, self.program(self.before), total, sink, written)
            self.plan_core(plan, ends, multiprocessors)
        if any(self.pad) and not same(out.numel(), 0):
            padding.plan_border(plan, out, self.pad, self.pad_modes)
        return plan


def _but_frames(shape: Any) -> list[Size]:
    return [*shape[:2], *shape[3:]]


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


def map_tiling(ends: Ends) -> tuple[int, int, int]:
    """Channels, positions and warps of a program."""
    layouts, channels, positions = ends.channels_innermost(), ends.x.shape[1], power_of_two(ends.positions)
    elements = 4096 if len(ends.sink[1]) == 1 else 1024
    if layouts == {False}:
        bp = min(positions, elements)
        return min(elements // bp, power_of_two(channels)), bp, 4
    bc = channel_block(channels, max(128, elements // positions) if layouts == {True} else 64)
    return bc, min(positions, max(elements // bc, 1)), 4


def plan_map(plan: Plan, ends: Ends, after: str = "") -> None:
    """One elementwise launch from source to sink."""
    if same(ends.x.numel(), 0):
        return
    (samples, channels), (bc, bp, warps) = ends.x.shape[:2], map_tiling(ends)
    blocks = cdiv(ends.positions, bp)
    plan.launch(
        _map,
        samples * blocks * cdiv(channels, bc),
        warps,
        *(ends.source, ends.sink, constant(channels), ends.positions, blocks),
        *(ends.before, ends.after(after), bc, bp, index_type(ends.positions)),
        writes=[ends.total, *ends.written],
    )


@triton.jit
def _map(
    source: tl.tuple,
    sink: tl.tuple,
    channels: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    columns = (channels + BC - 1) // BC
    column, block = tl.program_id(0) % columns, tl.program_id(0) // columns
    tile = tile_at(block // blocks, column * BC, channels, block % blocks, positions, BC, BP, WIDE)
    emit(sink, tile, evaluate(AFTER, keep(source, tile, gather(source, tile, BEFORE)), source[1], tile))
