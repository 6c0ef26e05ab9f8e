"""The family epilogue: a product whose tanh-GELU the library computes before it stores the result."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fuse_kernels.ops.accumulate import accumulate
from fuse_kernels.sizes import Size, same
from fuse_pass._torch import fx_graph
from fuse_pass.cost import epilogue as costs
from fuse_pass.cost.model import Estimate
from fuse_pass.fusion import Context, Declined, Fusion, Site
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.fx.nodes import aten, depends_on_data, fake, numel, used_outside
from fuse_patterns.fx.views import View
from fuse_patterns.matchers.gelu import LINEAR, GeluProduct, Joined, gelu_after, is_plain, joined_after
from fuse_patterns.matvec.products import factors, product_at

GELU = "product + GELU"


def match(node: Node, context: Context) -> Site | None:
    """Match a 16-bit product with its GELU, and with a `cat` that only a second product reads:

    g = gelu(x @ up + bias, approximate="tanh")
    cat([attended, g], -1) @ down
    """
    if fake(node).dtype not in (torch.float16, torch.bfloat16) or depends_on_data(node) or not numel(node):
        return None
    found = gelu_after(node, context.claimed)
    if found is None or product_at(node):  # A product of a few rows has its entry under matvec.
        return None
    if used_outside(found.nodes - {found.result}, found.nodes):
        return Declined("its values in front of the GELU have another reader, such as a backward pass", [node], GELU)
    if not (is_plain(node) and _has_a_bias(found)):
        return Declined("torch has an epilogue only for a plain product with a bias of its dtype", [node], GELU)
    # In fp16 a part of a sum could overflow where the whole does not.
    joined = joined_after(found.result) if fake(node).dtype == torch.bfloat16 else None
    if joined and joined.nodes.isdisjoint(context.claimed):
        return EpilogueSite(found, joined)
    reason = costs.runs_anyway(found.result)  # The families that follow may then take the GELU in.
    return Declined(reason, [node], GELU) if reason else EpilogueSite(found, None)


def _has_a_bias(found: GeluProduct) -> bool:
    bias, result = fake(found.bias), fake(found.product)
    if bias is None or not bias.ndim or bias.dtype != result.dtype:
        return False
    return same(bias.shape[-1], result.shape[-1]) and same(bias.numel(), result.shape[-1])


class EpilogueSite(Site):
    is_final = True

    def __init__(self, found: GeluProduct, joined: Joined | None) -> None:
        self.found, self.joined = found, joined
        self.nodes = found.nodes | joined.nodes if joined else found.nodes
        self.description = f"{GELU} + cat" if joined else GELU

    def estimate(self) -> Estimate:
        return costs.estimate(self.found, self.joined)

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        old, operands = self.found.result, (self.found.bias, *factors(self.found.product))
        traced, inputs = fx_graph.traced_call(_activated, operands, {})
        traced.eliminate_dead_code()
        new = builder.inline(old, traced, inputs)
        if self.joined:
            return [(self.joined.product, _in_two_parts(builder, self.joined, new))]
        return [(old, _reshaped(builder, old, new, fake(old).shape))]


def _activated(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    bias = bias if bias.ndim == 1 else bias.flatten()
    if x.is_cuda:
        return aten._addmm_activation.default(bias, x, weight, use_gelu=True)
    return F.gelu(torch.addmm(bias, x, weight), approximate="tanh")  # On a CPU that operator has the GELU with erf.


def _in_two_parts(builder: GraphBuilder, joined: Joined, activated: Node) -> Node:
    """`cat([a, g], -1) @ w` is `a @ w[:k] + g @ w[k:]`. The library reads each part of the weight in place."""
    old, (whole, weight) = joined.product, factors(joined.product)
    (rows, terms), width = fake(whole).shape, fake(joined.other).shape[-1]
    seam = builder.size(old, width if joined.other_is_first else terms - width)
    halves = [builder.call(old, aten.slice.Tensor, weight, 0, *ends) for ends in ((0, seam), (seam,))]
    for_other, for_gelu = halves if joined.other_is_first else halves[::-1]
    other = _reshaped(builder, old, joined.other, (rows, width))
    partial = builder.call(old, old.target, *old.args[:-2], other, for_other)
    return builder.call(old, accumulate, partial, _reshaped(builder, old, activated, (rows, terms - width)), for_gelu)


def _reshaped(builder: GraphBuilder, before: Node, node: Node, shape: Sequence[Size]) -> Node:
    view = View("reshape", tuple(fake(node).shape), tuple(shape))
    return node if view.changes_nothing() else builder.moved(before, node, [view])


EPILOGUES = Fusion("epilogue", match, LINEAR)
