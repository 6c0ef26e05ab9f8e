"""Where a `restride` must have memory of its own.

Every pass takes it for a copy, but its lowering hands the input on if the strides fit. These questions are asked of the
graph that is being lowered, whose writes are in place already.
"""

from torch.fx import Node

from fuse_kernels.ops.restride import restride
from fuse_pass._torch import fx_graph
from fuse_patterns.fx.nodes import is_view, source, users


def would_show(copy: Node) -> bool:
    """Return whether a result could differ if `copy` lay in the memory of its input."""
    owner = copy
    while _passes_memory_on(owner):
        owner = source(owner)
    ours = _in_memory_of(copy)
    theirs = _in_memory_of(owner) - ours
    end = copy.graph.output_node()
    our_last = _last_use(ours)
    their_last = _last_use(theirs) if owner.op == "call_function" else end  # An input or a constant outlives the graph.
    if our_last is end and their_last is end:
        return True
    return _is_written(theirs, copy, our_last) or _is_written(ours, copy, their_last)


def _passes_memory_on(node: Node) -> bool:
    if node.op != "call_function" or not (node.args and isinstance(node.args[0], Node)):
        return False
    return node.target is restride or is_view(node) or source(node) in fx_graph.written_in_place(node)


def _in_memory_of(owner: Node) -> set[Node]:
    found, pending = {owner}, [owner]
    while pending:
        node = pending.pop()
        sharing = [user for user in node.users if _passes_memory_on(user) and source(user) is node]
        found.update(sharing)
        pending += sharing
    return found


def _last_use(nodes: set[Node]) -> Node:
    return max(use for node in nodes for use in (node, *users(node)))


def _is_written(nodes: set[Node], after: Node, before: Node) -> bool:
    between = (user for node in nodes for user in node.users if after < user < before)
    return any(not nodes.isdisjoint(fx_graph.written_in_place(user)) for user in between)
