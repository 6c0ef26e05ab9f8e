"""Steps of a decoder that write to a KV cache."""

import torch

from benchmarks.subgraphs import half_split, rms


def norm(x, w):
    return w * rms(x).to(x.dtype)


def decode(q, k, v, w, cos, sin, keys, values, length):
    q, k = (half_split(norm(x, w).transpose(1, 2), cos, sin) for x in (q, k))
    at = torch.arange(k.shape[2], device=k.device) + length
    keys.index_copy_(2, at, k)
    values.index_copy_(2, at, v.transpose(1, 2))
    return q


def into_a_layer(cache, k, at):
    cache[1][:, at] = k
