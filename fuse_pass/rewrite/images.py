"""A site on (sample, channel, ...) tensors becomes a row program, and a call of the op that runs it."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

from torch.fx import Node

from fuse_kernels.ir import images
from fuse_kernels.ir.text import text_of
from fuse_kernels.ops.group_norm.op import GroupNorm
from fuse_kernels.ops.images import Images
from fuse_kernels.sizes import channels_last, dimension_order
from fuse_pass.cost import images as costs
from fuse_pass.cost.model import Estimate
from fuse_pass.fusion import Anchors, Site
from fuse_pass.passes.channels_last import Layout
from fuse_patterns.fx.nodes import aten, escapes, fake, has_bias, is_noop, readers, sees_memory, users
from fuse_patterns.fx.pointwise import Operand
from fuse_patterns.fx.views import View, Views, inverse
from fuse_patterns.image.site import ImageSite
from fuse_patterns.image.to_ir import ImageToIR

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
    def op(self) -> Images:
        return _op_for(self.site, self.layout)

    def estimate(self) -> Estimate | str:
        if reason := costs.impossible(self.site):
            return reason
        op = _resolved(self.op, lambda operand: after_views(fake(operand.node), operand.views), lambda size: size)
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

        op = _resolved(op, resolve, lambda size: builder.size(end, size))
        result, *extras = builder.call_op(end, op)
        replacements = [(end, builder.moved(end, result, inverse(site.views)))]
        if kept:
            replacements.append((self.biased.get(kept, kept), builder.moved(end, extras[0], inverse(site.total.views))))
        for tail in site.placement.tails if site.placement else ():
            replacements.insert(1, (tail, extras[-1]))
        self.layout.has_site = True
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
        "repeated frames": site.total.x.edges,
        "bias": any(operand.unbiased for operand in terms),
        "add": any(node.target is aten.add.Tensor for node in site.total.nodes),
        "upsampling" if norm is None else "GroupNorm" if norm.groups else "channel norm": True,
        site.chain.activation: site.chain.activation,
        "cached frames": placement and placement.history,
        "padding": placement and any(placement.pad),
    }
    return " + ".join(name for name, present in parts.items() if present)


def _op_for(site: ImageSite, layout: Layout) -> Images:
    """Return the op, with an `Operand` in place of each tensor."""
    total, placement, norm, x = site.total, site.placement, site.norm, site.total.x
    follows = any(layout.follows_convolution(term.node) for term in site.operands if len(term.shape) == len(x.shape))
    given = after_views(fake(x.node), x.views)
    # On CUDA some releases trace a GroupNorm of channels-last input as a copy to contiguous, which we do not make.
    follows |= given.ndim > 2 and dimension_order(given) == channels_last(given.ndim)
    values, dtype = ImageToIR(site), fake(site.end).dtype
    placing: dict[str, Any] = (
        {"chunks": norm.chunks, "per_frame": norm.per_frame} if norm else {"repeats": site.repeats}
    )
    padding: dict[str, Any] = {}
    if kept := total.kept:
        placing["total"] = images.Output(
            values.total, fake(kept).dtype, memory_order(kept, total.views, follows, layout)
        )
    if placement and placement.history:
        name, length = values.name(Operand(placement.history)), fake(placement.history).shape[images.FRAMES]
        placing["history"] = images.History(name, length, placement.history_frames or length)
    if placement and placement.tails:
        tail = images.Output(values.result, dtype, memory_order(_last_copy(placement.tails[0]), (), False, layout))
        placing |= {"tail": tail, "tail_frames": placement.tail}
    if placement and any(placement.pad):
        placing["pad"], padding = placement.pad, {"pad": list(placement.pad), "pad_modes": placement.modes}
    result = images.Output(values.result, dtype, memory_order(site.end, site.views, follows, layout))
    text, sizes = text_of(images.program(x.shape, result, **placing))
    inputs: list[Any] = list(values.names)
    if norm and norm.groups:
        return GroupNorm("group_norm", inputs, text, sizes, **padding, groups=norm.groups, eps=float(norm.eps))
    return Images("channel_norm" if norm else "upsample", inputs, text, sizes, **padding)


def _last_copy(node: Node) -> Node:
    """Return the copy that is made of `node` for the caller, if there is one."""
    copies = (_last_copy(user) for user in users(node) if is_noop(user))
    return next(filter(escapes, copies), node)


def memory_order(node: Node, views: Views, source_is_last: bool, layout: Layout) -> list[int]:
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


def _resolved(op: Images, tensor: Callable[[Any], Any], size: Callable[[Any], Any]) -> Images:
    return dataclasses.replace(op, inputs=list(map(tensor, op.inputs)), sizes=list(map(size, op.sizes)))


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
