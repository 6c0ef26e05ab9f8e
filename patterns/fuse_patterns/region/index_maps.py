"""The ops that only move elements: for each, where an element of its result comes from."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch.fx import Node

from fuse_kernels.ir.nodes import Index
from fuse_kernels.sizes import Size, hint, same
from fuse_patterns.fx.nodes import arguments, aten, depends_on_data, fake, is_tensor, is_view, prims, source
from fuse_patterns.fx.views import RESHAPES

from .index_ranges import Ranges, Split, Unsupported

At: TypeAlias = tuple[Index, ...]
Origin: TypeAlias = tuple[Node, At]
SPLITS = {aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int}
SCATTERS = {aten.slice_scatter.default, aten.select_scatter.default}


def broadcast(index: At, node: Node) -> At:
    """Return the index into an operand that is broadcast to a result with this index."""
    shape = fake(node).shape
    return tuple(
        Index() if same(size, 1) else at for size, at in zip(shape, index[len(index) - len(shape) :], strict=True)
    )


def _put(index: At, dim: int, at: Index, insert: bool = False) -> At:
    dim %= len(index) + insert
    return (*index[:dim], at, *index[dim + (not insert) :])


def _position(given: Any, size: Size, ranges: Ranges) -> Size:
    """Return the start of a slice, or the index of a select, counted from the front."""
    start = 0 if given is None else fake(given)
    start = start + size if hint(start) < 0 else start
    if ranges.ordered(0, start):
        return start
    if ranges.ordered(start, 0):
        return 0
    raise Unsupported("where a slice starts depends on symbolic sizes")


def _permute(node: Node, index: At, ranges: Ranges) -> Origin:
    dims = [dim % len(index) for dim in node.args[1]]  # type: ignore[union-attr, operator]
    return source(node), tuple(index[dims.index(dim)] for dim in range(len(index)))


def _reshape(node: Node, index: At, ranges: Ranges) -> Origin:
    return source(node), ranges.reshaped(index, fake(node).shape, fake(source(node)).shape)


def _spread(node: Node, index: At, ranges: Ranges) -> Origin:
    return source(node), broadcast(index, source(node))


def _slice(node: Node, index: At, ranges: Ranges) -> Origin:
    given = arguments(node)
    dim, start = given["dim"], _position(given["start"], fake(source(node)).shape[given["dim"]], ranges)
    return source(node), _put(index, dim, index[dim] * fake(given["step"]) + start)


def _select(node: Node, index: At, ranges: Ranges) -> Origin:
    whole, dim, at = node.args
    start = _position(at, fake(whole).shape[dim], ranges)
    return source(node), _put(index, dim, Index.of(start), insert=True)  # type: ignore[arg-type]


def _part(node: Node, index: At, ranges: Ranges) -> Origin:
    split, place = source(node), node.args[1]
    dim, parts = arguments(split)["dim"], fake(split)
    place %= len(parts)  # type: ignore[operator]
    if split.target is aten.unbind.int:
        return source(split), _put(index, dim, Index.of(place), insert=True)
    return source(split), _put(index, dim, index[dim] + sum(part.shape[dim] for part in parts[:place]))


def _flip(node: Node, index: At, ranges: Ranges) -> Origin:
    for dim in node.args[1]:  # type: ignore[union-attr]
        index = _put(index, dim, index[dim] * -1 + (fake(node).shape[dim] - 1))  # type: ignore[arg-type, index]
    return source(node), index


def _repeat(node: Node, index: At, ranges: Ranges) -> Origin:
    shape = fake(source(node)).shape
    pairs = zip(index[len(index) - len(shape) :], shape, strict=True)
    return source(node), tuple(ranges.divided(at, size)[1] for at, size in pairs)


def _cat(node: Node, index: At, ranges: Ranges) -> Origin:
    given, start = arguments(node), 0
    parts = [part for part in given["tensors"] if fake(part).ndim == len(index)]  # an empty one may have rank 1
    dim = given["dim"]
    for part in parts:
        end = start + fake(part).shape[dim]
        if ranges.inside(index[dim], start, end):
            return part, _put(index, dim, index[dim] - start)
        start = end
    raise Unsupported("where its parts meet depends on symbolic sizes")


def _slice_scatter(node: Node, index: At, ranges: Ranges) -> Origin:
    given = arguments(node)
    dim, part = given["dim"], given["src"]
    at = ranges.every(index[dim] - _position(given["start"], fake(node).shape[dim], ranges), fake(given["step"]))
    if at is not None and ranges.inside(at, 0, fake(part).shape[dim]):
        return part, _put(index, dim, at)
    return source(node), index


def _select_scatter(node: Node, index: At, ranges: Ranges) -> Origin:
    given = arguments(node)
    dim = given["dim"] % len(index)
    start = _position(given["index"], fake(node).shape[dim], ranges)
    if ranges.inside(index[dim], start, start + 1):
        return given["src"], (*index[:dim], *index[dim + 1 :])
    return source(node), index


def window(scatter: Node, index: At, ranges: Ranges) -> At:
    """Return where a scatter puts the element that its source has at `index`."""
    given = arguments(scatter)
    dim, size = given["dim"], fake(scatter).shape[given["dim"]]
    if scatter.target is aten.select_scatter.default:
        return _put(index, dim, Index.of(_position(given["index"], size, ranges)), insert=True)
    return _put(index, dim, index[dim] * fake(given["step"]) + _position(given["start"], size, ranges))


def _copy(node: Node, index: At, ranges: Ranges) -> Origin:
    copied: Any = node.args[1]
    return copied, broadcast(index, copied)


MOVES: dict[Any, Callable[[Node, At, Ranges], Origin]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys((aten.expand.default, aten.clone.default, aten.alias.default), _spread),
    **dict.fromkeys((prims.rev.default, aten.flip.default), _flip),
    aten.permute.default: _permute,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.repeat.default: _repeat,
    aten.cat.default: _cat,
    aten.slice_scatter.default: _slice_scatter,
    aten.select_scatter.default: _select_scatter,
    aten.copy.default: _copy,
}


def is_move(node: Node) -> bool:
    """Return whether `origin` knows it. A split counts, though only its parts have elements."""
    if node.target is operator.getitem:
        return source(node).target in SPLITS and is_move(source(node))
    inputs = [fake(given) for given in node.all_input_nodes if is_tensor(given)]
    known = node.target in SPLITS or (node.target in MOVES and all(t.device == fake(node).device for t in inputs))
    return known and not depends_on_data(node)


def origin(node: Node, index: At, ranges: Ranges) -> Origin:
    return (_part if node.target is operator.getitem else MOVES[node.target])(node, index, ranges)


def _indexed_axes(indices: Sequence[Node | None]) -> tuple[list[int], slice]:
    """Return the axes that have an index tensor, and where the axes of those tensors stand in the result."""
    dims = [dim for dim, given in enumerate(indices) if given is not None]
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    return dims, slice(first, first + max(fake(indices[dim]).ndim for dim in dims))


def gathered_shape(base: Node, indices: Sequence[Node | None]) -> tuple[Size, ...]:
    dims, own = _indexed_axes(indices)
    shapes = [fake(indices[dim]).shape[::-1] for dim in dims]
    sizes = [next((n for n in each if not same(n, 1)), 1) for each in itertools.zip_longest(*shapes, fillvalue=1)]
    others = [size for dim, size in enumerate(fake(base).shape) if dim not in dims]
    return (*others[: own.start], *sizes[::-1], *others[own.start :])


def gathered(base: Node, indices: Sequence[Node | None], index: At, integer: Callable[[Node, At, Size], Index]) -> At:
    """Return the element of `base` that `base[indices]` has at `index`.

    `integer` reads an index for an axis of some size.
    """
    dims, axes = _indexed_axes(indices)
    own, others = index[axes], iter((*index[: axes.start], *index[axes.stop :]))
    return tuple(
        integer(given, broadcast(own, given), size) if dim in dims and (given := indices[dim]) else next(others)
        for dim, size in enumerate(fake(base).shape)
    )


def along(node: Node, index: At, integer: Callable[[Node, At, Size], Index]) -> At:
    """Return the element of its first argument that a `gather` or a `scatter` touches at `index`."""
    given = arguments(node)
    return _put(index, given["dim"], integer(given["index"], index, fake(source(node)).shape[given["dim"]]))


def viewed_origin(node: Node, index: At, ranges: Ranges) -> Origin | None:
    """Return the element's origin if the node is a view, and no range must be split to look through it."""
    if not is_window(node):
        return None
    try:
        return origin(node, index, ranges)
    except (Split, Unsupported):
        return None


def is_window(node: Node) -> bool:
    """Return whether it is a view whose elements can be found in its argument."""
    return node.op == "call_function" and is_view(node) and is_move(node)
