"""A convolution's site, which traces a `Form` into the graph."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import Tensor
from torch.fx import Node

from fuse_kernels.ops.narrow_convolution import NarrowConvolution
from fuse_kernels.sizes import Size, channels_last, dimension_order
from fuse_pass._torch import fx_graph
from fuse_pass.cost import convolution as costs
from fuse_pass.cost.model import Estimate
from fuse_pass.fusion import Site
from fuse_pass.passes.channels_last import Layout
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.convolution.found import Found
from fuse_patterns.fx.nodes import PAD_MODES, aten, escapes, fake

from .form import Form

CONVOLVING = (aten.convolution.default, NarrowConvolution.overload)


class ConvolutionSite(Site):
    def __init__(self, found: Found, form: Form, layout: Layout) -> None:
        self.found, self.form, self.layout = found, form, layout
        self.nodes, self.description = found.nodes, _description(found, form)
        self.rounds_again = form.sums_taps and fake(found.convolution).itemsize == 2
        self.may_round = True

    @property
    def claims(self) -> Collection[Node]:
        """Several convolutions may read one padded or enlarged tensor."""
        return [self.found.convolution]

    def estimate(self) -> Estimate:
        return costs.estimate(self.found, self.form, self.rounds_again and not self.may_round)

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        found, form, old = self.found, self.form, self.found.convolution

        def convolved(x: Tensor, weight: Tensor, bias: Tensor | None, frames: Size) -> Tensor:
            for dtype in found.dtypes:
                x = x.to(dtype)
            return replace(form, frames=form.frames and replace(form.frames, size=frames))(x, weight, bias)

        small, first = builder.moved(old, found.input.node, found.input.views), len(builder.made)
        frames = form.frames and builder.size(old, form.frames.size)
        traced, inputs = fx_graph.traced_call(convolved, (small, *old.args[1:3], frames), {}, whole=PAD_MODES)
        traced.eliminate_dead_code()
        result = builder.inline(old, traced, inputs)
        (new,) = (node for node in builder.made[first:] if node.target in CONVOLVING)
        self.layout.replace(old, new)
        if form.interleaves or form.frames or escapes(old):
            is_ours = new in self.layout.ours and not escapes(old)
            order = channels_last(fake(old).ndim) if is_ours else dimension_order(fake(old))
            result = builder.restride(old, result, order)
        return [(old, result)]


def _description(found: Found, form: Form) -> str:
    """Return what is asked differently, in the user's terms. That is nothing for a form that changes nothing."""
    shortened = {fold.mode for fold in form.folds if fold.is_shortened}
    parts = {
        "upsampling folded in": form.phases > 1,
        "in front of the upsampling": found.is_interpolated and (form.repeats or form.frames or form.phases == 1),
        "taps on zeros dropped": "z" in shortened,
        "taps on repeats summed": "e" in shortened,
        "2-D": form.is_flat and shortened,
        "its own padding": any(fold.own > fold.axis.own and fold.phases == 1 for fold in form.folds),
        "padded filter": form.idle_channels,
        "our kernel for few outputs": form.narrow,
    }
    return " + ".join(name for name, present in parts.items() if present)
