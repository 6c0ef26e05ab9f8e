"""Sites that exact mode fuses, and a plain account of ATen's sums, thread by thread."""

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from benchmarks.models import BF16, randn
from benchmarks.subgraphs import F32, SUBGRAPHS, half_split, rms
from fuse_pass.verify.agreement import other_bits

from .interpreter import fma


def assert_same_bits(got, want):
    pairs = [(a, b) for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True) if torch.is_tensor(b)]
    assert pairs
    for a, b in pairs:
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert other_bits(*(torch.view_as_real(t) if t.is_complex() else t for t in (a, b))) is None


def subgraph(name):
    def build():
        work = SUBGRAPHS[name](False)
        return work.fn, work.args

    return build


def written_rms(rows, width, dtype=F32):
    """In fp32, no rounding hides the order of the sum."""
    return lambda: (lambda x, w: w * rms(x).to(dtype), (randn(rows, width, dtype=dtype), randn(width, dtype=dtype)))


def modulated(width, affine):
    def fn(r, x, gate, scale, *parameters):
        r = r + gate * x
        return r, F.layer_norm(r, (width,), *parameters) * (1 + scale)

    shapes = [(2, 3, width)] * 2 + [(2, 1, width)] * 2 + [(width,)] * 2 * affine
    return lambda: (fn, [randn(*shape, dtype=F32) + 0.5 for shape in shapes])


def complex_rotation():
    def fn(x, w, angles):
        pairs = torch.view_as_complex(F.rms_norm(x, (128,), w, 1e-6).unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    return fn, (randn(50, 6, 128, dtype=F32), randn(128, dtype=F32), randn(50, 1, 64, dtype=F32))


def of_each(fn, count, dtype=F32):
    """The rows are whole vectors of any CPU, whose `rsqrt` of bf16 rounds twice in a remainder."""
    return lambda: (fn, [3 * randn(64, 256, dtype=dtype) for _ in range(count)])


NAMES = "gate_add scaled_residual gate_norm_modulate qk_half_split qk_interleaved qk_partial swiglu7 gated_rms"
CASES = {
    **{name: subgraph(name) for name in (*NAMES.split(), "zero_centered_rms", "indexer_k", "indexer_k_store")},
    **{f"rms_{rows}x{width}": written_rms(rows, width) for rows, width in ((1, 1024), (3, 5120), (40, 96), (40, 2880))},
    "rms_bf16_sum": of_each(lambda x: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6), 1, BF16),
    "rms_by_division": of_each(lambda x, w: w * (x / ((x * x).sum(-1, keepdim=True) / 255 + 1e-6).sqrt()), 2),
    "modulated_1152": modulated(1152, affine=False),
    "modulated_320": modulated(320, affine=True),
    "complex_rotation": complex_rotation,
    "addcmul": of_each(lambda r, x, g: torch.addcmul(r, x, g), 3),
    "tanh_gate": of_each(lambda r, x, g: r + g.tanh() * rms(x), 3),
    "exp_gate": of_each(lambda r, x, g: r + (g.exp() + 1) * rms(x), 3),
    "rotation_fp32": of_each(half_split, 3),
}


def _joined(lower, upper):
    (mean, squares, count), (other_mean, other_squares, other_count) = lower, upper
    share = 1 / np.maximum(count + other_count, np.float32(1))
    gap, own = mean - other_mean, count * share
    joined_squares = fma(gap * gap * other_count, own, squares + other_squares)
    return np.stack([fma(other_count * share, other_mean, own * mean), joined_squares, count + other_count])


def by_threads(x, kind, vector, threads, groups):
    """The sum, the sum of squares, or the mean, squares around it and count of each row of an fp32 array."""
    held = np.zeros((groups * threads, 3 if kind == "moments" else vector, len(x)), np.float32)
    for place, column in enumerate(x.T):
        own = held[place // vector % len(held)]
        if kind == "moments":
            gap, own[2] = column - own[0], own[2] + 1
            own[0] = fma(gap, 1 / own[2], own[0])
            own[1] = fma(gap, column - own[0], own[1])
        elif kind == "squares":
            own[0] = fma(column, column, own[0])
        else:
            own[place % vector] += column
    join = _joined if kind == "moments" else np.add

    def halving(items):
        while half := len(items) // 2:
            items = [join(lower, upper) for lower, upper in zip(items[:half], items[half:], strict=True)]
        return items[0]

    totals = list(held) if kind == "moments" else [sum(own) for own in held]
    return halving([halving(totals[first : first + threads]) for first in range(0, len(totals), threads)])
