"""Fake values, symbolic sizes, functionalised calls and tracing, for edits to an ATen graph."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx

from fuse_patterns.fx.nodes import aten, fake

from . import imports
from .tensor_meta import tree_leaves
from .writes import written_arguments

with imports.optional():
    from torch._dispatch.python import enable_python_dispatcher
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2 as functionalised
    from torch._inductor.decomposition import select_decomp_table
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis


def backward_nodes(graph: Graph) -> set[Node]:
    """Return the nodes of a joint graph that the partitioner must be able to keep out of the forward pass."""
    found: set[Node] = set()
    for node in graph.nodes:
        tangent = node.op == "placeholder" and "tangents" in node.name
        if tangent or "backward" in node.meta.get("partitioner_tag", "") or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def differentiated_nodes(graph: Graph) -> set[Node]:
    """Return the nodes of a joint graph's forward pass that gradients flow through.

    Such a node depends on an input that requires a gradient, and its call is the first with the sequence number of a
    backward node: calls under `no_grad` repeat the last number. In a subgraph, with no backward pass, all nodes count.
    So do those under activation checkpointing, which the backward pass must be able to compute again.
    """
    backward = backward_nodes(graph)
    inputs = graph.find_nodes(op="placeholder")
    trained = {node for node in inputs if getattr(node.meta.get("tensor_meta"), "requires_grad", False)}
    if not (backward and trained):
        return set(graph.nodes)
    for node in graph.nodes:
        if not trained.isdisjoint(node.all_input_nodes):
            trained.add(node)
    numbers = {node.meta.get("seq_nr") for node in backward}
    first_calls = {node.meta.get("seq_nr"): call_of(node) for node in reversed(graph.nodes) if node not in backward}
    return {node for node in graph.nodes if "recompute" in node.meta} | {
        node
        for node in trained - backward
        if (number := node.meta.get("seq_nr")) is None or (number in numbers and first_calls[number] == call_of(node))
    }


def call_of(node: Node) -> tuple[str | None, ...]:
    """Return what the nodes share that were traced from one call of the model."""
    return tuple(getattr(each, "name", None) for each in node.meta.get("from_node", ()))


@contextlib.contextmanager
def faking(values: Any) -> Iterator[None]:
    """Run ops on these fake values, as the graph's own were run."""
    mode = torch._guards.detect_fake_mode(tree_leaves(values)) or contextlib.nullcontext()
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def evaluate(node: Node) -> Any:
    """Return the fake value of a call, from those of its arguments."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), fake)
    with faking((args, kwargs)):
        return node.target(*args, **kwargs)  # type: ignore[operator]


def can_view(x: torch.Tensor, shape: torch.Size) -> bool:
    """Return whether a reshape of this fake tensor needs no copy."""
    with faking(x):
        return x.reshape(shape).untyped_storage()._cdata == x.untyped_storage()._cdata


def mutated(name: str, targets: Sequence[Node]) -> dict[str, Any]:
    """Return the keywords that tell `functionalised` of an argument that lists whole tensors to write to."""
    places = {f"_{name}_{place}_base_index": place for place in range(len(targets))}
    return {f"_{name}_length": len(targets), **places, "_all_bases": list(targets)}


def mutated_by(node: Node) -> list[Node]:
    """Return the tensors that a call of `functionalised` writes to."""
    return list(node.kwargs["_all_bases"])  # type: ignore[arg-type]


def written_in_place(node: Node) -> list[Any]:
    """Return the arguments that a call may write to. A subgraph or a user's Triton kernel may write to any."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.all_input_nodes
    return written_arguments(node.target, node.args, node.kwargs)


def written_base(part: Node) -> Node | None:
    """Return the tensor of which this part of a call of `functionalised` is the new state, if it is one."""
    call: Any = part.args[0]
    if call.target is not functionalised:
        return None
    first = len(call.meta["val"]) - len(bases := mutated_by(call))  # the op's own results come first
    return dict(enumerate(bases, first)).get(part.args[1])  # type: ignore[arg-type]


