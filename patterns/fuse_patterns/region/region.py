"""A site for the row op: a region of the graph, as loop nests."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch.fx import Graph, Node

from fuse_kernels.codegen.tiling import resident
from fuse_kernels.ir.nodes import VECTOR, LoopNest, Store, lanes_of
from fuse_kernels.op import FLOATS
from fuse_kernels.sizes import dimension_order, same
from fuse_patterns.fx.nodes import (
    aten,
    can_wait,
    comes_from,
    escapes,
    fake,
    is_generated,
    is_noop,
    may_share_memory_with,
    users,
)

from .cache_writes import Write
from .grow import can_be_result, cone, main_part, with_operands, writes_of
from .index_maps import At
from .index_ranges import Unsupported
from .loop_nests import against_memory, elements, loop_nests_of, pieces_of
from .quantisers import Quantiser, largest_magnitudes_of, quantiser_at
from .supported_ops import can_follow
from .to_exact_ir import RegionToExactIR
from .to_ir import RegionToIR
from .transforms import Transform, TransformToIR
from .write_chains import chained

ACTIVATIONS = {
    aten.relu.default: "ReLU",
    aten.silu.default: "SiLU",
    aten.sigmoid.default: "sigmoid",
    aten.tanh.default: "tanh",
}


@dataclass(frozen=True)
class Maximum:
    """The `nodes` are the largest magnitude in `end`. The op gives that of each row, which leaves little to reduce."""

    nodes: tuple[Node, ...]
    end: Node
    rows: Node  # It stands for that result of the op, and is no part of the graph.

    def store(self, to_ir: RegionToIR, row: At) -> Store:
        return Store(self.rows, row, to_ir.largest_in_row(self.end, row))


@dataclass(frozen=True)
class Region:
    anchors: tuple[tuple[str, Node], ...]  # each is an entry of the report: a family, and a line in the model
    nodes: frozenset[Node]  # those that the op does away with
    ends: tuple[Node, ...] = ()  # those that its results replace
    writes: tuple[Write, ...] = ()
    nests: tuple[LoopNest, ...] = ()
    preparing: frozenset[Node] = frozenset()  # steps towards its operands, which it repeats if others need them
    features: tuple[str, ...] = ()  # what it does, in the report's words
    unsupported: str | None = None  # why it has no loop nests
    exact: bool = False  # its results then keep eager's strides, by which eager's operators choose their algorithms
    maxima: tuple[Maximum, ...] = ()

    @property
    def results(self) -> list[Node]:
        return [*self.ends, *dict.fromkeys(write.result for write in self.writes)]

    @property
    def new_tensors(self) -> list[Node]:
        """Return those that the op allocates."""
        return [*self.ends, *(maximum.rows for maximum in self.maxima)]

    @property
    def bases(self) -> list[Node]:
        """Return the tensors that it writes into."""
        return list({write.result: write.base for write in self.writes}.values())

    @property
    def needs(self) -> list[Node]:
        return [*self.inputs, *self.bases]

    @property
    def inputs(self) -> list[Node]:
        return list(dict.fromkeys(load.args[0] for nest in self.nests for load in nest.loads))

    @property
    def followed(self) -> frozenset[Node]:
        """Return the nodes that its loop nests compute."""
        return self.nodes.difference(*(write.nodes for write in self.writes)) | self.preparing

    @property
    def family(self) -> str:
        return self.anchors[0][0]

    @property
    def activations(self) -> list[str]:
        return [name for target, name in ACTIVATIONS.items() if any(node.target is target for node in self.nodes)]

    @property
    def quantisers(self) -> list[Quantiser]:
        """Return those among its nodes. A conversion of less than a row, as of a zero point, is none."""
        found = filter(None, map(quantiser_at, sorted(self.nodes)))
        return [each for each in found if fake(each.result).ndim and not same(fake(each.result).shape[-1], 1)]

    @property
    def mixes_lanes(self) -> bool:
        return any(value.op == VECTOR for nest in self.nests for value in nest.values)

    @cached_property
    def orders(self) -> dict[Node, list[int]]:
        """Return other memory orders than eager's, which bring the lanes together, for tensors that are yet to be laid
        out.
        """
        orders = {}
        for node, *index in (access.args for nest in self.nests for access in against_memory(nest)):
            dims = [dim for dim, at in enumerate(index[: fake(node).ndim]) if lanes_of(at)]
            free = (node in self.ends and not self.exact) or (node in self.inputs and is_generated(node))
            if free and len(dims) == 1 and not escapes(node):
                orders[node] = [*(dim for dim in dimension_order(fake(node)) if dim not in dims), *dims]
        return orders

    @property
    def along_memory(self) -> bool:
        """Return whether its lanes lie along memory. Small operands do not count, since they stay in the cache."""
        return all(
            access.args[0] in self.orders or 2 * elements(access) <= max(map(elements, nest.loads), default=0)
            for nest in self.nests
            for access in against_memory(nest)
        )

    def joined(self, other: "Region") -> "Region":
        fields = ("anchors", "ends", "writes", "nests", "maxima")
        longer = {name: getattr(self, name) + getattr(other, name) for name in fields}
        return replace(self, nodes=self.nodes | other.nodes, preparing=self.preparing | other.preparing, **longer)

    @property
    def place(self) -> Node:
        """Return the result in front of which the op goes."""
        return max(self.results)

    def is_one_step(self) -> bool:
        """Return whether one op can read all of its inputs and supply all of them."""
        supplied = [*self.results, *(node for maximum in self.maxima for node in maximum.nodes)]
        if any(comes_from(base, self.ends) for base in self.bases if self.ends):
            return False
        return not self.hazards and can_wait(supplied, self.needs, self.place, gone=self.nodes)

    @property
    def hazards(self) -> set[Node]:
        """Return the `bases` whose memory it also reads, or writes twice.

        One program could then overwrite another's input.
        """
        memories = Counter(map(may_share_memory_with, self.needs))
        return {base for base in self.bases if memories[may_share_memory_with(base)] > 1}

    @property
    def device(self) -> torch.device:
        return fake(self.results[0]).device


def traced(
    ends: Sequence[Node],
    cores: Sequence[Node],
    stop: Collection[Node] = (),
    writes: Sequence[Write] = (),
    transform: Transform | None = None,
) -> Region:
    """Return the site that computes `ends` and stores them wherever the graph does.

    Raises Unsupported if there is none.

    It reaches back from the `cores` as far as nothing else needs a node, but not into `stop`.
    """
    ways: dict[Write, set[Node]] = {write: set() for write in writes}
    for write, way in (found for end in ends for found in writes_of(end)):
        ways.setdefault(write, set()).update(way)
    device = fake(ends[0] if ends else writes[0].node).device
    writes = chained(list(ways), RegionToIR({node for way in ways.values() for node in way}, device))
    writes = [write for write in writes if not comes_from(write.base, [*ends, *cores])]
    while (region := _with_writes(ends, cores, stop, writes, ways, device, transform)).hazards:
        writes = [write for write in writes if write.base not in region.hazards]
    if not region.inputs or not region.is_one_step():
        raise Unsupported("one of its results is needed before one of its operands is known")
    return region


def _with_writes(
    ends: Sequence[Node],
    cores: Sequence[Node],
    stop: Collection[Node],
    writes: Sequence[Write],
    ways: Mapping[Write, set[Node]],
    device: torch.device,
    transform: Transform | None,
) -> Region:
    """`ways` has the nodes from the ends to each write."""
    replaced = {node for write in writes for node in write.nodes}
    on_the_way = [node for write, way in ways.items() if write.node in replaced for node in way]
    mixing = transform.nodes if transform else frozenset()
    owned = cone([*ends, *on_the_way], replaced, stop, lambda node: node in mixing or can_follow(node))
    main = main_part(owned, [*ends, *cores])
    inside = with_operands(main, [write.written for write in writes])
    to_ir = TransformToIR(inside, device, transform) if transform else RegionToIR(inside, device)
    kept = [end for end in ends if not users(end) or any(u not in main and u not in replaced for u in users(end))]
    if not all(map(can_be_result, kept)):
        raise Unsupported("its result has strides that the op cannot give it")
    nests, preparing = loop_nests_for(to_ir, kept, writes), frozenset(to_ir.inside) - main
    return Region((), frozenset(main | replaced), tuple(kept), tuple(writes), nests, preparing)


def loop_nests_for(
    to_ir: RegionToIR, ends: Sequence[Node], writes: Sequence[Write], maxima: Sequence[Maximum] = ()
) -> tuple[LoopNest, ...]:
    pieces = [
        piece
        for end in ends
        for piece in pieces_of(fake(end).shape, lambda index, end=end: Store(end, index, to_ir.at(end, index)))  # type: ignore[misc]
    ]
    for write in writes:
        pieces += pieces_of([*write.shape, write.bytes], lambda index, write=write: write.store(to_ir, index))  # type: ignore[misc]
    for maximum in maxima:
        pieces += pieces_of(fake(maximum.rows).shape, partial(maximum.store, to_ir))
    return tuple(loop_nests_of(pieces))


def with_maxima(region: Region, stop: Collection[Node]) -> Region:
    """Return the site that also gives the largest magnitudes that the graph takes of its results.

    They stay outside if a row would be read again for them.
    """
    maxima = []
    for end in region.ends:
        found = tuple(node for node in largest_magnitudes_of(end) if node not in stop and node not in region.nodes)
        if found and fake(end).ndim > 1 and fake(end).dtype in FLOATS:
            rows = Graph().placeholder(f"{end.name}_rows")
            rows.meta["val"] = fake(end).new_empty(fake(end).shape[:-1])
            maxima.append(Maximum(found, end, rows))
    if not maxima or region.mixes_lanes:
        return region
    try:
        nests = loop_nests_for(RegionToIR(region.followed, region.device), region.ends, region.writes, maxima)
    except Unsupported:
        return region
    nodes = region.nodes | cone([node for maximum in maxima for node in maximum.nodes], stop=region.nodes)
    longer = replace(region, nodes=nodes, nests=nests, maxima=tuple(maxima), features=(*region.features, "maximum"))
    fits = len(nests) == len(region.nests) and all(map(resident, nests)) and longer.is_one_step()
    return longer if fits else region


def exactly(region: Region) -> Region:
    """Return the same site with eager's bits, or with the reason why it cannot have them."""
    if region.unsupported:
        return region
    if any(node.target is aten.add.Tensor and is_noop(node) for node in region.nodes | region.preparing):
        return replace(region, unsupported="it adds 0, which the op would skip, and which turns -0 into 0")
    try:
        nests = loop_nests_for(RegionToExactIR(region.followed, region.device), region.ends, region.writes)
    except Unsupported as unsupported:
        return replace(region, unsupported=str(unsupported))
    return replace(region, nests=nests, exact=True)


def best_of(attempts: Iterable[Callable[[], Region]], nodes: Iterable[Node]) -> Region:
    """Return the first that can be traced, unless only a later one runs along memory.

    With none, `nodes` and the reason.
    """
    found, reason = [], "nothing uses its result"
    for attempt in attempts:
        try:
            found.append(attempt())
        except Unsupported as unsupported:
            reason = str(unsupported)
        else:
            if found[-1].along_memory:
                return found[-1]
    return found[0] if found else Region((), frozenset(nodes), unsupported=reason)
