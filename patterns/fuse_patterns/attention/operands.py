"""An operand of attention is followed back through the ops that only move it, to a tensor that it is a view of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.ir.nodes import Index, Var, substitute
from fuse_kernels.sizes import Size, hint, plain, same, size_key
from fuse_patterns.fx.nodes import aten, fake, is_cast, is_number, is_tensor, source
from fuse_patterns.region.index_maps import At
from fuse_patterns.region.index_ranges import Split, Unsupported

from .known_values import KnownValues

LONGEST = 24  # nodes
PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)


@dataclass(frozen=True)
class Operand:
    """A tensor over four `axes` has the elements `node[index]`, after the `steps`: each a dtype or a factor."""

    node: Node
    index: At
    axes: tuple[Var, ...]
    steps: tuple[Any, ...] = ()

    @property
    def used(self) -> frozenset[Var]:
        return frozenset().union(*(at.free for at in self.index))

    @property
    def shape(self) -> tuple[Size, ...]:
        """An axis that the elements do not depend on has size 1."""
        return tuple(axis.extent if axis in self.used else 1 for axis in self.axes)

    @property
    def dtype(self) -> torch.dtype:
        return [fake(self.node).dtype, *(step for step in self.steps if isinstance(step, torch.dtype))][-1]

    @property
    def strides(self) -> list[Size]:
        pairs = list(zip(self.index, fake(self.node).stride(), strict=True))
        return [sum(at.terms.get(axis, 0) * stride for at, stride in pairs) for axis in self.axes]

    @property
    def offset(self) -> Size:
        pairs = zip(self.index, fake(self.node).stride(), strict=True)
        return fake(self.node).storage_offset() + sum(at.constant * stride for at, stride in pairs)

    def digits(self) -> list[list[Var]] | None:
        """Return the axes that each dimension of `node` splits into, outermost first, if views can give the operand."""
        found = []
        for at in self.index:
            axes: list[Any] = sorted(at.terms, key=lambda axis: hint(at.terms[axis]))
            step = 1
            for axis in axes:
                if axis not in self.axes or not same(at.terms[axis], step):
                    return None
                step *= axis.extent
            found.append(axes[::-1])
        return found if sum(map(len, found)) == len(self.used) else None

    def trail(self) -> Iterator["Operand"]:
        """Yield the operand in terms of ever earlier nodes, wherever views can give it."""
        operand: Operand | None = self
        values = KnownValues()
        for _ in range(LONGEST):
            if operand and operand.digits() is not None:
                yield operand
            operand = operand and operand._earlier(values)

    def _earlier(self, values: KnownValues) -> "Operand | None":
        node = self.node
        scales = node.target in PRODUCTS and is_number(node.args[1]) and is_tensor(node.args[0])
        if is_cast(node) or (scales and fake(source(node)).dtype == fake(node).dtype):
            step = fake(node).dtype if is_cast(node) else node.args[1]
            return replace(self, node=source(node), steps=(step, *self.steps))
        try:
            moved = values.behind(node, self.index)
        except (Split, Unsupported):
            return None
        if moved is None or fake(moved[0]).dtype != fake(node).dtype:
            return None
        return replace(self, node=moved[0], index=moved[1])

    def is_in_vectors(self) -> bool:
        """Return whether its rows are dense, and start at multiples of 16 bytes."""
        *outer, inner = self.strides
        return same(inner, 1) and all(same(n * fake(self.node).itemsize % 16, 0) for n in (self.offset, *outer))

    def nearest_memory(self) -> "Operand | None":
        """Return the whole operand with the fewest steps, and then with the fewest copies that do it no good."""
        whole = [each for each in self.trail() if each.used == {a for a in self.axes if size_key(a.extent) != 1}]
        direct = [each for each in whole if len(each.steps) == len(whole[0].steps)]
        return next(filter(Operand.is_in_vectors, reversed(direct)), direct[0] if direct else None)


def operand_of(node: Node, axes: tuple[Var, ...], index: Callable[..., At] = lambda *at: at) -> Operand:
    return Operand(node, index(*map(Index.of, axes)), axes)


@dataclass(frozen=True)
class Heads:
    """These are k and v with each head once. They were repeated `repeats` times: head by head or, if `tiled`, whole."""

    k: Operand
    v: Operand
    repeats: int = 1
    tiled: bool = False


def distinct_heads(k: Operand, v: Operand, may_tile: bool) -> Heads | None:
    """Try the largest groups first: the heads of a group are the same if the index forgets which member is meant."""
    count = plain(k.axes[1].extent)
    divisors = [n for n in range(count, 1, -1) if count % n == 0] if isinstance(count, int) else []
    for repeats, tiled in [(n, tiled) for n in divisors for tiled in (False, True)[: 1 + may_tile]] + [(1, False)]:
        head, member = Var("head", count // repeats), Index.of(Var("member", repeats))
        split = member * head.extent + head if tiled else Index.of(head) * repeats + member

        def once(given: Operand, head: Var = head, split: Index = split) -> Operand | None:
            index = tuple(substitute(at, {given.axes[1]: split}) for at in given.index)
            return Operand(given.node, index, (given.axes[0], head, *given.axes[2:])).nearest_memory()

        if (keys := once(k)) and (values := once(v)):
            return Heads(keys, values, repeats, tiled)
    return None
