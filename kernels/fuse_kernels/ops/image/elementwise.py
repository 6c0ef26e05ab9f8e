"""The elementwise kernel: a formula from one end to the other."""

import triton
import triton.language as tl

from fuse_kernels.plan import Plan
from fuse_kernels.sizes import cdiv, power_of_two, same

from .ends import Ends, emit, gather, keep
from .tiles import channel_block, constant, index_type, own_tile
from .unroll import evaluate


def map_tiling(ends: Ends) -> tuple[int, int, int]:
    """Return the channels, the positions and the warps of a program."""
    layouts, channels, positions = ends.channels_innermost(), ends.x.shape[1], power_of_two(ends.positions)
    elements = 4096 if len(ends.target.copies) == 1 else 1024
    if layouts == {False}:
        bp = min(positions, elements)
        return min(elements // bp, power_of_two(channels)), bp, 4
    bc = channel_block(channels, max(128, elements // positions) if layouts == {True} else 64)
    return bc, min(positions, max(elements // bc, 1)), 4


def plan_map(plan: Plan, ends: Ends, after: str = "") -> None:
    """Add one elementwise launch from source to sink."""
    if same(ends.x.numel(), 0):
        return
    ends = ends.across_samples()
    channels, (bc, bp, warps) = ends.x.shape[1], map_tiling(ends)
    blocks = cdiv(ends.positions, bp)
    plan.launch(
        _map,
        ends.samples * blocks * cdiv(channels, bc),
        warps,
        *(ends.source, ends.sink, constant(channels), ends.positions, blocks),
        *(ends.before, ends.after(after), bc, bp, index_type(ends.positions)),
        writes=[ends.total, *ends.written],
    )


@triton.jit
def _map(
    source: tl.tuple,
    sink: tl.tuple,
    channels: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    tile = own_tile(channels, positions, blocks, BC, BP, WIDE)
    emit(sink, tile, evaluate(AFTER, keep(source, tile, gather(source, tile, BEFORE)), source[1], tile))
