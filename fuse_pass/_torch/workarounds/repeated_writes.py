"""A read between two writes to one tensor does not see the second, even with no op of ours. Needed up to torch 2.11."""

from torch.fx import Graph

from fuse_kernels._torch.write_order import ORDERED
from fuse_patterns.fx.nodes import readers

from .fresh_outputs import is_a_write


def order(graph: Graph) -> None:
    """This runs before Inductor makes writes in place."""
    for write in filter(is_a_write, graph.nodes):
        later = list(readers(write))
        if len(later) > 1 and any(map(is_a_write, later)):
            graph.owning_module.meta[ORDERED] = True
