"""Nearest-neighbour upsampling by whole factors: each value is read once and stored several times."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from fuse_kernels.op import declare
from fuse_kernels.plan import Plan

from . import formula
from .elementwise import plan_map
from .ends import Ends
from .op import ImageOp

MOST_COPIES = 64  # the stores are unrolled


@dataclass
class Upsample(ImageOp):
    repeats: list[int] = field(default_factory=list)  # one for each position axis; all 1 by default

    def factors(self) -> list[int]:
        return self.repeats or super().factors()

    def unsupported(self) -> str | None:
        if self.repeats and (len(self.repeats) != self.x.ndim - 2 or min(self.repeats) < 1):
            return "repeats needs one positive factor for each position axis"
        if self.tail_order:
            return "an upsampling returns no tail"
        if math.prod(self.repeats) > MOST_COPIES:
            return f"a value can be repeated at most {MOST_COPIES} times"
        return super().unsupported()

    def core(self, total: Tensor) -> Tensor:
        return formula.evaluate(self.program(self.after), total, self.operands)

    def plan_core(self, plan: Plan, ends: Ends, multiprocessors: int) -> None:
        plan_map(plan, ends, self.after)


declare("upsample", Upsample)
