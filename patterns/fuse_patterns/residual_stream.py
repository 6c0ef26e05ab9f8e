"""The families gated_residual, rms_norm and swiglu. Their cores often touch, and then one op takes them all."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from torch.fx import Node

from .expressions import X, arithmetic, function_of
from .following import can_follow, why_not_followed
from .gates import computed, is_gated_sum, is_residual_sum, swiglu_result
from .indices import Lost
from .nodes import aten, dependents, is_cast, is_generated, is_identity, numel, source, users
from .norms import Norm
from .origins import is_move
from .regions import branches_after, cone, data_inputs, is_free, main_part, prepared
from .row_sites import GATED_RESIDUAL, RMS_NORM, SWIGLU, RowSite, best_of, traced
from .written_norms import row_norm

GATED_ADD, LAYER_NORM = "gated add", "LayerNorm"


@dataclass(frozen=True)
class Core:
    family: str
    step: str  # in the user's terms
    first: Node  # its input or, if it is pointwise, its first node
    result: Node
    nodes: frozenset[Node]
    scales: frozenset[Node] = frozenset()  # the products that modulate a LayerNorm


def core_at(node: Node) -> Core | None:
    """A LayerNorm counts only with a residual sum before it or a modulation after it."""
    if norm := row_norm(node):
        if norm.centre == X:
            return Core(RMS_NORM, "RMSNorm", norm.input, norm.result, frozenset(norm.nodes))
        if (scales := _scales(norm)) or is_residual_sum(computed(norm.input)):
            return Core(GATED_RESIDUAL, LAYER_NORM, norm.input, norm.result, frozenset(norm.nodes), scales)
    elif is_gated_sum(node):
        return Core(GATED_RESIDUAL, GATED_ADD, node, node, frozenset({node}))
    elif result := swiglu_result(node):
        between = dependents([node], result) or ()
        return Core(SWIGLU, "clamped SwiGLU", node, result, frozenset({node, *between, result}))
    return None


def _scales(norm: Norm) -> frozenset[Node]:
    node = norm.result
    while len(users(node)) == 1 and (is_cast(users(node)[0]) or is_identity(users(node)[0])):
        node = users(node)[0]
    scales = [
        user for user in users(node) if function_of(arithmetic(user)) == "mul" or user.target is aten.addcmul.default
    ]
    return frozenset(user for user in scales if len(data_inputs(user)) > 1)


def site_at(node: Node, claimed: Collection[Node]) -> RowSite | None:
    """The site around the core that `node` anchors."""
    core = core_at(node)
    if core is None:
        return None
    if not all(can_follow(part) and part not in claimed for part in core.nodes):
        return RowSite(((core.family, node),), core.nodes, lost=why_not_followed(core.nodes))

    def around(start: frozenset[Node], passes: Callable[[Node], bool], stop: Collection[Node] = claimed) -> RowSite:
        return up_to(branches_after(start, stop, passes), stop)

    def up_to(ends: list[Node], stop: Collection[Node]) -> RowSite:
        site = traced(ends, [core.first, core.result], stop)
        if node not in site.nodes:
            raise Lost("a value inside it has another user that the op cannot supply")
        return site

    def alone() -> RowSite:
        """Without the reductions and copies around it."""
        earlier = cone(core.nodes, stop=claimed) - core.nodes
        return around(core.nodes, _is_pointwise, {*claimed, *itertools.filterfalse(_is_pointwise, earlier)})

    starts = dict.fromkeys([core.nodes | _shared_producers(core, claimed), core.nodes])
    attempts = [partial(around, start, passes) for start in starts for passes in (can_follow, _is_no_copy)]
    site = best_of([*attempts, alone, partial(up_to, [core.result], claimed)], core.nodes)
    cores = {part: found for part in sorted(site.nodes) if (found := core if part is node else core_at(part))}
    return _described(site, cores)


def _is_pointwise(node: Node) -> bool:
    return is_free(node) or arithmetic(node) is not None


def _is_no_copy(node: Node) -> bool:
    return is_free(node) or not is_move(node)


def _shared_producers(core: Core, claimed: Collection[Node]) -> set[Node]:
    """Work in front of the core that others need too, such as a residual sum. The op gives it as another result."""
    owned = main_part(cone(core.nodes, stop=claimed), [core.first, core.result])
    found: set[Node] = set()
    for node in {given for part in owned for given in data_inputs(part)} - owned:
        way = {node}
        while is_free(node):
            way.add(node := source(node))
        fits = can_follow(node) and is_generated(node) and numel(node) == numel(core.result)
        if fits and node not in claimed and not prepared(node):  # a step from one tensor is as cheap to repeat
            found |= way | owned
    return found


def _described(site: RowSite, cores: Mapping[Node, Core]) -> RowSite:
    """A LayerNorm behind a gated add is part of that entry."""
    gated = any(core.step == GATED_ADD for core in cores.values())
    anchors = [(core.family, node) for node, core in cores.items() if not (gated and core.step == LAYER_NORM)]
    inner = {node for core in cores.values() for node in core.nodes}
    sums = [node for node in site.nodes - inner if node < max(inner) and is_residual_sum(node)]
    steps = ["add"] * bool(sums) + [core.step for core in cores.values()]
    steps += ["modulation"] * any(core.scales & site.nodes for core in cores.values())
    steps += site.activations * all(core.family != SWIGLU for core in cores.values())
    steps += ["cache write"] * bool(site.writes)
    return replace(site, anchors=tuple(anchors), steps=tuple(dict.fromkeys(steps)))
