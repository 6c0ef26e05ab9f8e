"""Our ops in Inductor's generated code: each op's plan becomes allocations and launches of Inductor's own.

The plan is made here, where the strides of the inputs are final. No op is left to call at run time.
"""

import dataclasses
import functools
from typing import Any

import sympy
import torch

from fuse_kernels import hardware
from fuse_kernels.op import OPS, Op
from fuse_kernels.ops.accumulate import accumulate
from fuse_kernels.ops.restride import restride
from fuse_pass._torch import inductor_ir, tensor_meta

from . import early_launch, shared_memory
from .entry_kernel import entry_for


def _lower(kind: type[Op], *args: Any, **kwargs: Any) -> list[Any] | None:
    """Return the op's results, or None to have it called whole."""
    args, kwargs = tensor_meta.tree_map_only(sympy.Expr, inductor_ir.size_of, (args, kwargs))
    given: Any = kind(*args, **kwargs)  # with Inductor's buffers for tensors
    leaves = tensor_meta.tree_leaves(given.arguments())
    device = max(
        (buffer.get_device() for buffer in filter(inductor_ir.is_buffer, leaves)), key=lambda d: d.type != "cpu"
    )
    if hardware.unsupported(device):
        return None
    buffers: dict[int, Any] = {}
    with inductor_ir.planning():
        order = given.preferred_order()
    dying = [] if kind.mutates else inductor_ir.dying_arguments()
    spare: list[torch.Tensor] = []

    def stand_in(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(stand_in, argument))
        if not inductor_ir.is_buffer(argument):
            return argument
        buffer = inductor_ir.settled(argument, order)
        fake = inductor_ir.stand_in(buffer)
        buffers[id(fake)] = buffer
        spare.extend(fake for each in dying if each is argument)
        return fake

    def resolve(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor) and id(argument) not in buffers:
            buffers[id(argument)] = inductor_ir.allocate(argument)
        return buffers.get(id(argument), argument)

    op = kind(*stand_in(given.arguments()))
    if op.no_kernel(device):
        return None
    early = early_launch.pays(kind, device)
    steady = early_launch.steady({x: buffers[id(x)] for x in op.tensor_arguments()}) if early else []
    with inductor_ir.planning():
        plan = op.plan(hardware.multiprocessors(device), spare, steady)
    for result, old in plan.overwrites:
        buffers[id(result)] = inductor_ir.in_memory_of(buffers[id(old)], result)
    for launch in plan.launches:
        nested, options = launch.call(early)
        entry = entry_for(dataclasses.replace(launch, args=nested))
        arguments = {name: resolve(argument) for name, argument in entry.arguments.items()}
        inductor_ir.launch(entry.kernel, entry.declaration, launch.programs, arguments, options)
    return [] if kind.mutates else list(map(resolve, plan.outputs))


def _restrided(buffer: Any, order: list[int]) -> Any:
    must_copy = shared_memory.would_show(inductor_ir.current_node())
    return inductor_ir.with_order(inductor_ir.copied(buffer) if must_copy else buffer, order)


@functools.cache
def register() -> None:
    inductor_ir.register_lowering(restride, _restrided)
    inductor_ir.register_lowering(accumulate, inductor_ir.accumulated)
    for kind in OPS.values():
        inductor_ir.register_lowering(kind.overload, functools.partial(_lower, kind))
