"""What a site of an image op saves and costs."""

import math

import torch

from fuse_kernels.channel_norm import ChannelNorm, resident
from fuse_kernels.group_norm import GroupNorm
from fuse_kernels.image import ImageOp
from fuse_kernels.op import FLOATS
from fuse_kernels.sizes import hint, spans
from fuse_patterns.nodes import depends_on_data, escapes, is_fusible, is_tensor, readers, value
from fuse_patterns.sites import Site

from .editor import after_moves
from .image_speed import slownesses
from .layout import Layout
from .policy import Costs, too_slow


def impossible(site: Site) -> str | None:
    """What rules the site out before its op is even built."""
    tensors = [value(node) for node in site.nodes if is_tensor(node)]
    if odd := [tensor.dtype for tensor in tensors if tensor.dtype not in FLOATS]:
        return f"the kernels take fp16, bf16 and fp32, not {odd[0]}"
    if any(map(depends_on_data, site.nodes)):
        return "its size depends on the data"
    return None


def costs(site: Site, op: ImageOp, layout: Layout) -> Costs:
    """`op` holds fake tensors."""
    before, after = _barriers(site, op)
    elements = hint(op.x.numel())
    whole = [operand for operand in site.operands if spans(operand.shape, op.x.shape)]
    return Costs(
        contents(site),
        op.no_kernel(op.x.device),
        elements,
        _saving(site, op),
        before,
        after,
        after,
        _drawback(site, op) or (too_slow(slownesses(op, whole, layout), elements) if elements else None),
    )


def _drawback(site: Site, op: ImageOp) -> str | None:
    if site.shared:
        return "a value inside it has another user, so the work would be done twice"
    if isinstance(op, ChannelNorm) and not resident(op.x.shape[1]):
        return "its channels are too many, or too variable, to be read only once"
    if isinstance(op, ChannelNorm) and _channels_first(op) and op.x.shape[1] > 512:
        return "its channels are too many for a channels-first tile"
    if isinstance(op, GroupNorm) and hint(math.prod(op.x.shape[2:])) < 8:
        return "with so few positions in each sample, Inductor's kernel is faster"
    return None


def _channels_first(op: ImageOp) -> bool:
    return op.order[-1] != 1


def _barriers(site: Site, op: ImageOp) -> tuple[int, int]:
    """How many tensors would go through memory, before the op and after it, only because the op is there."""
    nodes = site.nodes
    whole = {operand.node for operand in site.operands if spans(operand.shape, op.x.shape)}
    before = sum(is_fusible(node) and all(reader in nodes for reader in readers(node)) for node in whole)
    result = value(site.end)
    copied_out = escapes(site.end) and after_moves(result, site.moves).untyped_storage() is not result.untyped_storage()
    return before, int(copied_out or all(map(is_fusible, readers(site.end))))


def _saving(site: Site, op: ImageOp) -> float:
    """Passes' worth of time that Inductor takes beyond ours, rounded down from the `shapes` benchmark."""
    if isinstance(op, GroupNorm):
        return 1 if _channels_first(op) else 3
    if isinstance(op, ChannelNorm):
        return 2 if site.placement else 0
    return 2


def contents(site: Site) -> str:
    """What the op does, in the user's terms."""
    norm, placement = site.norm, site.placement
    terms = [operand for operand in site.operands if operand.node in site.total.nodes or operand.unbiased]
    parts = {
        "bias": any(operand.unbiased for operand in terms),
        "add": any(node.target is torch.ops.aten.add.Tensor for node in site.total.nodes),
        "upsampling" if norm is None else "GroupNorm" if norm.groups else "channel norm": True,
        "SiLU": site.chain.activated,
        "cached frames": placement and placement.history,
        "padding": placement and any(placement.pad),
    }
    return " + ".join(name for name, present in parts.items() if present)
