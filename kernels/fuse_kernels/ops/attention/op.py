"""The op that computes attention without writing its scores."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from fuse_kernels.codegen.pointwise import device_function
from fuse_kernels.ir import reference
from fuse_kernels.ir.nodes import CONVERSIONS, Value, replaced, walk
from fuse_kernels.ir.text import parse_function
from fuse_kernels.op import FLOATS, Op, declare
from fuse_kernels.plan import Plan, constant
from fuse_kernels.sizes import broadcasts_to, cdiv, dense_strides, hint, plain, power_of_two, spans
from fuse_kernels.toolchain import tl

from . import kernels
from .tiling import WIDEST, Tile, block_width, choose_splits, is_decoding
from .visible_blocks import VisibleBlocks, bias_of, strided

S, BIAS = Value("load", "s"), Value("load", "bias")
PLAIN = "s + bias"
LONGEST = 2**24  # queries or keys. With no stride over 2**23, the offsets within a block have 32 bits.


def parameters(scalars: int) -> list[Value]:
    """Return those of a score function."""
    return [S, BIAS, *(Value("load", f"c{place}") for place in range(scalars))]


@dataclass
class Attention(Op):
    """Computes `softmax(score(q @ k.mT * scale, bias)) @ v` on [batch, heads, tokens, width], dense in that `order`.

    k and v may have fewer heads, which count as interleaved repeats or, if `tiled`, as whole copies. `mask` and `fill`
    give the bias, and `blocks` is their `VisibleBlocks` for this `tile`. `score` is a function in the row language,
    which is at most `bias` plus a moderate number, and may use the 0-d `scalars` as c0, c1, ... `sinks` has one more
    score for each row, with no value. A row that sees nothing gives zeros, or NaN if `nan_if_empty`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    blocks: Tensor | None
    sinks: Tensor | None
    scalars: list[Tensor]
    fill: float
    scale: float
    tile: list[int]
    order: list[int]
    score: str = PLAIN
    tiled: bool = False
    nan_if_empty: bool = False

    def unsupported(self) -> str | None:
        q, k, v = self.q, self.k, self.v
        if any(x.ndim != 4 or x.dtype != q.dtype for x in (q, k, v)) or q.dtype not in FLOATS:
            return "q, k and v must have four axes and one dtype, of fp16, bf16 and fp32"
        fit = spans(k.shape[:3], v.shape[:3]) and spans(q.shape[::3], k.shape[::3])
        if not (fit and hint(k.shape[1]) and hint(q.shape[1]) % hint(k.shape[1]) == 0):
            return f"the shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)} do not fit each other"
        if not all(hint(x.numel()) for x in (q, k, v)):
            return "the tensor is empty"
        if max(hint(q.shape[3]), hint(v.shape[3])) > WIDEST:
            return f"its heads are over {WIDEST} wide"
        if any(hint(x.shape[2]) > LONGEST or 2 * hint(x.stride(2) + x.stride(3)) > LONGEST for x in (q, k, v)):
            return f"it has over {LONGEST} tokens, or they lie too far apart"
        if sorted(self.order) != [0, 1, 2, 3] or len(self.tile) != len(Tile._fields):
            return f"order must name each axis once, and tile must give {', '.join(Tile._fields)}"
        if not 0 < self.scale < math.inf:
            return f"its scale is {self.scale}"
        if self.sinks is not None and not (self.sinks.ndim == 4 and broadcasts_to(self.sinks.shape, (*q.shape[:3], 1))):
            return "the sinks must broadcast to one score for each row"
        if any(scalar.ndim or not scalar.is_floating_point() for scalar in self.scalars):
            return "the scalars must be 0-d floats"
        parse_function(self.score, parameters(len(self.scalars)))
        return None if self.mask is None else self._wrong_with_mask(self.mask)

    def _wrong_with_mask(self, mask: Tensor) -> str | None:
        summary = VisibleBlocks(mask, self.fill, *self.tile[:2])
        if reason := summary.unsupported():
            return reason
        if not (broadcasts_to(mask.shape[:3], self.q.shape[:3]) and spans(mask.shape[3:], self.k.shape[2:3])):
            return "the mask must broadcast to the scores, and have all their keys"
        (like,) = summary.outputs()
        fits = self.blocks is not None and self.blocks.dtype == like.dtype and spans(self.blocks.shape, like.shape)
        return None if fits else "blocks must be the mask's summary for this tile"

    def outputs(self) -> list[Tensor]:
        shape = (*self.q.shape[:3], self.v.shape[3])
        return [self.q.new_empty_strided(shape, dense_strides(shape, self.order))]

    def reference(self) -> list[Tensor]:
        heads, group = self.q.shape[1], self.q.shape[1] // self.k.shape[1]
        bias = self.q.new_zeros((), dtype=torch.float32) if self.mask is None else bias_of(self.mask, self.fill)
        bias, names = bias.expand(*self.q.shape[:3], self.k.shape[2]), parameters(len(self.scalars))
        score, scalars = parse_function(self.score, names), [scalar.float() for scalar in self.scalars]
        results = []
        for head in range(heads):
            own = head % self.k.shape[1] if self.tiled else head // group
            products = self.q[:, head].float() @ self.k[:, own].float().mT * self.scale
            scores = reference.pointwise(score, dict(zip(names, [products, bias[:, head], *scalars], strict=True)))
            if self.sinks is not None:
                scores = torch.cat([scores, self.sinks.expand(*self.q.shape[:3], 1)[:, head].float()], 2)
            weights = scores.softmax(2)[..., : self.k.shape[2]]
            if not self.nan_if_empty:
                weights = weights.masked_fill(scores.isneginf().all(2, keepdim=True), 0)
            results.append(weights @ self.v[:, own].float())
        return [torch.stack(results, 1)]

    def plan(self, multiprocessors: int, spare: Collection[Tensor] = (), steady: Collection[Tensor] = ()) -> Plan:
        plan, tile = Plan(self.outputs()), Tile(*self.tile)
        (out,), (batch, heads, queries, width) = plan.outputs, map(plain, self.q.shape)
        _, key_heads, keys, value_width = map(plain, self.v.shape)
        group, packed = heads // key_heads, is_decoding(queries)
        tiles = cdiv(queries * (group if packed else 1), tile.rows)
        programs = batch * (key_heads if packed else heads) * tiles
        splits = choose_splits(programs, queries, keys, tile, multiprocessors)
        sums, states = out, None
        if splits > 1:
            sums, states = (out.new_empty((*out.shape[:3], splits, n), dtype=torch.float32) for n in (value_width, 2))

        _, _, *scalars = names = parameters(len(self.scalars))
        score = parse_function(self.score, names)
        unbiased = _without_bias(score)
        tensors = (self.q, self.k, self.v, self.mask, self.blocks, self.sinks, sums)
        widths = (width, value_width, block_width(width), block_width(value_width))
        plan.launch(
            kernels._attention,
            programs * splits,
            tile.warps,
            *(None if tensor is None else strided(tensor) for tensor in tensors),
            *(states, (queries, keys, tiles)),
            tuple(self.scalars) or None,
            device_function(score, [S, BIAS], scalars),
            None if unbiased == S else device_function(unbiased, [S], scalars),
            *(tl.constexpr(self.scale), tl.constexpr(self.fill), self.nan_if_empty, key_heads, group, self.tiled),
            *(packed, splits, *widths, tile.rows, tile.keys, tile.stages, False),
            writes=[out] if states is None else [sums, states],
            early=packed,
        )
        if states is not None:
            blocks = (power_of_two(splits), power_of_two(value_width))
            args = (sums, states, strided(out), constant(queries), self.nan_if_empty, heads, splits, value_width)
            warps = min(cdiv(math.prod(blocks), 512), 8)
            rows = batch * heads * queries
            plan.launch(kernels._attention_join, rows, warps, *args, *blocks, False, writes=[out], early=packed)
        return plan


def _without_bias(score: Value) -> Value:
    """Return the score where the bias is 0."""
    known: dict[Value, Value] = {}
    for value in walk([score]):
        args = [known.get(arg, arg) for arg in value.args]
        if value.op == "add" and BIAS in args:
            known[value] = args[args[0] == BIAS]
        elif value.op == "where" and args[0] == BIAS:
            known[value] = args[2]
        elif value.op in CONVERSIONS and args[0].op == value.op:
            known[value] = args[0]
        else:
            known[value] = Value(value.op, *args)
    return replaced(known[score], {BIAS: Value("number", 0.0)})


declare("attention", Attention)
