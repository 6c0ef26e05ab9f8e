"""A returned copy of a part of a tensor is made as soon as all else is done with that tensor. Needed up to torch 2.16.

Inductor moves the copy to the graph's end. A cache of the last frames would keep every layer's input alive until then.
"""

from torch.fx import Graph, Node

from fuse_kernels.ops.restride import restride
from fuse_patterns.fx.nodes import is_noop, is_view, memory_of, numel, readers, source, users


def make_early(graph: Graph) -> None:
    """This runs after Inductor has reordered the graph, and before it makes writes in place."""
    for copy in graph.find_nodes(op="call_function", target=restride):
        way = [copy]
        while _only_selects(source(way[0])):
            way.insert(0, source(way[0]))
        whole = memory_of(source(way[0]))
        if whole.op == "call_function" and numel(copy) < numel(whole) and users(copy) == [graph.output_node()]:
            needed = {given for node in way for given in node.all_input_nodes}
            last = max({*needed, *readers(whole)} - {*way})
            if last < way[0]:
                for node in reversed(way):
                    last.append(node)


def _only_selects(node: Node) -> bool:
    return (is_view(node) or is_noop(node)) and len(node.users) == 1
