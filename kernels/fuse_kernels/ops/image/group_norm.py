"""GroupNorm, in one, two or three launches by its size.

1. A small one: each program holds its groups in registers, so they are read once.
2. A middling one: programs store partial moments, and the programs of a second launch pool those that they need.
3. A large one: the partial moments are pooled once, and a plain elementwise launch does the rest.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuse_kernels.op import declare
from fuse_kernels.plan import Plan
from fuse_kernels.sizes import cdiv, hint, power_of_two

from . import formula
from .elementwise import plan_map
from .ends import Ends, emit, gather, keep
from .group_tiling import choose_tiling, overlaps
from .moments import accumulate, combine, groups_of, load_partials, locate, store_partials
from .op import ImageOp
from .tiles import constant, index_type, tile_at
from .unroll import evaluate


@dataclass
class GroupNorm(ImageOp):
    """`after` starts from `(x - mean) * rsqrt(variance + eps)`, so the weight and bias are among its operands."""

    groups: int = 1
    eps: float = 1e-5
    chunks: list[int] = field(default_factory=list)  # runs of frames (axis 2), each with statistics of its own

    def unsupported(self) -> str | None:
        if self.x.ndim > 1 and (self.groups < 1 or hint(self.x.shape[1]) % self.groups):
            return f"{self.x.shape[1]} channels do not divide into {self.groups} groups"
        if self.chunks and (self.x.ndim < 3 or min(self.chunks) < 1 or sum(self.chunks) != hint(self.x.shape[2])):
            return "chunks must be positive, and add up to the size of axis 2"
        return super().unsupported() if math.isfinite(self.eps) else f"eps is {self.eps}"

    def core(self, total: Tensor) -> Tensor:
        def normalised(x: Tensor) -> Tensor:
            grouped = x.reshape(x.shape[0], self.groups, -1)
            variance, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
            return ((grouped - mean) * torch.rsqrt(variance + self.eps)).view(x.shape)

        if total.numel():
            total = (
                torch.cat(list(map(normalised, total.split(self.chunks, 2))), 2) if self.chunks else normalised(total)
            )
        return formula.evaluate(self.program(self.after), total, self.operands)

    def reads_terms_once(self, ends: Ends, multiprocessors: int) -> bool:
        return not self.chunks and choose_tiling(ends, self.groups, multiprocessors).launches > 1

    def plan_core(self, plan: Plan, ends: Ends, multiprocessors: int) -> None:
        runs = zip(itertools.accumulate(self.chunks, initial=0), self.chunks, strict=False)
        for chunk in [dataclasses.replace(ends, frames=run) for run in runs] or [ends]:
            self._plan_chunk(plan, chunk, multiprocessors)

    def _plan_chunk(self, plan: Plan, ends: Ends, multiprocessors: int) -> None:
        x, tiling = self.x, choose_tiling(ends, self.groups, multiprocessors)
        samples, channels = x.shape[:2]
        width, parts, wide = channels // self.groups, tiling.parts, index_type(ends.positions)
        slots, pieces = overlaps(self.groups, width, tiling.step)
        cut = tuple(map(constant, (channels, width, tiling.step, pieces)))
        columns = samples * cdiv(channels, tiling.step)
        blocks = (power_of_two(slots), tiling.channels, tiling.positions // tiling.depth, tiling.depth, wide)

        args: tuple[object, ...]
        if tiling.launches == 1:
            formulas = (ends.before, ends.after(self.after), self.eps)
            args = (ends.source, ends.sink, cut, constant(ends.positions), *formulas, *blocks[:3])
            plan.launch(_group_norm_resident, columns, tiling.warps, *args, writes=[ends.total, *ends.written])
            return
        partials = x.new_empty((samples, self.groups, pieces, parts, 4), dtype=torch.float32)
        args = (ends.source, partials, cut, ends.positions, constant(parts), ends.before, *blocks)
        plan.launch(_group_moments, columns * parts, tiling.warps, *args, writes=[partials, ends.total])
        if ends.total is not None:
            ends = dataclasses.replace(ends, x=ends.total, before=(), total=None)
        records = power_of_two(pieces * parts)
        if tiling.launches == 2:
            formulas = (ends.before, ends.after(self.after), self.eps)
            args = (ends.source, ends.sink, partials, cut, ends.positions, constant(parts), *formulas, records, *blocks)
            plan.launch(_group_norm, columns * parts, tiling.warps, *args, writes=ends.written)
            return
        mean, scale = (x.new_empty((samples, channels) + (1,) * (x.ndim - 2), dtype=torch.float32) for _ in range(2))
        args = (
            partials,
            mean,
            scale,
            cut,
            constant(parts),
            self.eps,
            min(records, 2048),
            min(power_of_two(width), 1024),
        )
        plan.launch(_group_statistics, samples * self.groups, min(cdiv(records, 128), 8), *args, writes=[mean, scale])
        operands = [*self.operands, mean, scale]
        after = "(x - {}) * {}; {}".format(*formula.OPERAND_NAMES[len(self.operands) :][:2], self.after)
        plan_map(plan, dataclasses.replace(ends, operands=operands), after)


declare("group_norm", GroupNorm)


@triton.jit
def _group_norm_resident(
    source: tl.tuple,
    sink: tl.tuple,
    cut: tl.tuple,
    positions: tl.tensor,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    EPS: tl.constexpr,
    SLOTS: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    at = locate(tl.program_id(0), cut, 1)
    tile, member = tile_at(at[0], at[1], at[2], 0, positions, BC, BP, False), groups_of(at, cut, SLOTS, BC)[2]
    x, share = keep(source, tile, gather(source, tile, BEFORE)), 1.0 / (cut[1] * positions)
    x -= _group_sums(tl.where(tile[4], x, 0.0), member, cut[1]) * share
    variance = _group_sums(tl.where(tile[4], x * x, 0.0), member, cut[1]) * share
    emit(sink, tile, evaluate(AFTER, x * tl.rsqrt(variance + EPS), source[1], tile))


@triton.jit
def _group_sums(terms: tl.tensor, member: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """For each channel of a tile, the sum over its group."""
    sums = tl.sum(terms, 1)
    if terms.shape[0] % WIDTH == 0:
        grouped = tl.reshape(sums, (terms.shape[0] // WIDTH, WIDTH))
        sums = tl.reshape(tl.broadcast_to(tl.sum(grouped, 1, keep_dims=True), grouped.shape), sums.shape)
    else:
        sums = tl.sum(tl.where(member, tl.sum(tl.where(member, sums[None, :], 0.0), 1, keep_dims=True), 0.0), 0)
    return sums[:, None]


@triton.jit
def _group_moments(
    source: tl.tuple,
    partials: tl.tensor,
    cut: tl.tuple,
    positions: tl.tensor,
    parts: tl.tensor,
    BEFORE: tl.constexpr,
    SLOTS: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    at = locate(tl.program_id(0), cut, parts)
    group, held, member = groups_of(at, cut, SLOTS, BC)
    moments = accumulate(source, at, member, positions, parts, BEFORE, BC, BP, DEPTH, WIDE)
    store_partials(partials, at, group, held, cut, parts, moments)


@triton.jit
def _group_norm(
    source: tl.tuple,
    sink: tl.tuple,
    partials: tl.tensor,
    cut: tl.tuple,
    positions: tl.tensor,
    parts: tl.tensor,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    EPS: tl.constexpr,
    RECORDS: tl.constexpr,
    SLOTS: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    at = locate(tl.program_id(0), cut, parts)
    group, held, member = groups_of(at, cut, SLOTS, BC)
    count, mean, spread = load_partials(partials, at[0], group, held, cut, parts, tl.arange(0, RECORDS)[None, :])
    scale = tl.sum(tl.where(member, tl.rsqrt(spread / tl.maximum(count, 1.0) + EPS), 0.0), 0)[:, None]
    mean = tl.sum(tl.where(member, mean, 0.0), 0)[:, None]
    for block in range(at[3], (positions + BP * DEPTH - 1) // (BP * DEPTH), parts):
        tile = tile_at(at[0], at[1], at[2], block, positions, BC, BP * DEPTH, WIDE)
        emit(sink, tile, evaluate(AFTER, (gather(source, tile, BEFORE) - mean) * scale, source[1], tile))


@triton.jit
def _group_statistics(
    partials: tl.tensor,
    means: tl.tensor,
    scales: tl.tensor,
    cut: tl.tuple,
    parts: tl.tensor,
    EPS: tl.constexpr,
    RECORDS: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Pool one group's partial moments, and give each of its channels the mean and the reciprocal deviation."""
    channels, width, _, pieces = cut
    sample, group = tl.program_id(0) // (channels // width), tl.program_id(0) % (channels // width)
    index = tl.arange(0, RECORDS)[None, :]
    count, mean, spread = load_partials(partials, sample, group, True, cut, parts, index)
    for first in range(RECORDS, pieces * parts, RECORDS):
        more = load_partials(partials, sample, group, True, cut, parts, first + index)
        count, mean, spread = combine(_pair(count, more[0]), _pair(mean, more[1]), _pair(spread, more[2]))
    for first in range(0, width, BC):
        channel = first + tl.arange(0, BC)[None, :]
        offset = tl.program_id(0).to(tl.int64) * width + channel
        tl.store(means + offset, mean, channel < width)
        tl.store(scales + offset, tl.rsqrt(spread / count + EPS), channel < width)


@triton.jit
def _pair(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, 2)[None, :] == 0, a, b)
