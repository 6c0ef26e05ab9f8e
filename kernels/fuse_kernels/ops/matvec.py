"""The op that runs a row program whose sums are products with a weight."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from fuse_kernels.codegen.kernel import launch_for
from fuse_kernels.codegen.matvec_tiling import matvec_tilings, side_by_side, weights_of
from fuse_kernels.codegen.memory import Memory
from fuse_kernels.codegen.source import WAIT
from fuse_kernels.ir.nodes import Index, Part, Value
from fuse_kernels.op import declare
from fuse_kernels.plan import Plan
from fuse_kernels.sizes import same

from .rowwise import Rows


@dataclass
class Matvec(Rows):
    """In a loop nest that stores one sum for each row, the head numbers the weight's outputs:

    for i0, h in rows(2, 4096):
        y0[i0, h] = bf16(sum(x0[i0, j1024] * x1[h, j1024], j1024))
    """

    def plan(self, multiprocessors: int, spare: Collection[Tensor] = (), steady: Collection[Tensor] = ()) -> Plan:
        plan = Plan(self.outputs())
        if nests := [side_by_side(nest) for nest in self.parsed.nests if not any(same(v.extent, 0) for v in nest.rows)]:
            tensors = self.tensors(plan.outputs)
            cuts = matvec_tilings(nests, tensors, multiprocessors)
            ahead = {name for name, tensor in tensors.items() if any(tensor is each for each in steady)}
            memory = partial(_MatvecMemory, ahead=ahead)
            plan.launches.append(launch_for(self.name, nests, cuts, tensors, {}, memory, waits_itself=bool(ahead)))
        return plan


class _MatvecMemory(Memory):
    """What does not depend on the head, such as a norm of the input, is one row of the tile.

    The tensors `ahead` are loaded while the kernel in front still runs, unless their addresses need other values.
    """

    splits = ()

    def __init__(self, *args: Any, ahead: Collection[str]) -> None:
        super().__init__(*args)
        self.ahead, self.wait = ahead, len(self.source.lines)
        if ahead:
            with self.source.block("if EARLY"):
                self.source.line(WAIT)
            self.top = self.top and len(self.source.lines)

    def _load(self, load: Value, at: Index, spacing: int) -> str:
        direct = not any(isinstance(term, Value) for index in load.args[1:] for term in index.terms)
        if not (self.top and load.args[0] in self.ahead and direct):
            return super()._load(load, at, spacing)
        top, self.top = self.top, self.wait
        name = super()._load(load, at, spacing)
        self.wait, self.top = self.wait + 1, top + 1
        return name

    @cached_property
    def weights(self) -> list[Value]:
        return weights_of(self.nest)

    def rows_of(self, part: Part) -> int:
        return 1 if self.weights and self.head not in part.free else self.tiling.rows

    def _vector(self) -> int:
        sizes = [max(self.dtype(load.args[0]).itemsize, 2) for load in self.weights]
        return 16 // min(sizes) if sizes else super()._vector()

    def _load_options(self, load: Value) -> str:
        """A weight that only this program reads need not stay in the cache."""
        once = load in self.weights and all(var in load.free or same(var.extent, 1) for var in self.nest.rows)
        return ', eviction_policy="evict_first"' * once


declare("matvec", Matvec)
