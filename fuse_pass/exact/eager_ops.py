"""Exact mode outside the sites: Inductor keeps the plain arithmetic, and eager's own operators run all the rest."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from fuse_kernels.sizes import dimension_order, is_dense, starts_at_a_vector
from fuse_pass import dynamo_graph
from fuse_pass._torch import eager_calls, tensor_meta
from fuse_pass._torch.hooks import ChainedPass
from fuse_pass._torch.settings import POST_GRAD_HOOK
from fuse_patterns.fx.nodes import aten, fake, is_cast, is_tensor, is_view, memory_of, source
from fuse_patterns.fx.plain_arithmetic import MOVING, is_plain

DROPOUTS: dict[Any, str] = {F.dropout: "training", torch.dropout: "train"}  # with the name of the switch
OTHER_STRIDES = "gives other strides than PyTorch traces it with, so a sum over its result may differ in the last bit"
SETTINGS = {
    "emulate_precision_casts": True,  # which also forbids FMAs
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "fallback_random": True,
    # These would rewrite library calls, give them other strides, or fold floats in another precision.
    "pattern_matcher": False,
    "freezing": False,
    "layout_optimization": False,
    "shape_padding": False,
    "comprehensive_padding": False,
    "joint_graph_constant_folding": False,
    "constant_and_index_propagation": False,
}
# Inductor's decompositions of these only move values, or keep each rounding. Every other op stays whole.
DECOMPOSED = {
    *("_to_copy", "_unsafe_view", "_reshape_alias", "t", "transpose", "detach", "lift", "unsafe_split", "narrow_copy"),
    *("unsafe_split_with_sizes", "cat", "stack", "flip", "roll", "index_select", "index_copy", "_unsafe_index_put"),
    *("empty_like", "full", "full_like", "fill", "zero", "zeros", "zeros_like", "ones", "ones_like", "new_empty"),
    *("new_full", "new_ones", "new_zeros", "masked_fill", "where", "clamp", "rsub", "tril", "triu", "any", "all"),
    *("alias_copy", "expand_copy", "permute_copy", "squeeze_copy", "unsqueeze_copy", "view_copy", "t_copy"),
    *("transpose_copy", "unbind_copy", "split_with_sizes_copy", "floor_divide", "sym_constrain_range_for_size"),
}


def skip_idle_dropouts(module: GraphModule) -> None:
    """Remove them from Dynamo's graph.

    Eager returns the tensor itself, and tracing a copy, which may have other strides.
    """
    for node, _ in list(dynamo_graph.calls(module)):
        if node.target not in DROPOUTS or not node.args:
            continue
        if dynamo_graph.argument(node, 1, "p") == 0 or dynamo_graph.argument(node, 2, DROPOUTS[node.target]) is False:
            node.replace_all_uses_with(source(node))
            node.graph.erase_node(node)
            node.graph.owning_module.recompile()


def keep_addresses(graph: Graph) -> None:
    """Keep Inductor's passes from dropping the copy that makes a tensor start at a whole vector."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        if _starts_between_vectors(source(node)):
            node.target = aten._to_copy.default


def _starts_between_vectors(node: Node) -> bool:
    """ATen then sums in another order."""
    return is_tensor(node) and not starts_at_a_vector(fake(node))


class HandToEager(ChainedPass):
    """This pass follows Inductor's own, and the user's."""

    hook = POST_GRAD_HOOK

    def key(self) -> str:
        return "exact"

    def __call__(self, graph: Graph) -> None:
        self.call_theirs(graph)
        _hand_to_eager(graph)


def _hand_to_eager(graph: Graph) -> None:
    calls = [node for node in graph.nodes if getattr(node.target, "namespace", None) in ("aten", "prims")]
    calls = [node for node in calls if not node.target._schema.is_mutable]
    chosen = {node for node in calls if not (eager_calls.has_lowering(node.target) and _inductor_keeps_bits(node))}
    read_from_within = [given for node in chosen for given in node.all_input_nodes if _starts_between_vectors(given)]
    chosen |= {memory_of(given) for given in read_from_within}.intersection(calls)  # Inductor would compute the part
    wrappers = {node: _wrapper(node) for node in chosen}  # while each node still has its operator
    for node in graph.nodes:
        eager_calls.keep_rounding(node)
    for node in calls:
        if node in chosen:
            eager_calls.call_as_in_eager(node, wrappers[node])
        elif node.target is aten.neg.default and fake(node).is_floating_point():  # Triton's 0 - x is never -0
            node.target, node.args = aten.mul.Tensor, (node.args[0], -1)


def _inductor_keeps_bits(node: Node) -> bool:
    if node.target is aten.view_as_complex.default:  # Inductor makes it contiguous, and has no kernel to undo that.
        return _is_row_major(fake(source(node)))
    tensors = tensor_meta.tensors_in(list(map(fake, (node, *node.all_input_nodes))))
    inexact = {tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()}
    if not inexact or is_view(node):
        return True
    if is_cast(node) and not (fake(node).is_floating_point() and fake(node).itemsize > 1):
        return False  # beyond the range of fp8 or of an integer, conversions differ
    rounds = node.target.overloadpacket not in MOVING or len(inexact) > 1  # type: ignore[union-attr]
    return is_plain(node) and (tensors[0].is_cuda or not rounds)  # its C++ drops roundings, whatever the settings


def _wrapper(node: Node) -> str | None:
    """Return the source of a wrapper for an operator whose real results may not have the strides of its fake ones."""
    given, results = (tensor_meta.tensors_in(values) for values in (list(map(fake, node.all_input_nodes)), fake(node)))
    if is_view(node) or eager_calls.is_called_by_inductor(node.target) or all(map(_is_row_major, given)):
        return None
    orders = [order if is_dense(x, order := dimension_order(x)) else None for x in results]
    return f"__import__('fuse_pass').exact.eager_ops.in_orders({orders})"


def _is_row_major(tensor: torch.Tensor) -> bool:
    return is_dense(tensor, range(tensor.ndim))


def in_orders(orders: list[list[int] | None]) -> Callable[..., Any]:
    """Generated code calls this. It gives an operator's results the orders of dimensions that were traced."""

    def call(operator: Any, *args: Any, **kwargs: Any) -> Any:
        def in_order(result: Any) -> Any:
            order = next(wanted, None) if isinstance(result, torch.Tensor) else None
            if order is None or result.ndim != len(order) or result.permute(order).is_contiguous():
                return result
            warnings.warn(f"fuse_pass.exact: {operator} {OTHER_STRIDES}", stacklevel=1)
            return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)

        results, wanted = operator(*args, **kwargs), iter(orders)
        return tuple(map(in_order, results)) if isinstance(results, list | tuple) else in_order(results)

    return lambda operator: functools.partial(call, operator)
