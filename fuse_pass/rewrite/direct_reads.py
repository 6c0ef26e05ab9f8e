"""The parts of a tensor that were updated in place are read from where they were computed."""

from collections.abc import Sequence

from torch.fx import Node

from fuse_kernels.sizes import same
from fuse_pass.cost.model import Cost, Estimate
from fuse_pass.fusion import Site
from fuse_patterns.fx.nodes import aten, fake, numel, prims
from fuse_patterns.fx.views import View, simplified
from fuse_patterns.region.assignments import Part

from .builder import GraphBuilder


class DirectReads(Site):
    """It computes nothing. With the assignments gone, the steps on each part are a chain that a fusion can match."""

    is_listed = False
    nodes = ()

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.views: list[tuple[Node, Node]] = []

    def estimate(self) -> Estimate:
        moved = sum(numel(part.read) * fake(part.read).itemsize for part in self.parts)
        return Estimate(moved, Cost(moved))

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        self.views = [(part.read, _view(builder, part)) for part in self.parts]
        return self.views

    def replace(self, builder: GraphBuilder, replacements: Sequence[tuple[Node, Node]]) -> None:
        """The views stay as they are under `verify`, whose one check of them all would stand behind their readers."""
        for old, new in sorted(self.views):
            builder.stale.update(old.replace_all_uses_with(new))
        for node in sorted({node for pair in (*replacements, *self.views) for node in pair}, reverse=True):
            builder.erase_unused(node)


def _view(builder: GraphBuilder, part: Part) -> Node:
    place, holder = part.read, part.holder
    if fake(holder).dtype != fake(place).dtype:
        holder = builder.call(place, prims.convert_element_type.default, holder, fake(place).dtype)
    node = builder.moved(place, holder, simplified([View("reshape", tuple(fake(holder).shape), part.shape)]))
    for axis, (size, (start, length)) in enumerate(zip(part.shape, part.ranges, strict=True)):
        if not same(size, length):
            ends = (builder.size(place, end) for end in (start, start + length))
            node = builder.call(place, aten.slice.Tensor, node, axis, *ends)
    permutation = View("permute", tuple(fake(node).shape), part.order)
    return builder.moved(
        place, node, simplified([permutation, View("reshape", permutation.shape, tuple(fake(place).shape))])
    )
