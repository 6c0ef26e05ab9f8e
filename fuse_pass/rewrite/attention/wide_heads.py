"""A head too wide for the library's fast kernels becomes two products around a softmax in fp32."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from fuse_kernels.ops.attention.wide import MOST_PARTS, parts_for, wide_attention
from fuse_kernels.sizes import Size, cdiv, hint, same
from fuse_pass._torch import fx_graph, settings
from fuse_pass.cost import attention as costs
from fuse_pass.cost.model import Estimate
from fuse_pass.fusion import Site
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.attention.found import MASK_NAMES, Found
from fuse_patterns.fx.nodes import arguments


class WideSite(Site):
    """The queries are taken in parts, so that the scores of one part fit in `room` bytes."""

    description = "wide heads"
    is_final = True

    def __init__(self, found: Found, room: Size) -> None:
        self.found, self.nodes, self.room = found, found.nodes, room

    def estimate(self) -> Estimate | str:
        if settings.generates_cpp() and not same(math.prod(self.found.shape[:2]), 1):
            return "Inductor's C++ wrapper has no batched product with a result in fp32 under torch 2.11"
        return costs.estimate(self.found, None, costs.drawback_of_products(self.found, self.room))

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        found, call = self.found, self.found.operator
        assert call
        given = arguments(call)
        operands = [given.get(name) for name in ("query", "key", "value", MASK_NAMES[call.target])]
        if costs.counts_parts_at_run_time(found):
            room = builder.size(call, self.room)
            return [(found.result, builder.call(call, wide_attention, *operands[:3], found.scale, room))]
        batch, heads, queries, keys = map(hint, found.shape)
        parts = min(parts_for(batch * heads, queries, keys, hint(self.room)), MOST_PARTS)
        parts = parts if isinstance(found.shape[2], int) else 1
        traced, inputs = fx_graph.traced_call(in_parts, (*operands, found.scale, parts), {})
        traced.eliminate_dead_code()
        return [(found.result, builder.inline(call, traced, inputs))]


def in_parts(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, parts: int) -> Tensor:
    """The scores stay in fp32, since large ones overflow in fp16 and lose their differences in bf16."""
    leading, queries = q.shape[:2], q.shape[2]
    bias = None if bias is None else bias.expand(*q.shape[:3], k.shape[2])
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    step = 8 * cdiv(queries, 8 * parts) if parts > 1 else 0
    results = []
    for rows in [slice(start, start + step) for start in range(0, queries, step)] if step else [slice(None)]:
        scores = _in_fp32(q[:, rows], k.mT).unflatten(0, leading) * scale
        if bias is None:
            weights = scores.softmax(3)
        else:  # A row with every key hidden gives zeros, as in the library.
            scores = scores + bias[:, :, rows]
            powers = (scores - scores.amax(3, keepdim=True).clamp(min=torch.finfo(torch.float32).min)).exp()
            weights = powers / powers.sum(3, keepdim=True).clamp(min=1)
        results.append(torch.bmm(weights.flatten(0, 1).to(v.dtype), v))
    return torch.cat(results, 1).unflatten(0, leading)


def _in_fp32(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_cuda:
        return a.float() @ b.float()
    return torch.mm(a[0], b[0], torch.float32)[None] if same(a.shape[0], 1) else torch.bmm(a, b, torch.float32)
