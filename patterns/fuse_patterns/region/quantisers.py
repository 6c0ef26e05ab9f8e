"""A quantiser is a conversion to fp8 or int8. Its scale is fixed, or comes from a maximum over the same values."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from fuse_kernels.ir.nodes import FP8
from fuse_patterns.fx.nodes import aten, depends_on_data, fake, is_cast, is_noop, is_widening, numel, readers, source
from fuse_patterns.fx.views import view_of

from .supported_ops import MAXIMA, can_follow

NAMES = {FP8: "fp8", torch.int8: "int8"}
REACH = 24  # nodes from the maximum to the conversion


@dataclass(frozen=True)
class Quantiser:
    result: Node
    maximum: Node | None  # It is taken over each row, each block of a row, or the whole tensor.

    @property
    def name(self) -> str:
        return NAMES[fake(self.result).dtype]

    @property
    def has_a_scale_for_each_row(self) -> bool:
        """A block counts as a row."""
        return self.maximum is not None and can_follow(self.maximum) and not is_whole_maximum(self.maximum)


def quantiser_at(node: Node) -> Quantiser | None:
    if not (is_cast(node) and fake(node).dtype in NAMES and fake(source(node)).is_floating_point()):
        return None
    level = {source(node)}
    for _ in range(REACH):
        maxima = [step for step in level if step.target in (*MAXIMA, aten.max.default)]
        if found := [maximum for maximum in maxima if numel(source(maximum)) == numel(node)]:
            return Quantiser(node, min(found))
        level = {given for step in level if can_follow(step) for given in step.all_input_nodes}
    return Quantiser(node, None)


def is_whole_maximum(node: Node) -> bool:
    """Return whether it gives one number for several rows."""
    if node.target not in (aten.amax.default, aten.max.default) or depends_on_data(node):
        return False
    rows = fake(source(node)).shape[:-1]
    return numel(node) == 1 and not all(isinstance(size, int) and size == 1 for size in rows)


def maximum_of_magnitudes(node: Node) -> Node | None:
    """If the node is an `abs` that only a maximum over the whole tensor reads, return that."""
    following = list(readers(node)) if node.target is aten.abs.default else []
    while len(following) == 1 and is_widening(following[0]):
        following = list(readers(following[0]))
    return following[0] if len(following) == 1 and is_whole_maximum(following[0]) else None


def largest_magnitudes_of(node: Node) -> list[Node]:
    """Return the nodes that take the largest magnitude of all its elements. Each product that reads it may have one."""
    found: list[Node | None] = []
    for reader in readers(node):
        found += largest_magnitudes_of(reader) if is_widening(reader) else [maximum_of_magnitudes(reader)]
    return sorted({maximum for maximum in found if maximum and _is_all_of(source(maximum), node)})


def _is_all_of(step: Node, node: Node) -> bool:
    """Return whether no view between them leaves an element out."""
    while step is not node and (is_cast(step) or is_noop(step) or view_of(step) or step.target is aten.abs.default):
        step = source(step)
    return step is node
