"""The ops that run a row program."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from fuse_kernels import hardware
from fuse_kernels.codegen.buffer_reuse import overwritten
from fuse_kernels.codegen.kernel import launch_for
from fuse_kernels.codegen.tiling import tilings
from fuse_kernels.ir import reference, vectors
from fuse_kernels.ir.nodes import CONVERSIONS, FP8, LoopNest, Program, Value, walk
from fuse_kernels.ir.text import INDEX_STEPS, LINE_BREAK, parse
from fuse_kernels.op import Op, declare
from fuse_kernels.plan import Plan
from fuse_kernels.sizes import Size, dense_strides, hint, may_overlap, same

INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MOST_ROWS = 2**31 - 2**16  # of one loop nest; a tile of the last ones still has 32-bit numbers


@dataclass
class Rows(Op):
    """Runs `program` (see `text`), and returns the tensors that it declares. `name` is the kernel's in a profile."""

    has_core: ClassVar[bool] = False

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
        if not (self.inputs and self.parsed.nests and all(nest.stores for nest in self.parsed.nests)):
            return "a program needs an input, and a store in each loop nest"
        if any(sorted(result.order) != list(range(len(result.shape))) for result in self.parsed.results.values()):
            return "the order of a result must name each of its dimensions once"
        if not self.has_core and any(nest.cores for nest in self.parsed.nests):
            return "only a template has a core"
        tensors = self.tensors(self.written())
        for name, tensor in tensors.items():
            if name[0] == "y" and may_overlap(tensor):
                return f"{name} is written to, so it must not share elements among its own"
            if tensor.dtype not in (*CONVERSIONS.values(), *(INTEGERS if name[0] == "x" else [torch.uint8])):
                return f"the kernels take e4m3, fp16, bf16, fp32 and fp64, not {tensor.dtype}"
        return next(filter(None, (_fault(nest, tensors) for nest in self.parsed.nests)), None)

    def core(self, x: Tensor) -> Tensor:
        """Return the reference of a template's core. `x` has an axis for each row variable, and the lanes last."""
        raise NotImplementedError

    def reference(self) -> list[Tensor]:
        written = self.written()
        for nest in self.parsed.nests:
            reference.run(nest, self.tensors(written), self.core)
        return written

    def run_reference(self) -> list[Tensor]:
        return self._checked().reference()

    def plan(self, multiprocessors: int, spare: Collection[Tensor] = (), steady: Collection[Tensor] = ()) -> Plan:
        plan = Plan(self.written())
        if nests := [nest for nest in self.parsed.nests if not any(same(var.extent, 0) for var in nest.rows)]:
            tensors, cuts = self.tensors(plan.outputs), tilings(nests, multiprocessors)
            over = overwritten(
                nests, cuts, tensors, [name for name in tensors if any(tensors[name] is t for t in spare)]
            )
            plan.overwrites = [(tensors[result], tensors[given]) for result, given in over.items()]
            plan.launches.append(launch_for(self.name, nests, cuts, tensors, over))
        return plan


@dataclass
class RowsInPlace(Rows):
    """Writes to `targets`, the program's y0, y1, ..., and returns nothing. A nest may read the rows that it writes."""

    mutates: ClassVar[tuple[str, ...]] = ("targets",)

    targets: list[Tensor]

    def written(self) -> list[Tensor]:
        return self.targets

    def outputs(self) -> list[Tensor]:
        return []


def _fault(nest: LoopNest, tensors: dict[str, Tensor]) -> str | None:
    """Return why the loop nest could touch memory outside its tensors."""
    if math.prod(hint(var.extent) for var in nest.rows) > MOST_ROWS:
        return f"it has over {MOST_ROWS} rows"
    if any(str(store.tensor)[0] != "y" for store in nest.stores):
        return "only outputs can be written"
    for access in [*nest.loads, *(store.place for store in nest.stores)]:
        name, *index = access.args
        if name not in tensors or tensors[name].ndim != len(index):
            return f"there is no tensor {name} of rank {len(index)}"
        if any(hint(var.extent) <= 0 for var in (*access.free, *nest.rows)):
            continue
        for at, size in zip(index, tensors[name].shape, strict=True):
            if not (bounds := at.bounds()) or hint(bounds[0]) < 0 or hint(bounds[1]) >= hint(size):
                return f"an index into {name} can leave its shape {list(tensors[name].shape)}"
    for store in nest.stores:
        dtype = tensors[str(store.tensor)].dtype
        if dtype != FP8 and (store.value.op == "byte") != (dtype == torch.uint8):
            return "bytes and numbers cannot take each other's place"
    terms = [term for value in walk(nest.values) if value.op in INDEX_STEPS for term in value.args[0].terms]
    if any(isinstance(t, Value) and t.op == "load" and tensors[t.args[0]].is_floating_point() for t in terms):
        return "an index must be an integer"
    if fault := vectors.fault(nest):
        return fault
    if not all(vectors.takes_matrix(min(v.extent for v in m.free), tensors[m.args[0]].dtype) for m in nest.matrices):
        return f"a matrix must be in fp16, bf16 or fp32, and have at most {vectors.LARGEST_MATRIX} bytes"
    return None


declare("rows", Rows)
declare("rows_", RowsInPlace)
