"""Sites of the row op at many sizes and with many neighbours. Its launch shapes and its policy are set from these."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.models import BF16, Workload, randn
from benchmarks.subgraphs import F32, angles, half_split, indexer, rms, work


def neighbours(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-odd, even], -1).flatten(-2).float() * sin).to(x.dtype)


def rotation(kind, tokens, q_heads, k_heads, width, turned, normed, full):
    def one(x, w, cos, sin):
        x = w * rms(x).to(BF16) if normed else x
        rotated = (half_split if kind == "halves" else neighbours)(x[..., :turned], cos, sin)
        return rotated if turned == width else torch.cat([rotated, x[..., turned:]], -1)

    tokens = tokens if full else min(tokens, 6)
    tables = (randn(tokens, 1, turned, dtype=BF16 if kind == "halves" else F32) for _ in range(2))
    return work(
        lambda q, k, w, cos, sin: (one(q, w, cos, sin), one(k, w, cos, sin)),
        *(randn(1, tokens, heads, width) for heads in (q_heads, k_heads)),
        randn(width),
        *tables,
    )


def across_heads(tokens, heads, full):
    def one(x, w, cos, sin):
        return half_split((w * rms(x)).to(BF16).unflatten(-1, (heads, 128)), cos, sin)

    tokens = tokens if full else min(tokens, 6)
    return work(
        lambda q, k, w, cos, sin: (one(q, w, cos, sin), one(k, w, cos, sin)),
        *(randn(tokens, heads * 128) for _ in range(2)),
        randn(heads * 128),
        *(randn(tokens, 1, 128) for _ in range(2)),
    )


def joined_streams(tokens, full):
    def fn(text, image, text_weight, image_weight):
        return torch.cat([rms(text).to(BF16) * text_weight, rms(image).to(BF16) * image_weight], 1)

    return work(fn, randn(2, 154, 24, 64), randn(2, tokens if full else 6, 24, 64), randn(64), randn(64))


def add_rms(rows, width, full):
    def fn(r, x, w):
        return (r := r + x), w * rms(r).to(BF16)

    rows = rows if full else min(rows, 6)
    return work(fn, randn(rows, width), randn(rows, width), randn(width))


def plain_rms(rows, width, full):
    return work(lambda x, w: w * rms(x).to(BF16), randn(rows if full else min(rows, 6), width), randn(width))


def add_layer_norm(rows, width, full):
    def fn(r, x, w, b):
        return (r := r + x), F.layer_norm(r, (width,), w, b)

    rows = rows if full else min(rows, 6)
    return work(fn, randn(rows, width), randn(rows, width), randn(width), randn(width))


def modulated(batch, tokens, width, gated, dtype, full):
    def fn(r, x, gate, scale, shift):
        r = (r.to(dtype) + gate * x).to(BF16) if gated else r
        return [r] * gated + [(F.layer_norm(r.to(dtype), (width,)) * (1 + scale) + shift).to(BF16)]

    shape = (batch, tokens if full else 6, width)
    args = (randn(*shape), randn(*shape), *(randn(batch, 1, width, dtype=dtype) for _ in range(3)))
    return work(fn, *args, moved=(2 + 2 * gated) * 2 * args[0].numel())


def gate_add(batch, tokens, width, full):
    shape = (batch, tokens if full else 6, width)
    return work(lambda r, x, g: r + g * x, randn(*shape), randn(*shape), randn(batch, 1, width))


def swiglu_halves(rows, width, full):
    def fn(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate.clamp(max=10.0)) * up.clamp(-10.0, 10.0)

    return work(fn, 4 * randn(rows if full else min(rows, 6), 2 * width))


def paged_store(tokens, pages, full):
    """`indexer_k_store` with other numbers of tokens and pages."""
    *args, cache, slots = (made := indexer(tokens, True, full)).args
    if full:
        cache, slots = cache.new_zeros(pages, cache.shape[1]), torch.randperm(pages * 64)[:tokens]
    return work(made.fn, *args, cache, slots, moved=made.floor_bytes)


def two_tensor_store(tokens, full):
    """An RMSNorm, halves and a scale that is a power of two."""

    def fn(projected, weight, table, positions, keys, scales, slots):
        k, (cos, sin) = weight * rms(projected[:, :128]).to(BF16), table[positions].tile(1, 1, 2).unbind(1)
        k = torch.cat([half_split(k[:, :64], cos, sin), k[:, 64:]], -1).float()
        scale = (k.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
        keys[slots], scales[slots] = (k / scale).to(torch.float8_e4m3fn).view(torch.uint8), scale
        return keys

    tokens, size = (tokens, 2**19) if full else (min(tokens, 6), 64)
    caches = (torch.zeros(size, 128, dtype=torch.uint8), torch.zeros(size, 1))
    given = (randn(tokens, 192), randn(128), randn(size // 8, 2, 32), torch.randperm(size // 8)[:tokens])
    return work(fn, *given, *caches, torch.randperm(size)[:tokens], moved=tokens * (256 + 128 + 16 + 132))


def hadamard_matrix(width):
    signs = torch.ones(1, 1)
    while len(signs) < width:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return (signs * width**-0.5).to(BF16)


def butterflies(x):
    shape = x.shape
    for stage in range(shape[-1].bit_length() - 1):
        low, high = x.reshape(*shape[:-1], -1, 2, 2**stage).unbind(-2)
        x = torch.stack([low + high, low - high], -2)
    return x.reshape(shape) * shape[-1] ** -0.5


def hadamard_store(tokens, kind, full):
    """As DeepSeek's own code has it, with scales that are powers of two and a cache for each sample."""

    def fn(x, weight, bias, cos, sin, matrix, keys, scales):
        k = F.layer_norm(x.float(), (128,), weight, bias, 1e-6).to(BF16)
        low, high, rest = k.split([32, 32, 64], -1)
        k = torch.cat([(low * cos - high * sin).to(BF16), (high * cos + low * sin).to(BF16), rest], -1)
        k = (k @ matrix if kind == "matrix" else butterflies(k.float()).to(BF16)).float()
        scale = torch.exp2(torch.ceil(torch.log2(k.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448.0)))
        keys[:, 64 : 64 + tokens] = (k / scale).clamp(-448.0, 448.0).to(torch.float8_e4m3fn)
        scales[:, 64 : 64 + tokens] = scale
        return keys, scales

    tokens = tokens if full else min(tokens, 6)
    theta = angles(tokens, 32)
    given = (randn(2, tokens, 128), randn(128, dtype=F32), randn(128, dtype=F32), theta.cos(), theta.sin())
    caches = (torch.zeros(2, tokens + 128, 128, dtype=torch.float8_e4m3fn), torch.zeros(2, tokens + 128, 1))
    return work(fn, *given, hadamard_matrix(128), *caches, moved=tokens * (2 * (256 + 132) + 256))


