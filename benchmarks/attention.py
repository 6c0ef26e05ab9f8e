"""Attention alone, in four layers that share a mask. The floor of a decoding step is its visible keys and values."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.models import BF16, Workload, randn

LAYERS = 4
Shape = tuple[int, int, int, int]  # samples, heads, key heads and width


def attend(q: Tensor, caches: list[tuple[Tensor, Tensor]], mask: Tensor) -> Tensor:
    for cache in caches:
        q = F.scaled_dot_product_attention(q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in cache), mask)
    return q


def layers(shape: Shape, queries: int, mask: Tensor, dtype: torch.dtype = BF16, floor_bytes: int = 0) -> Workload:
    batch, heads, key_heads, width = shape
    new = partial(randn, batch, key_heads, mask.shape[3], width, dtype=dtype)
    args = (randn(batch, heads, queries, width, dtype=dtype), [(new(), new()) for _ in range(LAYERS)], mask)
    return Workload(attend, args, cuda_graph=True, floor_bytes=floor_bytes)


def decoding(shape: Shape, filled: int, slots: int, full: bool, dtype: torch.dtype = BF16) -> Workload:
    (batch, _, key_heads, width), slots = shape, slots if full else 8
    mask = (torch.arange(slots) < filled).repeat(batch, 1, 1, 1)
    return layers(shape, 1, mask, dtype, 2 * LAYERS * batch * key_heads * filled * width * dtype.itemsize)


def prompt(shape: Shape, tokens: int, rule: Callable[[Tensor, Tensor], Tensor], full: bool) -> Workload:
    places = torch.arange(tokens if full else 8)
    return layers(shape, len(places), rule(places[:, None], places[None])[None, None])


LLAMA, QWEN = (8, 32, 8, 128), (4, 16, 8, 128)
ATTENTIONS: dict[str, Callable[[bool], Workload]] = {
    "decoding_8x1024_of_4096": partial(decoding, LLAMA, 1024, 4096),
    "decoding_8x1024_of_40960": partial(decoding, LLAMA, 1024, 40960),
    "decoding_8x4000_of_4096": partial(decoding, LLAMA, 4000, 4096),
    "decoding_8x2048_fp32": partial(decoding, LLAMA, 2048, 2048, dtype=torch.float32),
    "decoding_1x512_of_2048": partial(decoding, (1, 32, 8, 64), 512, 2048),
    "prompt_causal": partial(prompt, QWEN, 2048, lambda i, j: j <= i),
    "prompt_nothing_hidden": partial(prompt, QWEN, 2048, lambda i, j: i + j >= 0),
    "prompt_nothing_to_skip": partial(prompt, QWEN, 2048, lambda i, j: (i + j) % 3 > 0),
    "prompt_window": partial(prompt, (1, 8, 4, 256), 4096, lambda i, j: (j <= i) & (i - j < 1024)),
    "prompt_padded_keys": partial(prompt, (1, 24, 24, 128), 6400, lambda _, j: j < 6200),
}
