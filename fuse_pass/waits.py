"""Waits for a stream, an event or the device. Under torch 2.11 Dynamo captures them and AOTAutograd drops them.

Inductor runs such a graph on one stream, so it is enough to wait around it: in front for the work of others, and
behind for the graph's own. Later releases keep a wait, but may move a write to an input behind it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .captured import calls, tensors_of

METHODS = ("synchronize", "wait_stream", "wait_event", "record_event")
RECORD = "streams.record_event"  # kept, but a wait in front of the graph needs it first
KEPT = ("streams.synchronize_stream", "streams.synchronize_event", "streams.synchronize_device")


class Waits:
    """Those of Dynamo's graph. A copy to the host in front of one is made blocking, as the graph may read it."""

    def __init__(self, module: GraphModule) -> None:
        dropped: list[Node] = []
        late: list[Node] = []  # those behind some of the graph's work
        work: list[Node] = []
        for node, _ in calls(module):
            if _is_dropped(node):
                dropped += [*(earlier for earlier in work if str(earlier.target) == RECORD), node]
                for earlier in work:
                    _block_copy_to_host(earlier)
                late += [node] * bool(work)
            elif str(node.target) in KEPT:
                late += [node] * bool(work)
            elif str(node.target) == RECORD or tensors_of([node, *node.all_input_nodes]):
                work.append(node)
        self.ends = (_alone(dropped, module), _alone(late, module)) if dropped or late else None

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        if not self.ends:
            return compiled
        before, after = self.ends

        def run(*args: Any) -> Any:
            before(*args)
            results = compiled(*args)
            after(*args)
            return results

        return run


def _is_dropped(node: Node) -> bool:
    if node.op == "call_method" and node.target in METHODS:
        return isinstance(node.all_input_nodes[0].meta.get("example_value"), torch.Stream | torch.Event)
    return node.target is torch.accelerator.synchronize


def _block_copy_to_host(node: Node) -> None:
    if node.target in ("to", "copy_") and all(result.is_cpu for result in tensors_of([node])):
        if "non_blocking" in node.kwargs:
            node.update_kwarg("non_blocking", False)
        for place in [place for place, given in enumerate(node.args) if isinstance(given, bool)][:1]:
            node.update_arg(place, False)
        node.graph.owning_module.recompile()


def _alone(waits: list[Node], module: GraphModule) -> Callable[..., None]:
    """A function of the graph's inputs that makes only those calls, and those that fetch their streams and events."""
    graph, copies = Graph(), dict[Node, Node]()

    def copy(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
            if type(stream := node.meta.get("example_value")) is torch.Stream and stream.device.type == "cuda":
                copies[node] = graph.call_function(_as_cuda, (copies[node],))
        return copies[node]

    for node in (*module.graph.find_nodes(op="placeholder"), *waits):
        copy(node)
    graph.output(None)
    return GraphModule(torch.nn.Module(), graph).forward


def _as_cuda(stream: torch.Stream) -> torch.cuda.Stream:
    """Dynamo makes the current stream a plain `torch.Stream`, which does not wait for a `torch.cuda.Event`."""
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
