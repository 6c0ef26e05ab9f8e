"""Ways to write the Hadamard transform that stands between an indexer's rotation and its quantiser."""

import torch
import torch.nn.functional as F

from benchmarks.models import randn
from benchmarks.row_shapes import butterflies, hadamard_matrix
from benchmarks.subgraphs import F32

from .serving import FP8, PAIRINGS, divided, noise


def stacked(x, _):
    return butterflies(x)


def in_fp32(x, _):
    return butterflies(x.float()).to(x.dtype)


def widest_first(x, _):
    """Each stage has its share of the scale."""
    shape, width = x.shape, x.shape[-1]
    while width > 1:
        low, high = x.reshape(-1, width).chunk(2, -1)
        x, width = torch.cat([high + low, low - high], -1) * 0.5**0.5, width // 2
    return x.view(shape)


def same_stages(x, _):
    for _ in range(x.shape[-1].bit_length() - 1):
        even, odd = x[..., 0::2], x[..., 1::2]
        x = torch.cat([(even + odd) / 2, (even - odd) / 2], -1)
    return x


def between_two_buffers(x, _):
    given = x.reshape(-1, x.shape[-1], 1).clone()
    other = given.clone()
    while given.shape[1] > 1:
        given = given.view(len(given), -1, 2, given.shape[2])
        other = other.view(given.shape)
        other[:, :, 0] = given[:, :, 0] + given[:, :, 1]
        other[:, :, 1] = given[:, :, 0] - given[:, :, 1]
        given, other = other.flatten(2), given
    return given.view(x.shape) / 8


TRANSFORMS = {
    "matmul": lambda x, matrix: x @ matrix,
    "linear": lambda x, matrix: F.linear(x, matrix) * 0.3,
    "einsum": lambda x, matrix: torch.einsum("...d,de->...e", x, matrix),
    "widened": lambda x, matrix: (x.float() @ matrix.float()).to(x.dtype),
    "fp32_matrix": lambda x, matrix: (x.float() @ (0.3 * matrix.float())).to(x.dtype),
    **{fn.__name__: fn for fn in (stacked, in_fp32, widest_first, same_stages, between_two_buffers)},
}


def batched_indexer(transform=None, pairing="halves", width=32, tokens=5, batch=2, quantiser=divided):
    """The keys of some samples go to a range of places in a cache for more of them."""
    transform = TRANSFORMS.get(transform, transform)

    def fn(x, weight, bias, cos, sin, matrix, keys, scales, start=3):
        k = F.layer_norm(x.float(), (width,), weight, bias).to(x.dtype)
        turned, rest = k.split([width // 2] * 2, -1)
        pairs = PAIRINGS[pairing](turned, cos, sin)
        k = torch.cat([pairs.to(x.dtype), rest], -1)
        places = slice(start, start + x.shape[1])
        keys[: len(x), places], scales[: len(x), places] = quantiser((transform(k, matrix) if transform else k).float())

    angles = 6.28 * torch.rand(tokens, width // 4)
    matrix = hadamard_matrix(width)[torch.randperm(width)]  # It is not symmetric, so a wrong transpose would show.
    caches = noise(batch + 1, tokens + 6, width).view(FP8), torch.rand(batch + 1, tokens + 6, 1)
    weights = randn(width, dtype=F32), randn(width, dtype=F32)
    return fn, (randn(batch, tokens, width), *weights, angles.cos(), angles.sin(), matrix, *caches)
