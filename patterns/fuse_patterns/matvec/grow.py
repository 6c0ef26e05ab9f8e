"""How far a site reaches in front of its products, and behind them."""

import math
from collections.abc import Collection, Sequence

import torch
from torch.fx import Node

from fuse_patterns.fx.nodes import (
    fake,
    is_cast,
    is_fusible,
    is_generated,
    is_view,
    is_widening,
    memory_of,
    numel,
    readers,
    source,
    users,
)
from fuse_patterns.region.grow import FARTHEST, can_be_result, cone, data_inputs, is_free
from fuse_patterns.region.index_maps import is_window
from fuse_patterns.region.supported_ops import SUMS, can_follow, reduced_axes

from .products import Product

MOST_EXPERTS = 16  # One program adds up the results of this many.


def fronts(products: Sequence[Product], stop: Collection[Node]) -> list[frozenset[Node]]:
    """Return the choices of work on the rows, from the most to none.

    What only the products need comes first. A tensor that others need too then joins as one more result, and so
    does one in front of that, as a norm and its residual sum do.
    """
    nodes, largest = {product.node for product in products}, max(numel(product.x) for product in products)
    weights = {step for product in products for step in product.steps}

    def takes(node: Node) -> bool:
        return node not in stop and node not in weights and can_follow(node) and numel(node) <= 2 * largest

    def is_shared(node: Node) -> bool:
        return takes(node) and is_generated(node) and numel(node) == largest and can_be_result(node)

    choices: list[frozenset[Node]] = [frozenset()]
    group = nodes
    for _ in range(3):
        group = cone(group, takes=takes, limit=FARTHEST + len(nodes))
        choices.insert(0, frozenset(node for node in group - nodes if memory_of(node) in group))
        ways = [_views_and_memory(given) for node in group for given in data_inputs(node)]
        group = group.union(*(way for way in ways if is_shared(way[-1]) and all(map(takes, way))))
    return list(dict.fromkeys(choices))


def _views_and_memory(node: Node) -> list[Node]:
    return [node, *_views_and_memory(source(node))] if is_view(node) else [node]


def behind(products: Collection[Node], stop: Collection[Node]) -> frozenset[Node]:
    """Return the pointwise work and the short sums that follow, as far as no value is stored twice for it."""
    group = set(products)
    waiting: set[Node] = set()  # These need something from outside the group first.
    pending = sorted({user for node in group for user in users(node)})
    while pending and max(len(group), len(waiting)) < FARTHEST and not (node := pending.pop(0)).is_impure():
        joins = node not in stop and waiting.isdisjoint(node.all_input_nodes) and _continues(node, group)
        (group if joins else waiting).add(node)
        pending = sorted({*pending, *users(node)})
    for node in sorted(group.difference(products), reverse=True):
        if group.isdisjoint(users(node)) and _is_better_outside(node, group):
            group.remove(node)
    return frozenset(group.difference(products))


def _continues(node: Node, group: Collection[Node]) -> bool:
    if not can_follow(node) or numel(node) > max(numel(given) for given in node.all_input_nodes if given in group):
        return False
    if node.target in SUMS:
        count = math.prod(fake(source(node)).shape[axis] for axis in reduced_axes(node))
        return isinstance(count, int) and count <= MOST_EXPERTS
    return is_window(node) or is_cast(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_better_outside(last: Node, group: set[Node]) -> bool:
    """So the first steps of a norm stay with the rest of it."""
    if not can_be_result(last) or (is_free(last) and (not is_widening(last) or any(map(is_fusible, readers(last))))):
        return True
    return any(not group.issuperset(readers(memory_of(given))) for given in data_inputs(last) if given in group)
