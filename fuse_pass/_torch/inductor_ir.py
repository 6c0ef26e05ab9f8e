"""The buffers and launches of Inductor's IR, which the lowering of our ops is made of."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx import Node

from fuse_kernels._torch.write_order import never_inline
from fuse_kernels.ops.accumulate import accumulate
from fuse_patterns.fx.nodes import aten

from . import imports
from .hooks import runs_our_pass
from .tensor_meta import tree_leaves
from .workarounds.triton_options import with_triton_options

with imports.optional():
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
    from torch._inductor import ir, lowering
    from torch._inductor.utils import convert_shape_to_symint
    from torch._inductor.virtualized import V


def register_lowering(overload: Any, lower: Callable[..., Any]) -> None:
    """Under our pass, whose key covers the kernels' source, `lower` handles the op. Otherwise it is called whole."""
    called_whole = lowering.fallback_handler(overload, add_to_fallback_set=False)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        lowered = lower(*args, **kwargs) if runs_our_pass() else None
        return called_whole(*args, **kwargs) if lowered is None else lowered

    lowering.register_lowering(overload, type_promotion_kind=None)(dispatch)
    lowering.add_layout_constraint(overload, None)  # type: ignore[arg-type]  # the ops take any strides


def is_buffer(argument: Any) -> bool:
    return isinstance(argument, ir.TensorBox)


def with_order(buffer: Any, order: Sequence[int]) -> Any:
    """Return the buffer, dense in that order: as it is, computed straight into that layout, or copied."""
    strides = ir.FlexibleLayout.fill_ordered(buffer.get_size(), list(reversed(order)))
    return _boxed(ir.ExternKernel.require_exact_strides(buffer, strides))


def copied(buffer: Any) -> Any:
    return lowering.clone(buffer)


def _boxed(node: Any) -> Any:
    return node if isinstance(node, ir.TensorBox) else ir.TensorBox(node)


def settled(buffer: Any, order: Sequence[int]) -> Any:
    """Return the buffer with final strides.

    If Inductor is still free to choose them and `order` fits, it takes that order.
    """
    fits = 0 < len(order) == len(buffer.get_size())
    base = buffer.data.unwrap_view() if isinstance(buffer.data, ir.BaseView) else buffer.data
    to_be_computed = base is not buffer.data and not ir.is_storage_and_layout(base)
    if fits and to_be_computed and V.graph.sizevars.statically_known_equals(base.get_numel(), buffer.get_numel()):
        buffer = ir.ExternKernel.copy_input(buffer)  # one kernel computes the values, in the view's shape
    stored = ir.ExternKernel.realize_input(buffer)  # this copies a view that no strides describe
    if fits and isinstance(stored.get_layout(), ir.FlexibleLayout):
        return with_order(stored, order)
    ir.as_storage_and_layout(stored, freeze=True)
    return _boxed(stored)


def size_of(expression: Any) -> Any:
    """Return as an int or a SymInt a size that Inductor holds as an expression."""
    return convert_shape_to_symint([expression])[0]


def stand_in(buffer: Any) -> torch.Tensor:
    """Return a fake tensor like a settled buffer."""
    assert not isinstance(buffer.get_layout(), ir.FlexibleLayout), "a plan is only right for the strides that it saw"
    shape, strides = (convert_shape_to_symint(sizes) for sizes in (buffer.get_size(), buffer.get_stride()))
    with planning():
        return torch.empty_strided(shape, strides, dtype=buffer.get_dtype(), device=buffer.get_device())


@contextlib.contextmanager
def planning() -> Iterator[None]:
    with V.fake_mode, V.graph.sizevars.shape_env.suppress_guards():
        yield


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _geometry(tensor: torch.Tensor) -> list[list[Any]]:
    return [list(map(_expression, sizes)) for sizes in (tensor.shape, tensor.stride())]