ROW_SHAPES: dict[str, Callable[[bool], Workload]] = {}
for _case in [
    *(("halves", tokens, 32, 8, 128, 128, normed) for tokens in (1, 64, 4096) for normed in (False, True)),
    ("halves", 4096, 14, 2, 64, 64, True),
    ("halves", 4096, 16, 2, 256, 64, True),
    ("halves", 4096, 12, 12, 80, 80, True),
    ("halves", 1024, 64, 8, 64, 64, False),
    *(("pairs", tokens, 24, 24, 128, 128, normed) for tokens in (256, 4608) for normed in (False, True)),
    ("pairs", 4096, 30, 10, 96, 96, True),
]:
    _name = "{}_{}x{}+{}x{}_of_{}".format(*_case[:4], _case[5], _case[4])
    ROW_SHAPES[f"{'norm_' * _case[6]}rope_{_name}"] = partial(rotation, *_case)
for _build, _cases in {
    across_heads: [(1, 32), (8192, 12), (2048, 128)],
    joined_streams: [(4096,)],
    add_rms: [(1, 1024), (1, 4096), (32, 4096), (512, 2880), (8192, 2048), (4096, 7168), (1024, 32768)],
    plain_rms: [(1, 128), (65536, 64), (16384, 576), (4096, 4096), (2048, 16384)],
    add_layer_norm: [(32768, 320), (8192, 640), (2048, 1280), (197, 768)],
    gate_add: [(1, 512, 3072), (2, 4096, 1536), (4, 1024, 1152)],
    swiglu_halves: [(4, 2048), (8192, 2048)],
    paged_store: [(16, 81920), (512, 8192), (8192, 8192), (65536, 81920)],
    two_tensor_store: [(16,), (65536,)],
    hadamard_store: [(tokens, kind) for tokens in (1, 32768) for kind in ("matrix", "butterflies")],
}.items():
    ROW_SHAPES |= {f"{_build.__name__}_{'x'.join(map(str, case))}": partial(_build, *case) for case in _cases}
for _case in [(1, 4096, 3072, False, BF16), (1, 512, 3072, True, BF16), (2, 1024, 1152, True, BF16)] + [
    (1, 14040, 1536, gated, F32) for gated in (False, True)
]:
    _name = f"{'gate_' * _case[3]}modulate_{'x'.join(map(str, _case[:3]))}{'_fp32' * (_case[4] == F32)}"
    ROW_SHAPES[_name] = partial(modulated, *_case)
