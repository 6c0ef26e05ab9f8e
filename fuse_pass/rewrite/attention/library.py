"""The library's own operator is called with each key head once, and with no mask that a flag can replace."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels import hardware
from fuse_kernels.sizes import same
from fuse_pass.cost import attention as costs
from fuse_pass.cost.model import Estimate
from fuse_pass.fusion import Site
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.attention.found import EFFICIENT, FLASH, MASK_NAMES, Found
from fuse_patterns.attention.operands import Heads
from fuse_patterns.fx.nodes import arguments, aten, fake, is_cast, is_noop, is_view, output, users, without_noops

from .operands import emitted

KEYWORDS = ("attn_mask", "scale")  # These arguments cannot be given by position.
CHECKPOINTING = ("recompute", "ac_graph_id")  # These entries of a node's `meta` say that it is computed again.
MEANINGS = {"causal": "causal mask", "nothing": "empty mask"}


def library_site(found: Found, heads: Heads, meaning: str | None) -> "LibrarySite | None":
    """Return None if there is no better way to ask. `meaning` is what the mask hides, if that is proven."""
    assert found.operator
    target: Any = found.operator.target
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
        for backward in self._backward_calls():
            self._edit_backward(builder, backward)
        for old, new in self.parts.items():  # These are statistics and the like, which only a backward pass reads.
            old.replace_all_uses_with(new)
        for idle in [part for part in self.call.users if not part.users]:
            builder.erase_unused(idle)
        super().replace(builder, replacements)

    def _backward_calls(self) -> list[Node]:
        target = getattr(aten, f"{self.call.target.overloadpacket.__name__}_backward").default  # type: ignore[union-attr]
        calls = self.call.graph.find_nodes(op="call_function", target=target)
        return [call for call in calls if without_noops(arguments(call)["logsumexp"]) is output(self.call, 1)]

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


def _called(builder: GraphBuilder, before: Node, target: Any, given: dict[str, Any]) -> Node:
    keywords = {name: given.pop(name) for name in KEYWORDS if name in given}
    return builder.call(before, target, *given.values(), **{name: v for name, v in keywords.items() if v is not None})


def _is_summed(gradient: Node) -> bool:
    """Return whether it goes straight to a sum, and so not through a hook or a backward function of the user's."""
    if len(readers := users(gradient)) != 1:
        return False
    (only,) = readers
    passes_on = is_view(only) or is_noop(only) or is_cast(only)
    return only.target is aten.sum.dim_IntList or (passes_on and _is_summed(only))
