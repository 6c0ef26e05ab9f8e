"""The family convolution: one convolution that the library can be asked for in a cheaper way."""

from dataclasses import replace

from torch.fx import Node

from fuse_kernels.sizes import plain
from fuse_pass.cost import convolution as costs
from fuse_pass.fusion import Context, Declined, Fusion, Site
from fuse_pass.rewrite.convolution.folds import Fold, folded, padded_evenly, with_own_padding
from fuse_pass.rewrite.convolution.form import Form
from fuse_pass.rewrite.convolution.site import ConvolutionSite
from fuse_patterns.convolution.found import Found, as_asked, looked_behind
from fuse_patterns.fx.nodes import PAD_MODES, arguments, aten, depends_on_data, fake, numel, source
from fuse_patterns.image.upsampling import behind_casts

UNEVEN = "its results would need filters of different lengths, and zeros to even them out would spread a NaN"


def match(node: Node, context: Context) -> Site | None:
    """Match a convolution with what stands in front of it, and take the form that saves most:

    x = interpolate(x, scale_factor=2, mode="nearest")
    convolution(pad(cat([repeated_first_frame, x], 2)))
    """
    if not _has_fixed_geometry(node):
        return None
    alone = as_asked(node)
    found = looked_behind(alone)
    sites, reason = [], None
    for each in (found, alone):
        forms = _forms(each)
        if isinstance(forms, str):
            reason = forms
        else:
            sites += [ConvolutionSite(each, form, context.layout) for form in forms if _uses_its_input(each, form)]
    if sites := [site for site in sites if site.description]:
        return max(sites, key=lambda site: (not (cost := site.estimate()).drawback, costs.gain(cost)))
    if not found.is_interpolated and _is_resampled(found.input.node):
        reason = "the resampling in front of it is not known to repeat each position a whole number of times"
    return Declined(reason, [node], "upsampling") if reason else None


def _has_fixed_geometry(node: Node) -> bool:
    given, result = arguments(node), fake(node)
    if given["transposed"] or not result.is_floating_point() or depends_on_data(node):
        return False
    numbers = [*given["stride"], *given["padding"], *given["dilation"], given["groups"]]
    taps = map(plain, fake(given["weight"]).shape[2:])
    return all(isinstance(number, int) for number in (*numbers, *taps)) and bool(numel(node) and numel(source(node)))


def _forms(found: Found) -> list[Form] | str:
    folds: list[Fold] = []
    for fold in map(folded, found.axes):
        if isinstance(fold, str):
            return fold
        folds.append(fold)
    groups, forms = arguments(found.convolution)["groups"], []
    for way in (folds, list(map(padded_evenly, folds))):
        form = Form(tuple(with_own_padding(way)), groups, found.frames)
        if way is not folds and (way == folds or any(any(fold.pad) for fold in form.folds)):
            continue
        even = all(fold.is_even for fold in way)
        if form.can_be_transposed and (costs.transposes_well(found, form) or not even):
            forms.append(replace(form, transposed=True))
        elif even:
            forms.append(replace(form, idle_channels=costs.idle_channels(found, form)))
    return forms or UNEVEN


def _uses_its_input(found: Found, form: Form) -> bool:
    """A form that would only pad the tensor again as it was padded leaves that to the graph's own nodes."""
    changed = any(len(fold.kept) < fold.axis.taps or fold.own > fold.axis.own for fold in form.folds)
    return changed or found.is_interpolated or found.nodes == {found.convolution}


def _is_resampled(node: Node) -> bool:
    """Return whether `interpolate` has made it larger, by picking the nearest positions."""
    node = behind_casts(node)[0]
    return (
        node.target is aten._unsafe_index.Tensor
        and numel(node) > numel(source(node))
        and "nearest" in str(node.meta.get("original_aten"))
    )


CONVOLUTIONS = Fusion("convolution", match, [aten.convolution.default], keep_whole=PAD_MODES)
