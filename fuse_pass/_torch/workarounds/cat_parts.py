"""A `cat` and its parts share no memory where a write would show it. Needed up to torch 2.16.

Inductor computes a part straight into the `cat`, and drops a `cat` that a `split` undoes. A write in place to either
side, in the graph or by its caller, would then change the other. A dropped `cat` also takes on its part's strides and
offset, so it is kept where a reader goes by those.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_aggregate

from fuse_kernels.sizes import is_dense_in_any_order
from fuse_pass._torch import imports
from fuse_pass._torch.hooks import runs_our_pass
from fuse_pass._torch.inductor_ir import current_node
from fuse_pass._torch.tensor_meta import tree_leaves
from fuse_pass._torch.writes import written_arguments
from fuse_patterns.fx.nodes import aten, fake, is_view, memory_of, readers

with imports.optional():
    from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
    from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
    from torch._inductor import ir, lowering
    from torch._inductor.graph import GraphLowering
    from torch._inductor.pattern_matcher import LoweringPatternEntry
    from torch._inductor.virtualized import V

DROPPED_CATS = ("splitwithsizes_cat_replace", "cat_splitwithsizes_replace")  # Inductor's patterns return their inputs.
HOLDERS = (operator.getitem, aten.cat.default, aten.constant_pad_nd.default)


def keep_apart() -> None:
    place, lower, drop = ir.ConcatKernel.create, GraphLowering.call_function, LoweringPatternEntry.apply

    def create(parts: Sequence[Any], dim: int) -> Any:
        return place(_with_copies(parts, _shows_if_placed), dim)

    def call_function(graph: Any, target: Any, args: Any, kwargs: Any) -> Any:
        if _drops_a_cat(target):
            kwargs = _with_copies(kwargs, _shows_if_dropped)
        return lower(graph, target, args, kwargs)

    def apply(pattern: Any, match: Any, graph: Any, node: Node) -> None:
        if not (_drops_a_cat(pattern.handler) and runs_our_pass() and _is_read_by_strides(node)):
            drop(pattern, match, graph, node)

    LoweringPatternEntry.apply = apply  # type: ignore[method-assign, assignment]
    ir.ConcatKernel.create = staticmethod(create)  # type: ignore[method-assign, assignment]
    GraphLowering.call_function = call_function  # type: ignore[method-assign, assignment]


def _is_read_by_strides(node: Node) -> bool:
    """Inductor hands a custom op the tensor that it writes through `as_strided`."""
    views = (aten.as_strided.default, aten.view.dtype)
    strided = (*views, aten.as_strided_scatter.default, auto_functionalized, auto_functionalized_v2)
    return any(user.target in strided or (is_view(user) and _is_read_by_strides(user)) for user in node.users)


def _with_copies(parts: Any, shows: Callable[[Node, Node], bool]) -> Any:
    if not runs_our_pass():
        return parts
    cat = current_node()
    shown = {id(V.graph.env[part]) for part in cat.all_input_nodes if shows(memory_of(part), cat)}
    return map_aggregate(parts, lambda part: lowering.clone(part) if id(part) in shown else part)


def _shows_if_placed(part: Node, cat: Node) -> bool:
    if part.op != "call_function":  # Inductor copies an input or a constant anyway.
        return False
    if _is_written_after(part, cat):
        return True
    others = [use for use in _uses(part) if use is not cat]
    if not others:
        return False
    holders = _holders([cat])
    if any(_is_written_after(holder, cat) for holder in holders):
        return True
    twins = {part, *_holders(use for use in others if _drops_a_cat(use.target))}
    return any(map(_is_returned, twins)) and any(map(_is_returned, holders)) and _caller_gets_any(twins | holders)


def _shows_if_dropped(part: Node, cat: Node) -> bool:
    views = [given for given in tree_leaves(cat.kwargs) if isinstance(given, Node) and memory_of(given) is part]
    cannot_overlap = len(views) == 1 and is_dense_in_any_order(fake(views[0]))
    if part.op == "call_function" and cannot_overlap:
        return _shows_if_placed(part, cat)
    holders = _holders([cat])
    return any(_is_written_after(memory, cat) for memory in (part, *holders)) or any(map(_is_returned, holders))


def _drops_a_cat(handler: Any) -> bool:
    return getattr(handler, "__name__", None) in DROPPED_CATS


def _holders(cats: Iterable[Node]) -> set[Node]:
    """Return the nodes that may lie in a part's memory: the `cats`, their pieces, and a `cat` or pad of these."""
    found, pending = set(), list(cats)
    while pending:
        if (holder := pending.pop()) not in found:
            found.add(holder)
            pending += [use for use in _uses(holder) if _drops_a_cat(use.target) or use.target in HOLDERS]
    return found


def _uses(memory: Node) -> Iterator[Node]:
    return readers(memory, counts=lambda _: True)


def _is_returned(memory: Node) -> bool:
    return any(use.op == "output" for use in _uses(memory))


def _caller_gets_any(memories: set[Node]) -> bool:
    """What is only saved for the backward pass is never written by the caller."""
    if V.graph.is_inference:
        return any(map(_is_returned, memories))
    return any(memory_of(result) in memories for result in V.graph.user_visible_output_strides)


def _is_written_after(memory: Node, cat: Node) -> bool:
    later = (use for use in _uses(memory) if use > cat)
    return any(isinstance(target, Node) and memory_of(target) is memory for use in later for target in _written(use))


def _written(call: Node) -> list[Any]:
    """A user's Triton kernel may write to any of its arguments.

    `fx_graph.written_in_place` says so of every subgraph too, which would cost a copy in front of FlexAttention.
    """
    if call.target is triton_kernel_wrapper_mutation:
        return call.all_input_nodes
    return written_arguments(call.target, call.args, call.kwargs)
