"""Attention of wide heads whose sizes change from call to call: two products around a softmax, in parts.

A compiled graph has a fixed number of launches, so this op is called at run time, and counts its parts then.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fuse_kernels import hardware
from fuse_kernels.codegen.device_functions import product
from fuse_kernels.op import Op, declare
from fuse_kernels.plan import Plan
from fuse_kernels.sizes import Size, cdiv, hint, is_dense, surely
from fuse_kernels.toolchain import tl, triton

SCORE_BYTES = 6  # Between two products, a score is held in fp32 and its weight in 16 bits.
MOST_PARTS = 16
FEWEST_TOKENS = 1024
VECTOR = 8  # keys. With rows of weights that are no multiple of it, the products take slow kernels.


def parts_for(heads: int, queries: int, keys: int, room: int) -> int:
    """Return into how many parts the queries must go, for the scores of one to fit in `room` bytes."""
    return cdiv(SCORE_BYTES * heads * queries * keys, max(room, 1))


def why_slower(heads: Size, queries: Size, keys: Size, room: Size) -> str | None:
    """With symbolic sizes, return a reason only if it holds at every call."""
    if surely(queries < FEWEST_TOKENS) or surely(keys < FEWEST_TOKENS):
        return f"with under {FEWEST_TOKENS} tokens one launch is as fast"
    if surely(keys % VECTOR != 0):
        return f"with a number of keys that is no multiple of {VECTOR} the products are slow"
    scores = SCORE_BYTES * heads * queries * keys
    if any(surely(scores > parts * room) for parts in (MOST_PARTS, heads * queries // FEWEST_TOKENS)):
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
    """The second pass finds its row in the cache. Both must round a scaled score alike, so neither may use an FMA."""
    row, lane = tl.program_id(0).to(tl.int64) * keys, tl.arange(0, BLOCK)
    factor = tl.full((BLOCK,), scale, tl.float32)
    largest, total = tl.full((1,), -3e38, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, keys, BLOCK):
        inside = start + lane < keys
        x = tl.where(inside, product(tl.load(scores + row + start + lane, inside), factor), float("-inf"))
        larger = tl.maximum(largest, tl.max(x, 0, keep_dims=True))
        largest, total = larger, total * tl.exp(largest - larger) + tl.exp(x - larger)
    reciprocal = 1.0 / tl.sum(total, 0, keep_dims=True)
    for start in range(0, keys, BLOCK):
        inside = start + lane < keys
        x = product(tl.load(scores + row + start + lane, inside, eviction_policy="evict_first"), factor)
        tl.store(weights + row + start + lane, tl.exp(x - largest) * reciprocal, inside)


declare("softmax", Softmax)


@torch.library.custom_op("fuse_pass::wide_attention", mutates_args=())
def _wide_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, room: int) -> Tensor:
    """The tensors are 16-bit, as [batch, heads, tokens, width]. At sizes where it would not pay, the library runs.

    The result lies in memory as the library's does, with the heads of a token side by side.
    """
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if hardware.unsupported(q.device) or why_slower(batch * heads, queries, keys, room):
        return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).contiguous().transpose(1, 2)
    step = VECTOR * cdiv(queries, VECTOR * parts_for(batch * heads, queries, keys, room))
    k, v, card = k.flatten(0, 1).mT, v.flatten(0, 1), hardware.multiprocessors(q.device)

    def attended(part: Tensor) -> Tensor:
        softmax = Softmax(torch.bmm(part, k, torch.float32), scale, q.dtype == torch.bfloat16)
        return torch.bmm(softmax.run_kernels(card)[0], v).unflatten(0, (batch, heads)).transpose(1, 2)

    return torch.cat(list(map(attended, q.flatten(0, 1).split(step, 1))), 1).contiguous().transpose(1, 2)


@_wide_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, scale: float, room: int) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)


wide_attention = torch.ops.fuse_pass.wide_attention.default
