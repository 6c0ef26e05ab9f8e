"""An operand that a matcher has followed back becomes views of the tensor that it found."""

import math

import torch
from torch.fx import Node

from fuse_kernels.sizes import same
from fuse_pass._torch import fx_graph
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.attention.operands import Operand
from fuse_patterns.fx.nodes import aten, fake, prims
from fuse_patterns.fx.views import View, simplified


def emitted(builder: GraphBuilder, before: Node, operand: Operand) -> Node:
    node, digits = operand.node, operand.digits()
    assert digits is not None
    for dim, (at, axes) in enumerate(zip(operand.index, digits, strict=True)):
        size = math.prod(axis.extent for axis in axes)
        if not same(size, fake(node).shape[dim]):
            ends = (builder.size(before, end) for end in (at.constant, at.constant + size))
            node = builder.call(before, aten.slice.Tensor, node, dim, *ends)
    split = [axis for axes in digits for axis in axes]
    apart = View("reshape", tuple(fake(node).shape), tuple(axis.extent for axis in split))
    ordered = View("permute", apart.shape, tuple(split.index(axis) for axis in operand.axes if axis in split))
    node = builder.moved(before, node, simplified([apart, ordered, View("reshape", ordered.shape, operand.shape)]))
    for step in operand.steps:
        target = prims.convert_element_type.default if isinstance(step, torch.dtype) else aten.mul.Tensor
        node = builder.call(before, target, node, step)
    return node


def in_rows(builder: GraphBuilder, before: Node, operand: Operand) -> Node:
    """Emit it with the last axis innermost, in a copy if it has to be."""
    node = emitted(builder, before, operand)
    return (
        node
        if same(fake(node).stride(3), 1) or same(operand.shape[3], 1)
        else builder.restride(before, node, [0, 1, 2, 3])
    )


def stand_in(operand: Operand) -> torch.Tensor:
    """Return a fake tensor like the one that would be emitted."""
    with fx_graph.faking(tensor := fake(operand.node)):
        return tensor.new_empty_strided(operand.shape, operand.strides, dtype=operand.dtype)
