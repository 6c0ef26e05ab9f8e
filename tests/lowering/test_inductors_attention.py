"""A site in front of written-out attention does not hide it from Inductor's own patterns."""

import pytest
import torch
import torch.nn.functional as F

from fuse_pass import FusedBackend
from tests.support import offline


def heads(x, w):
    return torch.unflatten(F.linear(x, w), -1, (8, -1))


def normed(x, w, cos, sin):
    return F.rms_norm(heads(x, w), (128,))


def rotated(x, w, cos, sin):
    first, second = (x := normed(x, w, cos, sin)).chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def joined(x, w, cos, sin):
    return torch.cat([heads(x[:, :512], w), heads(x[:, 512:], w)], 1)


def multiplied(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return (q @ k.mT * 0.1).softmax(-1) @ v


def divided(q, k, v):
    q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
    return (q @ k.transpose(-2, -1) / 8.0).softmax(-1) @ v


def made_contiguous(q, k, v):
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return (q @ k.transpose(-2, -1) / 8.0).softmax(-1) @ v


def takes_the_library(site, attention, batch, backend):
    def fn(x, wq, wk, wv, cos, sin):
        return attention(site(x, wq, cos, sin), site(x, wk, cos, sin), heads(x, wv))

    shapes = (batch, 2048, 1024), *[(1024, 1024)] * 3, *[(2048, 1, 128)] * 2
    args = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return any(
        "_scaled_dot_product" in name for name in offline.launches(offline.generated_code(fn, args, backend=backend))
    )


@pytest.mark.many
@pytest.mark.parametrize("site", [rotated, normed, joined])
@pytest.mark.parametrize(("attention", "batch"), [(multiplied, 1), (divided, 1), (divided, 2), (made_contiguous, 2)])
def test_it_goes_to_the_library_as_under_stock_inductor(site, attention, batch, pretending):
    assert pretending(takes_the_library, site, attention, batch, FusedBackend())
