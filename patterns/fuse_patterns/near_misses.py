"""Subgraphs that a user could take for a site, with what keeps each from being one."""

import heapq
from dataclasses import dataclass

from torch.fx import Node

from .expressions import X, arithmetic, function_of
from .following import can_follow
from .nodes import is_generated, is_view, numel, readers, users
from .regions import data_inputs
from .residual_stream import core_at
from .rotations import rotation_at
from .row_sites import GATED_RESIDUAL, QK_NORM_ROPE, SWIGLU
from .written_norms import row_norm

REACH = 32  # nodes behind a norm


@dataclass(frozen=True)
class NearMiss:
    family: str
    node: Node
    contents: str
    reason: str


def near_miss_at(node: Node) -> NearMiss | None:
    """It is none after all if a site takes its node in."""
    if norm := row_norm(node):
        if obstacle := _before_a_rotation(norm.result):
            name = str(obstacle.meta.get("original_aten", obstacle.target)).split(".")[1]
            reason = f"{name} stands between them, and the kernel cannot compute it"
            return NearMiss(QK_NORM_ROPE, obstacle, "norm, then rotation", reason)
        if norm.centre != X and core_at(node) is None:
            reason = "it has no residual sum before it and no modulation after it, so there is nothing to gain"
            return NearMiss(GATED_RESIDUAL, node, "LayerNorm", reason)
    elif function_of(arithmetic(node)) == "silu" and any(_is_gating(reader, node) for reader in readers(node)):
        return NearMiss(SWIGLU, node, "SwiGLU", "without clamps on both factors, Inductor's one kernel is as fast")
    return None


def _is_gating(product: Node, gate: Node) -> bool:
    return function_of(arithmetic(product)) == "mul" and list(map(numel, data_inputs(product))) == [numel(gate)] * 2


def _before_a_rotation(start: Node) -> Node | None:
    """The first step that cannot be followed, if a rotation comes after it and no library call in between."""
    obstacles: dict[Node, Node | None] = {start: None}
    pending = sorted(users(start))
    while pending and len(obstacles) < REACH:
        node = heapq.heappop(pending)
        if node not in obstacles and (is_generated(node) or is_view(node)):
            earlier = next(filter(None, map(obstacles.get, node.all_input_nodes)), None)
            if rotation_at(node):
                return earlier
            obstacles[node] = earlier or (None if can_follow(node) else node)
            for user in users(node):
                heapq.heappush(pending, user)
    return None
