"""Attention of wide heads whose sizes change from call to call: two products around a softmax, in parts.

A compiled graph has a fixed number of launches, so this op is called at run time, and counts its parts then.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fuse_kernels import hardware
from fuse_kernels.op import Op, declare
from fuse_kernels.plan import Plan
from fuse_kernels.sizes import cdiv, hint, is_dense
from fuse_kernels.toolchain import tl, triton

SCORE_BYTES = 6  # Between two products, a score is held in fp32 and its weight in 16 bits.
MOST_PARTS = 16
FEWEST_TOKENS = 1024
VECTOR = 8  # keys. With rows of weights that are no multiple of it, the products take slow kernels.


def parts_for(heads: int, queries: int, keys: int, room: int) -> int:
    """Return into how many parts the queries must go, for the scores of one to fit in `room` bytes."""
    return cdiv(SCORE_BYTES * heads * queries * keys, max(room, 1))


def why_slower(heads: int, queries: int, keys: int, room: int) -> str | None:
    if min(queries, keys) < FEWEST_TOKENS:
        return f"with under {FEWEST_TOKENS} tokens one launch is as fast"
    if keys % VECTOR:
        return f"with a number of keys that is no multiple of {VECTOR} the products are slow"
    if parts_for(heads, queries, keys, room) > min(MOST_PARTS, heads * queries // FEWEST_TOKENS):
        return "scores in parts large enough to be fast would raise the peak memory"
    return None


@dataclass
class Softmax(Op):
    """Computes `softmax(scores * scale)` along the last axis, from fp32 into bf16, or else fp16."""

    scores: Tensor
    scale: float
    bf16: bool

    def unsupported(self) -> str | None:
        x = self.scores
        fits = x.dtype == torch.float32 and x.ndim and hint(x.numel()) and is_dense(x, range(x.ndim))
        return None if fits else "the scores must be contiguous, in fp32 and not empty"

    def outputs(self) -> list[Tensor]:
        return [self.scores.new_empty(self.scores.shape, dtype=torch.bfloat16 if self.bf16 else torch.float16)]

    def reference(self) -> list[Tensor]:
        return [(self.scores * self.scale).softmax(-1)]

    def plan(self, multiprocessors: int, spare: Collection[Tensor] = (), steady: Collection[Tensor] = ()) -> Plan:
        plan, keys = Plan(self.outputs()), self.scores.shape[-1]
        operands = self.scores, *plan.outputs, keys, self.scale, 4096
        plan.launch(_softmax, self.scores.numel() // keys, 16, *operands, writes=plan.outputs)
        return plan


@triton.jit
def _softmax(scores: tl.tensor, weights: tl.tensor, keys: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The second pass finds its row in the cache."""
    row, lane = tl.program_id(0).to(tl.int64) * keys, tl.arange(0, BLOCK)
    largest, total = tl.full((1,), -3e38, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, keys, BLOCK):
        inside = start + lane < keys
        x = tl.where(inside, tl.load(scores + row + start + lane, inside) * scale, float("-inf"))
        larger = tl.maximum(largest, tl.max(x, 0, keep_dims=True))
        largest, total = larger, total * tl.exp(largest - larger) + tl.exp(x - larger)
    reciprocal = 1.0 / tl.sum(total, 0, keep_dims=True)
    for start in range(0, keys, BLOCK):
        inside = start + lane < keys
        x = tl.load(scores + row + start + lane, inside, eviction_policy="evict_first") * scale
        tl.store(weights + row + start + lane, tl.exp(x - largest) * reciprocal, inside)


declare("softmax", Softmax)


@torch.library.custom_op("fuse_pass::wide_attention", mutates_args=())
def _wide_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, room: int) -> Tensor:
    """The tensors are 16-bit, as [batch, heads, tokens, width]. At sizes where it would not pay, the library runs."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if hardware.unsupported(q.device) or why_slower(batch * heads, queries, keys, room):
        return F.scaled_dot_product_attention(q, k, v, scale=scale).contiguous()
    step = VECTOR * cdiv(queries, VECTOR * parts_for(batch * heads, queries, keys, room))
    k, v, card = k.flatten(0, 1).mT, v.flatten(0, 1), hardware.multiprocessors(q.device)

    def attended(part: Tensor) -> Tensor:
        softmax = Softmax(torch.bmm(part, k, torch.float32), scale, q.dtype == torch.bfloat16)
        return torch.bmm(softmax.run_kernels(card)[0], v)

    return torch.cat(list(map(attended, q.flatten(0, 1).split(step, 1))), 1).unflatten(0, (batch, heads))


_wide_attention.register_fake(lambda q, k, v, scale, room: q.new_empty(*q.shape[:3], v.shape[3]))
wide_attention = torch.ops.fuse_pass.wide_attention.default
