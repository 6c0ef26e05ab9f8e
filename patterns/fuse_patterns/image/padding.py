"""Where a result goes next: behind cached frames, into a padded tensor, and into the next call's cache."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from fuse_kernels.ir.images import FRAMES
from fuse_kernels.sizes import hint, plain, same, surely
from fuse_patterns.fx.nodes import (
    PAD_MODES,
    arguments,
    aten,
    escapes,
    fake,
    is_cast,
    is_noop,
    is_view,
    source,
    users,
    without_noops,
)
from fuse_patterns.fx.pointwise import Operand

INT64_MAX = 2**63 - 1


@dataclass(frozen=True)
class Placement:
    end: Node
    nodes: frozenset[Node]
    pad: tuple[int, ...]  # as `ir.images.program` takes it
    modes: str
    history: Node | None = None
    history_frames: int = 0  # how many of its last frames count, or 0 for all
    tails: tuple[Node, ...] = ()  # the other readers' nodes, which the op's tail replaces
    tail: int = 0  # their number of frames, or 0 for all

    def padded(self, node: Node) -> "Placement | None":
        """Return the placement with the pad `node` too, if that pads only position axes that have no padding yet."""
        given, mode = arguments(node), PAD_MODES[node.target]
        widths, kept = list(given["pad" if mode == "z" else "padding"]), self.history_frames
        front = 2 * (len(self.modes) - 1)
        if mode == "z" and front < len(widths) and (left := self._history_left(widths[front])):
            widths[front], kept = 0, left
        if given.get("value", 0) != 0 or not all(isinstance(width, int) and width >= 0 for width in widths):
            return None
        pad, modes = list(self.pad), list(self.modes)
        for axis, pair in zip(range(len(modes) - 1, -3, -1), zip(widths[::2], widths[1::2], strict=True), strict=False):
            if any(pair):
                if axis < 0 or any(pad[2 * axis : 2 * axis + 2]):
                    return None
                pad[2 * axis : 2 * axis + 2], modes[axis] = pair, mode
        nodes = self.nodes | {node}
        return replace(self, end=node, nodes=nodes, history_frames=kept, pad=tuple(pad), modes="".join(modes))

    def _history_left(self, width: Node | int) -> int:
        """Return the fixed number of cached frames that remain if this width in front can only crop them. Otherwise 0.

        A causal convolution pads by `2 - frames`, which is such a width once the cache's length is symbolic.
        """
        if self.history is None or self.history_frames or any(self.pad[:2]) or width == 0:
            return 0
        size = fake(width) if isinstance(width, Node) else width
        left = plain(fake(self.history).shape[FRAMES] + size)
        return left if isinstance(left, int) and left > 0 and surely(size <= 0) else 0


def _frames(node: Node, of: Node) -> tuple[int, int] | None:
    """If `node` slices the frames of `of` at a fixed distance from an end, return their count, and 0 for first or -1
    for last.
    """
    if node.target is not aten.slice.Tensor or without_noops(source(node)) is not of:
        return None
    given, frames = arguments(node), fake(of).shape[FRAMES]
    start, end = given["start"] or 0, INT64_MAX if given["end"] is None else given["end"]
    if (
        given["dim"] % fake(of).ndim != FRAMES
        or given["step"] != 1
        or not all(isinstance(i, int) for i in (start, end))
    ):
        return None
    if start == 0 and end > 0:
        return end, 0
    if start < 0 and end == INT64_MAX:
        return -start, -1
    return (frames - start, -1) if isinstance(frames, int) and 0 < start < frames <= end else None


def _edge(piece: Node, of: Node, side: int) -> set[Node] | None:
    """Return the nodes by which `piece` repeats the first or last frame of `of`."""
    nodes = set()
    while piece is not of and (is_noop(piece) or piece.target in (aten.repeat.default, aten.expand.default)):
        nodes.add(piece)
        piece = source(piece)
    only_frame = piece is of and same(fake(of).shape[FRAMES], 1)
    return nodes if only_frame else nodes | {piece} if _frames(piece, of) == (1, side) else None


def _is_zeros(piece: Node) -> bool:
    while is_view(piece) or is_noop(piece) or is_cast(piece):
        piece = source(piece)
    return piece.target is aten.full.default and bool(piece.args[1] == 0)


def joined_frames(result: Node, cat: Node) -> Placement | None:
    """Match a `cat` along the frames that has the result between zeros, or between copies of its first and last frame.

    Cached frames may stand just in front of the result, behind any zeros.
    """
    given, axes = arguments(cat), fake(cat).ndim - FRAMES
    pieces = given["tensors"]
    places = [i for i, piece in enumerate(pieces) if without_noops(piece) is result]
    if not places or given["dim"] % fake(cat).ndim != FRAMES:
        return None
    if any(fake(piece).dtype != fake(cat).dtype or fake(piece).ndim != fake(cat).ndim for piece in pieces):
        return None
    front, back = pieces[: places[-1]], pieces[places[-1] + 1 :]

    def placed(
        front: list[Node], mode: str, nodes: Iterable[Node] = (), history: Node | None = None
    ) -> Placement | None:
        widths = tuple(plain(sum(fake(piece).shape[FRAMES] for piece in side)) for side in (front, back))
        found = Placement(cat, frozenset({cat, *nodes}), widths + (0, 0) * (axes - 1), mode + "z" * (axes - 1), history)
        return found if all(isinstance(width, int) for width in widths) else None

    edges = [_edge(piece, result, -side) for side, group in enumerate((front, back)) for piece in group]
    if None not in edges and (found := placed(front, "e", itertools.chain(*filter(None, edges)))):
        return found
    if not all(map(_is_zeros, [*front[:-1], *back])):
        return None
    return (placed(front, "z") if all(map(_is_zeros, front)) else None) or (
        placed(front[:-1], "z", history=front[-1]) if front else None
    )


def padding_of(node: Node) -> Iterator[tuple[Node, Placement]]:
    """Yield each way to read `node`, a pad or a `cat`, as a tensor with a padding."""
    axes = fake(node).ndim - 2
    if node.target in PAD_MODES:
        ways = [(source(node), Placement(node, frozenset(), (0, 0) * axes, "z" * axes).padded(node))]
    else:
        pieces = arguments(node)["tensors"] if node.target is aten.cat.default else []
        ways = [(piece, joined_frames(piece, node)) for piece in map(without_noops, reversed(pieces))]
    return ((inner, padding) for inner, padding in ways if padding and not padding.history)


def behind_replication(node: Node) -> tuple[Operand, set[Node]]:
    """Return `node` as a tensor whose edges are repeated, perhaps not at all, and the nodes that repeat them."""
    for inner, padding in padding_of(without_noops(node)):
        if all(mode == "e" or not any(padding.pad[2 * i : 2 * i + 2]) for i, mode in enumerate(padding.modes)):
            found, nodes = behind_replication(inner)
            edges = tuple(map(operator.add, padding.pad, found.edges)) if found.edges else padding.pad
            return replace(found, edges=edges), nodes | padding.nodes
    return Operand(node), set()


def _consumers(node: Node) -> list[Node]:
    """Return its users, looking through the no-ops that nobody else can see."""
    return [
        last for user in users(node) for last in (_consumers(user) if is_noop(user) and not escapes(user) else [user])
    ]


def _through(start: Placement, node: Node) -> Placement | None:
    """Return the placement that begins with `node`, with the pads that follow it."""
    if node.target is aten.cat.default:
        found = joined_frames(start.end, node)
    else:
        found = start.padded(node) if node.target in PAD_MODES else None
    while found and len(following := _consumers(found.end)) == 1 and following[0].target in PAD_MODES:
        if (longer := found.padded(following[0])) is None:
            break
        found = longer
    return found


def placement_after(result: Node) -> Placement | None:
    """`result` has the op's own axes, (sample, channel, ...). Of several placements, the largest is taken."""
    axes = fake(result).ndim - 2
    if axes < 1:
        return None
    origin, consumers = without_noops(result), _consumers(result)
    start = Placement(origin, frozenset(), (0, 0) * axes, "z" * axes)
    candidates = filter(None, (_through(start, node) for node in consumers if not is_noop(node)))
    found = max(candidates, key=lambda candidate: hint(fake(candidate.end).numel()) or 0, default=None)
    if found is None:
        return None
    following = _consumers(found.end)
    others = [node for node in consumers if node not in found.nodes or (node is not found.end and _leaks(node, found))]
    if not others:
        narrowed = len(following) == 1 and is_cast(following[0]) and found.history is None
        return replace(found, end=following[0], nodes=found.nodes | {following[0]}) if narrowed else found
    slices = {None if escapes(node) else _frames(node, origin) for node in others}
    if len(slices) == 1 and (frames := slices.pop()) and frames[1] == -1:
        return replace(found, tails=tuple(others), tail=frames[0])
    return None if is_view(result) and escapes(result) else replace(found, tails=(result,))


def _leaks(node: Node, found: Placement) -> bool:
    return any(user not in found.nodes for user in _consumers(node))
