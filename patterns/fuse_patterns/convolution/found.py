"""What a convolution reads along each axis, in terms of the tensor behind its padding and upsampling."""

from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fuse_kernels.ir.images import FRAMES
from fuse_kernels.sizes import Size, plain, same_shape
from fuse_patterns.fx.nodes import arguments, fake, source, without_noops
from fuse_patterns.fx.pointwise import Operand
from fuse_patterns.fx.views import RESHAPES, View, simplified, view_of
from fuse_patterns.image.padding import padding_of
from fuse_patterns.image.upsampling import Enlarged, behind_casts, enlarged, roundings

FRAMES_FIRST = (0, 2, 1, 3, 4)


@dataclass(frozen=True)
class Axis:
    """Each of `size` positions is repeated `factor` times, the first `skipped` copies go, and the rest is padded."""

    size: Size
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    own: int = 0  # The convolution itself adds this many zeros at each end. They count in `pad` too.
    pad: tuple[int, int] = (0, 0)
    mode: str = "z"  # This is one of the values of `PAD_MODES`.
    factor: int = 1
    skipped: int = 0

    @property
    def outputs(self) -> Size:
        padded = self.size * self.factor - self.skipped + sum(self.pad)
        return plain((padded - self.dilation * (self.taps - 1) - 1) // self.stride + 1)

    def behind(self, pad: tuple[int, ...], mode: str) -> "Axis | None":
        """Return the axis of the tensor that is padded so, unless one mode cannot say both paddings."""
        if not any(pad):
            return self
        if any(self.pad) and (mode != self.mode or mode == "r"):
            return None
        return replace(
            self, size=plain(self.size - sum(pad)), pad=(self.pad[0] + pad[0], self.pad[1] + pad[1]), mode=mode
        )


@dataclass(frozen=True)
class Found:
    convolution: Node
    input: Operand
    axes: tuple[Axis, ...]
    nodes: frozenset[Node]
    dtypes: tuple[torch.dtype, ...] = ()  # The input is cast to each of these in turn.
    frames: Axis | None = None  # The batch of a 2-D convolution has the frames of videos, which are repeated so.
    is_interpolated: bool = False  # It has an upsampling, though perhaps by factors of 1.


def _as_asked(convolution: Node) -> Found:
    given, shape = arguments(convolution), fake(source(convolution)).shape[FRAMES:]
    options = ((given[name] * len(shape))[: len(shape)] for name in ("stride", "dilation", "padding"))
    axes = tuple(
        Axis(plain(size), plain(taps), stride, dilation, own, (own, own))
        for size, taps, stride, dilation, own in zip(shape, fake(given["weight"]).shape[FRAMES:], *options, strict=True)
    )
    return Found(convolution, Operand(source(convolution)), axes, frozenset({convolution}))


def readings(convolution: Node) -> list[Found]:
    """Return it as it is asked, then behind its pads and the frames that a `cat` adds, then behind an upsampling."""
    asked = padded = _as_asked(convolution)
    while longer := _behind_padding(padded):
        padded = longer
    small = _behind_upsampling(padded) or _behind_batched_frames(padded)
    found = filter(None, [asked, None if padded is asked else padded, small])
    return [replace(each, dtypes=roundings(fake(each.input.node).dtype, each.dtypes)) for each in found]


def _behind_padding(found: Found) -> Found | None:
    node, dtypes, passed = behind_casts(found.input.node)
    for inner, padding in padding_of(node):
        axes = [axis.behind(padding.pad[2 * i : 2 * i + 2], padding.modes[i]) for i, axis in enumerate(found.axes)]
        if None not in axes:
            nodes, dtypes = found.nodes | passed | padding.nodes, dtypes + found.dtypes
            return replace(found, input=Operand(inner), axes=tuple(filter(None, axes)), nodes=nodes, dtypes=dtypes)
    return None


def _axes_of(large: Enlarged, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    sizes = large.small.shape[FRAMES:]
    first, *others = (
        replace(axis, size=plain(size), factor=factor)
        for axis, size, factor in zip(axes, sizes, large.factors, strict=True)
    )
    return replace(first, skipped=large.skipped), *others


def _behind_upsampling(found: Found) -> Found | None:
    if (large := enlarged(found.input.node)) is None:
        return None
    return replace(
        found,
        input=large.small,
        axes=_axes_of(large, found.axes),
        nodes=found.nodes | large.nodes,
        dtypes=large.dtypes + found.dtypes,
        is_interpolated=True,
    )


def _behind_batched_frames(found: Found) -> Found | None:
    """Match `enlarge(video).transpose(1, 2).flatten(0, 1)` in front of a 2-D convolution."""
    node, dtypes, passed = behind_casts(found.input.node)
    if node.target not in RESHAPES or len(found.axes) != 2:
        return None
    moved = without_noops(source(node))
    view = view_of(moved)
    if not (view and view.kind == "permute" and view.argument == FRAMES_FIRST):
        return None
    if not (same_shape(view.shape[2:], fake(node).shape[1:]) and (large := enlarged(source(moved)))):
        return None
    frames, *axes = _axes_of(large, (Axis(1), *found.axes))
    turned = View("permute", tuple(large.small.shape), FRAMES_FIRST)
    batched = View("reshape", turned.shape, (turned.shape[0] * turned.shape[1], *turned.shape[2:]))
    return Found(
        found.convolution,
        Operand(large.small.node, simplified([*large.small.views, turned, batched])),
        tuple(axes),
        found.nodes | passed | large.nodes | {node, source(node), moved},
        large.dtypes + dtypes + found.dtypes,
        frames if frames.factor > 1 else None,
        is_interpolated=True,
    )
