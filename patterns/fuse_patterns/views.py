"""Permutations and reshapes between the axes that a model uses and those that an op wants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch.fx import Node

from fuse_kernels.sizes import Size, hint, same, same_shape

from .nodes import aten, source, value

RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default}
RESHAPES |= {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}


@dataclass(frozen=True, eq=False)
class Move:
    kind: Literal["permute", "reshape", "expand"]
    given: tuple[Size, ...]  # the shape before
    argument: tuple[Size, ...]  # the dimensions of a permutation, otherwise the shape after

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.given[dim] for dim in self.argument) if self.kind == "permute" else self.argument

    def inverse(self) -> "Move":
        if self.kind == "permute":
            return Move("permute", self.shape, tuple(map(self.argument.index, range(len(self.given)))))
        assert self.kind == "reshape"
        return Move("reshape", self.shape, self.given)

    def changes_nothing(self) -> bool:
        if self.kind == "permute":
            return self.argument == tuple(range(len(self.given)))
        return same_shape(self.given, self.argument)


Moves: TypeAlias = tuple[Move, ...]


def move_of(node: Node) -> Move | None:
    if node.target is aten.permute.default:
        given = tuple(value(source(node)).shape)
        return Move("permute", given, tuple(dim % len(given) for dim in node.args[1]))  # type: ignore[union-attr, operator]
    if node.target in RESHAPES:
        return Move("reshape", tuple(value(source(node)).shape), tuple(value(node).shape))
    return None


def inverse(moves: Moves) -> Moves:
    return tuple(move.inverse() for move in reversed(moves))


def simplified(moves: Sequence[Move]) -> Moves:
    kept: list[Move] = []
    for move in moves:
        if kept and kept[-1].kind == move.kind:
            last = kept.pop()
            composed = tuple(last.argument[dim] for dim in move.argument) if move.kind == "permute" else move.argument
            move = Move(move.kind, last.given, composed)
        if not move.changes_nothing():
            kept.append(move)
    return tuple(kept)


def channels_second(shape: Sequence[Size], axes: Sequence[int]) -> Moves:
    """The moves that make one axis, dimension 1, of these adjacent axes."""
    first, merged = axes[0], (*shape[: axes[0]], math.prod(shape[axis] for axis in axes), *shape[axes[-1] + 1 :])
    moves = [Move("reshape", tuple(shape), merged)]
    if first == 0 or len(merged) == 2:  # rows become positions, so that a program can take several
        moves.append(Move("reshape", merged, merged := (1, *merged)))
        first += 1
    others = [dim for dim in range(1, len(merged)) if dim != first]
    return simplified([*moves, Move("permute", merged, (0, first, *others))])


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


def carry(shape: Sequence[Size], full: Sequence[Size], moves: Moves) -> Moves:
    """What to do to an operand of `shape`, which broadcasts to `full`, so that it still does after `moves`."""
    if not moves:
        return ()
    now = (1,) * (len(full) - len(shape)) + tuple(shape)
    carried = [Move("reshape", tuple(shape), now)]
    for move in moves:
        if move.kind == "permute":
            carried.append(Move("permute", now, move.argument))
        else:
            expanded: list[Size] = []
            reshaped: list[Size] = []
            for old, new in blocks(move.given, move.shape):
                broadcast = all(same(size, 1) for size in now[old])
                expanded += now[old] if broadcast else move.given[old]
                reshaped += [1] * len(move.shape[new]) if broadcast else move.shape[new]
            carried += [Move("expand", now, tuple(expanded)), Move("reshape", tuple(expanded), tuple(reshaped))]
        now = carried[-1].shape
    always_a_vector = all(sum(not same(size, 1) for size in move.shape) <= 1 for move in simplified(carried))
    if always_a_vector and same(math.prod(now), math.prod(shape)):
        return simplified([Move("reshape", tuple(shape), now)])
    return simplified(carried)


def keeps_channels(moves: Moves) -> bool:
    """Whether the axis that ends as dimension 1 was an axis of its own all along. If so, no move needs a copy."""
    if not moves:
        return True
    shape = moves[-1].shape
    back = carry((shape[1],) + (1,) * (len(shape) - 2), shape, inverse(moves))
    return all(move.kind == "reshape" for move in back)
