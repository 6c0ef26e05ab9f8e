"""GroupNorm takes one, two or three launches, by its size.

1. For a small one, each program holds its groups in registers, so they are read once.
2. For a middling one, programs store partial moments, and the programs of a second launch pool those that they need.
3. For a large one, the partial moments are pooled once, and a generated pointwise kernel does the rest.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from fuse_kernels.codegen.buffer_reuse import overwritten
from fuse_kernels.codegen.image_tiling import traffic
from fuse_kernels.codegen.template import TILING, ends_of, split_stores
from fuse_kernels.ir.nodes import Index, LoopNest, Value, lanes_of, replaced, walk
from fuse_kernels.ir.primitives import ROUNDINGS
from fuse_kernels.op import declare
from fuse_kernels.ops.images import Images
from fuse_kernels.plan import Plan, constant
from fuse_kernels.sizes import Size, cdiv, hint, power_of_two

from . import kernels
from .tiling import LOAD, choose_tiling, overlaps

LARGE = 2**20  # The memory of a tensor with fewer elements is not worth taking over.


@dataclass
class GroupNorm(Images):
    """`core(x)` is `(x - mean) * rsqrt(variance + eps)`, over a group's channels and all positions of its loop nest."""

    has_core: ClassVar[bool] = True

    groups: int = 1
    eps: float = 1e-5

    @property
    def positions(self) -> Size:
        """Return those of one sample, in the first loop nest that has a core."""
        nest = next(nest for nest in self.parsed.nests if nest.cores)
        return math.prod(var.extent for var in nest.rows[1:])

    def unsupported(self) -> str | None:
        if reason := super().unsupported():
            return reason
        for nest in (nest for nest in self.parsed.nests if nest.cores):
            channels = math.prod(hint(lane.extent) for lane in lanes_of(nest.stores[0].place))
            if self.groups < 1 or channels % self.groups:
                return f"{channels} channels do not divide into {self.groups} groups"
            whole = nest.cores[0].free == nest.stores[0].place.free
            if len(nest.cores) > 1 or nest.reductions or not whole or not split_stores(nest)[1].stores:
                return "a loop nest has one core of all its variables, and no other reduction"
        return None if math.isfinite(self.eps) else f"eps is {self.eps}"

    def core(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        grouped = x.reshape(x.shape[0], -1, self.groups, x.shape[-1] // self.groups)
        variance, mean = torch.var_mean(grouped, (1, 3), correction=0, keepdim=True)
        return ((grouped - mean) * torch.rsqrt(variance + self.eps)).reshape(x.shape)

    def plan_nests(
        self, plan: Plan, nests: list[LoopNest], tensors: dict[str, Tensor], spare: list[str], multiprocessors: int
    ) -> dict[str, str]:
        copies = [nest for nest in nests if not nest.cores]
        super().plan_nests(plan, copies, tensors, [], multiprocessors)
        spare = [name for name in spare if all(name not in nest.tensors for nest in copies)]
        chosen = [self._plan_nest(plan, nest, tensors, spare, multiprocessors) for nest in nests if nest.cores]
        return chosen[0] if chosen and all(each == chosen[0] for each in chosen) else {}

    def _plan_nest(
        self, plan: Plan, nest: LoopNest, tensors: dict[str, Tensor], spare: list[str], multiprocessors: int
    ) -> dict[str, str]:
        seen = traffic(nest, tensors)
        tiling, positions = choose_tiling(seen, self.groups, multiprocessors), seen.positions
        width, parts = seen.channels // self.groups, constant(tiling.parts)
        slots, pieces = overlaps(self.groups, width, tiling.step)
        cut = tuple(map(constant, (seen.channels, width, tiling.step, pieces)))
        programs = seen.samples * cdiv(seen.channels, tiling.step) * tiling.parts
        blocks = (power_of_two(slots), tiling.channels, tiling.positions // tiling.depth, tiling.depth)
        ends, (keeping, applying) = ends_of(nest, tensors), split_stores(nest)
        kept, results = ([tensors[str(store.tensor)] for store in part.stores] for part in (keeping, applying))
        applying = _reading_back(applying, keeping, tensors)
        # A store waits for the load that it is computed from, provided that no two threads load one element.
        shares_elements = tiling.warps > 1 and tiling.channels * tiling.positions < tiling.warps * LOAD
        per_sample = hint(seen.channels * positions)
        if shares_elements or per_sample < 4096 or hint(seen.samples) * per_sample < LARGE:
            spare = []
        over = overwritten([applying], [TILING], tensors, spare)

        args: tuple[object, ...]
        if tiling.launches == 1:
            args = (ends.args, cut, constant(positions), ends.prologue, ends.keep, ends.epilogue, self.eps, *blocks[:3])
            plan.launch(kernels._group_norm_resident, programs, tiling.warps, *args, writes=kept + results)
            return over
        partials = results[0].new_empty((seen.samples, self.groups, pieces, tiling.parts, 4), dtype=torch.float32)
        args = (ends.args, partials, cut, positions, parts, ends.prologue, ends.keep, *blocks)
        plan.launch(kernels._group_moments, programs, tiling.warps, *args, writes=[partials, *kept])
        records = power_of_two(pieces * tiling.parts)
        if tiling.launches == 2:
            ends = ends_of(applying, tensors)
            args = (
                ends.args,
                partials,
                cut,
                positions,
                parts,
                ends.prologue,
                ends.epilogue,
                self.eps,
                records,
                *blocks,
            )
            plan.launch(kernels._group_norm, programs, tiling.warps, *args, writes=results)
        else:
            mean, scale = (partials.new_empty((seen.samples, seen.channels)) for _ in range(2))
            args = (partials, mean, scale, cut, parts, self.eps, min(records, 2048), min(power_of_two(width), 1024))
            warps = min(cdiv(records, 128), 8)
            plan.launch(kernels._group_statistics, seen.samples * self.groups, warps, *args, writes=[mean, scale])
            statistics = tensors | {"mean": mean, "scale": scale}
            super().plan_nests(plan, [_given_statistics(applying)], statistics, [], multiprocessors)
        return over | overwritten([keeping], [TILING], tensors, [n for n in spare if n not in applying.tensors])


def _with_values(nest: LoopNest, known: dict[Value, Value]) -> LoopNest:
    return replace(nest, stores=tuple(replace(store, value=replaced(store.value, known)) for store in nest.stores))


def _reading_back(applying: LoopNest, keeping: LoopNest, tensors: dict[str, Tensor]) -> LoopNest:
    """Read the core's argument from where it was stored whole, in place of computing it again."""
    for store in keeping.stores:
        dtype, skips = tensors[str(store.tensor)].dtype, any(part.op == "within" for part in walk(store.index))
        if not skips and (dtype == torch.float32 or store.value.op == ROUNDINGS[dtype]):
            return _with_values(applying, {store.value: store.place})
    return applying


def _given_statistics(nest: LoopNest) -> LoopNest:
    (core,) = nest.cores
    at = Index.of(nest.rows[0]), sum(map(Index.of, lanes_of(core)), Index())
    centred = Value("sub", core.args[0], Value("load", "mean", *at))
    return _with_values(nest, {core: Value("mul", centred, Value("load", "scale", *at))})


declare("group_norm", GroupNorm)
