"""GroupNorm, in one, two or three launches by its size.

1. A small one: each program finds the moments of its groups and then normalises them, reading again from cache.
2. A middling one: programs store partial moments, and the programs of a second launch pool those that they need.
3. A large one: the partial moments are pooled once, and a plain elementwise launch does the rest.
"""

import dataclasses
import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import formula
from .group_tiling import choose_tiling
from .image import Ends, ImageOp, emit, gather, plan_map
from .moments import accumulate, combine, load_partials, locate, membership, partials_of
from .op import declare
from .plan import Plan
from .sizes import cdiv, hint, power_of_two
from .steps import evaluate
from .tiles import constant, index_type, tile_at


@dataclass
class GroupNorm(ImageOp):
    """`after` starts from `(x - mean) * rsqrt(variance + eps)`, so the weight and bias are among its operands."""

    groups: int = 1
    eps: float = 1e-5

    def unsupported(self) -> str | None:
        if self.x.ndim > 1 and (self.groups < 1 or hint(self.x.shape[1]) % self.groups):
            return f"{self.x.shape[1]} channels do not divide into {self.groups} groups"
        return super().unsupported() if math.isfinite(self.eps) else f"eps is {self.eps}"

    def core(self, total: Tensor) -> Tensor:
        if total.numel():
            grouped = total.reshape(total.shape[0], self.groups, -1)
            variance, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
            total = ((grouped - mean) * torch.rsqrt(variance + self.eps)).view(total.shape)
        return formula.evaluate(self.program(self.after), total, self.operands)

    def plan_core(self, plan: Plan, ends: Ends, multiprocessors: int) -> None:
        x, tiling = self.x, choose_tiling(ends, self.groups, multiprocessors)
        samples, channels = x.shape[:2]
        width, parts = channels // self.groups, tiling.parts
        per_unit = torch.sym_min(tiling.groups, torch.sym_max(tiling.channels // width, 1))
        units, chunks = cdiv(self.groups, per_unit), cdiv(width, tiling.channels)
        groups = tuple(map(constant, (channels, width, per_unit, units, chunks)))
        programs, each = samples * parts * units * chunks, parts * chunks
        extent = (groups, ends.positions, cdiv(ends.positions, tiling.positions), parts)
        blocks = (power_of_two(tiling.groups), tiling.channels, tiling.positions, index_type(ends.positions))

        partials = None
        if tiling.launches > 1:
            partials = x.new_empty((samples * self.groups, 3, each), dtype=torch.float32)
            args = (ends.source, partials, *extent, ends.before, *blocks)
            plan.launch(_group_moments, programs, tiling.warps, *args, writes=[partials, ends.total])
            if ends.total is not None:
                ends = dataclasses.replace(ends, x=ends.total, before=(), total=None)
        if tiling.launches < 3:
            formulas = (ends.before, ends.after(self.after), self.eps, power_of_two(each))
            args = (ends.source, ends.sink, partials, *extent, *formulas, *blocks)
            plan.launch(_group_norm, programs, tiling.warps, *args, writes=[ends.total, *ends.written])
            return
        mean, scale = (x.new_empty((samples, channels) + (1,) * (x.ndim - 2), dtype=torch.float32) for _ in range(2))
        args = (partials, mean, scale, width, each, self.eps, min(power_of_two(each), 2048), min(power_of_two(width), 1024))
        plan.launch(_group_statistics, samples * self.groups, 4, *args, writes=[mean, scale])
        operands = [*self.operands, mean, scale]
        after = "(x - {}) * {}; {}".format(*formula.OPERAND_NAMES[len(self.operands) :][:2], self.after)
        plan_map(plan, dataclasses.replace(ends, operands=operands), after)


declare("group_norm", GroupNorm)


@triton.jit
def _unit_groups(at: tl.tuple, groups: tl.tuple, SLOTS: tl.constexpr) -> tl.tuple:
    """A column of the unit's groups, numbered across samples, and which of its slots are in use."""
    slot, count = tl.arange(0, SLOTS)[:, None], groups[0] // groups[1]
    return at[0].to(tl.int64) * count + at[1] + slot, (slot < groups[2]) & (at[1] + slot < count)


@triton.jit
def _group_moments(source: tl.tuple, partials: tl.tensor, groups: tl.tuple, positions: tl.tensor, blocks: tl.tensor, parts: tl.tensor, BEFORE: tl.constexpr, SLOTS: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, WIDE: tl.constexpr) -> None:
    at = locate(tl.program_id(0), groups, parts, BC)
    member = membership(groups, at[2], at[3], SLOTS, BC)
    moments = accumulate(source, at, member, positions, blocks, parts, BEFORE, BC, BP, WIDE)
    group, used = _unit_groups(at, groups, SLOTS)
    each = parts * groups[4]
    for i in tl.static_range(3):
        tl.store(partials_of(partials, group, at[4] * parts + at[5], each) + i * each, moments[i], used)


@triton.jit
def _group_norm(source: tl.tuple, sink: tl.tuple, partials: tl.tensor, groups: tl.tuple, positions: tl.tensor, blocks: tl.tensor, parts: tl.tensor, BEFORE: tl.constexpr, AFTER: tl.constexpr, EPS: tl.constexpr, EACH: tl.constexpr, SLOTS: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, WIDE: tl.constexpr) -> None:
    at = locate(tl.program_id(0), groups, parts, BC)
    member = membership(groups, at[2], at[3], SLOTS, BC)
    if partials is None:
        count, mean, spread = accumulate(source, at, member, positions, blocks, parts, BEFORE, BC, BP, WIDE)
    else:
        group, used = _unit_groups(at, groups, SLOTS)
        index, each = tl.arange(0, EACH)[None, :], parts * groups[4]
        count, mean, spread = load_partials(partials_of(partials, group, index, each), used & (index < each), each)
    scale = tl.sum(tl.where(member, tl.rsqrt(spread / tl.maximum(count, 1.0) + EPS), 0.0), 0)[:, None]
    mean = tl.sum(tl.where(member, mean, 0.0), 0)[:, None]
    for block in range(at[5], blocks, parts):
        tile = tile_at(at[0], at[2], at[3], block, positions, BC, BP, WIDE)
        emit(sink, tile, evaluate(AFTER, (gather(source, tile, BEFORE) - mean) * scale, source[1], tile))


@triton.jit
def _group_statistics(partials: tl.tensor, means: tl.tensor, scales: tl.tensor, width: tl.tensor, each: tl.tensor, EPS: tl.constexpr, EACH: tl.constexpr, BC: tl.constexpr) -> None:
    """Pool one group's partial moments, and give each of its channels the mean and the reciprocal deviation."""
    group = tl.program_id(0).to(tl.int64)
    count, mean, spread = tl.zeros((1, 1), tl.float32), tl.zeros((1, 1), tl.float32), tl.zeros((1, 1), tl.float32)
    for first in range(0, each, EACH):
        index = first + tl.arange(0, EACH)[None, :]
        more = load_partials(partials_of(partials, group, index, each), index < each, each)
        count, mean, spread = combine(_pair(count, more[0]), _pair(mean, more[1]), _pair(spread, more[2]))
    for first in range(0, width, BC):
        channel = first + tl.arange(0, BC)[None, :]
        tl.store(means + group * width + channel, mean, channel < width)
        tl.store(scales + group * width + channel, tl.rsqrt(spread / count + EPS), channel < width)


@triton.jit
def _pair(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, 2)[None, :] == 0, a, b)
