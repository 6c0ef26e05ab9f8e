"""The ops that run a row program."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from .. import hardware
from ..op import Op, declare
from ..plan import Plan
from ..sizes import Size, dense_strides, hint, may_overlap, same
from . import reference
from .kernel import launch_for
from .overwriting import overwritten
from .text import LINE_BREAK, parse
from .tiling import tilings
from .values import BOUNDED, CONVERSIONS, DIVISIONS, FP8, Job, Program, Value, walk

INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MOST_ROWS = 2**31 - 2**16  # of one job; a tile of the last ones still has 32-bit numbers


@dataclass
class Rows(Op):
    """Runs `program` (see `text`), and returns the tensors that it declares. `name` is the kernel's in a profile."""

    name: str
    inputs: list[Tensor]
    program: str
    sizes: list[Size]

    def __post_init__(self) -> None:
        self.program = self.program.replace("\n", LINE_BREAK)

    @cached_property
    def parsed(self) -> Program:
        return parse(self.program, self.sizes)

    def tensors(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        return {f"{kind}{n}": t for kind, given in (("x", self.inputs), ("y", outputs)) for n, t in enumerate(given)}

    def devices(self) -> list[torch.device]:
        """As in PyTorch, a 0-d tensor on the CPU goes with any device."""
        placed = [tensor.device for tensor in self.tensor_arguments() if tensor.ndim or not tensor.is_cpu]
        return list(dict.fromkeys(placed)) or [torch.device("cpu")]

    def no_kernel(self, device: torch.device) -> str | None:
        uses_fp8 = "e4m3" in self.program or any(tensor.dtype == FP8 for tensor in self.inputs)
        return super().no_kernel(device) or (hardware.lacks_fp8(device) if uses_fp8 else None)

    def written(self) -> list[Tensor]:
        return self.outputs()

    def outputs(self) -> list[Tensor]:
        like = next(tensor for tensor in self.inputs if tensor.device == self.devices()[0])
        return [
            like.new_empty_strided(result.shape, dense_strides(result.shape, result.order), dtype=result.dtype)
            for result in self.parsed.results.values()
        ]

    def unsupported(self) -> str | None:
        if not (self.name.isidentifier() and self.name.isascii()):
            return f"{self.name!r} cannot be the name of a kernel"
        if not (self.inputs and self.parsed.jobs and all(job.stores for job in self.parsed.jobs)):
            return "a program needs an input, and a store in each job"
        if any(sorted(result.order) != list(range(len(result.shape))) for result in self.parsed.results.values()):
            return "the order of a result must name each of its dimensions once"
        tensors = self.tensors(self.written())
        for name, tensor in tensors.items():
            if name[0] == "y" and may_overlap(tensor):
                return f"{name} is written to, so it must not share elements among its own"
            if tensor.dtype not in (*CONVERSIONS.values(), *(INTEGERS if name[0] == "x" else [torch.uint8])):
                return f"the kernels take e4m3, fp16, bf16, fp32 and fp64, not {tensor.dtype}"
        return next(filter(None, (_fault(job, tensors) for job in self.parsed.jobs)), None)

    def reference(self) -> list[Tensor]:
        written = self.written()
        for job in self.parsed.jobs:
            reference.run(job, self.tensors(written))
        return written

    def run_reference(self) -> list[Tensor]:
        return self._checked().reference()

    def plan(self, multiprocessors: int, spare: Collection[Tensor] = ()) -> Plan:
        plan = Plan(self.written())
        if jobs := [job for job in self.parsed.jobs if not any(same(var.extent, 0) for var in job.rows)]:
            tensors, cuts = self.tensors(plan.outputs), tilings(jobs, multiprocessors)
            over = overwritten(
                jobs, cuts, tensors, [name for name in tensors if any(tensors[name] is t for t in spare)]
            )
            plan.overwrites = [(tensors[result], tensors[given]) for result, given in over.items()]
            plan.launches.append(launch_for(self.name, jobs, cuts, tensors, over))
        return plan


@dataclass
class RowsInPlace(Rows):
    """Writes to `targets`, the program's y0, y1, ..., and returns nothing. A job may read the rows that it writes."""

    mutates: ClassVar[tuple[str, ...]] = ("targets",)

    targets: list[Tensor]

    def written(self) -> list[Tensor]:
        return self.targets

    def outputs(self) -> list[Tensor]:
        return []


def _fault(job: Job, tensors: dict[str, Tensor]) -> str | None:
    """Why the job could touch memory outside its tensors."""
    if math.prod(hint(var.extent) for var in job.rows) > MOST_ROWS:
        return f"it has over {MOST_ROWS} rows"
    if any(str(store.tensor)[0] != "y" for store in job.stores):
        return "only outputs can be written"
    for access in [*job.loads, *(store.place for store in job.stores)]:
        name, *index = access.args
        if name not in tensors or tensors[name].ndim != len(index):
            return f"there is no tensor {name} of rank {len(index)}"
        if any(hint(var.extent) <= 0 for var in (*access.free, *job.rows)):
            continue
        for at, size in zip(index, tensors[name].shape, strict=True):
            if not (bounds := at.bounds()) or hint(bounds[0]) < 0 or hint(bounds[1]) >= hint(size):
                return f"an index into {name} can leave its shape {list(tensors[name].shape)}"
    for store in job.stores:
        dtype = tensors[str(store.tensor)].dtype
        if dtype != FP8 and (store.value.op == "byte") != (dtype == torch.uint8):
            return "bytes and numbers cannot take each other's place"
    terms = [term for value in walk(job.values) if value.op in BOUNDED + DIVISIONS for term in value.args[0].terms]
    if any(isinstance(t, Value) and t.op == "load" and tensors[t.args[0]].is_floating_point() for t in terms):
        return "an index must be an integer"
    return None


declare("rows", Rows)
declare("rows_", RowsInPlace)
