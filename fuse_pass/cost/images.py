"""What a site of an image op saves and costs."""

import math

from fuse_kernels.codegen.image_tiling import resident
from fuse_kernels.op import FLOATS
from fuse_kernels.ops.group_norm.op import GroupNorm
from fuse_kernels.ops.images import Images
from fuse_kernels.sizes import hint, spans
from fuse_pass.passes.channels_last import Layout
from fuse_pass.rewrite.builder import after_views
from fuse_patterns.fx.nodes import depends_on_data, escapes, fake, has_bias, is_tensor
from fuse_patterns.image.activation import TESTS
from fuse_patterns.image.site import ImageSite

from .barriers import Kernel
from .image_speed import slownesses
from .model import BARRIER, Cost, Estimate, element_bytes, too_slow

MOST_COPIES = 64  # The stores of an upsampling are unrolled.


def impossible(site: ImageSite) -> str | None:
    """Return what rules the site out before its op is even built."""
    tensors = [fake(node) for node in site.nodes if is_tensor(node) and node.target not in TESTS]
    if odd := [tensor.dtype for tensor in tensors if tensor.dtype not in FLOATS]:
        return f"the kernels take fp16, bf16 and fp32, not {odd[0]}"
    if any(map(depends_on_data, site.nodes)):
        return "its size depends on the data"
    if math.prod(site.repeats) > MOST_COPIES:
        return f"a value can be repeated at most {MOST_COPIES} times"
    return None


def estimate(site: ImageSite, op: Images, layout: Layout) -> Estimate:
    """`op` holds fake tensors."""
    x = op.inputs[0]
    one_pass = hint(x.numel()) * element_bytes(x.itemsize)
    whole = [operand for operand in site.operands if spans(operand.shape, site.total.x.shape)]
    # The savings were measured with a bias added by a kernel of its own wherever the op does not take it in.
    inputs = [operand.node for operand in whole if not has_bias(operand.node)]
    sizes = hint(x.numel()), element_bytes(x.itemsize)
    before, after = Kernel(site.nodes, inputs, [site.end], [site.end], *sizes, any_order=True).barriers()
    if _is_copied_out(site):
        after = Cost(BARRIER * one_pass, launches=1)
    return Estimate(
        2 * one_pass,
        Cost(_saving(site, op) * one_pass),
        Cost(before.bytes),  # Inductor too takes more than one launch for such a norm.
        after,
        _drawback(site, op) or (too_slow(slownesses(op, whole, layout), 2 * one_pass) if one_pass else None),
        op.no_kernel(op.inputs[0].device),
    )


def _drawback(site: ImageSite, op: Images) -> str | None:
    if site.shared:
        return "a value inside it has another user, so the work would be done twice"
    if _is_channel_norm(site) and not resident(op.inputs[0].shape[1]):
        return "its channels are too many, or too variable, to be read only once"
    if _is_channel_norm(site) and _channels_first(op) and op.inputs[0].shape[1] > 512:
        return "its channels are too many for a channels-first tile"
    if isinstance(op, GroupNorm) and hint(op.positions) < 8:
        return "with so few positions in each sample, Inductor's kernel is faster"
    return None


def _is_channel_norm(site: ImageSite) -> bool:
    return site.norm is not None and not site.norm.groups


def _channels_first(op: Images) -> bool:
    return op.preferred_order()[-1] != 1


def _is_copied_out(site: ImageSite) -> bool:
    """Return whether the caller gets the result in a layout that the op's axes cannot describe."""
    result = fake(site.end)
    return escapes(site.end) and after_views(result, site.views).untyped_storage() is not result.untyped_storage()


def _saving(site: ImageSite, op: Images) -> float:
    """Return the passes' worth of time that Inductor takes beyond ours, rounded down from the `shapes` benchmark."""
    if isinstance(op, GroupNorm):
        return 1 if _channels_first(op) else 3
    if _is_channel_norm(site):
        return 2 if site.placement else 0
    return 2
