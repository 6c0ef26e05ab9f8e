"""A region that has been translated to loop nests becomes a call of the row op."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.ir.nodes import Program, Result
from fuse_kernels.ir.text import text_of
from fuse_kernels.ops.rowwise import Rows, RowsInPlace
from fuse_kernels.sizes import dense_strides, dimension_order
from fuse_pass._torch import fx_graph, settings
from fuse_pass.cost import rows as costs
from fuse_pass.cost.model import Cost, Estimate
from fuse_pass.fusion import Context, Declined, Site
from fuse_pass.passes.channels_last import Layout
from fuse_patterns.fx.nodes import aten, fake, prims
from fuse_patterns.fx.plain_arithmetic import is_plain
from fuse_patterns.region.region import Maximum, Region, exactly, with_maxima

from .builder import GraphBuilder
from .complex_to_real import ComplexToReal
from .paired_tables import PairedTables

# Inductor may drop a copy of the written tensor, and the guards against that do not reach through the partitioner.
WRITES_IN_TRAINING = "it writes in place, in a graph with gradients; use torch.no_grad() for inference"


def row_site(region: Region, context: Context) -> Site:
    """Return the site of a region that a matcher has grown and named."""
    region = exactly(region) if context.exact else with_maxima(region, context.claimed)
    if reason := region.unsupported or (context.training and region.writes and WRITES_IN_TRAINING):
        return Declined(reason, region.nodes, " + ".join(region.features), region.anchors)
    return RowOpSite(region, context.layout)


class RowOpSite(Site):
    can_merge = True
    kind = Rows

    def __init__(self, region: Region, layout: Layout) -> None:
        self.region, self.layout = region, layout
        self.nodes, self.anchors, self.exact = region.nodes, region.anchors, region.exact
        self.description = " + ".join(region.features)

    def estimate(self) -> Estimate | str:
        op = self.with_fake_tensors()
        if reason := op.unsupported():
            return reason
        estimate = costs.estimate(self.region, op, self.layout)
        if self.exact and not all(map(is_plain, self.nodes)):  # An operator of eager is a barrier too.
            return replace(estimate, before=Cost(), after=Cost())
        return estimate

    def merged(self, later: Site) -> Site | None:
        shares = isinstance(later, RowOpSite) and costs.should_share_a_launch(self.region, later.region)
        return RowOpSite(self.region.joined(later.region), self.layout) if shares else None  # type: ignore[attr-defined]

    def is_current(self, builder: GraphBuilder) -> bool:
        return builder.erased.isdisjoint([*self.nodes, *self.region.needs]) and self.region.is_one_step()

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        region = builder.shared(PairedTables).halved(self.region)
        last, device = region.place, region.device

        def tensor(node: Node) -> Node:
            order = region.orders.get(node)
            if fake(node).is_complex():
                node, order = builder.shared(ComplexToReal, self.exact).real(node), order and [*order, len(order)]
            if order:
                return builder.restride(last, node, order)
            as_number = node.op == "placeholder" and fake(node).is_floating_point()
            if fake(node).device == device or (as_number and not settings.moves_scalars_to_the_gpu()):
                return node
            return builder.on_device(last, node, device)

        def empty(end: Node) -> Node:
            shape, strides = fake(end).shape, dense_strides(fake(end).shape, _order(region, end))
            sizes = [[builder.size(last, size) for size in part] for part in (shape, strides)]
            return builder.call(last, aten.empty_strided.default, *sizes, dtype=fake(end).dtype, device=device)

        op = _op(self.kind, region, tensor, lambda size: builder.size(last, size), empty)
        news = builder.call_in_place(last, op) if op.mutates else builder.call_op(last, op)
        given = dict(zip(_outputs(region), news, strict=True))
        maxima = [pair for each in region.maxima for pair in _reduced(builder, last, each, given[each.rows])]
        return [*((result, given[result]) for result in region.results), *maxima]

    def with_fake_tensors(self) -> Rows:
        def real(node: Node) -> torch.Tensor:
            with fx_graph.faking(tensor := fake(node)):
                return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

        return _op(self.kind, self.region, real, lambda size: size, fake)


def _outputs(region: Region) -> list[Node]:
    return [*region.new_tensors, *region.results[len(region.ends) :]]


def _reduced(builder: GraphBuilder, place: Node, maximum: Maximum, rows: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each node that takes the maximum, with its replacement from the maxima of the rows."""
    largest = builder.call(place, aten.amax.default, rows, list(range(fake(rows).ndim)))
    for node in maximum.nodes:
        new = builder.call(place, aten.reshape.default, largest, [1] * fake(node).ndim)
        if fake(node).dtype != fake(new).dtype:
            new = builder.call(place, prims.convert_element_type.default, new, fake(node).dtype)
        yield node, new


def _order(region: Region, end: Node) -> list[int]:
    return region.orders.get(end) or dimension_order(fake(end))


def _op(
    kind: type[Rows],
    region: Region,
    tensor: Callable[[Node], Any],
    size: Callable[[Any], Any],
    empty: Callable[[Node], Any],
) -> Rows:
    new = region.new_tensors
    names: dict[Hashable, str] = {node: f"x{place}" for place, node in enumerate(region.inputs)}
    names |= {node: f"y{place}" for place, node in enumerate(_outputs(region))}
    results = {end: Result(fake(end).dtype, fake(end).shape, tuple(_order(region, end))) for end in new}
    text, sizes = text_of(Program({} if region.writes else results, region.nests), names)
    given = (region.family, list(map(tensor, region.inputs)), text, list(map(size, sizes)))
    if region.writes:
        return RowsInPlace(*given, [*map(empty, new), *map(tensor, region.bases)])
    return kind(*given)
