"""How exact mode has Inductor's generated code call eager's own operators."""

from typing import Any

import torch
from torch.fx import Node

from fuse_patterns.fx.nodes import aten

from . import imports
from .inductor_ir import is_buffer

with imports.optional():
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V


def has_lowering(overload: Any) -> bool:
    return overload in lowering.lowerings


def keep_rounding(node: Node) -> None:
    """Inductor marks the nodes that must round as it traces them, and so misses those of a decomposition."""
    node.meta["low_precision_pointwise_barrier"] = True


def call_as_in_eager(node: Node, wrapper: str | None = None) -> None:
    """Have Inductor call the node's operator, on tensors with the strides that they have in eager.

    `wrapper` is Python source for a function, which the generated code then calls with the operator.
    """
    operator, originals = node.target, torch.fx.map_arg((node.args, node.kwargs), lambda given: given.meta.get("val"))

    def in_eagers_strides(given: Any, original: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(in_eagers_strides, given, original))
        return ir.ExternKernel.require_exact_strides(given, original.stride()) if is_buffer(given) else given

    def lower(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: in_eagers_strides(given, originals[1][name]) for name, given in kwargs.items()}
        args, first = in_eagers_strides(args, originals[0]), len(V.graph.operations)
        results = lowering.fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)
        for call in V.graph.operations[first:] if wrapper else ():
            if isinstance(call, ir.FallbackKernel) and call.op_overload is operator:
                call.python_kernel_name = f"{wrapper}({call.python_kernel_name})"
        return results

    lower.__name__, lower._inductor_lowering_function = f"eager_{node.name}", True  # type: ignore[attr-defined]
    lower._inductor_lowering_output_metadata_fn = lambda *_, **__: node.meta.get("val")  # type: ignore[attr-defined]
    node.target = lower


def is_called_by_inductor(overload: Any) -> bool:
    """Return whether stock Inductor calls the operator too, so that the strides of its fake results are
    to be trusted.
    """
    return overload in lowering.fallbacks or overload.overloadpacket in (
        aten.convolution,
        aten.mm,
        aten.addmm,
        aten.bmm,
    )
