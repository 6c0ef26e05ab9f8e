"""What the ops on (sample, channel, ...) tensors share: the sum before their core and the placing after it."""

import abc
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from fuse_kernels.op import FLOATS, Op
from fuse_kernels.plan import Plan
from fuse_kernels.sizes import Size, broadcasts_to, dense_strides, has_strides, hint, same, same_shape, spans

from . import formula, padding
from .elementwise import plan_map
from .ends import Ends, Sink
from .formula import Program

LARGE = 2**20  # elements; the memory of a smaller tensor is not worth taking over


@dataclass
class ImageOp(Op):
    """`pad(cat([history, after(core(before(x)))], 2))`, then optionally the sum and the tail as further results.

    The sum is `before(x)`. The tail is the last `tail` frames of `after(...)`, or all of it if `tail` is 0.
    An order lists a result's dimensions from the outermost in memory to the innermost.
    """

    variables: ClassVar[str] = "x"  # those that `after` may use

    x: Tensor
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
        """This is the reference from the fp32 sum to the fp32 result of `after`."""

    @abc.abstractmethod
    def plan_core(self, plan: Plan, ends: Ends, multiprocessors: int) -> None:
        """Add the launches that read `ends.source` and fill `ends.total` and `ends.sink`."""

    def reads_terms_once(self, ends: Ends, multiprocessors: int) -> bool:
        """Return whether no launch reads the terms of the sum again after it has stored the sum."""
        return True

    def formulas(self) -> list[str]:
        """Return the formulas that follow the sum."""
        return [self.after]

    def factors(self) -> list[int]:
        """Return how many times each value is repeated along each position axis."""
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
        self.program(self.before)  # raises if it is no formula
        self.program(self.after, self.variables)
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

    def plan(self, multiprocessors: int, spare: Collection[Tensor] = ()) -> Plan:
        plan = Plan(self.outputs())
        out, factors = plan.outputs[0], self.factors()
        corner: Size = sum(width * stride for width, stride in zip(self.pad[::2], out.stride()[2:], strict=False))
        if self.history is not None:
            plan_map(plan, Ends(self.history, [], (), None, Sink(out, corner, out.stride())))
            corner += self.history.shape[2] * out.stride(2)
        steps = [stride * factor for stride, factor in zip(out.stride(), [1, 1, *factors], strict=True)]
        copies = tuple(
            sum(index * stride for index, stride in zip(indices, out.stride()[2:], strict=True))
            for indices in itertools.product(*map(range, factors))
        )
        tail = plan.outputs[-1] if self.tail_order else None
        skipped = self.x.shape[2] - tail.shape[2] if tail is not None and self.tail else 0
        if not same(self.x.numel(), 0):
            total = plan.outputs[1] if self.sum_order else None
            sink = Sink(out, corner, steps, copies, tail, skipped)
            ends = Ends(self.x, self.operands, self.program(self.before), total, sink)
            self.plan_core(plan, ends, multiprocessors)
            plan.overwrites = self._overwrites(ends, multiprocessors, spare)
        if any(self.pad) and not same(out.numel(), 0):
            padding.plan_border(plan, out, self.pad, self.pad_modes)
        return plan

    def _overwrites(self, ends: Ends, multiprocessors: int, spare: Collection[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """A result can lie in an input if each of its elements is computed from the one that it replaces.

        The store then waits for the load, provided that a tile is so large that no two threads load one element.
        """
        if hint(self.x.numel()) < LARGE or hint(math.prod(self.x.shape[1:])) < 4096:
            return []
        terms, factors = (self._operands_of(texts) for texts in ([self.before], self.formulas()))
        last_read = [(ends.target.out, factors if ends.total is not None else [self.x, *terms, *factors])]
        if ends.total is not None and self.reads_terms_once(ends, multiprocessors):
            last_read.append((ends.total, [t for t in (self.x, *terms) if all(t is not other for other in factors)]))
        fitting = (
            (result, next((old for old in olds if any(old is t for t in spare) and _fits(result, old)), None))
            for result, olds in last_read
        )
        return [(result, old) for result, old in fitting if old is not None]

    def _operands_of(self, texts: Sequence[str]) -> list[Tensor]:
        programs = (self.program(text, self.variables) for text in texts)
        return [self.operands[place] for program in programs for place in formula.operands_of(program)]


def _fits(result: Tensor, old: Tensor) -> bool:
    return result.dtype == old.dtype and same_shape(result.shape, old.shape) and has_strides(old, result.stride())


def _but_frames(shape: Any) -> list[Size]:
    return [*shape[:2], *shape[3:]]
