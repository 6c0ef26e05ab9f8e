"""A read between two writes to one tensor does not see the second, even with no op of ours. Needed up to torch 2.11."""

from torch.fx import Graph, Node

from fuse_kernels._torch.write_order import ORDERED
from fuse_patterns.fx.nodes import readers

from .fresh_outputs import IN_PLACE_LATER


def order(graph: Graph) -> None:
    """This runs before Inductor makes writes in place."""
    for write in filter(_is_a_write, graph.nodes):
        later = list(readers(write))
        if len(later) > 1 and any(map(_is_a_write, later)):
            graph.owning_module.meta[ORDERED] = True


def _is_a_write(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in IN_PLACE_LATER
