"""A function runs in Python if a compiled graph would lose one of its waits. Needed up to torch 2.16.

Under torch 2.11 Dynamo captures a wait for a stream and AOTAutograd drops it, so a block may read weights that are
still being copied. Later releases keep it, but move each write to an input to the end of the graph, behind the wait.
"""

import torch
from torch.fx import GraphModule, Node

from fuse_pass.dynamo_graph import calls, written_inputs

METHODS = ("synchronize", "wait_stream", "wait_event", "record_event")
HOST_WAITS = ("streams.synchronize_stream", "streams.synchronize_event", "streams.synchronize_device")


def note_on_lost_wait(module: GraphModule) -> str | None:
    """Return the report's line on the first such call in Dynamo's graph."""
    for node, name in calls(module):
        if _is_dropped(node) or (str(node.target) in HOST_WAITS and written_inputs(module)):
            return f"a function runs in Python, since its call of {name} would not hold in a compiled graph"
    return None


def _is_dropped(node: Node) -> bool:
    if node.op == "call_method" and node.target in METHODS:
        return isinstance(node.all_input_nodes[0].meta.get("example_value"), torch.Stream | torch.Event)
    return node.target is torch.accelerator.synchronize
