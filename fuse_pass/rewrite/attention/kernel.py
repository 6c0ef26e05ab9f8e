"""An attention becomes a call of our op, and its mask a summary that all layers share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.ops.attention.op import Attention
from fuse_kernels.ops.attention.tiling import choose_tile, is_decoding
from fuse_kernels.ops.attention.visible_blocks import VisibleBlocks
from fuse_kernels.sizes import dimension_order, hint
from fuse_pass._torch import fx_graph
from fuse_pass.cost import attention as costs
from fuse_pass.cost.model import Estimate
from fuse_pass.fusion import Site
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.attention.found import Found
from fuse_patterns.attention.masks import Mask
from fuse_patterns.attention.operands import Heads, Operand
from fuse_patterns.fx.nodes import aten, escapes, fake, users
from fuse_patterns.fx.views import View, simplified, view_of

from .operands import emitted, in_rows, stand_in


class KernelSite(Site):
    def __init__(self, found: Found, heads: Heads) -> None:
        self.found, self.heads, self.nodes = found, heads, found.nodes
        (self.q, q_factor), (self.k, k_factor) = map(_unscaled, (found.q.nearest_memory() or found.q, heads.k))
        self.scale = found.scale * q_factor * k_factor
        (_, count, queries, _), result = found.shape, fake(found.result)
        group = hint(count) // max(hint(heads.k.shape[1]), 1)
        width, large = max(map(hint, found.widths)), costs.is_tuned(result.device)
        self.tile = choose_tile(queries, group, min(width, 256), min(result.itemsize, 4), large)
        features = {
            "decoding": is_decoding(queries),
            "written out": not found.operator,
            "grouped heads": heads.repeats > 1,
            "mask": found.mask,
            "soft cap": found.is_capped,
            "sinks": found.sinks,
        }
        self.description = " + ".join(name for name, has in features.items() if has) or "attention"

    def estimate(self) -> Estimate | str:
        def summarised(mask: Mask) -> tuple[torch.Tensor, torch.Tensor | None]:
            summary = VisibleBlocks(stand_in(mask.operand), mask.fill, *self.tile[:2])
            return summary.mask, summary.outputs()[0]

        if not all(isinstance(size, int) for size in (self.found.shape[1], self.k.shape[1], *self.found.widths)):
            return "its heads are symbolic in number or in width"
        with fx_graph.faking(fake(self.found.result)):
            reason = self._op(stand_in, stand_in, summarised, fake).unsupported()
        return reason or costs.estimate(self.found, self.heads, costs.drawback_of_kernel(self.found, self.heads))

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        old, device = self.found.result, fake(self.found.result).device
        op = self._op(
            lambda operand: in_rows(builder, old, operand),
            lambda operand: emitted(builder, old, operand),
            lambda mask: builder.shared(_Summaries).of(old, mask, *self.tile[:2]),
            lambda scalar: scalar if fake(scalar).device == device else builder.on_device(old, scalar, device),
        )
        (new,) = builder.call_op(old, op)
        return [(old, builder.moved(old, new, simplified([View("reshape", fake(new).shape, fake(old).shape)])))]

    def _op(
        self, rows: Callable[[Operand], Any], other: Callable[[Operand], Any], summarised: Any, scalar: Any
    ) -> Attention:
        found, sinks = self.found, self.found.sinks
        mask, blocks = summarised(found.mask) if found.mask else (None, None)
        return Attention(
            *(rows(self.q), rows(self.k), rows(self.heads.v)),
            mask,
            blocks,
            other([each for each in sinks.trail() if not each.steps][-1]) if sinks else None,
            list(map(scalar, found.scalars)),
            found.mask.fill if found.mask else 0.0,
            self.scale,
            list(self.tile),
            _order(found),
            found.score,
            self.heads.tiled,
            found.nan_if_empty,
        )


class _Summaries:
    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.made: dict[tuple[Mask, int, int], tuple[Node, Node]] = {}

    def of(self, before: Node, mask: Mask, queries: int, keys: int) -> tuple[Node, Node]:
        """Return the mask as a tensor, and its visible blocks."""
        if (mask, queries, keys) not in self.made:
            node: Any = emitted(self.builder, before, mask.operand)
            node = self.builder.call(before, aten.logical_not.default, node) if mask.inverted else node
            (blocks,) = self.builder.call_op(before, VisibleBlocks(node, mask.fill, queries, keys))
            self.made[mask, queries, keys] = node, blocks
        return self.made[mask, queries, keys]


def _unscaled(operand: Operand) -> tuple[Operand, float]:
    """A last factor on an operand in fp32 can go to the products, so that no scaled copy of a cache is written."""
    factor = operand.steps[-1] if operand.steps and operand.dtype == torch.float32 else None
    if isinstance(factor, int | float) and 2**-20 < factor < 2**20:
        return replace(operand, steps=operand.steps[:-1]), factor
    return operand, 1.0


def _order(found: Found) -> list[int]:
    """Products are contiguous, and then as a rule transposed and copied. Our result is written as that copy."""
    only, *others = users(found.result) or [found.result]
    move = None if others or found.operator or escapes(found.result) else view_of(only)
    if fake(found.result).ndim != 4:
        return [0, 1, 2, 3]
    transposes = move and move.kind == "permute" and move.argument[3] == 3
    return list(move.argument) if move and transposes else dimension_order(fake(found.result))
