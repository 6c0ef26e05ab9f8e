"""Calls of the attention op, and the masks that they are tried with."""

import contextlib
import math
from unittest import mock

import torch

from benchmarks.models import BF16, randn
from fuse_kernels.ops.attention.op import Attention
from fuse_kernels.ops.attention.tiling import choose_tile
from fuse_kernels.ops.attention.visible_blocks import VisibleBlocks

LEAST = torch.finfo(BF16).min


def qkv(batch, heads, key_heads, queries, keys, width=64, value_width=None, dtype=BF16):
    """Tokens lie outside heads in q, as behind a projection, and inside them in k and v, as in a cache."""
    q = randn(batch, queries, heads, width, dtype=dtype).transpose(1, 2)
    return q, *(randn(batch, key_heads, keys, each, dtype=dtype) for each in (width, value_width or width))


def band(queries, keys, window=math.inf):
    """The diagonal ends at the last key."""
    age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return ((age >= 0) & (age < window))[None, None]


def padded(batch, queries, keys):
    """Later samples have more padding on the left, so some of their rows see nothing."""
    return band(queries, keys) & (torch.arange(keys) >= torch.arange(batch).view(-1, 1, 1, 1) * (keys // 3))


def filled(keys, *lengths):
    return torch.arange(keys) < torch.tensor(lengths).view(-1, 1, 1, 1)


def slopes(heads, queries, keys):
    bias = torch.rand(1, heads, 1, 1) * torch.arange(-keys, 0) / 40
    return bias.masked_fill(~band(queries, keys, keys // 2), -math.inf).to(BF16)


def attention(q, k, v, mask=None, sinks=None, fill=-math.inf, large=False, tile=None, scalars=(), **options):
    width = max(q.shape[3], v.shape[3])
    tile = list(tile or choose_tile(q.shape[2], q.shape[1] // k.shape[1], width, q.itemsize, large))
    summary = None if mask is None else VisibleBlocks(mask, fill, *tile[:2])
    (blocks,) = [None] if mask is None else summary.outputs() if mask.is_meta else summary.run_reference()
    return Attention(
        q, k, v, mask, blocks, sinks, list(scalars), fill, q.shape[3] ** -0.5, tile, [0, 2, 1, 3], **options
    )


def summary_of(op):
    return VisibleBlocks(op.mask, op.fill, *op.tile[:2])


@contextlib.contextmanager
def only_kernels():
    """Inside, the ops of attention run their kernels on a CPU too."""
    with contextlib.ExitStack() as stack:
        for kind in (Attention, VisibleBlocks):
            stack.enter_context(mock.patch.object(kind, "run_reference", lambda op: op.run_kernels(132)))
        yield


ROUNDED = "bf16(bf16(s) + bias)"
CAPPED = "bf16(bf16(tanh(bf16(s) / 2.0) * 2.0) + bias)"
ATTENTIONS = {
    "decoding": lambda: attention(*qkv(3, 8, 2, 1, 300), filled(300, 1, 130, 300)),
    "decoding_unmasked": lambda: attention(*qkv(1, 6, 2, 1, 130, 80)),
    "decoding_one_block": lambda: attention(*qkv(2, 2, 2, 2, 40, 8), band(2, 40)),
    "decoding_16_tokens": lambda: attention(*qkv(1, 7, 1, 16, 200, 96, dtype=torch.float16), band(16, 200, 70)),
    "decoding_fp32": lambda: attention(*qkv(2, 9, 3, 1, 200, dtype=torch.float32), padded(2, 1, 200)),
    "decoding_widest": lambda: attention(*qkv(1, 4, 1, 16, 100, 256), band(16, 100)),
    "decoding_widest_fp32": lambda: attention(
        *qkv(1, 4, 1, 16, 40, 256, dtype=torch.float32), slopes(4, 16, 40).float()
    ),
    "decoding_other_values": lambda: attention(*qkv(1, 2, 2, 3, 150, 192, 128), band(3, 150)),
    "decoding_slopes": lambda: attention(*qkv(2, 16, 2, 8, 300, 128), slopes(16, 8, 300)),
    "decoding_tiled_sinks": lambda: attention(*qkv(2, 6, 2, 1, 200), filled(200, 0, 90), randn(1, 6, 1, 1), tiled=True),
    "decoding_nothing_seen": lambda: attention(*qkv(2, 2, 1, 1, 200), filled(200, 0, 90)),
    "decoding_nothing_seen_nan": lambda: attention(*qkv(2, 2, 1, 1, 200), filled(200, 0, 90), nan_if_empty=True),
    "decoding_finite_fill": lambda: attention(*qkv(2, 2, 1, 1, 200), filled(200, 0, 90), fill=LEAST),
    "prompt_padded": lambda: attention(*qkv(2, 2, 1, 300, 300, 128), padded(2, 300, 300), large=True),
    "prompt_window": lambda: attention(*qkv(1, 2, 2, 130, 700), band(130, 700, 400), large=True),
    "prompt_widest": lambda: attention(*qkv(1, 2, 1, 140, 200, 256), slopes(1, 140, 200).float(), large=True),
    "prompt_keys_only": lambda: attention(*qkv(2, 2, 2, 100, 300, 40), filled(300, 300, 190), tiled=True),
    "prompt_unmasked_capped": lambda: attention(*qkv(1, 2, 1, 70, 150, 256), score=CAPPED),
    "prompt_scalars": lambda: attention(
        *qkv(1, 1, 1, 70, 70), scalars=torch.rand(2).double(), score="s * c0 / c1 + bias"
    ),
    "prompt_finite_fill": lambda: attention(*qkv(2, 1, 1, 200, 200), padded(2, 200, 200), fill=LEAST, score=ROUNDED),
    "prompt_replacing_fill": lambda: attention(
        *qkv(2, 1, 1, 200, 200), padded(2, 200, 200), fill=-1e9, score="where(bias, bias, s)", nan_if_empty=True
    ),
    "prompt_sinks_fp32": lambda: attention(
        *qkv(1, 2, 1, 100, 100, 128, dtype=torch.float32), band(100, 100, 30), randn(1, 2, 1, 1) + 2
    ),
}
