"""A plan: the buffers and launches of one call of an op, worked out from shapes and strides alone.

Eager code runs a plan with `run`. A compiler reads the same plan and emits the launches itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import hardware
from .sizes import Size
from .toolchain import tl

# Triton's default depends on its release. Where a rounding matters, the kernels keep it by inline PTX.
TRITON_OPTIONS = {"enable_fp_fusion": True}


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: Size
    warps: int
    args: tuple[Any, ...]  # nested tuples of tensors, sizes, constants and device functions
    writes: tuple[Tensor, ...]
    early: bool = False  # whether it gains from an early launch; its last argument then says that it has one

    def call(self, may_be_early: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return its arguments and Triton's options."""
        if self.early and may_be_early:
            return (*self.args[:-1], True), TRITON_OPTIONS | {"launch_pdl": True}
        return self.args, TRITON_OPTIONS


@dataclass
class Plan:
    """Its tensors are meta or fake ones, which stand for the op's inputs and for buffers to allocate."""

    outputs: list[Tensor]
    launches: list[Launch] = field(default_factory=list)
    overwrites: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # results, each with an input's memory

    def launch(
        self, kernel: Any, programs: Size, warps: int, *args: Any, writes: Sequence[Tensor], early: bool = False
    ) -> None:
        self.launches.append(Launch(kernel, programs, warps, args, tuple(writes), early))


def constant(size: Size) -> Size:
    """Have a size compiled in, unless it is symbolic."""
    return tl.constexpr(size) if isinstance(size, int) else size


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)([map_tensors(fn, item) for item in value])
    return fn(value) if isinstance(value, Tensor) else value


def run(plan: Plan, inputs: dict[int, Tensor], device: torch.device) -> list[Tensor]:
    """`inputs` gives the real tensor for the `id` of each stand-in that is an input."""
    real = dict(inputs)

    def resolve(t: Tensor) -> Tensor:
        if id(t) not in real:
            real[id(t)] = torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)
        return real[id(t)]

    def argument(t: Tensor) -> Any:
        return resolve(t) if resolve(t).device.type == device.type else resolve(t).item()  # a 0-d tensor on the CPU

    with torch.cuda.device(device if device.type == "cuda" else -1):
        for launch in plan.launches:
            args, options = launch.call(hardware.launches_early(device))
            launch.kernel[(launch.programs,)](*map_tensors(argument, args), num_warps=launch.warps, **options)
    return [resolve(t) for t in plan.outputs]
