"""A result of the graph is kept out of the memory of another result, and of an input that the graph writes to.

Inductor drops a copy such as `cache.clone()` or `cache ** 1`, and afterwards makes the write in place. It then returns
the input itself, which the next write changes, or one buffer for two results. Needed up to torch 2.16.
"""

import operator

from torch.fx import Graph, Node

from fuse_pass._torch import fx_graph, tensor_meta
from fuse_patterns.fx.nodes import aten, fake, is_tensor, memory_of, source

FRESH = "fuse_pass_fresh"
IN_PLACE_LATER = {
    aten.index_put,
    aten._unsafe_index_put,
    aten.slice_scatter,
    aten.select_scatter,
    aten.as_strided_scatter,
}


def mark(graph: Graph) -> None:
    """Note the place and the memory of each result that is new in eager. This runs before Inductor's passes."""
    output = graph.output_node()
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    states = {memory_of(node) for copy in copies for node in (copy, *copy.all_input_nodes)}
    states.update(graph.find_nodes(op="placeholder"))
    output.meta[FRESH] = {
        place: memory_of(node).name
        for place, node in enumerate(tensor_meta.tree_leaves(output.args))
        if isinstance(node, Node) and is_tensor(node) and memory_of(node) not in states
    }


def keep_apart(graph: Graph) -> None:
    """Copy each marked result that would lie in other memory. This runs before Inductor makes writes in place."""
    output = graph.output_node()
    written = {source(copy) for copy in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    owners: dict[Node, str] = {}
    for place, memory in output.meta.get(FRESH, {}).items():
        results = list(output.args[0])  # type: ignore[arg-type]
        result = results[place]
        if _oldest_state(result) in written or owners.setdefault(memory_of(result), memory) != memory:
            with graph.inserting_after(result), fx_graph.faking(fake(result)):
                results[place] = graph.call_function(aten.clone.default, (result,))
                results[place].meta["val"] = fake(result).clone()
            output.update_arg(0, tuple(results))


def _oldest_state(node: Node) -> Node:
    """Return the node in whose memory it lies if Inductor makes every write in place."""
    while True:
        node = memory_of(node)
        if getattr(node.target, "overloadpacket", None) in IN_PLACE_LATER:
            node = source(node)
        elif node.target is operator.getitem and (base := fx_graph.written_base(node)):
            node = base
        else:
            return node
