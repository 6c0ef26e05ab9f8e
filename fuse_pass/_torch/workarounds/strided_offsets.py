"""An `as_strided` with no offset starts where its argument does. Inductor takes 0. Needed up to torch 2.11."""

from torch.fx import Graph

from fuse_patterns.fx.nodes import aten, fake, memory_of


def state(graph: Graph) -> None:
    """Inductor counts an offset from the start of a buffer, which for an input need not be that of its storage."""
    for view in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if len(view.args) == 3 and not view.kwargs and memory_of(view).op == "call_function":
            offset = fake(view).storage_offset()
            if isinstance(offset, int) and offset:
                view.args += (offset,)
