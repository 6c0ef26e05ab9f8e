"""Arguments for the direct functions."""

import torch

from benchmarks.models import randn

from .rotary import BF16, F32
from .serving import noise

PAGES = 5


def arguments(slots, page_size=8, width=128, turned=64, dtype=BF16):
    return {
        "k_input": randn(len(slots), width + 64, dtype=dtype)[:, 8 : 8 + width],
        "cache": noise(PAGES, 2, (width + 4) * page_size)[:, 1],
        "out_cache_loc": torch.tensor(slots, dtype=torch.int64).repeat_interleave(2)[::2],
        "weight": randn(width, dtype=F32),
        "bias": randn(width, dtype=F32),
        "eps": 0.01,
        "cos_sin_cache": torch.randn(11, turned),
        "positions": torch.randint(11, (len(slots),), dtype=torch.int32),
        "page_size": page_size,
    }


def for_keys(given):
    return {name: item for name, item in given.items() if name not in ("cache", "out_cache_loc", "page_size")}


def residual_arguments(*rows):
    return {"residual": torch.randn(*rows, 2048), "branch": torch.randn(*rows, 2048).half(), "scale": torch.randn(2048)}


def rotation_arguments(batch=2, tokens=5, heads=3):
    q, k, _ = torch.randn(batch, tokens, 3, heads, 64).half().unbind(2)
    angles = torch.randn(batch, tokens, 1, 48)
    return {"q": q, "k": k.contiguous(), "rotary_pos_emb": (angles.cos().half(), angles.sin().half()), "eps": 1e-5}


def q_and_k(packed):
    return packed.view(len(packed), 7, packed.shape[1] // 7).split([3, 2, 2], 1)[:2]


def rope_arguments(width=32, turned=32, dtype=BF16, positions=torch.int64, tokens=5):
    packed = randn(tokens, 7 * width, dtype=dtype)
    others = (randn(width, dtype=dtype), randn(width, dtype=dtype), torch.randn(11, turned))
    return packed, *others, torch.randint(11, (tokens,), dtype=positions)
