"""The families gated_residual, rms_norm and swiglu. Their cores often touch, and then one op takes them all."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from torch.fx import Node

from fuse_kernels.sizes import same_shape
from fuse_pass.fusion import Context, Declined, Fusion, NearMiss, Site
from fuse_pass.rewrite.rows import row_site
from fuse_patterns.fx.nodes import (
    ancestors,
    aten,
    comes_from,
    dependents,
    fake,
    is_cast,
    is_generated,
    is_noop,
    is_tensor,
    is_view,
    memory_of,
    numel,
    readers,
    source,
    users,
)
from fuse_patterns.fx.pointwise import X, arithmetic, function_of, unrounded
from fuse_patterns.matchers.gates import (
    computed,
    is_activation,
    is_gated_sum,
    is_residual_stream,
    is_residual_sum,
    swiglu_result,
)
from fuse_patterns.matchers.norms import LAST_AXES_NORMS
from fuse_patterns.matchers.rope import rotation_at
from fuse_patterns.matchers.written_norms import row_norm
from fuse_patterns.region.assignments import is_mostly_assigned
from fuse_patterns.region.grow import branches_after, cone, data_inputs, is_free, main_part, prepared, writes_of
from fuse_patterns.region.index_maps import SCATTERS, is_move, is_window
from fuse_patterns.region.index_ranges import Unsupported
from fuse_patterns.region.quantisers import quantiser_at
from fuse_patterns.region.region import Region, best_of, traced
from fuse_patterns.region.supported_ops import can_follow, why_not_followed

GATED_RESIDUAL, RMS_NORM, SWIGLU = "gated_residual", "rms_norm", "swiglu"
GATED_ADD, LAYER_NORM, ACTIVATION = "gated add", "LayerNorm", "activation"


@dataclass(frozen=True)
class Core:
    family: str
    feature: str  # in the report's words
    first: Node  # its input or, if it is pointwise, its first node
    result: Node
    nodes: frozenset[Node]
    scales: frozenset[Node] = frozenset()  # the products that modulate a norm, or give it a weight


def core_at(node: Node) -> Core | None:
    """A LayerNorm counts only with a residual sum before it or a modulation after it."""
    if norm := row_norm(node):
        if norm.centre == X:
            return Core(RMS_NORM, "RMSNorm", norm.input, norm.result, frozenset(norm.nodes), _scales(norm.result))
        if (scales := _scales(norm.result)) or is_residual_stream(norm.input):
            return Core(GATED_RESIDUAL, LAYER_NORM, norm.input, norm.result, frozenset(norm.nodes), scales)
    elif is_gated_sum(node):
        return Core(GATED_RESIDUAL, GATED_ADD, node, node, frozenset({node}))
    elif result := swiglu_result(node):
        between = dependents([node], result) or ()
        return Core(SWIGLU, "clamped SwiGLU", node, result, frozenset({node, *between, result}))
    return None


def _quantised_activation(node: Node, claimed: Collection[Node]) -> Core | None:
    """Match a quantiser that no site has taken in, for whose scale Inductor would compute an activation twice."""
    quantiser = quantiser_at(node)
    if not (quantiser and quantiser.maximum and quantiser.has_a_scale_for_each_row):
        return None
    nodes = ancestors([node], {quantiser.maximum, *(dependents([quantiser.maximum], node) or ())}.__contains__)
    activations = [step for step in cone(nodes, stop=claimed) - nodes if is_activation(step)]
    whole = [step for step in activations if numel(step) > numel(quantiser.maximum) and step < quantiser.maximum]
    return (
        Core(SWIGLU, ACTIVATION, min(whole), node, frozenset(nodes)) if whole and quantiser.maximum in nodes else None
    )


def _scales(node: Node) -> frozenset[Node]:
    """Return its products with other tensors, also behind reshapes and on ranges of its rows."""
    found: set[Node] = set()
    for user in users(node):
        if is_cast(user) or is_noop(user) or (is_window(user) and _keeps_rows(user)):
            found |= _scales(user)
        elif function_of(arithmetic(user)) == "mul" or user.target is aten.addcmul.default:
            found.update([user] * (len(data_inputs(user)) > 1))
    return frozenset(found)


def _keeps_rows(view: Node) -> bool:
    if not is_tensor(view):
        return True
    given = source(view) if is_tensor(source(view)) else source(source(view))
    return numel(view) == numel(given) or same_shape(fake(view).shape[-1:], fake(given).shape[-1:])


def match_disabled(node: Node, context: Context) -> Site | None:
    """Match a core of a disabled family alone, so that no neighbour of another family takes it in."""
    core = core_at(node) if context.disabled else None
    if core is None or core.family not in context.disabled:
        return None
    return Declined("its family is disabled", core.nodes, core.feature, ((core.family, node),))


def match(node: Node, context: Context) -> Site | None:
    """Match one of these cores, with the others that touch it and the pointwise work around them:

    h = residual + gate * x
    layer_norm(h) * (1 + scale) + shift
    rms_norm(h) * weight
    silu(min(g, limit)) * clamp(u, -limit, limit)
    fp8(cat([attended, gelu(x)]) / scale)
    """
    core, claimed = core_at(node) or _quantised_activation(node, context.claimed), context.claimed
    if core is None or core.result in claimed:  # With gradients, a site takes a norm's result and not its statistics.
        return None
    if not all(can_follow(part) and part not in claimed for part in core.nodes):
        return Declined(why_not_followed(core.nodes), core.nodes, anchors=((core.family, node),))

    def around(start: frozenset[Node], passes: Callable[[Node], bool], stop: Collection[Node] = claimed) -> Region:
        return up_to(branches_after(start, stop, passes, _updated_in_place(core)), stop)

    def up_to(ends: list[Node], stop: Collection[Node]) -> Region:
        region = traced(ends, [core.first, core.result], stop)
        if node not in region.nodes:
            raise Unsupported("a value inside it has another user that the op cannot supply")
        return region

    def alone() -> Region:
        """Grow the region without the reductions and copies around the core."""
        earlier = cone(core.nodes, stop=claimed) - core.nodes
        return around(core.nodes, _is_pointwise, {*claimed, *itertools.filterfalse(_is_pointwise, earlier)})

    def behind_views() -> Region:
        """Read what is in memory through the graph's own views, as where they merge an attention's heads into a row."""
        views = filter(is_view, cone(core.nodes, stop=claimed) - core.nodes)
        return around(core.nodes, can_follow, {*claimed, *(v for v in views if not is_generated(memory_of(v)))})

    starts = dict.fromkeys([core.nodes | _shared_producers(core, claimed), core.nodes])
    attempts = [partial(around, start, passes) for start in starts for passes in (can_follow, _is_no_copy)]
    region = best_of([*attempts, behind_views, alone, partial(up_to, [core.result], claimed)], core.nodes)
    parts = region.nodes.union(source(part) for part in region.nodes if part.target is operator.getitem)
    cores = {part: found for part in sorted(parts) if (found := core if part is node else core_at(part))}
    return row_site(_described(region, cores), context)


def _updated_in_place(core: Core) -> set[Node]:
    """Return the stream of a gated add on a range of it, if that and the later ranges are most of the stream."""
    scatters = [write.node for write, _ in writes_of(core.result) if write.node.target in SCATTERS]
    operands = {memory_of(given) for given in data_inputs(core.result)} if core.feature == GATED_ADD else set()
    return {memory_of(source(scatter)) for scatter in scatters if is_mostly_assigned(scatter)} & operands


def near_miss(node: Node) -> NearMiss | None:
    if (norm := row_norm(node)) and norm.centre != X and core_at(node) is None:
        reason = "it has no residual sum before it and no modulation after it, so there is nothing to gain"
        return NearMiss(GATED_RESIDUAL, node, LAYER_NORM, reason)
    if function_of(arithmetic(node)) == "silu" and any(_is_gating(reader, node) for reader in readers(node)):
        return NearMiss(SWIGLU, node, "SwiGLU", "without clamps on both factors, Inductor's one kernel is as fast")
    return None


def _is_gating(product: Node, gate: Node) -> bool:
    return function_of(arithmetic(product)) == "mul" and list(map(numel, data_inputs(product))) == [numel(gate)] * 2


def _is_pointwise(node: Node) -> bool:
    return is_free(node) or arithmetic(node) is not None


def _is_no_copy(node: Node) -> bool:
    return is_free(node) or not is_move(node)


def _shared_producers(core: Core, claimed: Collection[Node]) -> set[Node]:
    """Return the work in front of the core that others need too, such as a residual sum.

    The op gives it as another result.
    """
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


def _described(region: Region, cores: Mapping[Node, Core]) -> Region:
    """A LayerNorm behind a gated add is part of that entry, and so are the gated adds on a stream's later ranges."""
    modulations = {node for node in cores if cores[node].feature == GATED_ADD and _modulates(node, cores.values())}
    cores = {node: core for node, core in cores.items() if node not in modulations}
    gated = any(core.feature == GATED_ADD for core in cores.values())
    anchors = [(core.family, node) for node, core in cores.items() if not (gated and core.feature == LAYER_NORM)]
    anchors = [anchors[0], *(anchor for anchor in anchors[1:] if not _is_later_range(anchor[1], region))]
    inner = {node for core in cores.values() for node in core.nodes}
    sums = [node for node in region.nodes - inner if node < max(inner) and is_residual_sum(node)]
    features = [core.feature for core in cores.values()]
    features = ["add"] * (bool(sums) and ACTIVATION not in features) + features
    rotations = list(filter(None, map(rotation_at, region.nodes)))
    unturned = region.nodes.difference(*(rotation.way for rotation in rotations))
    scaled = any(core.scales & unturned for core in cores.values() if core.feature == LAYER_NORM)
    features += ["modulation"] * bool(scaled or modulations) + ["rotation"] * bool(rotations)
    features += region.activations * all(core.family != SWIGLU for core in cores.values())
    features += ["cat"] * (ACTIVATION in features and any(node.target is aten.cat.default for node in region.nodes))
    features += [quantiser.name for quantiser in region.quantisers] + ["cache write"] * bool(region.writes)
    return replace(region, anchors=tuple(anchors), features=tuple(dict.fromkeys(features)))


