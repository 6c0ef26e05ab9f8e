"""A site on (sample, channel, ...) tensors becomes a call of one of the image ops."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from torch.fx import Node

from fuse_kernels.ops.image.channel_norm import ChannelNorm
from fuse_kernels.ops.image.group_norm import GroupNorm
from fuse_kernels.ops.image.op import ImageOp
from fuse_kernels.ops.image.upsample import Upsample
from fuse_kernels.sizes import channels_last, dimension_order
from fuse_pass.cost import images as costs
from fuse_pass.cost.model import Estimate
from fuse_pass.fusion import Anchors, Site
from fuse_pass.passes.channels_last import Layout
from fuse_patterns.fx.nodes import aten, escapes, fake, has_bias, is_noop, readers, sees_memory, users
from fuse_patterns.fx.pointwise import Operand, X, render, rounded
from fuse_patterns.fx.views import View, Views, inverse
from fuse_patterns.image.padding import FRAMES
from fuse_patterns.image.site import ImageSite

from .builder import GraphBuilder, after_views


class ImageOpSite(Site):
    def __init__(self, site: ImageSite, layout: Layout, anchors: Anchors = ()) -> None:
        self.site, self.layout, self.anchors = site, layout, anchors
        self.nodes, self.description = site.nodes, _description(site)
        self.biased: dict[Node, Node] = {}  # For each convolution whose bias the op adds, others read this node.

    @property
    def claims(self) -> Collection[Node]:
        """The sum in front is not claimed, since others may repeat it."""
        return {*self.site.anchors, *self.site.chain.nodes}

    @cached_property
    def op(self) -> ImageOp:
        return _op_for(self.site, self.layout)

    def estimate(self) -> Estimate | str:
        if reason := costs.impossible(self.site):
            return reason
        op = _resolved(self.op, lambda operand: after_views(fake(operand.node), operand.views))
        return op.unsupported() or costs.estimate(self.site, op, self.layout)

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        site, op = self.site, self.op
        end, kept, device = site.end, site.total.kept, fake(site.end).device
        convolutions = dict.fromkeys(operand.node for operand in site.operands if operand.unbiased)
        self.biased = {node: _split_bias(builder, node) for node in convolutions}

        def resolve(operand: Operand) -> Node:
            node = operand.node if operand.unbiased else self.biased.get(operand.node, operand.node)
            if fake(node).device != device:
                node = builder.on_device(end, node, device)
            return builder.moved(end, node, operand.views)

        op = _resolved(op, resolve)
        if site.placement and (frames := site.placement.history_frames):
            op.history = builder.call(end, aten.slice.Tensor, op.history, FRAMES, -frames)  # type: ignore[assignment]
        result, *extras = builder.call_op(end, op)
        replacements = [(end, builder.moved(end, result, inverse(site.views)))]
        if kept:
            replacements.append((self.biased.get(kept, kept), builder.moved(end, extras[0], inverse(site.total.views))))
        for tail in site.placement.tails if site.placement else ():
            replacements.insert(1, (tail, extras[-1]))
        self.layout.has_image_op = True
        return replacements

    def replace(self, builder: GraphBuilder, replacements: Sequence[tuple[Node, Node]]) -> None:
        for old, new in replacements:
            if old not in builder.erased:
                builder.replace(old, new)
        for new in dict.fromkeys(new for _, new in replacements):
            _drop_copies(builder, new)
        for node in self.biased.values():
            builder.erase_unused(node)


def _description(site: ImageSite) -> str:
    """Return what the op does, in the user's terms."""
    norm, placement = site.norm, site.placement
    terms = [operand for operand in site.operands if operand.node in site.total.nodes or operand.unbiased]
    parts = {
        "bias": any(operand.unbiased for operand in terms),
        "add": any(node.target is aten.add.Tensor for node in site.total.nodes),
        "upsampling" if norm is None else "GroupNorm" if norm.groups else "channel norm": True,
        "SiLU": site.chain.activated,
        "cached frames": placement and placement.history,
        "padding": placement and any(placement.pad),
    }
    return " + ".join(name for name, present in parts.items() if present)


