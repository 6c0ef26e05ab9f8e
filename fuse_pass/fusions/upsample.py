"""An upsampling that stays in front of its convolution is written channels-last, with the work around it."""

from torch.fx import Node

from fuse_pass.fusion import Context, Fusion, Site
from fuse_pass.passes.channels_last import LAYOUT
from fuse_pass.rewrite.images import ImageOpSite
from fuse_patterns.fx.nodes import aten, source
from fuse_patterns.image.epilogue import Chain, extended
from fuse_patterns.image.site import ImageSite, with_neighbours
from fuse_patterns.image.upsampling import interpolated


def match(node: Node, context: Context) -> Site | None:
    """Match an upsampling in front of a convolution that the layout step makes channels-last:

    convolution(pad(interpolate(x + bias, scale_factor=2, mode="nearest")))
    """
    if not (context.layout.is_worth_applying() and (repeats := interpolated(node))):
        return None
    ends = extended(Chain(node, (), (), frozenset({node})), affine=False)
    neighbours = with_neighbours(source(node), (), *ends, tails=False)
    site = ImageSite((node,), *neighbours, repeats=repeats)
    return ImageOpSite(site, context.layout) if context.layout.feeds_convolution(site.end) else None


UPSAMPLE = Fusion(LAYOUT, match, [aten._unsafe_index.Tensor], note="layout: upsamplings made channels-last: {}")
