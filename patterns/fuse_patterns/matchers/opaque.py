"""An op of another library that stands where a step of a chain would, as a rotation's own kernel does."""

from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from fuse_kernels.sizes import hint
from fuse_patterns.fx.nodes import fake, is_foreign, is_tensor, is_view, numel, users
from fuse_patterns.region.cache_writes import write_at
from fuse_patterns.region.supported_ops import can_follow

from .rope import rotation_at
from .written_norms import row_norm

REACH = 16  # steps on either side


def name_of(call: Node) -> str:
    wrapped = call.target is torch.ops.higher_order.auto_functionalized_v2
    return str(call.args[0] if wrapped else call.target).removesuffix(".default")


def is_attention(node: Node) -> bool:
    return node.op == "call_function" and any(word in name_of(node).lower() for word in ("attention", "attn"))


def chain_around(call: Node) -> tuple[str | None, str | None] | None:
    """Return the steps before and after a foreign op that works on each row, if they would be parts of a site."""
    inputs = [given for given in call.all_input_nodes if is_tensor(given) and fake(given).ndim]
    if not (is_foreign(call) and inputs) or is_attention(call):
        return None
    results = [call] if is_tensor(call) else [user for user in users(call) if is_tensor(user)]
    rows = [given for given in inputs if any(numel(given) == numel(result) for result in results)]
    if not rows or any(_is_weight(given, rows[0]) for given in inputs if given is not rows[0]):
        return None
    before = _nearest(rows, lambda node: node.all_input_nodes, _step_before)
    after = _nearest([user for result in results for user in users(result)], users, _step_after)
    after = "quantiser" if any(fake(result).itemsize == 1 for result in results) else after
    return (before, after) if (before and after) or after == "rotation" else None


def _is_weight(given: Node, rows: Node) -> bool:
    """A matrix with a side as long as the rows belongs to a product, unless it has one row for each token."""
    shape, (*outer, width) = list(map(hint, fake(given).shape)), map(hint, fake(rows).shape)
    return len(shape) == 2 and width in shape and shape[0] not in outer


def _step_before(node: Node) -> str | None:
    return "rotation" if rotation_at(node) else "norm" if node.op == "call_function" and row_norm(node) else None


def _step_after(node: Node) -> str | None:
    if node.op != "call_function":
        return None
    found = {
        "rotation": rotation_at(node),
        "attention": is_attention(node) or node.target is torch.ops.aten.bmm.default,
        "cache write": write_at(node),
        "quantiser": is_tensor(node) and fake(node).is_floating_point() and fake(node).itemsize == 1,
    }
    return next((name for name, holds in found.items() if holds), None)


def _nearest(
    level: Iterable[Node], onwards: Callable[[Node], Iterable[Node]], name: Callable[[Node], str | None]
) -> str | None:
    """Return the first name that a node has, on a way through what a kernel of ours could compute."""
    for _ in range(REACH):
        level = sorted(set(level))
        if found := next(filter(None, map(name, level)), None):
            return found
        level = [other for node in level if can_follow(node) or is_view(node) for other in onwards(node)]
    return None
