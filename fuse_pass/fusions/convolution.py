"""The family convolution: one convolution that can be asked for in a cheaper way."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Graph, Node

from fuse_kernels.sizes import plain, same
from fuse_pass.cost import convolution as costs
from fuse_pass.fusion import Context, Declined, Fusion, Site
from fuse_pass.passes.channels_last import Layout, convolutions
from fuse_pass.rewrite.convolution.folds import Fold, folded, padded_evenly, with_own_padding
from fuse_pass.rewrite.convolution.form import Form
from fuse_pass.rewrite.convolution.site import ConvolutionSite
from fuse_patterns.convolution.found import Found, readings
from fuse_patterns.fx.nodes import PAD_MODES, arguments, aten, depends_on_data, fake, numel, source
from fuse_patterns.image.upsampling import behind_casts

UNEVEN_TAPS = "its results would need filters of different lengths, and zeros to even them out would spread a NaN"
UNEVEN_ZEROS = (
    "it has more zeros at one end than at the other, and the library would compute results that nothing reads"
)
NOT_WHOLE = "the upsampling in front of it is not known to repeat each position a whole number of times"


def match(node: Node, context: Context) -> Site | None:
    """Match a convolution with what stands in front of it, and take the form that saves most:

    x = interpolate(x, scale_factor=2, mode="nearest")
    convolution(pad(cat([repeated_first_frame, x], 2)))
    """
    sites, declined = _sites(node, context.layout)
    if sites and context.forced:
        return sites[-1]
    if any(site.rounds_again for site in sites):
        if Form not in context.memo:
            context.memo[Form] = _worth_a_rounding(node.graph, context.layout)
        for site in sites:
            site.may_round = node in context.memo[Form]
    return max(sites, key=_merit) if sites else declined


def _merit(site: ConvolutionSite) -> tuple[bool, bool, float]:
    """A folded upsampling beats our kernel on the enlarged tensor, by more than the arithmetic tells."""
    estimate = site.estimate()
    return not estimate.drawback, site.form.phases > 1, estimate.saving.work


def _worth_a_rounding(graph: Graph, layout: Layout) -> set[Node]:
    """Return the convolutions whose filters may be rounded once more: a share of all, and those that gain most."""
    layers = [node for node in convolutions(graph) if not same(math.prod(fake(node.args[1]).shape[2:]), 1)]
    merits = {node: [_merit(site) for site in _sites(node, layout)[0] if site.rounds_again] for node in layers}
    ranked = sorted(filter(merits.get, layers), key=lambda node: max(merits[node]), reverse=True)
    return set(ranked[: max(len(layers) // costs.LAYERS_FOR_A_ROUNDING, 1)])


def _sites(node: Node, layout: Layout) -> tuple[list[ConvolutionSite], Declined | None]:
    """Return a site for each form that changes something, and the reason against one that a user could expect."""
    sites: list[ConvolutionSite] = []
    declined = None
    for found in readings(node) if _has_fixed_geometry(node) else ():
        folds = [folded(axis) for axis in found.axes]
        reason = next((fold for fold in folds if isinstance(fold, str)), None)
        forms = [] if reason else list(_forms(found, [fold for fold in folds if isinstance(fold, Fold)]))
        if not forms or (not found.is_interpolated and _is_resampled(found.input.node)):
            declined = Declined(NOT_WHOLE if forms else reason or UNEVEN_TAPS, [node], "upsampling")
        for site in (ConvolutionSite(found, form, layout) for form in forms if _uses_its_input(found, form)):
            if site.form.computes_extra_results and site.estimate().drawback:
                declined = declined or Declined(UNEVEN_ZEROS, [node], "padding")
            elif site.description:
                sites.append(site)
    return sites, declined


def _has_fixed_geometry(node: Node) -> bool:
    given, result = arguments(node), fake(node)
    if given["transposed"] or not result.is_floating_point() or depends_on_data(node):
        return False
    numbers = [*given["stride"], *given["padding"], *given["dilation"], given["groups"]]
    taps = map(plain, fake(given["weight"]).shape[2:])
    return all(isinstance(number, int) for number in (*numbers, *taps)) and bool(numel(node) and numel(source(node)))


def _forms(found: Found, folds: list[Fold]) -> Iterator[Form]:
    """Yield the form with the padding that the folds have, and one with even padding if that leaves no padded copy."""
    groups, even = arguments(found.convolution)["groups"], all(fold.is_even for fold in folds)
    first, second = (
        Form(tuple(with_own_padding(way)), groups, found.frames) for way in (folds, list(map(padded_evenly, folds)))
    )
    for form in (first, second) if first.pads and not second.pads else (first,):
        if form.can_be_transposed and (costs.transposes_well(found, form) or not even):
            yield replace(form, transposed=True)
        elif even:
            yield replace(form, idle_channels=costs.idle_channels(found, form))
            if costs.is_narrow(found, form):
                yield replace(form, narrow=True)


def _uses_its_input(found: Found, form: Form) -> bool:
    """A form that would only pad the tensor again as it was padded leaves that to the graph's own nodes."""
    changed = any(fold.is_shortened or fold.own > fold.axis.own for fold in form.folds)
    return changed or found.is_interpolated or found.nodes == {found.convolution}


def _is_resampled(node: Node) -> bool:
    """Return whether `interpolate` has made it larger, by picking the nearest positions."""
    node = behind_casts(node)[0]
    return node.target is aten._unsafe_index.Tensor and numel(node) > numel(source(node))


CONVOLUTIONS = Fusion("convolution", match, [aten.convolution.default], keep_whole=PAD_MODES)
