"""The mean and variance of groups of channels, by Welford's and Chan's updates, which do not cancel.

Moments are (count, mean, sum of squared distances from the mean). The channels are cut into *columns*, and the
positions into *parts*; a program takes one of each. A column may hold several groups, and a group may have pieces
in several columns. `cut` is the tuple (channels, channels a group, channels a column, most pieces of a group).
"""

from fuse_kernels.codegen.template import tile_at
from fuse_kernels.toolchain import tl, triton


@triton.jit
def combine(count: tl.tensor, mean: tl.tensor, spread: tl.tensor) -> tl.tuple:
    """Pool moments along axis 1. An entry with no count is ignored, whatever else it holds."""
    total = tl.sum(count, 1, keep_dims=True)
    pooled = tl.sum(tl.where(count > 0, count * mean, 0.0), 1, keep_dims=True) / tl.maximum(total, 1.0)
    distance = mean - pooled
    return total, pooled, tl.sum(tl.where(count > 0, spread + count * distance * distance, 0.0), 1, keep_dims=True)


@triton.jit
def locate(program: tl.tensor, cut: tl.tuple, parts: tl.tensor) -> tl.tuple:
    """Return a program's sample, its first and end channel, and its part."""
    channels, _, step, _ = cut
    columns = (channels + step - 1) // step
    first, rest = program % columns * step, program // columns
    return rest // parts, first, tl.minimum(first + step, channels), rest % parts


@triton.jit
def groups_of(at: tl.tuple, cut: tl.tuple, SLOTS: tl.constexpr, BC: tl.constexpr) -> tl.tuple:
    """Return the groups from a column's first on, which of them it holds, and a [SLOTS, BC] mask of their channels."""
    _, first, end, _ = at
    group, channel = first // cut[1] + tl.arange(0, SLOTS)[:, None], first + tl.arange(0, BC)[None, :]
    start = group * cut[1]
    return group, start < end, (channel >= start) & (channel < tl.minimum(start + cut[1], end))


@triton.jit
def accumulate(
    args: tl.tuple,
    at: tl.tuple,
    member: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    PROLOGUE: tl.constexpr,
    KEEP: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """Return the moments of a column's piece of each group, over one part.

    DEPTH tiles are loaded at once, which keeps memory busy while the running moments take the registers of one.
    It runs backwards: the end of the tensor is what its producer left in L2, and the start is what we leave there.
    """
    sample, first, end, part = at
    seen, mean, spread = 0.0, tl.zeros((BC, BP), tl.float32), tl.zeros((BC, BP), tl.float32)
    batches = positions // (BP * DEPTH)
    for batch in range(part, batches, parts):
        tiles, values = (), ()
        for i in tl.static_range(DEPTH):
            tiles += (tile_at(sample, first, end, (batches - 1 - batch) * DEPTH + i, positions, BC, BP),)
            values += (PROLOGUE(args, tiles[i]),)
        for i in tl.static_range(DEPTH):
            distance = KEEP(args, tiles[i], values[i]) - mean
            seen += 1.0
            mean += distance * (1.0 / seen)
            spread += distance * (values[i] - mean)
    count = tl.zeros((1, BP), tl.float32) + seen
    if positions % (BP * DEPTH) != 0:  # the ragged end
        for block in range(batches * DEPTH + parts - 1 - part, (positions + BP - 1) // BP, parts):
            tile = tile_at(sample, first, end, block, positions, BC, BP)
            distance = KEEP(args, tile, PROLOGUE(args, tile)) - mean
            present = tile[4].to(tl.float32)
            count += present
            share = present / tl.maximum(count, 1.0)
            mean += distance * share
            spread += distance * (present - share) * distance
    count, mean, spread = combine(count, mean, spread)  # of each channel
    return combine(tl.where(member, count, 0.0), tl.trans(mean), tl.trans(spread))


@triton.jit
def _record(partials: tl.tensor, sample: tl.tensor, group: tl.tensor, cut: tl.tuple, parts: tl.tensor) -> tl.tensor:
    """`partials` is [sample, group, piece, part, 4]: the three moments, and a fourth number for alignment."""
    return partials + (sample.to(tl.int64) * (cut[0] // cut[1]) + group) * (cut[3] * parts * 4)


@triton.jit
def store_partials(
    partials: tl.tensor,
    at: tl.tuple,
    group: tl.tensor,
    held: tl.tensor,
    cut: tl.tuple,
    parts: tl.tensor,
    moments: tl.tuple,
) -> None:
    piece, which = at[1] // cut[2] - group * cut[1] // cut[2], tl.arange(0, 4)[None, :]
    record = tl.where(which == 0, moments[0], tl.where(which == 1, moments[1], moments[2]))
    tl.store(_record(partials, at[0], group, cut, parts) + (piece * parts + at[3]) * 4 + which, record, held)


@triton.jit
def load_partials(
    partials: tl.tensor,
    sample: tl.tensor,
    group: tl.tensor,
    held: tl.tensor,
    cut: tl.tuple,
    parts: tl.tensor,
    index: tl.tensor,
) -> tl.tuple:
    """Return the moments of each group, pooled from those of its records that the row `index` numbers."""
    pieces = (group * cut[1] + cut[1] - 1) // cut[2] - group * cut[1] // cut[2] + 1
    pointers, inside = _record(partials, sample, group, cut, parts) + index * 4, held & (index < pieces * parts)
    return combine(
        tl.load(pointers, inside, 0.0), tl.load(pointers + 1, inside, 0.0), tl.load(pointers + 2, inside, 0.0)
    )
