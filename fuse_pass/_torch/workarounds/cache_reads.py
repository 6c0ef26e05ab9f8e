"""The reads of a cache are kept in front of our write to it. Needed up to torch 2.16.

Inductor moves each node next to its user. A read of the old contents can then end up behind the write, and the write
must go to a copy of the whole cache.
"""

from torch.fx import Graph, Node

from fuse_kernels.ops.rowwise import RowsInPlace
from fuse_pass._torch import fx_graph
from fuse_patterns.fx.nodes import ancestors, dependents, is_generated, is_view


def restore(graph: Graph) -> None:
    for write in graph.find_nodes(op="call_function", target=fx_graph.functionalised):
        if write.args[0] is RowsInPlace.overload and (late := _late_reads(write)):
            stuck = dependents([write], max(late).next, limit=len(graph.nodes)) or set()
            for node in sorted(_with_inputs(late - stuck, write)):
                write.prepend(node)


def _late_reads(write: Node) -> set[Node]:
    """Return the reads of the old cache that stand behind `write`, with the work that Inductor would fuse with them."""
    found: set[Node] = set()
    pending = list(fx_graph.mutated_by(write))
    while pending:
        for user in pending.pop().users:
            if user is not write and user not in found and not user.is_impure():
                found.add(user)
                pending += [user] * (is_view(user) or is_generated(user))
    return {node for node in found if node > write}


def _with_inputs(nodes: set[Node], write: Node) -> set[Node]:
    """Return the nodes and what they need from behind `write`, or none if one of these cannot move."""
    found = ancestors(nodes, lambda given: given > write)
    return set() if any(node.is_impure() for node in found) else found
