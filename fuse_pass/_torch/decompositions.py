"""The table of decompositions that the backend traces with, and the later decomposition of what it kept whole."""

import contextvars
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fuse_kernels.sizes import dense_strides, same, same_shape
from fuse_patterns.fx.nodes import aten

from . import imports
from .fx_graph import inline, traced_call
from .tensor_meta import counts_as_channels_last, hints

with imports.optional():
    from torch._inductor.decomposition import select_decomp_table
    from torch._prims_common import suggest_memory_format


_TRACING_WHOLE = contextvars.ContextVar("fuse_pass_tracing_whole", default=False)


def _group_norm_in_its_format(x: torch.Tensor, *args: Any) -> Any:
    """Return the whole op, with its input's memory format as in eager.

    Under torch 2.14 its fake result is contiguous.
    """
    if _TRACING_WHOLE.get():
        return NotImplemented
    token = _TRACING_WHOLE.set(True)
    try:
        result, *statistics = aten.native_group_norm.default(x, *args)
    finally:
        _TRACING_WHOLE.reset(token)
    return result.contiguous(memory_format=suggest_memory_format(x)), *statistics


class Table(dict):
    """This is Inductor's table less the ops kept `whole`. With `only`, no ops but those so named are decomposed."""

    def __init__(self, whole: Collection[Any], only: Collection[str] | None = None) -> None:
        super().__init__((op, rule) for op, rule in select_decomp_table().items() if op not in whole)
        self.whole = sorted(map(str, whole))
        self.only = only and sorted(only)
        for op in list(self) if only else ():
            name = op.__name__.split(".")[0]
            if name == "arange":
                self[op] = functools.partial(_of_integers, self[op])
            elif name == "cat":
                self[op] = functools.partial(_unless_channels_last, self[op])
            elif name not in only:  # type: ignore[operator]
                del self[op]
        self[aten.native_group_norm.default] = _group_norm_in_its_format
        if only:
            self[aten.view.default] = _view_with_eagers_strides

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (repr((self.whole, self.only)),)  # Newer releases pickle the table into a key.


def _of_integers(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    whole = all(isinstance(arg, int | torch.SymInt) for arg in args)
    return (
        rule(*args, **kwargs) if whole and not (kwargs.get("dtype") or torch.long).is_floating_point else NotImplemented
    )


def _unless_channels_last(rule: Callable[..., Any], tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """In eager a `cat` is contiguous unless all its inputs count as channels-last. Inductor's rule follows neither."""
    result = NotImplemented if all(map(counts_as_channels_last, tensors)) else rule(tensors, *args, **kwargs)
    return result if result is NotImplemented else _strictly_contiguous(result)


def _strictly_contiguous(x: torch.Tensor) -> torch.Tensor:
    """`contiguous` leaves the stride of an axis of size 1 as it is, though it may make `x` count as channels-last."""
    shape, strides = hints(x)
    if None in shape + strides or strides == dense_strides(shape, range(x.ndim)):
        return x.contiguous()
    return x.clone(memory_format=torch.contiguous_format)


def _view_with_eagers_strides(x: torch.Tensor, shape: Sequence[Any]) -> Any:
    """In eager an axis of size 1 gets the stride that `unsqueeze` would give it, and in tracing often another.

    That stride decides whether a convolution takes its input as channels-last, and so the order of later sums.
    """
    if free_unbacked_symbols(x):
        return NotImplemented
    with disable_proxy_modes_tracing():
        traced = x.view(shape)
        last = max((dim for dim, size in enumerate(traced.shape) if not same(size, 1)), default=0)
        ones = [dim for dim in range(last) if same(traced.shape[dim], 1)]
        steps = [traced.shape[dim + 1] * traced.stride(dim + 1) for dim in ones]
        if same(traced.numel(), 0) or same_shape([traced.stride(dim) for dim in ones], steps):
            return NotImplemented
    result = x.view([size for dim, size in enumerate(shape) if dim not in ones])
    for dim in ones:
        result = result.unsqueeze(dim)
    return result


def has_decomposition(op: Any) -> bool:
    return op in select_decomp_table()


def calls_of(graph: Graph, ops: Collection[Any]) -> list[Node]:
    return sorted(
        node for op in filter(has_decomposition, ops) for node in graph.find_nodes(op="call_function", target=op)
    )


def decompose(calls: Iterable[Node]) -> None:
    """Give Inductor these calls as it would have had them."""
    for node in list(calls):
        traced, inputs = traced_call(node.target, node.args, node.kwargs)
        traced.eliminate_dead_code()
        inherited = {key: item for key, item in node.meta.items() if key not in ("val", "tensor_meta")}
        results, _ = inline(traced, inputs, node, inherited)
        if isinstance(results, Node):
            node.replace_all_uses_with(results)
        else:
            for user in list(node.users):
                user.replace_all_uses_with(results[user.args[1]])
                node.graph.erase_node(user)
        node.graph.erase_node(node)
