"""A model's copy that stands between its caller's tensor and the backward pass is kept. Needed up to torch 2.16.

Inductor drops the copy, or makes it again in the backward pass. Either way it saves memory that the caller may write.
"""

import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fuse_kernels.sizes import same_shape
from fuse_pass._torch import imports
from fuse_patterns.fx.nodes import (
    ancestors,
    fake,
    is_generated,
    is_view,
    may_share_memory_with,
    memory_of,
    source,
)

with imports.optional():
    from torch._inductor.fx_passes import post_grad

KEPT = "fuse_pass_kept"
COPYING_CALLS = ("aten.clone.default", "aten.copy.default", "aten._to_copy.default", "aten.cat.default")


def follow_marks() -> None:
    """Inductor leaves a copy alone whose arguments it cannot evaluate."""
    arguments = post_grad.get_fake_args_kwargs
    post_grad.get_fake_args_kwargs = lambda node: (False, (), {}) if KEPT in node.meta else arguments(node)  # type: ignore[assignment, return-value]


def mark(joint: Graph, backward: Collection[Node], callers: Collection[Node]) -> None:
    """`callers` own the memory that the caller can write."""
    cheap = ancestors(backward, _may_pass_on)
    may_be_saved = {memory_of(given) for node in cheap for given in node.all_input_nodes}
    for copy in joint.nodes:
        if copy in backward or "recompute" in copy.meta or not _is_a_copy(copy):
            continue
        original = may_share_memory_with(copy)
        if original in callers and copy in may_be_saved:
            copy.meta |= {KEPT: True, "recompute": CheckpointPolicy.MUST_SAVE}
        elif copy in callers and original in may_be_saved:
            copy.meta[KEPT] = True


def _may_pass_on(node: Node) -> bool:
    """Return whether its arguments may be saved in its place. A nested region returns what it saves."""
    return (
        is_generated(node) or is_view(node) or node.target in (operator.getitem, torch.ops.higher_order.invoke_subgraph)
    )


def _is_a_copy(node: Node) -> bool:
    """A change of layout is not meant as one. A decomposition or an idle dropout copies only when it is traced."""
    if str(node.meta.get("original_aten")) not in COPYING_CALLS or may_share_memory_with(node) is memory_of(node):
        return False
    if node.target is torch.ops.aten.copy.default:
        return not is_view(source(node))  # which is an assignment to a part of a tensor
    keeps_layout = "memory_format" not in node.kwargs or same_shape(fake(node).stride(), fake(source(node)).stride())
    return keeps_layout and "dropout" not in str(node.meta.get("source_fn_stack"))
