"""What the backend needs to know of Dynamo's graph before it compiles it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fuse_kernels import hardware

from ._torch import tensor_meta


def calls(module: GraphModule) -> Iterator[tuple[Node, str]]:
    """Yield each call with its name, those of subgraphs included."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            if node.op in ("call_function", "call_method"):
                yield node, str(getattr(node.target, "__name__", node.target))


def argument(call: Node, place: int, name: str) -> Any:
    """Return an argument by its place or its name, or None if it is left out."""
    return call.args[place] if len(call.args) > place else call.kwargs.get(name)


def tensors_of(nodes: Iterable[Node]) -> list[torch.Tensor]:
    return tensor_meta.tensors_in([node.meta.get("example_value", node.meta.get("val")) for node in nodes])


def wants_gradients(module: GraphModule) -> bool:
    """Return whether a result, or an input that is changed in place, needs a gradient."""
    results = tensors_of(node for node in module.graph.output_node().all_input_nodes if node.op != "placeholder")
    changed = tensors_of(module.graph.find_nodes(op="placeholder")) if torch.is_grad_enabled() else []
    return any(tensor.grad_fn is not None for tensor in results + changed)


def written_inputs(module: GraphModule) -> list[Node]:
    """Return the inputs that the graph may change in place.

    A write through `.data` leaves no trace, so then all count.
    """
    unseen = any(name == "_get_data_attr" for _, name in calls(module))
    inputs = module.graph.find_nodes(op="placeholder")
    return [node for node in inputs if unseen or any(map(tensor_meta.was_written, tensors_of([node])))]


def has_supported_device(graph: Graph) -> bool:
    return not all(map(hardware.unsupported, {tensor.device for tensor in tensors_of(graph.nodes)}))
