"""From a site to a call of one of our ops, and that call into the graph."""

import dataclasses
from typing import Any

from torch.fx import Node

from fuse_kernels.channel_norm import ChannelNorm
from fuse_kernels.group_norm import GroupNorm
from fuse_kernels.image import ImageOp
from fuse_kernels.sizes import channels_last, dimension_order
from fuse_kernels.upsample import Upsample
from fuse_patterns.expressions import Operand, X, render, rounded
from fuse_patterns.nodes import aten, escapes, is_identity, readers, sees_memory, users, value
from fuse_patterns.placements import FRAMES
from fuse_patterns.sites import Site
from fuse_patterns.sums import has_bias
from fuse_patterns.views import Move, Moves, inverse

from .editor import Check, Editor, after_moves
from .layout import Layout


def op_for(site: Site, layout: Layout) -> ImageOp:
    """The op, with an `Operand` in place of each tensor."""
    operands: list[Operand] = []
    total, placement, norm, x = site.total, site.placement, site.norm, site.total.x
    follows = any(layout.follows_convolution(term.node) for term in site.operands if len(term.shape) == len(x.shape))
    given = after_moves(value(x.node), x.moves)
    # On CUDA some releases trace a GroupNorm of channels-last input as a copy to contiguous, which we do not make.
    follows |= given.ndim > 2 and dimension_order(given) == channels_last(given.ndim)
    statements = list(site.chain.statements)
    if value(site.end).dtype != value(site.chain.end).dtype:
        statements.append(rounded(X, site.end))
    fields: dict[str, Any] = {
        "before": render([total.expression], operands),
        "after": render(statements, operands),
        "dtype": None if value(site.end).dtype == value(x.node).dtype else value(site.end).dtype,
        "order": _order(site.end, site.moves, follows, layout),
    }
    if total.kept:
        fields["sum_order"] = _order(total.kept, total.moves, follows, layout)
        fields["sum_dtype"] = None if value(total.kept).dtype == value(x.node).dtype else value(total.kept).dtype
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
    """The copy that is made of `node` for the caller, if there is one."""
    copies = (_last_copy(user) for user in users(node) if is_identity(user))
    return next(filter(escapes, copies), node)


def _order(node: Node, moves: Moves, source_is_last: bool, layout: Layout) -> list[int]:
    """The memory order, on the op's axes, for the result that replaces `node`."""
    shape = moves[-1].shape if moves else value(node).shape
    if not (moves or layout.feeds_convolution(node)) and (order := _order_of_copy(node)):
        return order
    only_seen = escapes(node) and all(map(sees_memory, readers(node)))
    if len(shape) > 2 and not only_seen and (source_is_last or layout.feeds_convolution(node)):
        return channels_last(len(shape))
    return dimension_order(after_moves(value(node), moves))


def _order_of_copy(node: Node) -> list[int] | None:
    """If its only reader copies it into another memory format: the order that leaves that copy nothing to do."""
    dims = list(range(value(node).ndim))
    while len(following := users(node)) == 1 and following[0].target is aten.permute.default:
        node = following[0]
        dims = [dims[dim] for dim in node.args[1]]  # type: ignore[index, union-attr]
    copies = (
        len(following) == 1 and following[0].target is aten.clone.default and "memory_format" in following[0].kwargs
    )
    return [dims[dim] for dim in dimension_order(value(following[0]))] if copies else None


def _resolved(op: ImageOp, resolve: Any) -> ImageOp:
    history = op.history and resolve(op.history)
    return dataclasses.replace(op, x=resolve(op.x), operands=list(map(resolve, op.operands)), history=history)


def with_fake_tensors(op: ImageOp) -> ImageOp:
    return _resolved(op, lambda operand: after_moves(value(operand.node), operand.moves))


def insert(editor: Editor, site: Site, op: ImageOp, check: Check) -> None:
    end, kept, device = site.end, site.total.kept, value(site.end).device
    biased = {node: _split_bias(editor, node) for node in dict.fromkeys(o.node for o in site.operands if o.unbiased)}

    def resolve(operand: Operand) -> Node:
        node = operand.node if operand.unbiased else biased.get(operand.node, operand.node)
        if value(node).device != device:
            node = editor.on_device(end, node, device)
        return editor.moved(end, node, operand.moves)

    op = _resolved(op, resolve)
    if site.placement and (frames := site.placement.history_frames):
        op.history = editor.call(end, aten.slice.Tensor, op.history, FRAMES, -frames)  # type: ignore[assignment]
    result, *extras = editor.call_op(end, op)
    replacements = [(end, editor.moved(end, result, inverse(site.moves)))]
    if kept:
        replacements.append((biased.get(kept, kept), editor.moved(end, extras[0], inverse(site.total.moves))))
    for tail in site.placement.tails if site.placement else ():
        replacements.insert(1, (tail, extras[-1]))
    olds, news = zip(*replacements, strict=True)
    replacements = list(zip(olds, check(olds, news), strict=True))
    for old, new in replacements:
        if old not in editor.erased:
            editor.replace(old, new)
    for new in dict.fromkeys(new for _, new in replacements):
        _drop_copies(editor, new)
    for node in biased.values():
        editor.erase_unused(node)


def _split_bias(editor: Editor, convolution: Node) -> Node:
    """Leave the convolution without its bias, and give its users a node that adds it."""
    assert has_bias(convolution)
    bias, shape, following = convolution.args[2], value(convolution).shape, convolution.next
    assert isinstance(bias, Node)
    others = list(convolution.users)
    viewed = editor.moved(following, bias, [Move("reshape", (shape[1],), (shape[1],) + (1,) * (len(shape) - 2))])
    biased = editor.call(following, aten.add.Tensor, convolution, viewed)
    for user in others:
        user.replace_input_with(convolution, biased)
    if convolution in editor.visible:
        editor.visible[biased] = editor.visible.pop(convolution)
    convolution.update_arg(2, None)
    editor.stale.add(biased)
    return biased


def _drop_copies(editor: Editor, fresh: Node) -> None:
    """Identities of a new buffer go, as long as no two tensors that others can see become one."""
    while copies := [user for user in users(fresh) if is_identity(user) and not (escapes(user) and escapes(fresh))]:
        editor.replace(copies[0], fresh)