def size_node(graph: Graph, size: torch.SymInt) -> Any:
    """Compute `size` from the graph's inputs, at the insertion point. The new nodes have no values yet."""
    tracer, symbols = torch.fx.proxy.GraphAppendingTracer(graph), {}
    for node in graph.find_nodes(op="placeholder"):
        given = node.meta.get("val")
        if isinstance(given, torch.SymInt):
            symbols[given.node.expr] = torch.fx.Proxy(node, tracer)
    for node in graph.find_nodes(op="placeholder"):
        for dim, known in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(known, torch.SymInt) and known.node.expr in size.node.expr.free_symbols - symbols.keys():
                symbols[known.node.expr] = torch.fx.Proxy(graph.call_function(aten.sym_size.int, (node, dim)), tracer)

    def whole(rounding: Any) -> Any:
        """A proxy has none of these, which a fractional scale factor brings in."""
        return staticmethod(lambda x, _: tracer.create_proxy("call_function", rounding, (x,), {}))

    roundings = {
        f"{rounding.__name__}_to_int": whole(rounding) for rounding in (math.trunc, math.floor, math.ceil, round)
    }
    result = sympy_interp(type("InGraph", (PythonReferenceAnalysis,), roundings), symbols, size.node.expr)
    return getattr(result, "node", result)


def traced_call(function: Any, args: Any, kwargs: Any, whole: Collection[Any] = ()) -> tuple[Graph, list[Node]]:
    """Trace a call with Inductor's decompositions, but for the ops that stay `whole`.

    Return its graph, and the nodes that its placeholders stand for.
    """
    inputs = list(dict.fromkeys(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Node)))

    def call(*values: Any) -> Any:
        own_args, own_kwargs = torch.fx.map_arg((args, kwargs), dict(zip(inputs, values, strict=True)).get)
        return function(*own_args, **own_kwargs)

    values = [given.meta["val"] for given in inputs]
    with faking(values):
        distinct = [v.detach() if isinstance(v, torch.Tensor) else v for v in values]
        table = select_decomp_table()
        table = {op: rule for op, rule in table.items() if op not in whole} if whole else table
        return make_fx(call, table)(*distinct).graph, inputs


def has_side_effect(node: Node) -> bool:
    """An operator with a subgraph or a Triton kernel counts too, though FX takes it for pure."""
    return node.op == "call_function" and (node.is_impure() or isinstance(node.target, torch._ops.HigherOrderOperator))


def inline(traced: Graph, inputs: Sequence[Node], before: Node, meta: dict[str, Any]) -> tuple[Any, list[Node]]:
    """Copy a traced graph in front of `before`. Return its results, and the new nodes, which inherit `meta`."""
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with before.graph.inserting_before(before):
        results = before.graph.graph_copy(traced, copies)
    made = list(copies.values())[len(inputs) :]
    for node in made:
        node.meta = meta | node.meta
    return results, made


@contextlib.contextmanager
def undone_on_error(graph: Graph) -> Iterator[None]:
    """After an exception, the graph has its old nodes back."""
    placeholders, output, backup = graph.find_nodes(op="placeholder"), graph.output_node(), Graph()
    copies: dict[Node, Node] = {}
    results = backup.graph_copy(graph, copies)
    try:
        yield
    except Exception:
        output.args = ()
        for node in [node for node in reversed(graph.nodes) if node.op not in ("placeholder", "output")]:
            for user in list(node.users):  # An edit may have been cut off with the nodes out of order.
                user.args, user.kwargs = (), {}
            graph.erase_node(node)
        restored = {copies[node]: node for node in placeholders}
        with graph.inserting_before(output):
            graph.graph_copy(backup, restored)
        output.args = (torch.fx.map_arg(results, restored.__getitem__),)
        raise
