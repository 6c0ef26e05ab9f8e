"""A write to a tensor subclass is noticed when its inner tensor was saved. Needed up to torch 2.16.

The graph saves inner tensors, and a write counts only on the subclass, such as a DTensor. So the generated code names
the saved memory that needs a check, and the call around it finds the subclasses that own it.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fuse_pass._torch import imports
from fuse_pass._torch.hooks import runs_our_pass

with imports.optional():
    from torch._functorch._aot_autograd.descriptors import SubclassGetAttrAOTInput, SubclassGetAttrAOTOutput
    from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd

_WATCHED: ContextVar[set[int]] = ContextVar("watched")


def has_a_subclass(joint: Graph) -> bool:
    inputs = [node.meta.get("desc") for node in joint.find_nodes(op="placeholder")]
    described = [*inputs, *joint.output_node().meta.get("desc", ())]
    return any(isinstance(each, SubclassGetAttrAOTInput | SubclassGetAttrAOTOutput) for each in described)


def watched(saved: Tensor) -> Tensor:
    """Generated code calls this on a saved tensor that its caller could write."""
    _WATCHED.get(set()).update(_memories(saved))
    return saved


def check_what_is_watched() -> None:
    """Torch builds this function from a cached graph too."""
    build = AOTDispatchAutograd.post_compile

    def post_compile(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        forward = build(*args, **kwargs)
        return _with_checks(forward) if runs_our_pass() else forward

    AOTDispatchAutograd.post_compile = staticmethod(post_compile)  # type: ignore[method-assign]


def _with_checks(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def call(args: list[Any]) -> Any:
        inputs, first_node = list(args), torch.autograd._get_sequence_nr()  # The call empties its list.
        memories: set[int] = set()
        token = _WATCHED.set(memories)
        try:
            results = forward(args)
        finally:
            _WATCHED.reset(token)
        if memories:
            tensors = [each for each in (*inputs, *results) if isinstance(each, Tensor)]
            subclasses = filter(is_traceable_wrapper_subclass, tensors)
            owners = [each for each in subclasses if not memories.isdisjoint(_memories(each))]
            if owners and (backward := _backward_node(tensors, first_node)):
                backward.register_prehook(_check_of(owners))
        return results

    return call


def _memories(tensor: Any) -> Iterator[int]:
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _memories(getattr(tensor, name))
    elif isinstance(tensor, Tensor):
        yield tensor.untyped_storage()._cdata


def _backward_node(tensors: Iterable[Tensor], first_node: int) -> Any:
    """Return the graph's node in autograd. A view or a write to an input may stand between it and these tensors."""
    pending: list[Any] = [each.grad_fn for each in tensors]
    while pending:
        if (node := pending.pop()) and node._sequence_nr() >= first_node:
            if isinstance(node, BackwardCFunction):
                return node
            pending += [earlier for earlier, _ in node.next_functions]
    return None


def _check_of(owners: Iterable[Any]) -> Callable[[Any], None]:
    """Detached past its subclass, a tensor still shares the version counter, but keeps no inner tensor alive."""
    with torch._C.DisableTorchFunction(), no_dispatch():
        counters = [(type(each).__name__, each.detach(), each._version) for each in owners if not each.is_inference()]

    def check(_: Any) -> None:
        if torch.compiler.is_compiling():  # Compiled autograd traces this, and a trace cannot read a version.
            return
        for name, counter, version in counters:
            if counter._version != version:
                raise RuntimeError(
                    f"a {name} of shape {list(counter.shape)} that a compiled graph saved for its backward pass has "
                    "been modified by an inplace operation. Clone it in the model, or write it after backward()."
                )

    return check
