"""A part of a `cat` keeps memory of its own if it is written afterwards. Needed up to torch 2.11.

Inductor computes a part straight into the `cat`, so a later write in place to the part would change the `cat` too.
"""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fuse_pass._torch import imports
from fuse_pass._torch.hooks import runs_our_pass
from fuse_pass._torch.writes import written_arguments
from fuse_patterns.fx.nodes import memory_of, readers

with imports.optional():
    from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V


def copy_written_parts() -> None:
    stock = ir.ConcatKernel.create

    def create(parts: Sequence[Any], dim: int) -> Any:
        if runs_our_pass():
            cat = V.graph.current_node
            written = {id(V.graph.env[part]) for part in cat.all_input_nodes if _is_written_after(part, cat)}
            parts = [lowering.clone(part) if id(part) in written else part for part in parts]
        return stock(parts, dim)

    ir.ConcatKernel.create = staticmethod(create)  # type: ignore[method-assign, assignment]


def _is_written_after(part: Node, cat: Node) -> bool:
    memory = memory_of(part)
    later = (use for use in readers(memory) if use > cat)
    return any(isinstance(target, Node) and memory_of(target) is memory for use in later for target in _written(use))


def _written(call: Node) -> list[Any]:
    """A user's Triton kernel may write to any of its arguments."""
    if call.target is triton_kernel_wrapper_mutation:
        return call.all_input_nodes
    return written_arguments(call.target, call.args, call.kwargs)
