"""A rotation's table that holds each value twice, for both sides of a pair, is kept at half its size.

Inductor computes a table again wherever it is used, and our op needs it in memory for as long as any layer does. With
a row for each head and token, as in LTX-Video, the tables outweigh the activations.
"""

import functools
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fuse_kernels.ir.nodes import Index, Store, Value
from fuse_kernels.sizes import same, size_key
from fuse_patterns.fx.nodes import ancestors, aten, fake, is_cast, is_generated, numel
from fuse_patterns.region.index_maps import is_move
from fuse_patterns.region.index_ranges import Unsupported, pieces, whole
from fuse_patterns.region.region import Region
from fuse_patterns.region.supported_ops import CONSTANTS, can_follow
from fuse_patterns.region.to_ir import RegionToIR

from .builder import GraphBuilder

LARGE = 2**20  # elements


class PairedTables:
    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.halves: dict[Node, Node] = {}

    def halved(self, region: Region) -> Region:
        """Return the same site, reading the even columns of each such table."""
        tables = {node for node in region.inputs if not region.exact and _is_read_in_pairs(region, node)}
        tables = {node for node in tables if node in self.halves or _has_equal_pairs(node)}

        @functools.cache
        def rebuilt(part: Any) -> Any:
            if not isinstance(part, Value):
                return part
            if part.op != "load" or part.args[0] not in tables:
                return Value(part.op, *(rebuilt(arg) if isinstance(arg, Value) else arg for arg in part.args))
            table, *index, column = part.args
            pair = Index({term: factor // 2 for term, factor in column.terms.items()}, column.constant // 2)
            return Value("load", self._half(table), *index, pair)

        def stores(given: tuple[Store, ...]) -> tuple[Store, ...]:
            return tuple(replace(store, value=rebuilt(store.value)) for store in given)

        return (
            replace(region, nests=tuple(replace(nest, stores=stores(nest.stores)) for nest in region.nests))
            if tables
            else region
        )

    def _half(self, table: Node) -> Node:
        if table not in self.halves:
            place, rank = table.next, fake(table).ndim
            even = self.builder.call(place, aten.slice.Tensor, table, rank - 1, 0, 2**63 - 1, 2)
            self.halves[table] = self.builder.restride(place, even, list(range(rank)))
        return self.halves[table]


def _is_read_in_pairs(region: Region, node: Node) -> bool:
    if not (is_generated(node) and fake(node).is_floating_point() and numel(node) >= LARGE):
        return False
    columns = [load.args[-1] for nest in region.nests for load in nest.loads if load.args[0] is node]
    steps = [factor for column in columns for factor in column.terms.values()]
    fixed = all(isinstance(size_key(column.constant), int) for column in columns)
    return fixed and all(same(size % 2, 0) for size in (fake(node).shape[-1], *steps))


def _has_equal_pairs(table: Node) -> bool:
    """Return whether the moves that make it take both sides of every pair from one element."""

    def only_moves(node: Node) -> bool:
        return can_follow(node) and (is_move(node) or is_cast(node) or node.target in CONSTANTS)

    def equal(index: tuple[Index, ...]) -> bool:
        first, second = (to_ir.at(table, (*index[:-1], index[-1] * 2 + side)) for side in (0, 1))
        return first == second

    *rows, width = fake(table).shape
    to_ir = RegionToIR(set(filter(only_moves, ancestors([table], only_moves))), fake(table).device)
    try:
        return all(found for _, found in pieces(whole([*rows, width // 2], "v"), equal))
    except Unsupported:
        return False