def _modulates(total: Node, cores: Iterable[Core]) -> bool:
    """Return whether the gated add is `shift + norm * scale`, with a shift for each token.

    A gate on a normalised branch has the same form, but it is smaller than the stream and is no `1 + scale`.
    """
    products = {total, *map(computed, data_inputs(total))}
    for core in cores:
        for product in products & core.scales:
            factors = product.args[1:] if product is total else product.args
            scales = [computed(factor) for factor in factors if not comes_from(factor, [core.result])]  # type: ignore[arg-type]
            if any(
                _is_one_plus(scale) or (core.feature == LAYER_NORM and numel(scale) >= numel(total)) for scale in scales
            ):
                return True
    return False


def _is_one_plus(node: Node) -> bool:
    return function_of(step := arithmetic(node)) == "add" and 1.0 in unrounded(step).args


def _is_later_range(node: Node, region: Region) -> bool:
    """Return whether it updates in place a tensor of which the site has updated another range."""
    states = {memory_of(given) for given in data_inputs(node)} & region.nodes
    return any(write.node.target in SCATTERS and memory_of(write.base) in states for write, _ in writes_of(node))


WHOLE = (*LAST_AXES_NORMS, aten.silu.default, aten.addcmul.default)
DISABLED_CORES = Fusion(GATED_RESIDUAL, match_disabled, other_names=(RMS_NORM, SWIGLU))
RESIDUAL_STREAM = Fusion(GATED_RESIDUAL, match, keep_whole=WHOLE, other_names=(RMS_NORM, SWIGLU), near_miss=near_miss)
