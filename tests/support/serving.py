"""Ways to write the indexer of a serving engine: a norm, a rotation, a quantiser and a store. Any may meet any."""

import torch
import torch.nn.functional as F

from benchmarks.models import randn
from benchmarks.subgraphs import F32, rms

FP8, U8 = torch.float8_e4m3fn, torch.uint8
WIDTH, PAGE, PAGES = 32, 8, 5
SLOTS = [9, 0, 39, 7, 8, 22]

NORMS = {
    "layer_norm": lambda x, w, b: F.layer_norm(x.float(), w.shape, w, b, 1e-6),
    "layer_norm_rounded": lambda x, w, b: F.layer_norm(x, w.shape, w.to(x.dtype), b.to(x.dtype)),
    "rms_norm": lambda x, w, b: rms(x) * w,
}


def neighbours(k, cos, sin):
    even, odd = k[..., 0::2], k[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def halves(k, cos, sin):
    low, high = k.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


PAIRINGS = {"neighbours": neighbours, "halves": halves}


def keys(norm, pairing, projected, weight, bias, table, positions):
    k = NORMS[norm](projected[:, :WIDTH], weight, bias)
    turned, rest = k.split([table.shape[1], WIDTH - table.shape[1]], -1)
    return torch.cat([PAIRINGS[pairing](turned, *table[positions].chunk(2, -1)), rest], -1).to(projected.dtype)


def key_arguments(tokens=None):
    tokens, angles = len(SLOTS) if tokens is None else tokens, 6.28 * torch.rand(11, 8)
    weights = (randn(WIDTH, dtype=F32), randn(WIDTH, dtype=F32))
    return (
        randn(tokens, WIDTH + 16),
        *weights,
        torch.cat([angles.cos(), angles.sin()], -1),
        torch.randint(11, (tokens,)),
    )


def largest(k):
    return k.abs().amax(-1, keepdim=True)


def as_on_a_cpu(text):
    """On a GPU, eager multiplies by the reciprocal of a number that it is to divide by, and so does the graph."""
    return text.replace(f"* {1 / 448}", "/ 448.0")


def divided(k):
    scale = largest(k).clamp(min=1e-4) / 448.0
    return (k / scale).clamp(-448.0, 448.0).to(FP8), scale


def by_reciprocal(k):
    scale = largest(k).clamp_min(1e-4) * (1 / 448)
    return torch.clip(k * scale.reciprocal(), min=-448, max=448).to(FP8), scale


def floor_on_the_scale(k):
    scale = torch.maximum(k.abs().max(-1, keepdim=True).values / torch.finfo(FP8).max, k.new_tensor(1e-8))
    return (k / scale).to(FP8), scale


def power_of_two(k):
    scale = torch.exp2(torch.ceil(torch.log2(largest(k).clamp(min=1e-4) / 448)))
    return (k / scale).to(FP8), scale


def two_to_the(k):
    scale = 2.0 ** (k.abs().amax(1).clamp(min=1e-4) / 448).log2().ceil()
    return (k * (1.0 / scale)[:, None]).clamp_(-448, 448).to(FP8), scale.unsqueeze(1)


def one_for_zeros(k):
    scale = torch.where(largest(k) > 0, largest(k) / 448, 1.0)
    return (k / scale).to(FP8), scale


def in_one_block(k):
    blocks = k.view(len(k), -1, WIDTH)
    scale = (blocks.abs().amax(-1) + 1e-6) / 448
    return (blocks / scale[..., None]).to(FP8).view_as(k), scale


# From fp32 keys [tokens, WIDTH] to their fp8 values and their scales [tokens, 1]
QUANTISERS = {
    fn.__name__: fn
    for fn in (divided, by_reciprocal, floor_on_the_scale, power_of_two, two_to_the, one_for_zeros, in_one_block)
}


def noise(*shape):
    """Bytes that are finite as fp8 and as fp32."""
    return torch.randint(1, 100, shape, dtype=U8)


def pages():
    return [noise(PAGES, PAGE * (WIDTH + 4))]


def two_tensors():
    return [noise(PAGES * PAGE, WIDTH), torch.rand(PAGES * PAGE)]


def paged_tensors():
    return [noise(PAGES, PAGE, WIDTH).view(FP8), torch.rand(PAGES, PAGE, 1)]


def records():
    return [noise(PAGES, PAGE, WIDTH + 4)]


def byte_indices(values, scales, slots, cache):
    page, offset, byte = slots[:, None] // PAGE, slots[:, None] % PAGE, torch.arange(WIDTH, device=slots.device)
    cache[page, offset * WIDTH + byte] = values.view(U8)
    cache[page, PAGE * WIDTH + offset * 4 + byte[:4]] = scales.contiguous().view(U8)


def unflattened(values, scales, slots, cache):
    at = (slots // PAGE, slots % PAGE)
    cache[:, : PAGE * WIDTH].unflatten(1, (PAGE, WIDTH))[at] = values.view(U8)
    cache[:, PAGE * WIDTH :].unflatten(1, (PAGE, 4)).index_put_(at, scales.view(U8))


def retyped(values, scales, slots, cache):
    page, offset = slots >> 3, slots & (PAGE - 1)
    cache[:, : PAGE * WIDTH].view(FP8).view(-1, PAGE, WIDTH)[page, offset] = values
    cache[:, PAGE * WIDTH :].view(F32)[page, offset] = scales[:, 0]


def flat_scatter(values, scales, slots, cache):
    start, offset = (slots // PAGE * cache.shape[1])[:, None], (slots % PAGE)[:, None]
    key_at = start + offset * WIDTH + torch.arange(WIDTH, device=slots.device)
    scale_at = start + PAGE * WIDTH + offset * 4 + torch.arange(4, device=slots.device)
    cache.view(-1).scatter_(0, key_at.flatten(), values.view(U8).flatten())
    cache.view(-1).scatter_(0, scale_at.flatten(), scales.view(U8).flatten())


def by_subtraction(values, scales, slots, cache):
    flat, page = cache.view(-1), slots // PAGE
    start, offset = page * cache.shape[1], slots - page * PAGE
    flat[(start + offset * WIDTH)[:, None] + torch.arange(WIDTH, device=slots.device)] = values.view(U8)
    flat[(start + PAGE * WIDTH + offset * 4)[:, None] + torch.arange(4, device=slots.device)] = scales.view(U8)


def flattened_pages(values, scales, slots, cache):
    """The shape is that of records, and the layout that of pages."""
    retyped(values, scales, slots, cache.view(len(cache), -1))


def assigned(values, scales, slots, cache, scale_cache):
    cache[slots] = values.view(U8)
    scale_cache[slots] = scales.squeeze(-1)


def copied(values, scales, slots, cache, scale_cache):
    cache.index_copy_(0, slots, values.view(U8))
    scale_cache.index_copy_(0, slots, scales.flatten())


def scattered(values, scales, slots, cache, scale_cache):
    cache.scatter_(0, slots[:, None].expand(-1, WIDTH), values.view(U8))
    scale_cache.scatter_(0, slots, scales.flatten())


def through_views(values, scales, slots, cache, scale_cache):
    cache.view(-1, WIDTH).index_put_((slots,), values)
    scale_cache.flatten(0, 1)[slots] = scales


def joined_record(values, scales, slots, cache):
    cache.view(-1, WIDTH + 4)[slots] = torch.cat([values.view(U8), scales.view(U8)], -1)


def record_fields(values, scales, slots, cache):
    rows = cache.view(-1, WIDTH + 4)
    rows[slots, :WIDTH] = values.view(U8)
    rows[slots, WIDTH:] = scales.view(U8)


# Each with the function that makes its caches
STORES = {
    store.__name__: (store, caches)
    for caches, stores in {
        pages: (byte_indices, unflattened, retyped, flat_scatter, by_subtraction),
        two_tensors: (assigned, copied, scattered),
        paged_tensors: (through_views,),
        records: (joined_record, record_fields, flattened_pages),
    }.items()
    for store in stores
}


def indexer(store, quantiser="divided", norm="layer_norm", pairing="neighbours", slots=SLOTS):
    """A function and its arguments: those of `keys`, the slots and the caches."""
    write, caches = STORES[store]

    def fn(projected, weight, bias, table, positions, slots, *caches):
        k = keys(norm, pairing, projected, weight, bias, table, positions)
        return write(*QUANTISERS[quantiser](k.float()), slots, *caches)

    return fn, (*key_arguments(len(slots)), torch.tensor(slots), *caches())
