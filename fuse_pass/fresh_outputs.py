"""Keeps a result of the graph out of the memory of an input that the graph writes to.

Inductor drops a copy such as `cache.clone()`, and afterwards makes the write in place. It then returns the input
itself, which the next write changes. Needed up to torch 2.16 at least.
"""

import operator

from torch.fx import Graph, Node

from fuse_kernels.sizes import surely
from fuse_patterns.nodes import aten, is_tensor, may_share_memory_with, memory_of, prims, source, value

from . import torch_internals as internals
from .editor import Editor

IN_PLACE_LATER = {
    aten.index_put,
    aten._unsafe_index_put,
    aten.slice_scatter,
    aten.select_scatter,
    aten.as_strided_scatter,
}


def keep_apart(editor: Editor) -> None:
    graph, output = editor.graph, editor.graph.output_node()
    states = _last_states(graph)
    written = {node for node in states if node.op == "placeholder"}
    for result in filter(is_tensor, output.all_input_nodes) if written else ():
        own = memory_of(result)
        if own not in states and not _changes_strides(own) and _oldest_state(result) in written:
            output.replace_input_with(result, editor.call(result.next, prims.clone.default, result))


def _changes_strides(node: Node) -> bool:
    """Inductor keeps such a copy, as one of a column."""
    if node.target is not aten.clone.default:
        return False
    strides = zip(value(node).shape, value(node).stride(), value(source(node)).stride(), strict=True)
    return any(surely(size > 1) and surely(new != old) for size, new, old in strides)


def _last_states(graph: Graph) -> set[Node]:
    """The inputs that are written, and their new values. A view of one of these is an alias in eager too."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {memory_of(node) for copy in copies for node in (copy, *copy.all_input_nodes)}


def _oldest_state(node: Node) -> Node:
    """The node in whose memory it lies if Inductor drops every copy and makes every write in place."""
    while True:
        node = may_share_memory_with(node)
        if getattr(node.target, "overloadpacket", None) in IN_PLACE_LATER:
            node = source(node)
        elif node.target is operator.getitem and (base := internals.written_base(node)):
            node = base
        else:
            return node
