"""Exact mode outside the sites: Inductor keeps the plain arithmetic, and eager's own operators run all the rest."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from fuse_patterns.nodes import aten, is_view, value
from fuse_patterns.plain_arithmetic import MOVING, is_plain

from . import torch_internals as internals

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
# Tracing replaces these with other algorithms before any backend has a say.
RETRACED = ("batch_norm", "instance_norm", "lstm", "gru", "rnn_relu", "rnn_tanh", "stft", "istft", "flex_attention")
RESAMPLED = ("linear", "bilinear", "bicubic", "trilinear")


def untraceable(module: GraphModule) -> str | None:
    """A call in Dynamo's graph whose bits only eager itself has."""
    for node in (node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes):
        name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
        if name in RETRACED or name.startswith(tuple(f"upsample_{mode}" for mode in RESAMPLED)):
            return name
        if node.target is F.interpolate and _argument(node, 3, "mode") in RESAMPLED:
            return f"{_argument(node, 3, 'mode')} interpolation"
    return None


def _argument(node: Node, place: int, name: str) -> Any:
    return node.args[place] if len(node.args) > place else node.kwargs.get(name)


def hand_to_eager(graph: Graph) -> None:
    """After Inductor's own passes."""
    for node in graph.nodes:
        internals.keep_rounding(node)
        if getattr(node.target, "namespace", None) not in ("aten", "prims") or node.target._schema.is_mutable:
            continue
        if not (internals.has_lowering(node.target) and _inductor_keeps_bits(node)):
            internals.call_as_in_eager(node)
        elif node.target is aten.neg.default and value(node).is_floating_point():  # Triton's 0 - x is never -0
            node.target, node.args = aten.mul.Tensor, (node.args[0], -1)


def _inductor_keeps_bits(node: Node) -> bool:
    tensors = list(filter(torch.is_tensor, internals.tree_leaves(list(map(value, (node, *node.all_input_nodes))))))
    inexact = {tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()}
    if not inexact or is_view(node):
        return True
    rounds = node.target.overloadpacket not in MOVING or len(inexact) > 1  # type: ignore[union-attr]
    return is_plain(node) and (tensors[0].is_cuda or not rounds)  # its C++ drops roundings, whatever the settings
