"""Writes into part of a tensor, such as a KV cache. They arrive as new tensors, one for each view on the way."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from fuse_kernels.codegen.memory import address
from fuse_kernels.ir.nodes import Index, Store
from fuse_kernels.sizes import Size, is_dense, may_overlap, same
from fuse_patterns.fx.nodes import arguments, aten, depends_on_data, fake, is_view, source, users
from fuse_patterns.fx.views import simplified, view_of

from .index_maps import SCATTERS, At, Origin, along, broadcast, gathered, gathered_shape, is_window, origin, window
from .index_ranges import Ranges, Split, Unsupported, whole
from .index_tensors import PagedRanges, by_data
from .supported_ops import CONVERSION_TO, indexes_by_position, is_bytes, is_int8
from .to_ir import RegionToIR, byte_of, converted

PUTS = {aten.index_put.default, aten._unsafe_index_put.default}
WRITTEN = {**dict.fromkeys(PUTS, 2), **dict.fromkeys(SCATTERS, 1), aten.scatter.src: 3}  # the place of that argument


@dataclass(frozen=True)
class Write:
    """`result` is `base` with `written` put in. `node` does that, perhaps to a view, and `nodes` lead on from it."""

    node: Node
    written: Node
    base: Node
    result: Node
    nodes: frozenset[Node]
    state: Node  # `base` as `node` sees it, after any earlier writes of the same op

    @property
    def shape(self) -> tuple[Size, ...]:
        """This is the shape of what is written."""
        if self.node.target in PUTS:
            return gathered_shape(source(self.node), arguments(self.node)["indices"])
        return tuple(fake(self.node.args[2] if self.node.target is aten.scatter.src else self.written).shape)

    @property
    def bytes(self) -> int:
        """Return the elements of `base` that each of its own fills."""
        return fake(self.node).itemsize // fake(self.base).itemsize

    def store(self, to_ir: RegionToIR, index: At) -> Store:
        """`index` is into `shape`, and then `bytes`."""
        view, given, index, place = source(self.node), arguments(self.node), index[:-1], index[-1]
        scatters = self.node.target is aten.scatter.src
        stored = to_ir.at(self.written, index if scatters else broadcast(index, self.written))
        stored = converted(stored, fake(self.written).dtype, fake(view).dtype)
        if fake(view).dtype not in (fake(self.base).dtype, torch.uint8):
            stored = byte_of(stored, fake(view).dtype, place)
        if self.node.target in PUTS:
            index = gathered(view, given["indices"], index, to_ir.position)
        elif scatters:
            index = along(self.node, index, to_ir.position)
        else:
            index = window(self.node, index, to_ir.ranges)
        return Store(self.result, _in_memory(view, index, PagedRanges(self.nodes), place, self.state)[1], stored)


def _is_retyped(node: Node) -> bool:
    """Return whether it views one-byte elements in another dtype."""
    return node.target is aten.view.dtype and fake(source(node)).itemsize == 1 and fake(node).ndim > 0


def _is_strided(node: Node) -> bool:
    """Return whether it is an `as_strided`, which is how arguments that are views of one tensor are traced."""
    if node.target is not aten.as_strided.default or depends_on_data(node) or may_overlap(fake(node)):
        return False
    base = fake(source(node))
    return base.ndim > 0 and is_dense(base, range(base.ndim)) and same(base.storage_offset(), 0)


class _Unsplit(Ranges):
    """Where a range would have to be split, it leaves the division to the kernel."""

    def divided(self, index: Index, size: Size) -> tuple[Index, Index]:
        try:
            return super().divided(index, size)
        except (Unsupported, Split):
            return by_data(index, size)


def _in_memory(node: Node, index: At, ranges: Ranges, byte: Index, until: Node | None = None) -> Origin:
    while node is not until and (is_window(node) or _is_retyped(node) or _is_strided(node)):
        if _is_strided(node):
            flat, node = address(fake(node), index) + fake(node).storage_offset(), source(node)
            index = ranges.reshaped([flat], [fake(node).numel()], fake(node).shape)
        elif _is_retyped(node):
            node, index, byte = source(node), (*index[:-1], index[-1] * fake(node).itemsize + byte), Index()
        else:
            node, index = origin(node, index, ranges)
    return node, index


def _undone(step: Node, changed: Node, view: Node) -> Node | None:
    """If `changed` is a new state of `view`, return the tensor of which `step` is then the new state."""
    if step.target is aten.alias.default:
        return view
    if step.target is aten.view.dtype:
        return source(view) if _is_retyped(view) and fake(step).dtype == fake(source(view)).dtype else None
    views = [move for move in (view_of(view), view_of(step)) if move]
    if len(views) == 2:
        return None if simplified(views) else source(view)
    if step.target is aten.as_strided_scatter.default and _is_strided(view):
        same_place = step.args[1] is changed and (source(step), *step.args[2:]) == view.args
        return source(step) if same_place else None
    if step.target not in SCATTERS or step.args[1] is not changed or depends_on_data(step):
        return None
    ranges, index = _Unsplit([step, view]), tuple(whole(fake(view).shape, "v"))

    def place(node: Node, index: At) -> tuple[Node, Index]:
        node, index = _in_memory(node, index, ranges, Index())
        return node, address(fake(node), index)

    try:
        return source(step) if place(view, index) == place(source(step), window(step, index, ranges)) else None
    except Unsupported:
        return None


def write_at(node: Node) -> Write | None:
    if node.target not in WRITTEN:
        return None
    if node.target in PUTS and (arguments(node)["accumulate"] or not indexes_by_position(arguments(node)["indices"])):
        return None
    written: Node = node.args[WRITTEN[node.target]]  # type: ignore[assignment]
    tensors = [fake(given) for given in node.all_input_nodes if hasattr(fake(given), "device")]
    if depends_on_data(node) or not fake(node).ndim:
        return None
    if node.target not in SCATTERS and torch.are_deterministic_algorithms_enabled():  # equal indices would race
        return None
    numbers = all(fake(given).dtype in CONVERSION_TO for given in (node, written))
    numbers |= is_int8(written) and fake(node).dtype == torch.int8
    if not (numbers or (is_bytes(written) and fake(node).dtype == torch.uint8)):
        return None
    base, result, nodes = source(node), node, {node}
    while base.op == "call_function" and is_view(base):
        following = users(result)
        if base.target is aten.alias.default:
            base = source(base)
        elif len(following) == 1 and (outer := _undone(following[0], result, base)):
            base, result = outer, following[0]
            nodes.add(result)
        else:
            break
    fits = fake(base).dtype in (*CONVERSION_TO, torch.uint8, torch.int8) and all(
        t.device == fake(base).device for t in tensors
    )
    if not fits or may_overlap(fake(base)):
        return None
    return Write(node, written, base, result, frozenset(nodes), base)
