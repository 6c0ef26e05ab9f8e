"""Writes into a graph input, such as a KV cache. They arrive as a new tensor that is copied back at the end."""

from dataclasses import dataclass

from torch.fx import Node

from fuse_kernels.op import FLOATS
from fuse_kernels.rows.values import Store
from fuse_kernels.sizes import Size, hint

from .indices import Lost, Ranges, pieces, whole
from .nodes import arguments, aten, is_view, source, users, value
from .origins import SCATTERS, At, Origin, broadcast, gathered, gathered_shape, is_move, origin, window
from .tracing import Tracer, converted, indexes_by_position
from .views import move_of, simplified

PUTS = {aten.index_put.default, aten._unsafe_index_put.default}


@dataclass(frozen=True)
class Write:
    """`result` is `base` with `written` put in. `node` does that, perhaps to a view, and `nodes` lead on from it."""

    node: Node
    written: Node
    base: Node
    result: Node
    nodes: frozenset[Node]

    @property
    def shape(self) -> tuple[Size, ...]:
        if self.node.target in PUTS:
            return gathered_shape(source(self.node), arguments(self.node)["indices"])
        return tuple(value(self.written).shape)

    def store(self, tracer: Tracer, index: At) -> Store:
        view = source(self.node)
        stored = tracer.at(self.written, broadcast(index, self.written))
        if self.node.target in PUTS:
            index = gathered(view, arguments(self.node)["indices"], index, tracer.position)
        else:
            index = window(self.node, index, tracer.ranges)
        index = _in_memory(view, index, tracer.ranges)[1]
        return Store(self.result, index, converted(stored, value(self.written).dtype, value(view).dtype))


def _is_window(node: Node) -> bool:
    return node.op == "call_function" and is_view(node) and is_move(node)


def _in_memory(node: Node, index: At, ranges: Ranges) -> Origin:
    while _is_window(node):
        node, index = origin(node, index, ranges)
    return node, index


def _undone(step: Node, changed: Node, view: Node) -> Node | None:
    """If `changed` is a new state of `view`: the tensor of which `step` is then the new state."""
    moves = [move for move in (move_of(view), move_of(step)) if move]
    if len(moves) == 2:
        return None if simplified(moves) else source(view)
    if step.target not in SCATTERS or step.args[1] is not changed:
        return None
    ranges = Ranges([step, view])

    def agrees(index: At) -> bool:
        return _in_memory(view, index, ranges) == _in_memory(source(step), window(step, index, ranges), ranges)

    try:
        return source(step) if all(found for _, found in pieces(whole(value(view).shape, "v"), agrees)) else None
    except Lost:
        return None


def write_at(node: Node) -> Write | None:
    if node.target in PUTS:
        given = arguments(node)
        if given["accumulate"] or not indexes_by_position(given["indices"]):
            return None
    elif node.target not in SCATTERS:
        return None
    written: Node = node.args[2 if node.target in PUTS else 1]  # type: ignore[assignment]
    tensors = [value(given) for given in node.all_input_nodes if hasattr(value(given), "device")]
    if any(hint(size) is None for tensor in tensors for size in tensor.shape):
        return None
    if value(node).dtype not in FLOATS or any(tensor.device != value(node).device for tensor in tensors):
        return None
    base, result, nodes = source(node), node, {node}
    while _is_window(base):
        following = users(result)
        outer = _undone(following[0], result, base) if len(following) == 1 else None
        if outer is None:
            return None
        base, result = outer, following[0]
        nodes.add(result)
    copied_back = any(user.target is aten.copy_.default and user.args[0] is base for user in base.users)
    return Write(node, written, base, result, frozenset(nodes)) if base.op == "placeholder" and copied_back else None
