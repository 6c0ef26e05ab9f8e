"""The kernels of a GroupNorm. `codegen.template` describes `args` and the three functions that they are given."""

from fuse_kernels.codegen.template import tile_at
from fuse_kernels.toolchain import tl, triton

from .moments import accumulate, combine, groups_of, load_partials, locate, store_partials


@triton.jit
def _group_norm_resident(
    args: tl.tuple,
    cut: tl.tuple,
    positions: tl.tensor,
    PROLOGUE: tl.constexpr,
    KEEP: tl.constexpr,
    EPILOGUE: tl.constexpr,
    EPS: tl.constexpr,
    SLOTS: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    at = locate(tl.program_id(0), cut, 1)
    tile, member = tile_at(at[0], at[1], at[2], 0, positions, BC, BP), groups_of(at, cut, SLOTS, BC)[2]
    x, share = KEEP(args, tile, PROLOGUE(args, tile)), 1.0 / (cut[1] * positions)
    x -= _group_sums(tl.where(tile[4], x, 0.0), member, cut[1]) * share
    variance = _group_sums(tl.where(tile[4], x * x, 0.0), member, cut[1]) * share
    EPILOGUE(args, tile, x * tl.rsqrt(variance + EPS))


@triton.jit
def _group_sums(terms: tl.tensor, member: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return, for each channel of a tile, the sum over its group."""
    sums = tl.sum(terms, 1)
    if terms.shape[0] % WIDTH == 0:
        grouped = tl.reshape(sums, (terms.shape[0] // WIDTH, WIDTH))
        sums = tl.reshape(tl.broadcast_to(tl.sum(grouped, 1, keep_dims=True), grouped.shape), sums.shape)
    else:
        sums = tl.sum(tl.where(member, tl.sum(tl.where(member, sums[None, :], 0.0), 1, keep_dims=True), 0.0), 0)
    return sums[:, None]


@triton.jit
def _group_moments(
    args: tl.tuple,
    partials: tl.tensor,
    cut: tl.tuple,
    positions: tl.tensor,
    parts: tl.tensor,
    PROLOGUE: tl.constexpr,
    KEEP: tl.constexpr,
    SLOTS: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    at = locate(tl.program_id(0), cut, parts)
    group, held, member = groups_of(at, cut, SLOTS, BC)
    moments = accumulate(args, at, member, positions, parts, PROLOGUE, KEEP, BC, BP, DEPTH)
    store_partials(partials, at, group, held, cut, parts, moments)


@triton.jit
def _group_norm(
    args: tl.tuple,
    partials: tl.tensor,
    cut: tl.tuple,
    positions: tl.tensor,
    parts: tl.tensor,
    PROLOGUE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    EPS: tl.constexpr,
    RECORDS: tl.constexpr,
    SLOTS: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    at = locate(tl.program_id(0), cut, parts)
    group, held, member = groups_of(at, cut, SLOTS, BC)
    count, mean, spread = load_partials(partials, at[0], group, held, cut, parts, tl.arange(0, RECORDS)[None, :])
    scale = tl.sum(tl.where(member, tl.rsqrt(spread / tl.maximum(count, 1.0) + EPS), 0.0), 0)[:, None]
    mean = tl.sum(tl.where(member, mean, 0.0), 0)[:, None]
    for block in range(at[3], (positions + BP * DEPTH - 1) // (BP * DEPTH), parts):
        tile = tile_at(at[0], at[1], at[2], block, positions, BC, BP * DEPTH)
        EPILOGUE(args, tile, (PROLOGUE(args, tile) - mean) * scale)


@triton.jit
def _group_statistics(
    partials: tl.tensor,
    means: tl.tensor,
    scales: tl.tensor,
    cut: tl.tuple,
    parts: tl.tensor,
    EPS: tl.constexpr,
    RECORDS: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Pool one group's partial moments, and give each of its channels the mean and the reciprocal deviation."""
    channels, width, _, pieces = cut
    sample, group = tl.program_id(0) // (channels // width), tl.program_id(0) % (channels // width)
    index = tl.arange(0, RECORDS)[None, :]
    count, mean, spread = load_partials(partials, sample, group, True, cut, parts, index)
    for first in range(RECORDS, pieces * parts, RECORDS):
        more = load_partials(partials, sample, group, True, cut, parts, first + index)
        count, mean, spread = combine(_pair(count, more[0]), _pair(mean, more[1]), _pair(spread, more[2]))
    for first in range(0, width, BC):
        channel = first + tl.arange(0, BC)[None, :]
        offset = tl.program_id(0).to(tl.int64) * width + channel
        tl.store(means + offset, mean, channel < width)
        tl.store(scales + offset, tl.rsqrt(spread / count + EPS), channel < width)


@triton.jit
def _pair(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, 2)[None, :] == 0, a, b)
