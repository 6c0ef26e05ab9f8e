"""The library's own operator is called with each key head once, and with no mask that a flag can replace."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels import hardware
from fuse_kernels.ir.nodes import HEAD, LANE, Index, LoopNest, Program, Result, Store, Value, Var
from fuse_kernels.ir.text import text_of
from fuse_kernels.ops.rowwise import Rows
from fuse_kernels.sizes import same
from fuse_pass.cost import attention as costs
from fuse_pass.cost.model import Estimate
from fuse_pass.fusion import Site
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.attention.found import EFFICIENT, FLASH, MASK_NAMES, Found
from fuse_patterns.attention.operands import Heads
from fuse_patterns.fx.nodes import (
    arguments,
    aten,
    fake,
    is_cast,
    is_noop,
    is_view,
    may_share_memory_with,
    output,
    readers,
    users,
)

from .operands import emitted

KEYWORDS = ("attn_mask", "scale")  # These arguments cannot be given by position.
CHECKPOINTING = ("recompute", "ac_graph_id")  # These entries of a node's `meta` say that it is computed again.
MEANINGS = {"causal": "causal mask", "nothing": "empty mask"}


def library_site(found: Found, heads: Heads, meaning: str | None) -> "LibrarySite | None":
    """Return None if there is no better way to ask. `meaning` is what the mask hides, if that is proven."""
    assert found.operator
    target: Any = found.operator.target
    if any((gradient := output(call, 3)) and gradient.users for call in found.backward_calls()):
        meaning = None  # The mask needs a gradient.
    if target is EFFICIENT and (meaning or not found.mask) and _suits_flash(found):
        target = FLASH
    in_vectors = heads.k.is_in_vectors() and heads.v.is_in_vectors()
    groups = heads.repeats > 1 and not heads.tiled and in_vectors and target is not EFFICIENT
    return LibrarySite(found, target, heads if groups else None, meaning) if groups or meaning else None


def _suits_flash(found: Found) -> bool:
    """The efficient kernel takes masks but no groups, and flash attention groups but no masks."""
    (width, value_width), result = found.widths, fake(found.result)
    return (
        not hardware.unsupported(result.device)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and result.itemsize == 2
        and same(width, value_width)
        and width % 8 == 0
        and width <= 256
        and (not found.is_causal or same(*found.shape[2:]))
        and not found.has_other_results
    )


class LibrarySite(Site):
    differentiable = True

    def __init__(self, found: Found, target: Any, heads: Heads | None, meaning: str | None) -> None:
        assert found.operator
        self.found, self.call, self.target, self.heads, self.meaning = found, found.operator, target, heads, meaning
        self.nodes = found.nodes
        self.description = " + ".join(["grouped heads"] * bool(heads) + ([MEANINGS[meaning]] if meaning else []))
        self.changes: dict[str, Any] = {}
        if meaning:
            self.changes = {MASK_NAMES[self.call.target]: None, "is_causal": meaning == "causal"}

    def estimate(self) -> Estimate:
        return costs.estimate(self.found, self.heads, drawback=None)

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        first = len(builder.made)
        operands = {"key": self.heads.k, "value": self.heads.v} if self.heads else {}
        self.operands = {name: emitted(builder, self.call, operand) for name, operand in operands.items()}
        if self.found.has_other_results:
            self.operands = {name: _safe_to_save(builder, self.call, node) for name, node in self.operands.items()}
        given = arguments(self.call) | self.changes | self.operands
        if self.target is not self.call.target:
            given = {name: given[name] for name in ("query", "key", "value", "dropout_p", "is_causal", "scale")}
        call = _called(builder, self.call, self.target, given)
        self.parts = {
            old: builder.call(self.call, operator.getitem, call, old.args[1]) for old in self.call.users if old.users
        }
        for node in builder.made[first:]:
            node.meta |= {key: self.call.meta[key] for key in CHECKPOINTING if key in self.call.meta}
        return [(self.found.result, self.parts.pop(self.found.result))]

    def replace(self, builder: GraphBuilder, replacements: Sequence[tuple[Node, Node]]) -> None:
        for backward in self.found.backward_calls():
            self._edit_backward(builder, backward)
        for old, new in self.parts.items():  # These are statistics and the like, which only a backward pass reads.
            old.replace_all_uses_with(new)
        for idle in [part for part in self.call.users if not part.users]:
            builder.erase_unused(idle)
        super().replace(builder, replacements)

    def _edit_backward(self, builder: GraphBuilder, backward: Node) -> None:
        """The gradient of a group goes to its first head, and the graph goes on to add zeros for the others."""
        gradients = {user.args[1]: user for user in backward.users if user.users}
        groups = self.heads is not None and all(_is_summed(gradients[n]) for n in (1, 2) if n in gradients)
        given = arguments(backward) | self.changes | (self.operands if groups else {})
        call = _called(builder, backward, backward.target, given)
        for place, old in gradients.items():
            new = builder.call(backward, operator.getitem, call, place)
            if self.heads and groups and place in (1, 2):
                new = builder.call(backward, aten.unsqueeze.default, new, 2)
                new = builder.call(backward, aten.constant_pad_nd.default, new, [0] * 5 + [self.heads.repeats - 1])
                sizes = [builder.size(backward, size) for size in fake(old).shape]
                new = builder.call(backward, aten.reshape.default, new, sizes)
            builder.stale.update(old.replace_all_uses_with(new))
        for old in list(backward.users):
            builder.erase_unused(old)


def _safe_to_save(builder: GraphBuilder, before: Node, node: Node) -> Node:
    """The repeat was a copy, so the caller may overwrite a cache before the backward pass. Keep a copy that is smaller.

    It is an op of ours, since Inductor would drop a `clone`.
    """
    memory, tensor = may_share_memory_with(node), fake(node)
    if memory.op == "call_function" and not any(
        reader.op == "output" or reader.target is aten.copy_.default for reader in readers(memory)
    ):
        return node
    *rows, lane = map(Var, ("i0", "i1", HEAD, LANE), tensor.shape)
    index = tuple(map(Index.of, (*rows, lane)))
    nest = LoopNest(tuple(rows), (Store("y0", index, Value("load", "x0", *index)),))
    text, sizes = text_of(Program({"y0": Result(tensor.dtype, tensor.shape, (0, 1, 2, 3))}, (nest,)))
    return builder.call_op(before, Rows("copy", [node], text, [builder.size(before, size) for size in sizes]))[0]  # type: ignore[list-item]


def _called(builder: GraphBuilder, before: Node, target: Any, given: dict[str, Any]) -> Node:
    keywords = {name: given.pop(name) for name in KEYWORDS if name in given}
    return builder.call(before, target, *given.values(), **{name: v for name, v in keywords.items() if v is not None})


def _is_summed(gradient: Node) -> bool:
    """Return whether it goes straight to a sum, and so not through a hook or a backward function of the user's."""
    if len(users(gradient)) != 1:
        return False
    (only,) = users(gradient)
    passes_on = is_view(only) or is_noop(only) or is_cast(only)
    return only.target is aten.sum.dim_IntList or (passes_on and _is_summed(only))
