"""A rotation's table that holds each value twice, for both sides of a pair, is kept at half its size.

Inductor computes a table again wherever it is used, and our op needs it in memory for as long as any layer does. With
a row for each head and token, as in LTX-Video, the tables outweigh the activations.
"""

import functools
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fuse_kernels.rows.values import Index, Store, Value
from fuse_kernels.sizes import identity, same
from fuse_patterns.following import CONSTANTS, can_follow
from fuse_patterns.indices import Lost, pieces, whole
from fuse_patterns.nodes import ancestors, aten, is_cast, is_generated, numel, value
from fuse_patterns.origins import is_move
from fuse_patterns.row_sites import RowSite
from fuse_patterns.tracing import Tracer

from .editor import Editor

LARGE = 2**20  # elements


class PairedTables:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.halves: dict[Node, Node] = {}

    def halved(self, site: RowSite) -> RowSite:
        """The same site, reading the even columns of each such table."""
        tables = {node for node in site.inputs if not site.exact and _is_read_in_pairs(site, node)}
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
            replace(site, jobs=tuple(replace(job, stores=stores(job.stores)) for job in site.jobs)) if tables else site
        )

    def _half(self, table: Node) -> Node:
        if table not in self.halves:
            place, rank = table.next, value(table).ndim
            even = self.editor.call(place, aten.slice.Tensor, table, rank - 1, 0, 2**63 - 1, 2)
            self.halves[table] = self.editor.restride(place, even, list(range(rank)))
        return self.halves[table]


def _is_read_in_pairs(site: RowSite, node: Node) -> bool:
    if not (is_generated(node) and value(node).is_floating_point() and numel(node) >= LARGE):
        return False
    columns = [load.args[-1] for job in site.jobs for load in job.loads if load.args[0] is node]
    steps = [factor for column in columns for factor in column.terms.values()]
    fixed = all(isinstance(identity(column.constant), int) for column in columns)
    return fixed and all(same(size % 2, 0) for size in (value(node).shape[-1], *steps))


def _has_equal_pairs(table: Node) -> bool:
    """Whether the moves that make it take both sides of every pair from one element."""

    def only_moves(node: Node) -> bool:
        return can_follow(node) and (is_move(node) or is_cast(node) or node.target in CONSTANTS)

    def equal(index: tuple[Index, ...]) -> bool:
        first, second = (tracer.at(table, (*index[:-1], index[-1] * 2 + side)) for side in (0, 1))
        return first == second

    *rows, width = value(table).shape
    tracer = Tracer(set(filter(only_moves, ancestors([table], only_moves))), value(table).device)
    try:
        return all(found for _, found in pieces(whole([*rows, width // 2], "v"), equal))
    except Lost:
        return False
