"""The kernels of attention. A tensor comes as a tuple of its pointer and its strides.

The running state of a row is its top score, its total of exp(score - top), and its sum of values under those weights.
"""

from fuse_kernels.codegen.device_functions import INTERPRETED
from fuse_kernels.toolchain import tl, triton

from .visible_blocks import load_bias

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # It has no product of bf16.
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    elif a.dtype == tl.float32:  # Three products in TF32 have the accuracy of fp32, as in ATen's own attention.
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a, b, total)


@triton.jit
def _rows_of(x: tl.tuple, sample: tl.tensor, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    return x[0] + sample * x[1] + head.to(tl.int64) * x[2] + query.to(tl.int64) * x[3]


@triton.jit
def _load_block(
    x: tl.tuple, start: tl.tensor, keys: tl.tensor, WIDTH: tl.constexpr, BD: tl.constexpr, BN: tl.constexpr
) -> tl.tensor:
    """`x` is one head, with its two strides. `keys` is None for a block that lies wholly inside."""
    slot, lane = tl.arange(0, BN)[:, None], tl.arange(0, BD)[None, :]
    pointers = x[0] + start.to(tl.int64) * x[1] + (slot * x[1] + lane * x[2])
    if keys is not None:
        return tl.load(pointers, (start + slot < keys) & (lane < WIDTH), 0.0)
    elif WIDTH < BD:
        return tl.load(pointers, lane < WIDTH, 0.0)
    else:
        return tl.load(pointers)


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """A row that has seen no key subtracts 0, since -inf - -inf is NaN."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def _share(count: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr) -> tl.tuple:
    return count * split // SPLITS, count * (split + 1) // SPLITS


@triton.jit
def _listed(own: tl.tensor, place: tl.tensor, counts: tl.tuple) -> tl.tensor:
    """Return the block at a place in a tile's list, in which the partial ones follow the full ones."""
    fulls, partials, count = counts
    if own is None:
        return place
    else:
        at = tl.where(place < fulls, place, count - 1 - (place - fulls))
        return tl.load(own + 2 + at, place < fulls + partials, 0)


@triton.jit
def _normalised(values: tl.tensor, total: tl.tensor, NAN_IF_EMPTY: tl.constexpr) -> tl.tensor:
    return values / (total if NAN_IF_EMPTY else tl.where(total == 0.0, 1.0, total))


@triton.jit
def _attention(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    lists: tl.tuple,
    sinks: tl.tuple,
    out: tl.tuple,
    states: tl.tensor,
    sizes: tl.tuple,
    scalars: tl.tuple,
    score: tl.constexpr,
    unbiased_score: tl.constexpr,
    SCALE: tl.constexpr,
    FILL: tl.constexpr,
    NAN_IF_EMPTY: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILED: tl.constexpr,
    PACKED: tl.constexpr,
    SPLITS: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    BD: tl.constexpr,
    BDV: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes BM rows of one key head, and its split's share of the blocks that they see.

    The rows are queries of one head or, if PACKED, of all heads of the group. The last tiles go first, since under a
    causal mask they take longest. With several splits, `out` gets the sums of values and `states` the rest.
    """
    queries, keys, tiles = sizes
    APART: tl.constexpr = 1 if PACKED else GROUP
    program = tl.program_id(0)
    split, member = program % SPLITS, program // SPLITS % APART
    program //= SPLITS * APART
    tile, key_head = tiles - 1 - program % tiles, program // tiles % KEY_HEADS
    sample = (program // tiles // KEY_HEADS).to(tl.int64)
    query = tile * BM + tl.arange(0, BM)
    if PACKED:
        query, member = query // GROUP, query % GROUP
    head = member * KEY_HEADS + key_head if TILED else key_head * GROUP + member
    inside = query < queries

    own_k = (k[0] + sample * k[1] + key_head.to(tl.int64) * k[2], k[3], k[4])
    own_v = (v[0] + sample * v[1] + key_head.to(tl.int64) * v[2], v[3], v[4])
    count = (keys + BN - 1) // BN
    own = None if mask is None else lists[0] + sample * lists[1] + (0 if PACKED else tile.to(tl.int64) * lists[2])
    if EARLY:  # The kernel ahead may still run.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    lane = tl.arange(0, BD)[None, :]
    x = tl.load(_rows_of(q, sample, head, query)[:, None] + lane * q[4], inside[:, None] & (lane < D), 0.0)
    counts = (keys // BN, count - keys // BN, count) if own is None else (tl.load(own), tl.load(own + 1), count)

    top, total = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    values = tl.zeros((BM, BDV), tl.float32)
    if sinks is not None:
        counted = inside & (split == 0)
        top = tl.load(_rows_of(sinks, sample, head, query), counted, float("-inf")).to(tl.float32)
        total = tl.where(top == float("-inf"), 0.0, 1.0)

    if PACKED:  # The mask is small beside the keys, so one loop serves both kinds of block.
        first, end = _share(counts[0] + counts[1], split, SPLITS)
    else:
        first, end = _share(counts[0], split, SPLITS)
        block = _listed(own, first, counts)
        for place in tl.range(first, end, num_stages=STAGES):
            products = _dot(
                x, tl.trans(_load_block(own_k, block * BN, None, D, BD, BN)), tl.zeros((BM, BN), tl.float32)
            )
            if unbiased_score is None:  # The scale joins the exponential's own product.
                new = tl.maximum(top, tl.max(products, 1) * SCALE)
                weights = tl.exp2(products * (SCALE * LOG2E) - (_finite(new) * LOG2E)[:, None])
            else:
                scores = unbiased_score(products * SCALE, scalars)
                new = tl.maximum(top, tl.max(scores, 1))
                weights = tl.exp2(scores * LOG2E - (_finite(new) * LOG2E)[:, None])
            kept = tl.exp2((top - _finite(new)) * LOG2E)
            y = _load_block(own_v, block * BN, None, DV, BDV, BN)
            top, total = new, total * kept + tl.sum(weights, 1)
            values = _dot(weights.to(y.dtype), y, values * kept[:, None])
            block = _listed(own, place + 1, counts)
        first, end = _share(counts[1], split, SPLITS)
        first, end = first + counts[0], end + counts[0]

    block = _listed(own, first, counts)
    for place in tl.range(first, end, num_stages=STAGES if PACKED else min(STAGES, 2)):
        slot = block * BN + tl.arange(0, BN)[None, :]
        products = _dot(x, tl.trans(_load_block(own_k, block * BN, keys, D, BD, BN)), tl.zeros((BM, BN), tl.float32))
        if mask is None:
            bias = tl.zeros((1, 1), tl.float32)
        else:
            pointers = _rows_of(mask, sample, head, query)[:, None] + slot.to(tl.int64) * mask[4]
            bias = load_bias(pointers, inside[:, None] & (slot < keys), FILL)
        scores = tl.where(slot < keys, score(products * SCALE, bias, scalars), float("-inf"))
        new = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2((scores - _finite(new)[:, None]) * LOG2E)  # A finite fill times LOG2E would overflow.
        kept = tl.exp2((top - _finite(new)) * LOG2E)
        y = _load_block(own_v, block * BN, keys, DV, BDV, BN)
        top, total = new, total * kept + tl.sum(weights, 1)
        values = _dot(weights.to(y.dtype), y, values * kept[:, None])
        block = _listed(own, place + 1, counts)

    value_lane = tl.arange(0, BDV)[None, :]
    stored = inside[:, None] & (value_lane < DV)
    if SPLITS == 1:
        result = _normalised(values, total[:, None], NAN_IF_EMPTY)
        tl.store(_rows_of(out, sample, head, query)[:, None] + value_lane * out[4], result, stored)
    else:
        record = ((sample * KEY_HEADS * GROUP + head) * queries + query) * SPLITS + split
        tl.store(out[0] + record[:, None] * DV + value_lane, values, stored)
        tl.store(states + 2 * record, top, inside)
        tl.store(states + 2 * record + 1, total, inside)


@triton.jit
def _attention_join(
    sums: tl.tensor,
    states: tl.tensor,
    out: tl.tuple,
    queries: tl.tensor,
    NAN_IF_EMPTY: tl.constexpr,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    DV: tl.constexpr,
    BS: tl.constexpr,
    BDV: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program joins the splits of one row, always in the same order."""
    if EARLY:  # The kernel ahead is ours and has waited for all others, so the next may start at once.
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BDV)
    record, inside = row * SPLITS + tl.arange(0, BS), tl.arange(0, BS) < SPLITS
    top, total = tl.load(states + 2 * record, inside, float("-inf")), tl.load(states + 2 * record + 1, inside, 0.0)
    values = tl.load(sums + record[:, None] * DV + lane[None, :], inside[:, None] & (lane < DV)[None, :], 0.0)
    kept = tl.exp2((top - _finite(tl.max(top))) * LOG2E)
    result = _normalised(tl.sum(values * kept[:, None], 0), tl.sum(total * kept), NAN_IF_EMPTY)
    place = _rows_of(out, row // queries // HEADS, row // queries % HEADS, row % queries)
    tl.store(place + lane * out[4], result, lane < DV)