def _op_for(site: ImageSite, layout: Layout) -> ImageOp:
    """Return the op, with an `Operand` in place of each tensor."""
    operands: list[Operand] = []
    total, placement, norm, x = site.total, site.placement, site.norm, site.total.x
    follows = any(layout.follows_convolution(term.node) for term in site.operands if len(term.shape) == len(x.shape))
    given = after_views(fake(x.node), x.views)
    # On CUDA some releases trace a GroupNorm of channels-last input as a copy to contiguous, which we do not make.
    follows |= given.ndim > 2 and dimension_order(given) == channels_last(given.ndim)
    statements = list(site.chain.statements)
    if fake(site.end).dtype != fake(site.chain.end).dtype:
        statements.append(rounded(X, site.end))
    fields: dict[str, Any] = {
        "before": render([total.expression], operands),
        "after": render(statements, operands),
        "dtype": None if fake(site.end).dtype == fake(x.node).dtype else fake(site.end).dtype,
        "order": _order(site.end, site.views, follows, layout),
    }
    if total.kept:
        fields["sum_order"] = _order(total.kept, total.views, follows, layout)
        fields["sum_dtype"] = None if fake(total.kept).dtype == fake(x.node).dtype else fake(total.kept).dtype
    if placement:
        fields["history"] = placement.history and Operand(placement.history)
        if any(placement.pad):
            fields |= {"pad": list(placement.pad), "pad_modes": placement.modes}
        if placement.tails:
            fields |= {"tail": placement.tail, "tail_order": _order(_last_copy(placement.tails[0]), (), False, layout)}
    if norm is None:
        return Upsample(x, operands, **fields, repeats=list(site.repeats))  # type: ignore[arg-type]
    if norm.groups:
        return GroupNorm(x, operands, **fields, groups=norm.groups, eps=float(norm.eps), chunks=list(norm.chunks))  # type: ignore[arg-type]
    fields |= {"centre": render([norm.centre], operands), "square": render(norm.square, operands)}
    return ChannelNorm(x, operands, **fields)  # type: ignore[arg-type]


def _last_copy(node: Node) -> Node:
    """Return the copy that is made of `node` for the caller, if there is one."""
    copies = (_last_copy(user) for user in users(node) if is_noop(user))
    return next(filter(escapes, copies), node)


def _order(node: Node, views: Views, source_is_last: bool, layout: Layout) -> list[int]:
    """Return the memory order, on the op's axes, for the result that replaces `node`."""
    shape = views[-1].shape if views else fake(node).shape
    if not (views or layout.feeds_convolution(node)) and (order := _order_of_copy(node)):
        return order
    only_seen = escapes(node) and all(map(sees_memory, readers(node)))
    if len(shape) > 2 and not only_seen and (source_is_last or layout.feeds_convolution(node)):
        return channels_last(len(shape))
    return dimension_order(after_views(fake(node), views))


def _order_of_copy(node: Node) -> list[int] | None:
    """If its only reader copies it into another memory format, return the order that leaves that copy nothing to do."""
    dims = list(range(fake(node).ndim))
    while len(following := users(node)) == 1 and following[0].target is aten.permute.default:
        node = following[0]
        dims = [dims[dim] for dim in node.args[1]]  # type: ignore[index, union-attr]
    copies = (
        len(following) == 1 and following[0].target is aten.clone.default and "memory_format" in following[0].kwargs
    )
    return [dims[dim] for dim in dimension_order(fake(following[0]))] if copies else None


def _resolved(op: ImageOp, resolve: Any) -> ImageOp:
    history = op.history and resolve(op.history)
    return dataclasses.replace(op, x=resolve(op.x), operands=list(map(resolve, op.operands)), history=history)


def _split_bias(builder: GraphBuilder, convolution: Node) -> Node:
    """Leave the convolution without its bias, and give its users a node that adds it."""
    assert has_bias(convolution)
    bias, shape, following = convolution.args[2], fake(convolution).shape, convolution.next
    assert isinstance(bias, Node)
    others = list(convolution.users)
    viewed = builder.moved(following, bias, [View("reshape", (shape[1],), (shape[1],) + (1,) * (len(shape) - 2))])
    biased = builder.call(following, aten.add.Tensor, convolution, viewed)
    for user in others:
        user.replace_input_with(convolution, biased)
    if convolution in builder.visible:
        builder.visible[biased] = builder.visible.pop(convolution)
    convolution.update_arg(2, None)
    builder.stale.add(biased)
    return biased


def _drop_copies(builder: GraphBuilder, fresh: Node) -> None:
    """Drop the no-op copies of a new buffer, as long as no two tensors that others can see become one."""
    while copies := [user for user in users(fresh) if is_noop(user) and not (escapes(user) and escapes(fresh))]:
        builder.replace(copies[0], fresh)
