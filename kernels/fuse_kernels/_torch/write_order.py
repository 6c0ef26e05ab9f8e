"""Inductor is kept from writing memory that is still to be read, in a graph with an op of ours.

Inductor drops copies and makes writes in place, and then tracks them by the names of buffers. That misses a read
through a view and, in torch 2.11, any read between two writes. Needed up to torch 2.16.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
ORDERED = "fuse_pass_ordered"  # With this in its module's `meta`, a graph counts as ours.


@functools.cache
def order_inductors_writes() -> None:
    """Wrap Inductor's lowering and its scheduler. Graphs that are not ours are compiled as by stock Inductor."""
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import Scheduler, SchedulerNode

    lower, fusable, compute = GraphLowering.call_function, Scheduler.can_fuse, Scheduler.compute_dependencies
    recompute = SchedulerNode.recompute_size_and_body

    def call_function(graph: Any, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable:
            args, kwargs = _before_write(graph, target, args, kwargs) if is_ours(graph) else (args, kwargs)
        result = lower(graph, target, args, kwargs)
        return _retyped(graph, result) if target is aten.view.dtype and is_ours(graph) else result

    def can_fuse(scheduler: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        allowed = fusable(scheduler, first, second, *args, **kwargs)  # which may reorder their loops
        return allowed and not (_would_race(scheduler, first, second) or _would_race(scheduler, second, first))

    def compute_dependencies(scheduler: Any) -> None:
        compute(scheduler)
        _wait_for_reads_of_aliases(scheduler)

    def recompute_size_and_body(node: Any, *args: Any, **kwargs: Any) -> None:
        before = node.read_writes
        recompute(node, *args, **kwargs)
        _keep_waiting(node, before)

    GraphLowering.call_function, Scheduler.can_fuse = call_function, can_fuse  # type: ignore[method-assign, assignment]
    Scheduler.compute_dependencies = compute_dependencies  # type: ignore[method-assign, assignment]
    SchedulerNode.recompute_size_and_body = recompute_size_and_body  # type: ignore[method-assign, assignment]


def called_ops(graph: torch.fx.Graph) -> Iterator[Any]:
    """Yield each node's target. An op that writes may still be the first argument of its functional form."""
    return (node.args[0] if "auto_functionalized" in node.name and node.args else node.target for node in graph.nodes)


def has_our_op(graph: torch.fx.Graph) -> bool:
    return any(getattr(op, "namespace", None) == "fuse_pass" for op in called_ops(graph))


@functools.lru_cache(maxsize=1)
def _holds_our_op(lowering: "weakref.ref[Any]") -> bool:
    module = lowering().module  # type: ignore[union-attr]
    return ORDERED in module.meta or has_our_op(module.graph)


def is_ours(lowering: Any) -> bool:
    return _holds_our_op(weakref.ref(lowering))


def _memories(graph: Any, value: Any) -> set[str]:
    """Return the buffers in which it lies or, if it is yet to be computed, from which it would be."""
    name = value.maybe_get_name()
    return {_memory(graph, each) for each in ([name] if name else value.get_read_names())}


def _memory(graph: Any, name: str) -> str:
    """Return the buffer that owns the memory. A view in a dtype of another size has a name of its own."""
    buffer = graph.name_to_buffer.get(name)
    aliased = buffer and buffer.get_inputs_that_alias_output()
    return _memory(graph, aliased[0]) if aliased else name


def by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


def written_names(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def _before_write(graph: Any, target: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return the call's arguments, with a copy for each that reads the memory that the call writes.

    The scheduler joins such a copy to the write again where each element is read at the place that it goes to.
    """
    from torch._inductor import ir, lowering

    given, names = by_name(target, args, kwargs), written_names(target)
    written = [
        buffer for buffer in tree_leaves([given.get(name) for name in names]) if isinstance(buffer, ir.TensorBox)
    ]
    if not written or (target is aten.copy_.default and args[0] is args[1]):
        return args, kwargs
    for buffer in written:
        buffer.realize()
    memories = {memory for buffer in written for memory in _memories(graph, buffer)}

    def copied(buffer: Any) -> Any:
        if memories.isdisjoint(_memories(graph, buffer)):
            return buffer
        copy = lowering.clone(buffer)
        copy.realize()
        return copy

    given = {name: arg if name in names else tree_map_only(ir.TensorBox, copied, arg) for name, arg in given.items()}
    for node in _needed_as_they_are(graph, memories):
        graph.env[node] = copied(graph.env[node])
    for buffer in [buffer for buffer in graph.buffers if _memory(graph, buffer.get_name()) in memories]:
        graph.mark_buffer_mutated(buffer.get_name())  # which computes whatever reads it
        never_inline(buffer)
    return tuple(given.values())[: len(args)], {name: given[name] for name in kwargs}


def _retyped(graph: Any, view: Any) -> Any:
    """A temporary is copied if it is to be scattered into: through this view Inductor would convert the values."""
    from torch._inductor import lowering

    def is_scattered_into(node: torch.fx.Node) -> bool:
        return any(
            "index_put_" in str(user.target) or (getattr(user.target, "is_view", False) and is_scattered_into(user))
            for user in node.users
            if user.args and user.args[0] is node
        )

    stored_in_input = view.maybe_get_name() and not _memories(graph, view).isdisjoint(graph.graph_inputs)
    if stored_in_input or not is_scattered_into(graph.current_node):
        return view
    copy = lowering.clone(view)
    copy.realize()
    return copy


def _needed_as_they_are(graph: Any, memories: set[str]) -> Iterator[torch.fx.Node]:
    """Yield the earlier nodes that may lie in the memory that is now written, though the graph has them as other
    tensors.

    One is a part of a `cat`, computed straight into it. Another is the new value of a second input, as in a swap.
    """
    from torch._inductor import ir

    now = graph.current_node
    parts = {b.get_name() for b in graph.buffers if isinstance(b.layout, ir.NonOwningLayout)}
    parts = {name for name in parts if _memory(graph, name) in memories}
    for node, value in list(graph.env.items()) if parts else ():
        is_part = isinstance(value, ir.TensorBox) and value.maybe_get_name() in parts
        if is_part and node not in now.all_input_nodes[:1] and any(user > now for user in node.users):
            yield node
    if now.target is aten.copy_.default and now.args[0].op == "placeholder":
        for later in now.graph.find_nodes(op="call_function", target=aten.copy_.default):
            if later > now and later.args[0] is not now.args[0] and later.args[1] in graph.env:
                yield later.args[1]


def never_inline(buffer: Any) -> None:
    """Keep Inductor from inlining a buffer that is written after it was made.

    Inductor puts the formula of a buffer that reads nothing, such as an empty one, in place of a load from it. It
    knows better once the buffer is written, but not inside a subgraph such as FlexAttention's `score_mod`.
    """
    buffer._force_realize = True


def _wait_for_reads_of_aliases(scheduler: Any) -> None:
    """Once a tensor has been written, Inductor no longer has the next write wait for a read through a complex view."""
    from torch._inductor.dependencies import WeakDep
    from torch._inductor.virtualized import V

    readers: dict[str, list[Any]] = {}
    for node in scheduler.nodes if is_ours(V.graph) else ():
        for output in (output for output in node.get_outputs() if output.get_mutations()):
            memory = _memory(V.graph, scheduler.mutation_real_name.get(output.get_name(), output.get_name()))
            for name in (name for reader in readers.get(memory, ()) for name in reader.get_buffer_names()):
                node.add_fake_dep(WeakDep(name, mutating_buf=output.get_name()))
        for read in (read for read in node.read_writes.reads if not isinstance(read, WeakDep)):
            real = scheduler.mutation_real_name.get(read.name, read.name)
            if (memory := _memory(V.graph, real)) != real:
                readers.setdefault(memory, []).append(node)


def _keep_waiting(node: Any, before: Any) -> None:
    """When torch 2.11 reshapes the loops of a CPU kernel, it forgets which reads and writes the kernel waits for."""
    from torch._inductor.dependencies import StarDep, WeakDep
    from torch._inductor.virtualized import V
    from torch.utils._ordered_set import OrderedSet

    if is_ours(V.graph):
        waits = OrderedSet(read for read in before.reads if isinstance(read, WeakDep | StarDep))
        node.set_read_writes(node.read_writes.with_read(waits).rename(node.mutation_renames))


def _would_race(scheduler: Any, reader: Any, writer: Any) -> bool:
    """Return whether in one kernel `reader` would read an element that `writer` changes in place from
    another thread.
    """
    from torch._inductor.dependencies import WeakDep
    from torch._inductor.virtualized import V

    def real(access: Any) -> str:
        return scheduler.mutation_real_name.get(access.name, access.name)

    def place(access: Any) -> tuple[Any, ...]:
        return real(access), getattr(access, "size", None), getattr(access, "size", None) and access.index

    writes = [write for node in writer.get_nodes() for write in node.read_writes.writes if real(write) != write.name]
    if not (writes and is_ours(V.graph)):
        return False
    reads = [read for node in reader.get_nodes() for read in node.read_writes.reads if not isinstance(read, WeakDep)]
    side_by_side = reader.is_foreach() or writer.is_foreach()  # each tensor of a list has threads of its own
    return any(
        side_by_side or place(read) != place(write)
        for write in writes
        for read in reads
        if _memory(V.graph, real(read)) == _memory(V.graph, real(write))
    )
