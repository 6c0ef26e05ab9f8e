"""A site whose replacement is written as a PyTorch function, which is traced."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from torch.fx import Graph, Node

from fuse_kernels import hardware
from fuse_kernels.sizes import is_dense_in_any_order, same, same_shape
from fuse_pass._torch import fx_graph, tensor_meta
from fuse_pass.cost.barriers import Kernel
from fuse_pass.cost.model import Cost, Estimate, element_bytes
from fuse_pass.fusion import Site
from fuse_patterns.fx.nodes import (
    can_wait,
    depends_on_data,
    escapes,
    fake,
    is_generated,
    is_tensor,
    is_view,
    memory_of,
    numel,
)
from fuse_patterns.region.grow import cone

from .builder import GraphBuilder


class Match(Site):
    """`replacement(*inputs)` computes the `outputs`, as one tensor or a sequence, and writes to none of its arguments.

    The inputs are nodes or constants. `saving` is what Inductor spends on the site beyond what the replacement does.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Node],
        replacement: Callable[..., Any],
        saving: Cost = Cost(),
        description: str = "",
    ) -> None:
        if not (isinstance(outputs, Sequence) and outputs and all(map(is_tensor, outputs))):
            raise TypeError(f"the outputs of a Match must be a list of nodes that are tensors, not {outputs!r}")
        if not isinstance(saving, Cost):
            raise TypeError(f"the saving of a Match must be a Cost, not {saving!r}")
        self.arguments, self.outputs, self.replacement = tuple(inputs), tuple(outputs), replacement
        self.saving, self.description = saving, description
        self.inputs = {leaf for leaf in tensor_meta.tree_leaves(self.arguments) if isinstance(leaf, Node)}
        self.nodes = cone(self.outputs, stop=self.inputs, takes=_is_pure_call, limit=len(outputs[0].graph.nodes))

    @cached_property
    def traced(self) -> tuple[Graph, list[Node]]:
        graph, inputs = fx_graph.traced_call(lambda *args: _listed(self.replacement(*args)), self.arguments, {})
        if any(node.op == "get_attr" for node in graph.nodes):
            raise ValueError("the replacement holds a tensor of its own; pass that among the inputs")
        if effect := next(filter(fx_graph.has_side_effect, graph.nodes), None):
            raise ValueError(
                f"the replacement has a side effect in {effect.target}; use a custom op that mutates nothing"
            )
        graph.eliminate_dead_code()
        results = list(graph.output_node().args[0])  # type: ignore[arg-type]
        if len(results) != len(self.outputs) or not all(map(_is_like, results, self.outputs)):
            got, want = ([_type(node) for node in nodes] for nodes in (results, self.outputs))
            raise ValueError(f"the replacement gives {got}, where the outputs are {want}")
        return graph, inputs

    def estimate(self) -> Estimate | str:
        if any(map(depends_on_data, self.nodes)):
            return "its size depends on the data"
        if not can_wait(self.outputs, self.inputs, max(self.outputs), gone=self.nodes):
            return "one of its results is needed before one of its operands is known"
        if self._changes_aliasing():
            return "the rewrite would change which tensors share memory"
        largest = max(self.outputs, key=numel)
        tensors, itemsize = list(filter(is_tensor, self.inputs)), element_bytes(fake(largest).itemsize)
        kernel = Kernel(frozenset(self.nodes), tensors, self.outputs, self.outputs, numel(largest), itemsize)
        calls = [node for node in self.traced[0].nodes if node.op == "call_function" and is_tensor(node)]
        opaque = not all(is_generated(node) or is_view(node) for node in calls)
        before, after = kernel.barriers() if opaque else (Cost(), Cost())
        needed = {given for node in self.nodes for given in node.all_input_nodes if is_tensor(given)} - {*self.nodes}
        shared = any(memory_of(node) not in self.inputs and is_generated(node) for node in needed - self.inputs)
        drawback = "a value inside it has another user, so the work would be done twice" if shared else None
        floor = 2 * numel(largest) * itemsize
        return Estimate(floor, self.saving, before, after, drawback, hardware.unsupported(fake(largest).device))

    def _changes_aliasing(self) -> bool:
        """No result may lie in an input's memory. One that others can see must have a dense memory of its own."""
        results: Any = self.traced[0].output_node().args[0]
        olds, news = (list(map(memory_of, nodes)) for nodes in (self.outputs, results))
        return any(new.op == "placeholder" for new in news) or any(
            old not in self.nodes or olds.count(old) > 1 or news.count(new) > 1 or not all(map(_fills_memory, pair))
            for *pair, old, new in zip(self.outputs, results, olds, news, strict=True)
            if escapes(pair[0])
        )

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        return list(zip(self.outputs, builder.inline(max(self.outputs), *self.traced), strict=True))


def _is_pure_call(node: Node) -> bool:
    return node.op == "call_function" and not node.is_impure()


def _fills_memory(node: Node) -> bool:
    tensor, whole = fake(node), fake(memory_of(node))
    return is_dense_in_any_order(tensor) and same(tensor.storage_offset(), 0) and same(tensor.numel(), whole.numel())


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _is_like(new: Any, old: Node) -> bool:
    alike = is_tensor(new) and (fake(new).dtype, fake(new).device) == (fake(old).dtype, fake(old).device)
    return alike and same_shape(fake(new).shape, fake(old).shape)


def _type(node: Any) -> str:
    return f"{fake(node).dtype}{list(fake(node).shape)} on {fake(node).device}" if is_tensor(node) else repr(node)
