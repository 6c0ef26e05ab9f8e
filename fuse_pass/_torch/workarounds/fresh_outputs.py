"""A result of the graph is kept out of the memory of another result, and of an input.

Inductor drops a copy such as `cache.clone()` or `cache ** 1`, and afterwards makes the write in place. It then returns
the input itself, which the next write changes, or one buffer for two results. Needed up to torch 2.16.
"""

import operator

from torch.fx import Graph, Node

from fuse_kernels.sizes import is_dense_in_any_order, same
from fuse_pass._torch import fx_graph, tensor_meta
from fuse_patterns.fx.nodes import aten, fake, is_tensor, is_view, memory_of, source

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
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    states = {memory_of(node) for copy in copies for node in (copy, *copy.all_input_nodes)}
    states.update(graph.find_nodes(op="placeholder"))
    results = enumerate(tensor_meta.tree_leaves(graph.output_node().args))
    fresh = {place: node for place, node in results if is_tensor(node) and memory_of(node) not in states}
    mark_places(graph, {place: memory_of(node).name for place, node in fresh.items()})


def mark_places(graph: Graph, memories: dict[int, str]) -> None:
    """Results whose memories have different names are kept apart, by a copy of the one that is listed later."""
    graph.output_node().meta[FRESH] = memories
    graph.owning_module.meta[FRESH] = memories  # Inductor's cache key holds this, and no node's notes.


def keep_apart(graph: Graph) -> None:
    """Copy each marked result that would lie in other memory. This runs before Inductor makes writes in place."""
    output = graph.output_node()
    if not output.meta.get(FRESH):
        return
    written = {source(copy) for copy in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    results: list[Node] = tensor_meta.tree_leaves(output.args)
    sharing: dict[str, list[int]] = {}
    for place, memory in output.meta[FRESH].items():
        sharing.setdefault(memory, []).append(place)
    owners: dict[Node, str] = {}
    for memory, places in sharing.items():
        first = results[places[0]]
        in_an_input = memory_of(first).op == "placeholder" or oldest_state(first) in written
        if in_an_input or owners.setdefault(memory_of(first), memory) != memory:
            views = [results[place] for place in places]
            ready = max([*views, *graph.find_nodes(op="placeholder")])
            with graph.inserting_before(ready.next):  # Any later, and the input might have been written again.
                for place, view in zip(places, _views_of_a_copy(views), strict=True):
                    results[place] = view
            output.update_arg(0, results[0] if isinstance(output.args[0], Node) else tuple(results))


def _views_of_a_copy(views: list[Node]) -> list[Node]:
    """Copy the least tensor that they all view, and take the same views of the copy."""
    ways = list(map(_way_to_memory, views))
    common = sorted(filter(is_tensor, set.intersection(*ways)))
    if not common:  # Inductor has put them in different buffers already.
        return views
    whole = next(filter(_fills_its_start, reversed(common)), common[0])
    graph = whole.graph
    copies = {whole: graph.call_function(aten.clone.default, (whole,))}
    for node in sorted(node for node in set.union(*ways) if node > whole):
        copies[node] = graph.node_copy(node, lambda given: copies.get(given, given))
    for node in copies.values():
        node.meta["val"] = fx_graph.evaluate(node)
    return [copies[view] for view in views]


def _way_to_memory(node: Node) -> set[Node]:
    return {node} | (_way_to_memory(source(node)) if is_view(node) else set())


def _fills_its_start(node: Node) -> bool:
    return is_dense_in_any_order(fake(node)) and same(fake(node).storage_offset(), 0)


def is_a_write(node: Node) -> bool:
    """Return whether Inductor may later make it in place, in its first argument."""
    return getattr(node.target, "overloadpacket", None) in IN_PLACE_LATER


def oldest_state(node: Node) -> Node:
    """Return the node in whose memory it lies if Inductor makes every write in place."""
    while True:
        node = memory_of(node)
        if is_a_write(node):
            node = source(node)
        elif node.target is operator.getitem and (base := fx_graph.written_base(node)):
            node = base
        else:
            return node
