"""A tensor that is saved for the backward pass is not overwritten unnoticed. Needed up to torch 2.16.

Inductor may save an input or a result where eager saves a value computed from it. Its views have version counters of
their own, so autograd misses a write to that memory. What the graph itself overwrites is copied. The rest gets
autograd's check and no copy, since it may be as large as an LLM's logits.
"""

from typing import Any

from torch.fx import Graph, GraphModule, Node

from fuse_pass._torch import fx_graph, imports
from fuse_pass._torch.hooks import runs_our_pass
from fuse_pass._torch.tensor_meta import tree_leaves
from fuse_pass._torch.workarounds.fresh_outputs import FRESH, mark_places, oldest_state
from fuse_patterns.fx.nodes import ancestors, aten, is_tensor, memory_of, source, users

from . import kept_copies, subclass_writes

with imports.optional():
    from torch._inductor import compile_fx, config
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.virtualized import V

CHECKED, WATCHED = "fuse_pass_checked", "fuse_pass_watched"
# This view shares its base's version counter. It is detached, since no caller may write to a view that a Function made.
CHECKED_VIEW = """
def checked_view(base, size, stride, offset):
    if base.is_inference():
        return reinterpret_tensor(base, size, stride, offset)
    return base.as_strided(size, stride, base.storage_offset() + offset).detach()
"""


def guard_against_writes() -> None:
    partition = compile_fx.partition_fn
    references: Any = PythonWrapperCodegen.get_output_refs

    def partition_fn(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        if not runs_our_pass():
            return partition(joint, *args, **kwargs)
        count = kwargs["num_fwd_outputs"]
        tensors = _callers_tensors(joint.graph, count)
        callers = {name: memory_of(node) for name, node in tensors.items()}
        # In a nested region, the nodes of both passes are tagged as the backward pass's.
        second_pass = fx_graph.backward_nodes(joint.graph) - ancestors(tensors.values()) - {joint.graph.output_node()}
        unread = set(callers.values()) - _read_by_eager(joint.graph, second_pass)
        kept_copies.mark(joint.graph, second_pass, set(callers.values()))
        forward, backward = partition(joint, *args, **kwargs)
        forward.meta[WATCHED] = subclass_writes.has_a_subclass(joint.graph)
        fresh = {place: name for place, name in joint.graph.output_node().meta.get(FRESH, {}).items() if place < count}
        _guard(forward, count, {name for name, memory in callers.items() if memory in unread}, fresh)
        return forward, backward

    def get_output_refs(wrapper: Any) -> list[str]:
        refs, checked = references(wrapper), V.graph.orig_gm.meta.get(CHECKED)
        if not checked or wrapper.get_graph_outputs() is not V.graph.graph_outputs:
            return refs
        wrapper.header.splice(CHECKED_VIEW)
        form = "{}"
        if V.graph.orig_gm.meta[WATCHED]:
            wrapper.header.splice(f"from {subclass_writes.__name__} import watched")
            form = "watched({})"
        return [
            form.format(ref.replace("reinterpret_tensor(", "checked_view(")) if place in checked else ref
            for place, ref in enumerate(refs)
        ]

    compile_fx.partition_fn = partition_fn  # type: ignore[assignment]
    PythonWrapperCodegen.get_output_refs = get_output_refs  # type: ignore[method-assign, assignment]


def _callers_tensors(graph: Graph, count: int) -> dict[str, Node]:
    """Return the inputs, their new values and the first `count` results, under names that outlast the partition."""
    found: dict[str, Any] = {node.name: node for node in graph.find_nodes(op="placeholder")}
    found |= {f"new {source(write).name}": write.args[1] for write in _writes(graph)}
    found |= {f"result {place}": node for place, node in enumerate(tree_leaves(graph.output_node().args)[:count])}
    return {name: node for name, node in found.items() if is_tensor(node)}


def _writes(graph: Graph) -> list[Node]:
    """Return the forward pass's writes to the inputs."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [write for write in writes if write.meta.get("partitioner_tag") != "must_be_in_backward"]


def _read_by_eager(joint: Graph, backward: set[Node]) -> set[Node]:
    """Return the memory that eager's backward pass reads, and that no correct program writes before it."""
    readers = backward | {node for node in joint.nodes if "recompute" in node.meta}
    return {memory_of(node) for node in joint.nodes if not readers.isdisjoint(users(node))}


def _returns_from_python() -> bool:
    """The checked views must be made at each call. A CUDA graph leaves them out only if it is a partition."""
    return not config.cpp_wrapper and (config.graph_partition or not config.triton.cudagraphs)


def _guard(forward: GraphModule, count: int, writable: set[str], fresh: dict[int, str]) -> None:
    """The outputs behind the first `count` are the saved ones."""
    sharing: dict[Node, list[int]] = {}
    for place, node in enumerate(tree_leaves(forward.graph.output_node().args)):
        if is_tensor(node):
            sharing.setdefault(memory_of(node), []).append(place)
    saved = {memory: places for memory, places in sharing.items() if places[-1] >= count}
    last_values = {source(write): memory_of(write.args[1]) for write in _writes(forward.graph)}  # type: ignore[arg-type]
    overwritten = [memory for memory in saved if last_values.get(oldest_state(memory), memory) is not memory]
    callers = (memory_of(node) for name, node in _callers_tensors(forward.graph, count).items() if name in writable)
    exposed = [memory for memory in callers if memory in saved]
    unchecked, checked = ([], exposed) if _returns_from_python() else (exposed, [])
    for memory in unchecked:
        if memory.op != "placeholder":  # A result keeps its memory, as it is listed first.
            fresh |= {place: fresh.get(place, memory.name) for place in saved[memory] if place < count}
    for memory in (*overwritten, *unchecked):
        fresh |= {place: f"saved {memory.name}" for place in saved[memory] if place >= count}
    mark_places(forward.graph, fresh)
    # Inductor's cache key holds this.
    forward.meta[CHECKED] = sorted({place for memory in checked for place in saved[memory]})
