"""Arithmetic on affine indices. Where an answer differs over a variable's range, the range is split."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch.fx import Node

from fuse_kernels.ir.nodes import REDUCTIONS, Index, Value, Var, substitute, walk
from fuse_kernels.sizes import Size, hint, same, size_key, surely
from fuse_patterns.fx.nodes import fake, is_tensor
from fuse_patterns.fx.views import blocks

MOST_PIECES = 160
Found = TypeVar("Found")


class Unsupported(Exception):
    """The lanes cannot be followed. The message is for the report."""


class Split(Exception):
    """Try again with each of `parts` in place of `var`."""

    def __init__(self, var: Var, parts: Iterable[Index]) -> None:
        self.var, self.parts = var, list(parts)


def unrolled(var: Var) -> Split:
    return Split(var, map(Index.of, range(var.extent)))


def pieces(index: Sequence[Index], find: Callable[[tuple[Index, ...]], Found]) -> list[tuple[tuple[Index, ...], Found]]:
    """Call `find` on parts of the ranges of `index`, which is split until `find` has one answer for each part."""
    pending, found = [tuple(index)], []
    while pending:
        index = pending.pop()
        try:
            found.append((index, find(index)))
        except Split as split:
            if not any(split.var in at.free for at in index):
                raise
            pending += [tuple(substitute(at, {split.var: part}) for at in index) for part in reversed(split.parts)]
        if len(found) + len(pending) > MOST_PIECES:
            raise Unsupported(f"its elements fall into over {MOST_PIECES} runs")
    return found


def whole(shape: Sequence[Size], prefix: str) -> list[Index]:
    return [Index.of(Var(f"{prefix}{dim}", size)) for dim, size in enumerate(shape)]


def renamed(part: Any, names: Mapping[Var, Var]) -> Any:
    """Rename variables. Raise Unsupported if a sum would then run over one that has another meaning outside it."""
    for total in walk([part]):
        if total.op in REDUCTIONS and any(names.get(var) in total.args[1:] for var in total.free):
            raise Unsupported("its statistics span other axes than its results do")
    return substitute(part, {old: Index.of(new) for old, new in names.items()})


class Ranges:
    """Compares sizes, with what a graph shows and torch may not see: no tensor's size is negative, and the operands
    of a pointwise op agree."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        sizes, zeros = [], []
        for node in nodes:
            shapes = [fake(given).shape for given in (node, *node.all_input_nodes) if is_tensor(given)]
            sizes += [size for shape in shapes for size in shape]
            if torch.Tag.pointwise in getattr(node.target, "tags", ()):
                pairs = [pair for shape in shapes[1:] for pair in zip(shapes[0][::-1], shape[::-1], strict=False)]
                zeros += [gap for a, b in pairs if size_key(b) not in (1, size_key(a)) for gap in (a - b, b - a)]
        self.sizes, self.zeros = _symbolic(sizes + zeros), _symbolic(zeros)

    def divides(self, factor: Size, size: Size) -> bool:
        return any(same((size + zero) % factor, 0) for zero in (0, *self.zeros))

    def ordered(self, small: Size, large: Size) -> bool:
        gap = large - small
        if isinstance(gap, int) or hint(gap) < 0:
            return hint(gap) >= 0
        return surely(gap >= 0) or any(surely(gap - size >= 0) for size in self.sizes if hint(size) <= hint(gap))

    def inside(self, index: Index, start: Size, end: Size) -> bool:
        """Return whether the index is always in that range, or else never."""
        low, high = _bounds(index)
        if self.ordered(start, low) and self.ordered(high + 1, end):
            return True
        if self.ordered(high + 1, start) or self.ordered(end, low) or same(start, end):
            return False
        self._cut(index, start if hint(low) < hint(start) else end)

    def _cut(self, index: Index, boundary: Size) -> NoReturn:
        """Split the variable with the longest steps where the index crosses `boundary`."""
        var = _slowest(index)
        factor, (low, high) = index.terms[var], _bounds(index.without(var))
        at = (boundary - 1 - high) // factor + 1 if hint(factor) > 0 else (low - boundary) // -factor + 1
        at = max(at, 1) if isinstance(at, int) else at
        if not (0 < hint(at) < hint(var.extent) and self.ordered(0, at) and self.ordered(at, var.extent)):
            raise Unsupported("where its parts meet depends on symbolic sizes")
        raise Split(var, [Index.of(Var(var.name, at)), Index.of(Var(var.name, var.extent - at)) + at])

    def divided(self, index: Index, size: Size) -> tuple[Index, Index]:
        """Return the quotient and the remainder."""
        if same(size, 1):
            return index, Index()
        quotient = Index({term: factor // size for term, factor in index.terms.items() if same(factor % size, 0)})
        rest = index.without(*quotient.terms)
        low, high = _bounds(rest)
        shift = hint(low) // hint(size)
        if self.ordered(shift * size, low) and self.ordered(high + 1, (shift + 1) * size):
            return quotient + shift, rest - shift * size
        var = _slowest(rest)
        step = rest.terms[var] * (1 if hint(rest.terms[var]) > 0 else -1)
        inner = size // step
        aligned = same(size % step, 0) and hint(low) % hint(size) < hint(step)
        fits = 1 < hint(inner) <= hint(var.extent) and not same(inner, var.extent)
        if aligned and fits and self.divides(inner, var.extent):
            outer = Index.of(Var(f"{var.name}a", var.extent // inner))
            raise Split(var, [outer * inner + Var(f"{var.name}b", inner)])
        self._cut(rest, (shift + 1) * size)

    def every(self, index: Index, step: int) -> Index | None:
        """Return `index / step`, or None if that is never whole."""
        for term, factor in index.terms.items():
            if not same(factor % step, 0):
                if not isinstance(term, Var) or step > 8:
                    raise Unsupported("it is assigned in steps that cannot be followed")
                counts = [(term.extent - phase + step - 1) // step for phase in range(step)]
                parts = [Index.of(Var(term.name, n)) * step + phase for phase, n in enumerate(counts) if not same(n, 0)]
                raise Split(term, parts)
        if not isinstance(phase := size_key(index.constant % step), int):
            raise Unsupported("where its parts meet depends on symbolic sizes")
        return None if phase else Index({t: f // step for t, f in index.terms.items()}, index.constant // step)

    def reshaped(self, index: Sequence[Index], shape: Sequence[Size], given: Sequence[Size]) -> tuple[Index, ...]:
        """Return the index into a tensor of shape `given` for an index into its reshape to `shape`."""
        result: list[Index] = []
        for old, new in blocks(given, shape):
            flat = sum((at * math.prod(shape[new][dim + 1 :]) for dim, at in enumerate(index[new])), Index())
            inner: list[Index] = []
            for size in given[old][:0:-1]:
                flat, remainder = self.divided(flat, size)
                inner.insert(0, remainder)
            result += [flat, *inner][: len(given[old])]
        return tuple(result)


def _symbolic(sizes: Iterable[Size]) -> list[Size]:
    return [size for key, size in {size_key(size): size for size in sizes}.items() if not isinstance(key, int)]


def _bounds(index: Index) -> tuple[Size, Size]:
    bounds = index.bounds()
    if bounds is None:
        raise Unsupported("an index from data reaches into its parts")
    return bounds


def _slowest(index: Index) -> Var:
    if not index.terms:
        raise Unsupported("where its parts meet depends on symbolic sizes")
    term = max(index.terms, key=lambda term: abs(hint(index.terms[term])))
    if isinstance(term, Value):
        raise Unsupported("an index from data reaches into its parts")
    return term
