"""The family norm_act: a norm, any scale and shift, then SiLU. A GroupNorm may have any activation, or none."""

from torch.fx import Node

from fuse_pass.fusion import Context, Fusion, Site
from fuse_pass.rewrite.images import ImageOpSite
from fuse_patterns.fx.nodes import PAD_MODES, aten
from fuse_patterns.image.epilogue import Chain, extended, to_activation, to_silu
from fuse_patterns.image.site import ImageSite, is_shared, with_neighbours
from fuse_patterns.matchers.chunked_norms import of_each_frame, whole_norm
from fuse_patterns.matchers.norms import LAST_AXES_NORMS, Norm, operator_norm
from fuse_patterns.matchers.written_norms import written_norm


def match(node: Node, context: Context) -> Site | None:
    """Match the statistics of a GroupNorm or of a norm over channels, with whichever of these neighbours it has:

    h = convolution(x) + bias + residual
    y = silu(norm(h) * scale + shift)
    pad(cat([cached_frames, y], 2))
    """
    norm = operator_norm(node) or written_norm(node)
    if norm is None:
        return None
    norm = whole_norm(norm)
    if (ends := _ends(norm)) is None:
        return None
    neighbours = with_neighbours(norm.input, norm.views, *ends)
    if (framed := of_each_frame(norm, ends[1].views)) and (framed_ends := _ends(framed)):
        placed = with_neighbours(framed.input, framed.views, *framed_ends)
        if placed[2]:  # Only on the video's own axes can the op pad it.
            norm, neighbours = framed, placed
    anchors = sorted(part for part in norm.nodes if part.target is node.target) if norm.groups else [node]
    site = ImageSite(tuple(anchors), *neighbours, norm=norm)
    return ImageOpSite(site, context.layout, tuple((NORM_ACT.name, anchor) for anchor in anchors))


def _ends(norm: Norm) -> tuple[Chain, Chain] | None:
    """Return the last value that the op would compute, and the last view of it."""
    start = Chain(norm.result, norm.views, (norm.normalise,), frozenset(norm.nodes))
    activated = to_silu(start)
    if norm.groups and (activated is None or (is_shared(activated) and not is_shared(start))):
        ends = extended(start, affine=True)
        return extended(other, affine=False) if (other := to_activation(ends[1])) else ends
    return extended(activated, affine=False) if activated else None


WHOLE = (aten.native_group_norm.default, *LAST_AXES_NORMS, aten.silu.default, *PAD_MODES)
NORM_ACT = Fusion("norm_act", match, keep_whole=WHOLE)
