"""The Triton kernel of some loop nests that share a launch."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fuse_kernels.ir.nodes import LoopNest
from fuse_kernels.plan import Launch
from fuse_kernels.sizes import Size, size_key
from fuse_kernels.toolchain import triton

from . import device_functions, lane_mixing
from .arithmetic import Arithmetic
from .aten_exact import functions, welford
from .jit import define
from .memory import Memory
from .source import WAIT, Source
from .tiling import Tiling

DEVICE_FUNCTIONS = {
    name: function
    for module in (device_functions, lane_mixing, functions, welford)
    for name, function in vars(module).items()
    if isinstance(function, triton.KernelInterface)
}


def launch_for(
    name: str,
    nests: Sequence[LoopNest],
    tilings: Sequence[Tiling],
    tensors: Mapping[Any, Tensor],
    over: Mapping[Any, str],
    memory: Callable[..., Memory] = Memory,
    waits_itself: bool = False,
) -> Launch:
    """Loop nests over the same outer rows take turns, so that what they all read, such as a table, is still in the
    cache.

    `over` names the inputs whose memory results take. With `waits_itself`, each `memory` writes the wait for the
    kernel ahead, and the next may start before that one has ended.
    """
    source = Source()
    with source.block("if EARLY"):  # it has started before the kernel ahead of it has ended
        if not waits_itself:
            source.line(WAIT)
        source.line("tl.extra.cuda.gdc_launch_dependents()")
    turns: dict[Hashable, list[tuple[LoopNest, Tiling]]] = {}
    for nest, tiling in zip(nests, tilings, strict=True):
        turns.setdefault(tuple(size_key(var.extent) for var in tiling.outer(nest)), []).append((nest, tiling))

    def between(number: str, first: Size, count: Size, only: bool) -> tuple[Any, str]:
        """Open the block for `count` values of `number` from `first`, in which the number is counted from there."""
        if only:
            return source.block("if True"), number
        own = source.let(f"{number} - {source.varying(first)}")
        return source.block(f"if ({own} >= 0) & ({own} < {source.varying(count)})"), own

    programs = 0
    for group in turns.values():
        slots = [tiling.slots(nest) for nest, tiling in group]
        outer = group[0][1].outer(group[0][0])
        count = math.prod(var.extent for var in outer) * sum(slots)
        block, program = between("tl.program_id(0)", programs, count, len(turns) == 1)
        programs += count
        with block:
            row = slot = program
            if outer:
                row, slot = (source.let(f"{program} {sign} {source.varying(sum(slots))}") for sign in ("//", "%"))
            for place, (nest, tiling) in enumerate(group):
                block, own = between(slot, sum(slots[:place]), slots[place], len(group) == 1)
                with block:
                    Arithmetic(memory(source, nest, tiling, tensors, row, own)).write_nest(over)
    text = "\n".join(
        [f"def _{name}({', '.join([*tensors, *source.parameters])}, EARLY: tl.constexpr):", *source.lines, ""]
    )
    written = tuple(tensors[tensor] for tensor in dict.fromkeys(s.tensor for nest in nests for s in nest.stores))
    arguments = (*tensors.values(), *source.parameters.values(), False)
    return Launch(compiled(f"_{name}", text), programs, tilings[0].warps, arguments, written, tilings[0].few)


@functools.lru_cache(maxsize=1024)
def compiled(name: str, text: str) -> Any:
    return define(name, text, DEVICE_FUNCTIONS)
