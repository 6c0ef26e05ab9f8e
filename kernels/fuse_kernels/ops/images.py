"""The op that runs a row program over (sample, channel, ...) tensors, and then fills the border of its first result."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch import Tensor

from fuse_kernels.codegen.buffer_reuse import overwritten
from fuse_kernels.codegen.image_memory import ImageMemory
from fuse_kernels.codegen.image_tiling import tiled
from fuse_kernels.codegen.kernel import launch_for
from fuse_kernels.ir.nodes import LoopNest, lanes_of
from fuse_kernels.op import FLOATS, declare
from fuse_kernels.plan import Plan
from fuse_kernels.sizes import same

from . import pad_border
from .rowwise import Rows


@dataclass
class Images(Rows):
    """The first row variable of each loop nest numbers samples, and its lanes are channels. See `ir.images`."""

    pad: list[int] = field(default_factory=list)  # Each axis behind the channels has a width before and one after,
    pad_modes: str = ""  # and one of `pad_border.MODES`.

    def preferred_order(self) -> tuple[int, ...]:
        return self.parsed.results["y0"].order

    def unsupported(self) -> str | None:
        if reason := super().unsupported():
            return reason
        outputs = self.outputs()
        if odd := [tensor.dtype for tensor in (*self.inputs, *outputs) if tensor.dtype not in FLOATS]:
            return f"the kernels take fp16, bf16 and fp32, not {odd[0]}"
        for nest in self.parsed.nests:
            places = {store.place.free for store in nest.stores}
            if len(places) > 1 or len(lanes_of(*nest.values)) > 1 or nest.across_heads:
                return "the stores of a loop nest must have the same variables, and all its lanes one extent"
        return (
            pad_border.unsupported(outputs[0].shape, self.pad, self.pad_modes) if self.pad or self.pad_modes else None
        )

    def reference(self) -> list[Tensor]:
        written = super().reference()
        if any(self.pad) and written[0].numel():
            pad_border.reference(written[0], self.pad, self.pad_modes)
        return written

    def plan(self, multiprocessors: int, spare: Collection[Tensor] = (), steady: Collection[Tensor] = ()) -> Plan:
        plan = Plan(self.outputs())
        tensors = self.tensors(plan.outputs)
        nests = [nest for nest in self.parsed.nests if not any(same(v.extent, 0) for v in nest.stores[0].place.free)]
        names = [name for name in tensors if any(tensors[name] is given for given in spare)]
        over = self.plan_nests(plan, nests, tensors, names, multiprocessors)
        plan.overwrites = [(tensors[result], tensors[given]) for result, given in over.items()]
        if any(self.pad) and not same(plan.outputs[0].numel(), 0):
            pad_border.plan_border(plan, plan.outputs[0], self.pad, self.pad_modes)
        return plan

    def plan_nests(
        self, plan: Plan, nests: list[LoopNest], tensors: dict[str, Tensor], spare: list[str], multiprocessors: int
    ) -> dict[str, str]:
        """Add the launches of the loop nests, and return the results that take the memory of `spare` inputs."""
        cuts = [tiled(nest, tensors, multiprocessors) for nest in nests]
        over = overwritten(nests, [tiling for _, tiling in cuts], tensors, spare)
        for nest, tiling in cuts:
            name = self.name if nest.reductions else "pointwise"
            used = {tensor: tensors[tensor] for tensor in nest.tensors}
            plan.launches.append(launch_for(name, [nest], [tiling], used, over, ImageMemory))
        return over


declare("images", Images)
