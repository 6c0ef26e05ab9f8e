"""A write between the two passes never gives a wrong gradient. Needed up to torch 2.16.

Inductor may save an input or a result where eager saves a tensor of its own: it drops copies, and computes cheap values
again. Its views have version counters of their own, so autograd misses a write to that memory. A copy is saved where
the model made one, or where the graph itself writes. Any other such value gets autograd's check and no copy, since it
may be as large as an LLM's logits.
"""

from typing import Any

from torch.fx import Graph, GraphModule, Node

from fuse_kernels.sizes import same_shape
from fuse_pass._torch import fx_graph, imports
from fuse_pass._torch.hooks import runs_our_pass
from fuse_pass._torch.tensor_meta import tree_leaves
from fuse_patterns.fx.nodes import (
    aten,
    fake,
    is_cast,
    is_noop,
    is_tensor,
    may_share_memory_with,
    memory_of,
    source,
    users,
)

from .fresh_outputs import FRESH, mark_places

with imports.optional():
    from torch._inductor import compile_fx
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.virtualized import V

CHECKED = "fuse_pass_checked"
# This view shares its base's version counter. It is detached, since no caller may write to a view that a Function made.
CHECKED_VIEW = """
def checked_view(base, size, stride, offset):
    return base.as_strided(size, stride, base.storage_offset() + offset).detach()
"""


def guard_against_writes() -> None:
    partition = compile_fx.partition_fn
    references: Any = PythonWrapperCodegen.get_output_refs

    def partition_fn(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        if not runs_our_pass():
            return partition(joint, *args, **kwargs)
        count = kwargs["num_fwd_outputs"]
        writable = _writable(joint.graph, count)
        forward, backward = partition(joint, *args, **kwargs)
        fresh = {place: name for place, name in joint.graph.output_node().meta.get(FRESH, {}).items() if place < count}
        _guard(forward, count, writable, fresh)
        return forward, backward

    def get_output_refs(wrapper: Any) -> list[str]:
        refs, checked = references(wrapper), V.graph.orig_gm.meta.get(CHECKED)
        if not checked or V.graph.cpp_wrapper or wrapper.get_graph_outputs() is not V.graph.graph_outputs:
            return refs
        wrapper.header.splice(CHECKED_VIEW)
        return [
            ref.replace("reinterpret_tensor(", "checked_view(") if place in checked else ref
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
    return graph.find_nodes(op="call_function", target=aten.copy_.default)


def _writable(joint: Graph, count: int) -> dict[str, bool]:
    """Return the caller's tensors that eager's backward pass does not read, and whether to save a copy of each."""
    backward = fx_graph.backward_nodes(joint) - {joint.output_node()}
    in_backward = backward | {node for node in joint.nodes if "recompute" in node.meta}
    read = {memory_of(node) for node in joint.nodes if not in_backward.isdisjoint(users(node))}
    copied = {may_share_memory_with(node) for node in joint.nodes if node not in backward and _is_a_copy(node)}
    written = {source(write) for write in _writes(joint) if write not in backward}
    return {
        name: node in written or may_share_memory_with(node) in copied
        for name, node in _callers_tensors(joint, count).items()
        if node not in backward and memory_of(node) not in read
    }


def _is_a_copy(node: Node) -> bool:
    """A change of layout is not meant as one, and a dropout that does nothing makes one only when it is traced."""
    if node.target is not aten.clone.default:
        return node.target is aten.copy.default or (is_cast(node) and is_noop(node))
    keeps_layout = "memory_format" not in node.kwargs or same_shape(fake(node).stride(), fake(source(node)).stride())
    return keeps_layout and "dropout" not in str(node.meta.get("source_fn_stack"))


def _guard(forward: GraphModule, count: int, writable: dict[str, bool], fresh: dict[int, str]) -> None:
    """The outputs behind the first `count` are the saved ones."""
    sharing: dict[Node, list[int]] = {}
    for place, node in enumerate(tree_leaves(forward.graph.output_node().args)):
        if is_tensor(node):
            sharing.setdefault(memory_of(node), []).append(place)
    checked: set[int] = set()
    for name, node in _callers_tensors(forward.graph, count).items():
        memory = memory_of(node)
        places = sharing.get(memory, [])
        if name not in writable or max(places, default=-1) < count:
            continue
        if not writable[name]:
            checked.update(places)
            continue
        for place in places:
            if place >= count:
                fresh[place] = f"saved {memory.name}"
            elif memory.op != "placeholder":
                fresh.setdefault(place, memory.name)
    mark_places(forward.graph, fresh)
    forward.meta[CHECKED] = sorted(checked)  # Inductor's cache key holds this.
