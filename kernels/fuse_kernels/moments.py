"""The mean and variance of groups of channels, by Welford's and Chan's updates, which do not cancel.

Moments are (count, mean, sum of squared distances from the mean). A program works on a *unit*: several whole
groups side by side, or one chunk of a group that is wider than a tile. `groups` is the tuple
(channels, channels a group, groups a unit, units a sample, chunks a group).
"""

import triton
import triton.language as tl

from .image import gather, keep
from .tiles import tile_at


@triton.jit
def combine(count: tl.tensor, mean: tl.tensor, spread: tl.tensor) -> tl.tuple:
    """Pool moments along axis 1. An entry with no count is ignored, whatever else it holds."""
    total = tl.sum(count, 1, keep_dims=True)
    pooled = tl.sum(tl.where(count > 0, count * mean, 0.0), 1, keep_dims=True) / tl.maximum(total, 1.0)
    distance = mean - pooled
    return total, pooled, tl.sum(tl.where(count > 0, spread + count * distance * distance, 0.0), 1, keep_dims=True)


@triton.jit
def locate(program: tl.tensor, groups: tl.tuple, parts: tl.tensor, BC: tl.constexpr) -> tl.tuple:
    """A program's sample, first group, first and end channel, chunk, and part of the positions."""
    channels, width, per_unit, units, chunks = groups
    chunk, unit, rest = program % chunks, program // chunks % units, program // chunks // units
    first = unit * (per_unit * width)
    end = tl.minimum(first + per_unit * width, channels)
    return rest // parts, unit * per_unit, first + chunk * BC, end, chunk, rest % parts


@triton.jit
def membership(groups: tl.tuple, first: tl.tensor, end: tl.tensor, SLOTS: tl.constexpr, BC: tl.constexpr) -> tl.tensor:
    """[SLOTS, BC]: whether a tile's channel belongs to the unit's n-th group."""
    lane = tl.arange(0, BC)[None, :]
    return (lane // groups[1] == tl.arange(0, SLOTS)[:, None]) & (first + lane < end)


@triton.jit
def accumulate(source: tl.tuple, at: tl.tuple, member: tl.tensor, positions: tl.tensor, blocks: tl.tensor, parts: tl.tensor, BEFORE: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    """The moments of each group of a unit, over every `parts`-th block of positions.

    It runs backwards: the end of the tensor is what its producer left in L2, and the start is what we leave there.
    """
    sample, _, first, end, _, part = at
    count, mean, spread = tl.zeros((1, BP), tl.float32), tl.zeros((BC, BP), tl.float32), tl.zeros((BC, BP), tl.float32)
    for block in range(part, blocks, parts):
        tile = tile_at(sample, first, end, blocks - 1 - block, positions, BC, BP, WIDE)
        distance = keep(source, tile, gather(source, tile, BEFORE)) - mean
        present = tile[4].to(tl.float32)
        count += present
        share = present / tl.maximum(count, 1.0)
        mean += distance * share
        spread += distance * (present - share) * distance
    count, mean, spread = combine(count, mean, spread)  # of each channel
    return combine(tl.where(member, count, 0.0), tl.trans(mean), tl.trans(spread))


@triton.jit
def partials_of(partials: tl.tensor, group: tl.tensor, index: tl.tensor, each: tl.tensor) -> tl.tensor:
    """`partials` is [groups of all samples, 3, each]. This points at the counts."""
    return partials + group.to(tl.int64) * 3 * each + index


@triton.jit
def load_partials(counts: tl.tensor, inside: tl.tensor, each: tl.tensor) -> tl.tuple:
    return combine(tl.load(counts, inside, 0.0), tl.load(counts + each, inside, 0.0), tl.load(counts + 2 * each, inside, 0.0))
