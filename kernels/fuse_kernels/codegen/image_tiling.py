"""How a loop nest over images is cut into programs. A tile is some positions of one sample by some channels.

Unlike a row of a transformer, a tensor may have its positions along memory, and the tensors of a nest may differ in
that. The numbers come from sweeps on an H200.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fuse_kernels import hardware
from fuse_kernels.ir.nodes import Index, LoopNest, Var, lanes_of
from fuse_kernels.sizes import Size, cdiv, hint, power_of_two

from .memory import address, lane_stride
from .tiling import Chunks, Tiling

FEW_POSITIONS = 256  # With fewer, a tile of one sample is too small, or mostly padding.
MOST_HELD = 16384  # A program keeps this many channels of a position in registers.


class ImageTiling(Tiling):
    def outer(self, nest: LoopNest) -> tuple[Var, ...]:
        return () if self.flat else nest.rows[:1]


@dataclass(frozen=True)
class Traffic:
    """This is how a loop nest meets memory, which is all that its tiling depends on."""

    samples: Size
    channels: Size
    positions: Size
    whole: tuple[Index, ...]  # These are the addresses of its loads and stores that are not broadcast.
    reads: int  # The first so many of them are loads.
    copies: int  # It stores a value this many times in one tensor.

    @property
    def channels_innermost(self) -> set[bool]:
        """Return which of the two layouts occur. Both mean a transposition."""
        return {True} if hint(self.positions) == 1 else set(map(_has_channels_innermost, self.whole))


def _has_channels_innermost(at: Index) -> bool:
    return hint(lane_stride(at)) == 1


def traffic(nest: LoopNest, tensors: Mapping[Any, Tensor]) -> Traffic:
    places = [store.place for store in nest.stores]
    loads = [load for load in nest.loads if places[0].free <= load.free]
    return Traffic(
        nest.rows[0].extent,
        math.prod(lane.extent for lane in lanes_of(*places)),
        math.prod(var.extent for var in nest.rows[1:]),
        tuple(address(tensors[access.args[0]], access.args[1:]) for access in (*loads, *places)),
        len(loads),
        max(Counter(store.tensor for store in nest.stores).values()),
    )


def resident(channels: Size) -> bool:
    """Return whether a position's channels are known to fit in registers, so that they are read once."""
    return isinstance(channels, int) and channels <= MOST_HELD


def channel_block(channels: Size, largest: int) -> int:
    """Return a power of two that wastes few lanes on that many channels, and still fills a 64-byte segment."""
    return min(power_of_two(channels), max(hint(channels) & -hint(channels), 32), largest)


def tiled(nest: LoopNest, tensors: Mapping[Any, Tensor], multiprocessors: int) -> tuple[LoopNest, Tiling]:
    """Return the loop nest, perhaps with its rows in the order of memory, and its tiling."""
    seen = traffic(nest, tensors)
    if rows := _across_samples(nest, seen):
        nest, seen = replace(nest, rows=rows), replace(seen, samples=1, positions=seen.samples * seen.positions)
    chunks: Chunks = "held"
    early_loads = False
    if not nest.reductions:
        chunks = "spread" if lanes_of(nest.stores[0].place) else "held"
        lanes, positions, warps = _pointwise(seen)
    elif resident(seen.channels):
        lanes, positions, warps = _holding(seen, multiprocessors)
        # Such large tiles leave few warps to hide the wait for each chunk's weights. More operands cost registers.
        early_loads = seen.channels_innermost == {False} and seen.channels > 2 * lanes and len(nest.loads) == 2
    else:
        chunks, positions = "looped", 1 if seen.channels_innermost == {True} else min(power_of_two(seen.positions), 64)
        lanes, warps = min(power_of_two(seen.channels), 2048 // positions), 4
    return nest, ImageTiling(positions, lanes, warps, bool(rows), chunks, early_loads)


def _across_samples(nest: LoopNest, seen: Traffic) -> tuple[Var, ...]:
    """If tiles should span samples or follow memory, return the row variables in the order for that."""
    guide = next((at for at in seen.whole if not _has_channels_innermost(at)), seen.whole[seen.reads])
    by_stride = iter(sorted((var for var in nest.rows if var in guide.terms), key=lambda var: -hint(guide.terms[var])))
    rows = tuple(next(by_stride) if var in guide.terms else var for var in nest.rows)
    few = hint(seen.positions) < FEW_POSITIONS and hint(seen.samples) > 1
    if few and not _has_channels_innermost(guide):  # Triton must see the runs in a tile that spans samples.
        few = isinstance(seen.positions, int) and (seen.positions % 4 == 0 or seen.positions <= 2)
    return rows if few or rows != nest.rows else ()


def _pointwise(seen: Traffic) -> tuple[int, int, int]:
    """Return the channels, the positions and the warps of a program."""
    layouts, positions = seen.channels_innermost, power_of_two(seen.positions)
    elements = 4096 if seen.copies == 1 and seen.reads <= 5 else 1024
    if layouts == {False}:
        rows = min(positions, elements)
        return min(elements // rows, power_of_two(seen.channels)), rows, 4
    lanes = channel_block(seen.channels, max(128, elements // positions) if layouts == {True} else 64)
    return lanes, min(positions, max(elements // lanes, 1)), 4


def _holding(seen: Traffic, multiprocessors: int) -> tuple[int, int, int]:
    """Return the channels of a chunk, the positions and the warps of a program. 96 channels take 3 chunks of 32."""
    channels, layouts = seen.channels, seen.channels_innermost
    last, adds = layouts == {True}, seen.reads > 1
    lanes = max(channel_block(channels, 64 if channels <= 512 else MOST_HELD), power_of_two(channels) // 8)
    held = cdiv(channels, lanes) * lanes
    if held <= 16 and layouts == {False}:  # Each thread holds all channels of its positions, and sums them alone.
        rows = min(512, power_of_two(seen.positions))
        return lanes, rows, max(rows // 256, 1)
    if last:
        rows = max(power_of_two(cdiv(2048 if adds or lanes > 64 else 4096, held)), 16 if lanes <= 64 else 1)
    else:
        rows = 128 if held <= 96 and layouts == {False} and not adds else 64
    most = hardware.SHARED_MEMORY // 4  # To transpose a tile, Triton may put all of it there in fp32.
    rows = min(rows, power_of_two(seen.positions), max(power_of_two(most // held + 1) // 2, 1))
    count = hint(seen.samples * seen.positions)
    while rows > (1 if last else 16) and rows * held > 512 and count < 2 * rows * multiprocessors:  # too few programs
        rows //= 2
    warps = max(power_of_two(held * rows) // (2048 if last else 4096), 4 if held * rows > 1024 else 2)
    return lanes, rows, min(warps, 16)
