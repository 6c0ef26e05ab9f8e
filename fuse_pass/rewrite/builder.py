"""Small edits to a graph that keep each node's fake value and its place in a valid order."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Graph, Node

from fuse_kernels.op import Op
from fuse_kernels.ops.restride import restride
from fuse_kernels.sizes import dimension_order, is_dense_in_any_order, spans
from fuse_pass._torch import fx_graph, settings
from fuse_patterns.attention.found import MASK_NAMES
from fuse_patterns.fx.nodes import arguments, aten, dependents, escapes, fake, is_tensor, is_view, prims
from fuse_patterns.fx.views import View

Helper = TypeVar("Helper")
INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "seq_nr", "partitioner_tag", "custom", "from_node")


def after_views(tensor: torch.Tensor, views: Iterable[View]) -> torch.Tensor:
    with fx_graph.faking(tensor):
        for view in views:
            tensor = getattr(tensor, view.kind)(view.argument)
    return tensor


def _has_effect(node: Node) -> bool:
    """FX takes each attention for a draw of random numbers, with or without dropout."""
    return node.is_impure() and not (node.target in MASK_NAMES and arguments(node)["dropout_p"] == 0)


class GraphBuilder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.stale: set[Node] = set()  # nodes with a new argument, whose strides may have changed
        self.erased: set[Node] = set()
        self.made: list[Node] = []
        self._shared: dict[Any, Any] = {}
        # The memory that others can see, with the order that it has in eager.
        self.visible = {
            node: dimension_order(fake(node))
            for node in graph.nodes
            if node.op == "call_function" and is_tensor(node) and not is_view(node) and escapes(node)
            if is_dense_in_any_order(fake(node))
        }

    def shared(self, kind: Callable[..., Helper], *args: Any) -> Helper:
        """Return `kind(self, *args)`, which is made once for all sites of the graph."""
        if (kind, args) not in self._shared:
            self._shared[kind, args] = kind(self, *args)
        return self._shared[kind, args]

    def inline(self, before: Node, traced: Graph, inputs: Sequence[Node]) -> Any:
        """Copy a traced graph in, and return its results."""
        meta = {key: before.meta[key] for key in INHERITED if key in before.meta}
        results, made = fx_graph.inline(traced, inputs, before, meta)
        self.made += made
        return results

    def call(self, before: Node, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args, kwargs)
        node.meta = {key: before.meta[key] for key in INHERITED if key in before.meta}
        node.meta["val"] = fx_graph.evaluate(node)
        self.made.append(node)
        return node

    def call_op(self, before: Node, op: Op) -> list[Node]:
        """`op` holds nodes in place of tensors. Arguments at their defaults are left out, for readable graphs."""
        args, kwargs = [], {}
        for field in dataclasses.fields(op):
            given = getattr(op, field.name)
            if field.default is field.default_factory:  # both missing
                args.append(given)
            elif given != (field.default_factory() if callable(field.default_factory) else field.default):
                kwargs[field.name] = given
        node = self.call(before, op.overload, *args, **kwargs)
        return [self.call(before, operator.getitem, node, index) for index in range(len(fake(node)))]

    def call_in_place(self, before: Node, op: Op) -> list[Node]:
        """Return the new states of the tensors that `op` writes to.

        The graph stays functional; Inductor drops the copies.
        """
        fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
        (name,) = op.mutates
        targets = fields.pop(name)
        node = self.call(before, fx_graph.functionalised, op.overload, **fields, **fx_graph.mutated(name, targets))
        return [self.call(before, operator.getitem, node, 1 + index) for index in range(len(targets))]

    def on_device(self, before: Node, scalar: Node, device: torch.device) -> Node:
        """Move a 0-d CPU tensor, as a Python number becomes, to the device. A CUDA graph must not capture its value."""
        if settings.moves_scalars_to_the_gpu():  # Inductor joins this to its own transfer, in front of the graph
            return self.call(before, prims.device_put.default, scalar, device)
        zero = self.call(before, aten.full.default, [], 0.0, dtype=torch.float32, device=device)
        return self.call(before, aten.add.Tensor, zero, scalar)

    def restride(self, before: Node, node: Node, order: list[int]) -> Node:
        """One copy serves all who ask for that order, as the layers that share a table do."""
        made = (user for user in node.users if user.target is restride and user.args[1] == order and user < before)
        return next(made, None) or self.call(before, restride, node, order)

    def moved(self, before: Node, node: Node, views: Iterable[View]) -> Node:
        for view in views:
            sizes = [self.size(before, size) for size in view.argument]
            node = self.call(before, getattr(aten, view.kind).default, node, sizes)
        return node

    def size(self, before: Node, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        last = before.prev
        with self.graph.inserting_before(before):
            node = fx_graph.size_node(self.graph, size)
        while (last := last.next) is not before:
            last.meta["val"] = fx_graph.evaluate(last)
        return node

    def replace(self, old: Node, new: Node) -> None:
        """Users of `old` that stand in front of `new` move behind it."""
        assert fake(old).dtype == fake(new).dtype and spans(fake(old).shape, fake(new).shape), (old, new)
        early = dependents([old], new, limit=len(self.graph.nodes)) or set()
        for node in sorted(early, reverse=True):
            new.append(node)
        self.stale.update(old.replace_all_uses_with(new))
        if old in self.visible:
            self.visible[new] = self.visible.pop(old)
        self.erase_unused(old)

    def set_argument(self, node: Node, index: int, argument: Node | None) -> None:
        old = node.args[index]
        node.update_arg(index, argument)
        self.stale.add(node)
        if isinstance(old, Node):
            self.erase_unused(old)

    def erase_unused(self, node: Node) -> None:
        """Erase the node if nothing uses it, and then whatever only it used."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node not in self.erased and node.op == "call_function" and not node.users and not _has_effect(node):
                pending += node.all_input_nodes
                self.graph.erase_node(node)
                self.erased.add(node)