def allocate(like: torch.Tensor) -> Any:
    buffer = lowering.lowerings[aten.empty_strided.default](*_geometry(like), dtype=like.dtype, device=like.device)
    never_inline(buffer.data.data)
    return buffer


def dying_arguments() -> list[Any]:
    """Return the buffers of the matrix products and convolutions that the node being lowered takes once, and no other
    uses.
    """
    node = current_node()
    products = (aten.mm.default, aten.addmm.default, aten.bmm.default, accumulate)
    given = [leaf for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, Node)]
    last_use = [each for each in given if list(each.users) == [node] and given.count(each) == 1]
    return [
        V.graph.env[each]
        for each in last_use
        if isinstance(getattr(V.graph.env[each], "data", None), ir.StorageBox)  # a padded product is a view
        if each.target is aten.convolution.default
        or (each.target in products and isinstance(V.graph.env[each].data.data, ir.ExternKernelOut))
    ]


def accumulated(partial: Any, x: Any, weight: Any) -> Any:
    """Return `partial + x @ weight`, in the memory of `partial` if that is a library's result with no other use.

    Inductor's own fallback would keep what `addmm_` returns, and so that memory, until the graph ends.
    """
    if V.graph.cpp_wrapper or not any(partial is buffer for buffer in dying_arguments()):
        return lowering.lowerings[aten.addmm.default](partial, x, weight)
    inputs: Any = ir.ExternKernel.unwrap_storage([settled(buffer, [0, 1]) for buffer in (partial, x, weight)])
    nothing = ir.NoneLayout(device=partial.get_device())
    call = ir.MutatingFirstArgExternKernel(None, nothing, inputs, op_overload=aten.addmm_.default)
    V.graph.mark_buffer_mutated(partial.get_name())
    call.name = V.graph.register_buffer(call)
    V.graph.register_operation(call)
    return partial


def is_steady(buffer: Any) -> bool:
    """Return whether it is an input or a constant that the graph has not written so far."""
    name = buffer.get_name()
    return (name in V.graph.graph_inputs or name in V.graph.constants) and name not in V.graph.mutated_buffers


def is_from_a_kernel(buffer: Any) -> bool:
    """Return whether a kernel of this graph makes it. Other operators may only pass on what they are given."""
    return isinstance(V.graph.name_to_buffer.get(buffer.get_name()), ir.ComputedBuffer | ir.ExternKernelOut)


def current_node() -> Node:
    return V.graph.current_node


def current_graph() -> torch.fx.Graph:
    return V.graph.graph


def in_memory_of(buffer: Any, like: torch.Tensor) -> Any:
    return lowering.as_strided(buffer, *_geometry(like))


def launch(kernel: Any, declaration: Any, programs: Any, arguments: dict[str, Any], options: dict[str, Any]) -> None:
    """Have Inductor launch a Triton kernel. `declaration` has the same signature, and stores to what `kernel` does.

    Inductor finds what a kernel writes by compiling it to Triton IR at every launch. That is slow for a whole
    kernel, and on any failure every argument counts as written, so it is shown the declaration. Neither enters
    torch's table of kernels, which `aot_compile` saves whole and by their names.
    """
    with mock.patch.dict(kernel_side_table.id_to_kernel, {-1: declaration}):
        lowering.lowerings[triton_kernel_wrapper_mutation](
            kernel_idx=-1,
            constant_args_idx=kernel_side_table.add_constant_args({}),
            grid=[(_expression(programs), 1, 1)],
            tma_descriptor_metadata={},
            kwargs={name: _expression(argument) for name, argument in arguments.items()},
        )
    launched = V.graph.operations[-1]
    assert isinstance(launched, ir.UserDefinedTritonKernel)
    launched.get_kernel_and_metadata = lambda: (kernel.fn, kernel.configs, [], [])  # type: ignore[method-assign]
    launched.codegen = functools.partial(with_triton_options, launched.codegen, options)  # type: ignore[method-assign]
