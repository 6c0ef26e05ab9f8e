"""From a row site to a call of the row op, and that call into the graph."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.rows.op import Rows, RowsInPlace
from fuse_kernels.rows.text import Writer
from fuse_kernels.rows.values import Program, Result
from fuse_kernels.sizes import dense_strides, dimension_order
from fuse_patterns.nodes import aten, value
from fuse_patterns.row_sites import RowSite

from . import torch_internals as internals
from .editor import Check, Editor
from .real_tables import RealTables


def _order(site: RowSite, end: Node) -> list[int]:
    return site.orders.get(end) or dimension_order(value(end))


def _op(site: RowSite, tensor: Callable[[Node], Any], size: Callable[[Any], Any], empty: Callable[[Node], Any]) -> Rows:
    names: dict[Hashable, str] = {node: f"x{place}" for place, node in enumerate(site.inputs)}
    writer = Writer(names | {node: f"y{place}" for place, node in enumerate(site.results)})
    results = {end: Result(value(end).dtype, value(end).shape, tuple(_order(site, end))) for end in site.ends}
    text = writer.program(Program({} if site.writes else results, site.jobs))
    given = (site.family, list(map(tensor, site.inputs)), text, list(map(size, writer.sizes.values())))
    if site.writes:
        return RowsInPlace(*given, [*map(empty, site.ends), *map(tensor, site.bases)])
    return Rows(*given)


def with_fake_tensors(site: RowSite) -> Rows:
    def real(node: Node) -> torch.Tensor:
        with internals.faking(tensor := value(node)):
            return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

    return _op(site, real, lambda size: size, value)


def insert(editor: Editor, tables: RealTables, site: RowSite, check: Check) -> None:
    last, device = max(site.results), site.device

    def tensor(node: Node) -> Node:
        order = site.orders.get(node)
        if value(node).is_complex():
            node, order = tables.real(node), order and [*order, len(order)]
        if order:
            return editor.restride(last, node, order)
        as_number = node.op == "placeholder" and value(node).is_floating_point()
        if value(node).device == device or (as_number and not internals.moves_scalars_to_the_gpu()):
            return node
        return editor.on_device(last, node, device)

    def empty(end: Node) -> Node:
        shape, strides = value(end).shape, dense_strides(value(end).shape, _order(site, end))
        sizes = [[editor.size(last, size) for size in part] for part in (shape, strides)]
        return editor.call(last, aten.empty_strided.default, *sizes, dtype=value(end).dtype, device=device)

    op = _op(site, tensor, lambda size: editor.size(last, size), empty)
    news = editor.call_in_place(last, op) if op.mutates else editor.call_op(last, op)
    for old, new in sorted(zip(site.results, check(site.results, news), strict=True), reverse=True):
        editor.replace(old, new)
