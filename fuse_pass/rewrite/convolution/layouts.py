"""Edits to a convolution that only keep its channels along memory. The layout step makes them."""

from torch.fx import Node

from fuse_kernels.sizes import channels_last, is_dense, same_shape
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.fx.nodes import (
    arguments,
    aten,
    escapes,
    fake,
    is_generated,
    is_noop,
    is_view,
    memory_of,
    numel,
    users,
    without_noops,
)
from fuse_patterns.fx.views import View, Views, inverse, view_of


class Operands:
    """Each input and each filter is stored channels-last once, for all its convolutions. A 1-D one gets a row."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.stored: dict[Node, Node] = {}

    def of(self, convolution: Node, index: int) -> Node:
        builder, given = self.builder, without_noops(convolution.args[index])  # type: ignore[arg-type]
        if given not in self.stored:
            is_line = fake(given).ndim == 3
            first = min([convolution, *recomputed_slices(given)])
            wide = builder.call(first, aten.unsqueeze.default, given, 2) if is_line else given
            stored = self.stored[given] = builder.restride(first, wide, channels_last(fake(wide).ndim))
            if readers := _computing_again(given, stored):
                alike = builder.call(stored.next, aten.squeeze.dim, stored, 2) if is_line else stored
                self.stored[alike] = stored
                for reader in readers:
                    reader.replace_input_with(given, alike)
                builder.stale.update(readers)
        return self.stored[given]


def recomputed_slices(given: Node) -> list[Node]:
    """Return the slices that Inductor may compute afresh. For a cache, that costs a launch or keeps sources alive."""
    return [reader for reader in users(given) if reader.target is aten.slice.Tensor] if _may_be_inlined(given) else []


def _computing_again(given: Node, stored: Node) -> list[Node]:
    """Return the later readers, into whose kernels Inductor would put the work of `given` once more."""
    if not _may_be_inlined(given):
        return []
    return [reader for reader in users(given) if reader > stored and (is_generated(reader) or is_view(reader))]


def _may_be_inlined(given: Node) -> bool:
    return is_generated(memory_of(given)) and not escapes(memory_of(given))


def in_two_dimensions(builder: GraphBuilder, line: Node, x: Node, weight: Node) -> Node:
    """ATen makes the input of a 1-D convolution contiguous, so it becomes a 2-D one of one row. Return that."""
    _, _, bias, stride, padding, dilation, transposed, extra, groups = arguments(line).values()
    geometry = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra]
    plane = builder.call(line, aten.convolution.default, x, weight, bias, *geometry, groups)
    builder.replace(line, builder.call(line, aten.squeeze.dim, plane, 2))
    return plane


def order_for_shuffle(builder: GraphBuilder, convolution: Node) -> None:
    """In front of a pixel shuffle, reorder the filter's outputs so that the channels of each new pixel are adjacent."""
    if (split := shuffle_behind(convolution)) is None:
        return
    node, parts, kept = split

    def reordering(shape: tuple[int, ...], axis: int) -> Views:
        apart = (*shape[:axis], *parts, *shape[axis + 1 :])
        order = list(range(len(apart)))
        order.insert(axis + len(parts) - 1, order.pop(axis + kept))
        turned = View("permute", apart, tuple(order))
        return View("reshape", shape, apart), turned, View("reshape", turned.shape, shape)

    weight, bias = (arguments(convolution)[name] for name in ("weight", "bias"))
    builder.set_argument(convolution, 1, builder.moved(convolution, weight, reordering(fake(weight).shape, 0)))
    result = builder.moved(node, convolution, inverse(reordering(fake(convolution).shape, 1))[:2])
    if bias:
        apart = View("reshape", tuple(fake(bias).shape), parts + (1,) * (fake(convolution).ndim - 2))
        result = builder.call(node, aten.add.Tensor, result, builder.moved(node, bias, [apart]))
        builder.set_argument(convolution, 2, None)
    builder.replace(node, result)


def shuffle_behind(convolution: Node) -> tuple[Node, tuple[int, ...], int] | None:
    """Match `y.unflatten(1, parts).permute(0, 1 + kept, ...).reshape(...)`. Return its start, `parts`, `kept`."""
    given = arguments(convolution)
    is_copied_anyway = not is_dense(fake(given["weight"]), channels_last(fake(convolution).ndim))
    if (
        given["groups"] != 1
        or given["transposed"]
        or not (is_copied_anyway or numel(convolution) > numel(given["weight"]))
    ):
        return None
    if len(users(convolution)) != 1 or len(users(node := users(convolution)[0])) != 1 or escapes(convolution):
        return None
    split, shuffle = view_of(node), view_of(users(node)[0])
    if not (split and shuffle and (split.kind, shuffle.kind) == ("reshape", "permute")):
        return None
    end = len(split.shape) - len(split.given) + 2
    parts, kept = split.shape[1:end], shuffle.argument[1] - 1
    only_channels = end > 2 and same_shape((split.shape[0], *split.shape[end:]), (split.given[0], *split.given[2:]))
    fits = only_channels and 0 <= kept < len(parts) - 1 and all(isinstance(part, int) for part in parts)
    return (node, parts, kept) if fits and parts[kept] >= 8 and _merges_positions(users(node)[0], convolution) else None


def _merges_positions(moved: Node, convolution: Node) -> bool:
    """Return whether a reshape then makes the other parts finer positions. A split into heads has none such."""
    while len(users(moved)) == 1 and is_noop(users(moved)[0]):
        moved = users(moved)[0]
    merge = view_of(users(moved)[0]) if len(users(moved)) == 1 else None
    if not (merge and merge.kind == "reshape" and len(merge.shape) == fake(convolution).ndim):
        return False
    return same_shape(merge.shape[:2], merge.given[:2]) and len(merge.given) == 2 * len(merge.shape) - 2
