"""A `cat` and its parts share no memory where a write would show it. Needed up to torch 2.16.

Inductor computes a part straight into the `cat`, and drops a `cat` that a `split` undoes. A write in place to either
side, in the graph or by its caller, would then change the other.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_aggregate

from fuse_pass._torch import imports
from fuse_pass._torch.hooks import runs_our_pass
from fuse_pass._torch.tensor_meta import tree_leaves
from fuse_pass._torch.writes import written_arguments
from fuse_patterns.fx.nodes import aten, memory_of, readers

with imports.optional():
    from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
    from torch._inductor import ir, lowering
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

DROPPED_CATS = ("splitwithsizes_cat_replace", "cat_splitwithsizes_replace")  # Inductor's patterns return their inputs.


def keep_apart() -> None:
    place, lower = ir.ConcatKernel.create, GraphLowering.call_function

    def create(parts: Sequence[Any], dim: int) -> Any:
        return place(_with_copies(parts, _shows_if_placed), dim)

    def call_function(graph: Any, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "__name__", None) in DROPPED_CATS:
            kwargs = _with_copies(kwargs, _shows_if_dropped)
        return lower(graph, target, args, kwargs)

    ir.ConcatKernel.create = staticmethod(create)  # type: ignore[method-assign, assignment]
    GraphLowering.call_function = call_function  # type: ignore[method-assign, assignment]


def _with_copies(parts: Any, shows: Callable[[Node, Node], bool]) -> Any:
    if not runs_our_pass():
        return parts
    cat = V.graph.current_node
    shown = {id(V.graph.env[part]) for part in cat.all_input_nodes if shows(memory_of(part), cat)}
    return map_aggregate(parts, lambda part: lowering.clone(part) if id(part) in shown else part)


def _shows_if_placed(part: Node, cat: Node) -> bool:
    if part.op != "call_function":  # Inductor copies an input or a constant anyway.
        return False
    if _is_written_after(part, cat):
        return True
    holders = list(_holders(cat))
    if any(_is_written_after(holder, cat) for holder in holders):
        return any(use is not cat for use in _uses(part))
    return _is_returned(part) and any(map(_is_returned, holders)) and _caller_gets_any([part, *holders])


def _shows_if_dropped(part: Node, cat: Node) -> bool:
    times = sum(isinstance(given, Node) and memory_of(given) is part for given in tree_leaves(cat.kwargs))
    if part.op == "call_function" and times == 1:
        return _shows_if_placed(part, cat)
    holders = list(_holders(cat))
    return any(_is_written_after(memory, cat) for memory in (part, *holders)) or _caller_gets_any(holders)


def _holders(cat: Node) -> Iterator[Node]:
    """Yield the nodes that may lie in a part's memory: the `cat`, the pieces of it, and a `cat` or pad of these."""
    yield cat
    for use in _uses(cat):
        dropped = getattr(use.target, "__name__", None) in DROPPED_CATS
        if dropped or use.target in (operator.getitem, aten.cat.default, aten.constant_pad_nd.default):
            yield from _holders(use)


def _uses(memory: Node) -> Iterator[Node]:
    return readers(memory, counts=lambda _: True)


def _is_returned(memory: Node) -> bool:
    return any(use.op == "output" for use in _uses(memory))


def _caller_gets_any(memories: list[Node]) -> bool:
    """What is only saved for the backward pass is never written by the caller."""
    if V.graph.is_inference:
        return any(map(_is_returned, memories))
    return any(memory_of(result) in memories for result in V.graph.user_visible_output_strides)


def _is_written_after(memory: Node, cat: Node) -> bool:
    later = (use for use in _uses(memory) if use > cat)
    return any(isinstance(target, Node) and memory_of(target) is memory for use in later for target in _written(use))


def _written(call: Node) -> list[Any]:
    """A user's Triton kernel may write to any of its arguments."""
    if call.target is triton_kernel_wrapper_mutation:
        return call.all_input_nodes
    return written_arguments(call.target, call.args, call.kwargs)
