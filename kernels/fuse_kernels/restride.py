"""A copy with its dimensions in another order in memory."""

from dataclasses import dataclass

from torch import Tensor

from .image import Ends, plan_map
from .op import FLOATS, Op, declare
from .plan import Plan
from .sizes import dense_strides
from .tiles import view


@dataclass
class Restride(Op):
    order: list[int]  # outermost first

    def unsupported(self) -> str | None:
        if sorted(self.order) != list(range(self.x.ndim)):
            return f"order must list each of the {self.x.ndim} dimensions once"
        return None

    def outputs(self) -> list[Tensor]:
        return [self.x.new_empty_strided(self.x.shape, dense_strides(self.x.shape, self.order))]

    def reference(self) -> list[Tensor]:
        return [self.x]

    def plan(self, multiprocessors: int) -> Plan:
        plan = Plan(self.outputs())
        assert self.x.dtype in FLOATS
        plan_map(plan, Ends(self.x, [], (), None, (view(plan.outputs[0], self.x.shape), (0,), ()), plan.outputs))
        return plan


declare("restride", Restride)
