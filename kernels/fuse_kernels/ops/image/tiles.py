"""Addressing. Kernels see every tensor as (sample, channel, position), whatever its rank and strides.

A *tile* is one sample, a column of channels and a row of positions, with a mask for each of the two.
A *view* tells where a tensor keeps a tile: (tensor, start, sample stride, channel stride, position axes, form).

Triton's tuples hold only numbers and tensors, so what may be absent is a tuple of one item or none. Such are the
strides along which a tensor is broadcast.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from fuse_kernels.sizes import Size, hint, power_of_two, same

View: TypeAlias = tuple[Any, ...]


def view(
    tensor: Tensor,
    shape: Sequence[Size],
    start: Size = 0,
    strides: Sequence[Size] | None = None,
    folded: Sequence[int] = (),
) -> View:
    """Return `tensor` broadcast to `shape` or, given `strides`, a window of that shape into it.

    `folded` lists all axes but the channels', outermost first. They are then the positions of one sample.
    """
    if strides is None:
        own = [0 if same(size, 1) else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        strides = [0] * (len(shape) - tensor.ndim) + own
    if folded:
        shape, strides = (
            [first, sizes[1], *(sizes[dim] for dim in folded)] for first, sizes in ((1, shape), (0, strides))
        )
    runs: list[list[Size]] = []  # [size, stride] of each run of position axes that act as one, innermost first
    for size, stride in zip(shape[:1:-1], strides[:1:-1], strict=True):
        if runs and same(stride, runs[-1][0] * runs[-1][1]):
            runs[-1][0] *= size
        elif not same(size, 1):
            runs.append([size, stride])
    axes, inner = [], 1
    for place, (size, stride) in enumerate(runs):
        if not same(stride, 0):
            axes.append((inner, stride) if place == len(runs) - 1 else (inner, stride, size))
        inner *= size
    sample, channel = (() if same(stride, 0) else (stride,) for stride in strides[:2])
    # Triton 3.6 tells the variants of a function apart by their flattened arguments and constants, not by nesting.
    form = tl.constexpr(int("1" + "".join(str(len(part)) for part in (sample, channel, *axes)), 4))
    return tensor, start, sample, channel, tuple(axes), form


def from_position(whole: View, first: Size) -> View:
    """Return the view from a later position on, which must be the first of a frame."""
    tensor, start, sample, channel, axes, form = whole
    for inner, stride, *size in axes:
        start += (first // inner % size[0] if size else first // inner) * stride
    return tensor, start, sample, channel, axes, form


def channel_block(channels: Size, largest: int) -> int:
    """Return a power of two that wastes few lanes on that many channels, and still fills a 64-byte segment."""
    return min(power_of_two(channels), max(hint(channels) & -hint(channels), 32), largest)


def index_type(count: Size) -> tl.constexpr:
    """Return whether numbering `count` things takes 64 bits. Inductor recompiles once a symbolic count outgrows 32."""
    return tl.constexpr(hint(count) >= 2**31)


def constant(value: Size) -> Size:
    """Have a size compiled in, unless it is symbolic."""
    return tl.constexpr(value) if isinstance(value, int) else value


@triton.jit
def tile_at(
    sample: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    block: tl.tensor,
    positions: tl.tensor,
    BC: tl.constexpr,
    BP: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """The channels from `first` up to `end`, at the `block`-th run of BP positions."""
    channel = first + tl.arange(0, BC)[:, None]
    position = tl.cast(block, tl.int64 if WIDE else tl.int32) * BP + tl.arange(0, BP)[None, :]
    return sample, channel, position, channel < end, position < positions


@triton.jit
def own_tile(
    channels: tl.tensor, positions: tl.tensor, blocks: tl.tensor, BC: tl.constexpr, BP: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    """This program's tile, in a launch with one program for each sample, block and column."""
    columns = (channels + BC - 1) // BC
    column, block = tl.program_id(0) % columns, tl.program_id(0) // columns
    return tile_at(block // blocks, column * BC, channels, block % blocks, positions, BC, BP, WIDE)


@triton.jit
def _address(view: tl.tuple, tile: tl.tuple) -> tl.tuple:
    """Pointers and their mask, no larger than the view needs. Offsets are 64-bit."""
    sample, channel, position, channel_inside, position_inside = tile
    offset, inside = tl.zeros((1, 1), tl.int64) + view[1], tl.full((1, 1), True, tl.int1)
    if len(view[2]) > 0:
        offset += tl.cast(sample, tl.int64) * view[2][0]
    for i in tl.static_range(len(view[4])):
        index = position // view[4][i][0]
        if len(view[4][i]) > 2:
            index %= view[4][i][2]
        offset, inside = offset + index.to(tl.int64) * view[4][i][1], position_inside
    if len(view[3]) > 0:
        offset, inside = offset + channel.to(tl.int64) * view[3][0], inside & channel_inside
    return view[0] + offset, inside


@triton.jit
def load(view: tl.tuple, tile: tl.tuple) -> tl.tensor:
    """In fp32, and zero outside the tensor."""
    pointers, inside = _address(view, tile)
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def load_whole(view: tl.tuple, tile: tl.tuple) -> tl.tensor:
    """As `load`, but in the tile's shape even if the view is broadcast."""
    return tl.broadcast_to(load(view, tile), (tile[1].shape[0], tile[2].shape[1]))


@triton.jit
def store(view: tl.tuple, tile: tl.tuple, value: tl.tensor, shift: tl.tensor = 0) -> None:
    pointers, _ = _address(view, tile)
    pointers = tl.broadcast_to(pointers + shift, value.shape)
    tl.store(pointers, value.to(view[0].dtype.element_ty), tile[3] & tile[4])
