"""All attention layers read one bias, where each had made the same one.

Each layer of a model turns the same boolean mask into the same bias. Inductor writes several of those in one kernel,
the more the fewer kernels lie between them, so with our ops in the graph it would hold more of them at once.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels._torch.write_order import called_ops
from fuse_kernels.ops.rowwise import Rows, RowsInPlace
from fuse_kernels.sizes import size_key
from fuse_pass.cost.model import Cost, Estimate
from fuse_pass.fusion import Context, Fusion, Site
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.fx.nodes import arguments, aten, fake, is_fusible, is_tensor, is_view, numel, users

LONGEST = 8  # nodes from the mask to the attention
CONSTANTS = (aten.scalar_tensor.default, aten.full.default)


def match(node: Node, context: Context) -> Site | None:
    """Match the second of two attentions whose biases are computed alike, in a graph with a row op:

    attention(q0, k0, v0, where(mask, 0, -inf))
    attention(q1, k1, v1, where(mask, 0, -inf))
    """
    bias: Any = arguments(node).get("attn_bias") if _is_attention(node) else None
    if context.training or not is_tensor(bias) or not all(map(_is_attention, users(bias))):
        return None
    if Rows not in context.memo:
        context.memo[Rows] = any(op in (Rows.overload, RowsInPlace.overload) for op in called_ops(node.graph))
    earlier = context.memo.setdefault(_recipe(bias, LONGEST), bias)
    return _RepeatedBias(bias, earlier) if context.memo[Rows] and earlier is not bias else None


def _is_attention(node: Node) -> bool:
    return str(node.target).startswith("aten._scaled_dot_product")


class _RepeatedBias(Site):
    exact = True

    def __init__(self, bias: Node, earlier: Node) -> None:
        self.bias, self.earlier, self.nodes = bias, earlier, [bias]

    def estimate(self) -> Estimate:
        size = numel(self.bias) * fake(self.bias).itemsize
        return Estimate(size, saving=Cost(size))

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        return [(self.bias, self.earlier)]


def _recipe(given: Any, depth: int) -> Hashable:
    """Return a key that two nodes share only if they have the same values and strides."""
    if isinstance(given, list | tuple):
        return tuple(_recipe(item, depth) for item in given)
    if not isinstance(given, Node):
        return repr(given)
    if isinstance(fake(given), torch.SymInt):
        return size_key(fake(given))
    repeatable = is_fusible(given) or is_view(given) or given.target in CONSTANTS
    if not (depth and repeatable) or given.is_impure():
        return given
    return given.target, _recipe([*given.args, *given.kwargs.items()], depth - 1)


SHARED_MASKS = Fusion("masks", match, note="masks: {} attention layers read an earlier one's")
