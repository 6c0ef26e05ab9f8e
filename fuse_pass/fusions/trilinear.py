"""A trilinear upsampling is stored whole. Inductor finds it too long to inline, and would store its terms in fp32."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fuse_kernels import hardware
from fuse_kernels.sizes import channels_last
from fuse_pass.cost.model import BARRIER, Cost, Estimate
from fuse_pass.fusion import Context, Fusion, Site
from fuse_pass.passes.channels_last import LAYOUT
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.fx.nodes import aten, depends_on_data, fake, is_cast, is_noop, is_tensor, numel, source, users

TERM_BYTES = 8  # Inductor stores two terms of each result.


def match(node: Node, context: Context) -> Site | None:
    """Match the last of the seven blends of an upsampling that leads to a channels-last convolution:

    convolution(cat([interpolate(x.float(), scale_factor=2, mode="trilinear").to(x.dtype), ...]))
    """
    if not (_blends_gathers(node, 3) and fake(node).ndim == 5 and not depends_on_data(node)):
        return None
    while len(following := users(node)) == 1 and (is_noop(following[0]) or _narrows(following[0])):
        node = following[0]
    if fake(node).itemsize > 2:  # There the gain is small, and a `cat` may lose its store straight into a slice.
        return None
    is_wanted = context.layout.is_worth_applying() and context.layout.feeds_convolution(node)
    return _Stored(node) if is_wanted and node not in context.claimed else None


def _blends_gathers(node: Node, depth: int) -> bool:
    """A blend is `a + (b - a) * weight`."""
    if not depth:
        return (source(node) if is_cast(node) else node).target is aten._unsafe_index.Tensor
    terms = _operands(node, aten.add.Tensor)
    factors = terms and _operands(terms[1], aten.mul.Tensor)
    ends = factors and _operands(factors[0], aten.sub.Tensor)
    return bool(ends) and ends[1] is terms[0] and all(_blends_gathers(end, depth - 1) for end in ends)


def _operands(node: Node, target: object) -> tuple[Any, ...]:
    return node.args if node.target is target and all(map(is_tensor, node.args)) else ()


def _narrows(node: Node) -> bool:
    return is_cast(node) and fake(node).itemsize < fake(source(node)).itemsize


class _Stored(Site):
    def __init__(self, result: Node) -> None:
        self.result, self.nodes = result, [result]

    def estimate(self) -> Estimate:
        result, count = fake(self.result), numel(self.result)
        saving = Cost(BARRIER * count * (TERM_BYTES - result.itemsize))
        return Estimate(count * result.itemsize, saving, no_kernel=hardware.unsupported(result.device))

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        old = self.result
        return [(old, builder.restride(old, builder.call(old, old.target, *old.args, **old.kwargs), channels_last(5)))]


TRILINEAR = Fusion(LAYOUT, match, [aten.add.Tensor], note="layout: trilinear upsamplings stored whole: {}")
