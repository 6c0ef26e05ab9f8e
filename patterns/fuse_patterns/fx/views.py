"""Permutations and reshapes between the axes that a model uses and those that an op wants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch.fx import Node

from fuse_kernels.sizes import Size, hint, same, same_shape

from .nodes import aten, fake, source

RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default}
RESHAPES |= {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}


@dataclass(frozen=True, eq=False)
class View:
    kind: Literal["permute", "reshape", "expand"]
    given: tuple[Size, ...]  # the shape before
    argument: tuple[Size, ...]  # the dimensions of a permutation, otherwise the shape after

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.given[dim] for dim in self.argument) if self.kind == "permute" else self.argument

    def inverse(self) -> "View":
        if self.kind == "permute":
            return View("permute", self.shape, tuple(map(self.argument.index, range(len(self.given)))))
        assert self.kind == "reshape"
        return View("reshape", self.shape, self.given)

    def plainest(self) -> "View":
        """A permutation that moves only axes of size 1 is a reshape."""
        others = [dim for dim in self.argument if not same(self.given[dim], 1)] if self.kind == "permute" else None
        return View("reshape", self.given, self.shape) if others and others == sorted(others) else self

    def changes_nothing(self) -> bool:
        if self.kind == "permute":
            return self.argument == tuple(range(len(self.given)))
        return same_shape(self.given, self.argument)


Views: TypeAlias = tuple[View, ...]


def view_of(node: Node) -> View | None:
    if node.target is aten.permute.default:
        given = tuple(fake(source(node)).shape)
        return View("permute", given, tuple(dim % len(given) for dim in node.args[1]))  # type: ignore[union-attr, operator]
    if node.target in RESHAPES:
        return View("reshape", tuple(fake(source(node)).shape), tuple(fake(node).shape))
    return None


def inverse(views: Views) -> Views:
    return tuple(move.inverse() for move in reversed(views))


def simplified(views: Sequence[View]) -> Views:
    kept: list[View] = []
    for move in views:
        if kept and kept[-1].kind == move.kind:
            last = kept.pop()
            composed = tuple(last.argument[dim] for dim in move.argument) if move.kind == "permute" else move.argument
            move = View(move.kind, last.given, composed)
        if not move.changes_nothing():
            kept.append(move)
    return tuple(kept)


def channels_second(shape: Sequence[Size], axes: Sequence[int]) -> Views:
    """Return the views that make one axis, dimension 1, of these adjacent axes."""
    first, merged = axes[0], (*shape[: axes[0]], math.prod(shape[axis] for axis in axes), *shape[axes[-1] + 1 :])
    views = [View("reshape", tuple(shape), merged)]
    if first == 0 or len(merged) == 2:  # rows become positions, so that a program can take several
        views.append(View("reshape", merged, merged := (1, *merged)))
        first += 1
    others = [dim for dim in range(1, len(merged)) if dim != first]
    return simplified([*views, View("permute", merged, (0, first, *others))])


def blocks(given: Sequence[Size], shape: Sequence[Size]) -> list[tuple[slice, slice]]:
    """Split a reshape into the shortest runs of axes that it reshapes independently."""
    blocks, i, j = [], 0, 0
    while i < len(given) or j < len(shape):
        start_i, start_j = i, j
        if i < len(given) and same(given[i], 1):
            i += 1
        elif j < len(shape) and same(shape[j], 1):
            j += 1
        else:
            i, j = i + 1, j + 1
            while not same(a := math.prod(given[start_i:i]), b := math.prod(shape[start_j:j])):
                if i >= len(given) and j >= len(shape):
                    break
                if j >= len(shape) or (i < len(given) and hint(a) <= hint(b)):
                    i += 1
                else:
                    j += 1
        blocks.append((slice(start_i, i), slice(start_j, j)))
    return blocks


def axis_before(view: View, axis: int) -> int | None:
    """Return the axis that this one was in front of the view. Of several that were merged, return the innermost."""
    if view.kind == "permute":
        return int(view.argument[axis])
    (old,) = (old for old, new in blocks(view.given, view.shape) if new.stop - 1 >= axis >= new.start)
    return old.stop - 1 if old.stop > old.start else None


def carry(shape: Sequence[Size], full: Sequence[Size], views: Views) -> Views:
    """Return what to do to an operand of `shape`, which broadcasts to `full`, so that it still does after `views`."""
    if not views:
        return ()
    now = (1,) * (len(full) - len(shape)) + tuple(shape)
    carried = [View("reshape", tuple(shape), now)]
    for move in views:
        if move.kind == "permute":
            carried.append(View("permute", now, move.argument))
        else:
            expanded: list[Size] = []
            reshaped: list[Size] = []
            for old, new in blocks(move.given, move.shape):
                broadcast = all(same(size, 1) for size in now[old])
                expanded += now[old] if broadcast else move.given[old]
                reshaped += [1] * len(move.shape[new]) if broadcast else move.shape[new]
            carried += [View("expand", now, tuple(expanded)), View("reshape", tuple(expanded), tuple(reshaped))]
        now = carried[-1].shape
    always_a_vector = all(sum(not same(size, 1) for size in move.shape) <= 1 for move in simplified(carried))
    if always_a_vector and same(math.prod(now), math.prod(shape)):
        return simplified([View("reshape", tuple(shape), now)])
    return simplified(carried)


def keeps_channels(views: Views) -> bool:
    """Return whether the axis that ends as dimension 1 was an axis of its own all along.

    If so, no move needs a copy.
    """
    if not views:
        return True
    shape = views[-1].shape
    back = carry((shape[1],) + (1,) * (len(shape) - 2), shape, inverse(views))
    return all(move.kind == "reshape" for move in back)
