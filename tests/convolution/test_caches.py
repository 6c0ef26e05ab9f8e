"""A causal layer keeps the end of its convolution's input, as a view, as a copy or in a state."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.models import randn
from fuse_pass import FusedBackend
from fuse_pass.options import Options
from tests.support import memory, offline
from tests.support.checking import Trap, check
from tests.support.convolving import filters
from tests.support.generated import check_generated
from tests.support.graphs import rewritten


def viewed_activation(x, w):
    h = F.silu(x)
    return F.conv3d(F.conv3d(h, w, padding=1).relu(), w), h[:, :, -2:], h[:, :, -1:]


def viewed_cat(x, w):
    smooth = F.conv3d(F.conv3d(x, w, padding=1), w[:, :1, :2, :1, :1], stride=(2, 1, 1), groups=8)
    padded = torch.cat([x[:, :, :2], smooth], 2)
    return F.conv3d(padded, w), padded[:, :, -2:], padded[:, :, -1:]


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fn", [viewed_activation, viewed_cat])
def test_returned_views_have_eagers_strides_and_share_memory(fn, device):
    args = randn(2, 8, 6, 4, 4).to(device), filters(8, 8, 3, 3, 3).to(device)
    check(Trap(fn, [args]), FusedBackend(force=True))


def caching_layers(x, bias, weights, caches):
    kept = []
    for weight, cache in zip(weights, caches, strict=True):
        padded = torch.cat([cache, F.leaky_relu(x)], 2)
        kept.append(padded[:, :, -2:].clone())
        x = F.conv3d(padded, weight, bias, padding=(0, 1, 1))
    return x, kept


def layers_arguments(width, frames, side, depth):
    weights = [filters(width, width, 3, 3, 3) for _ in range(depth)]
    caches = [randn(1, width, 2, side, side) for _ in range(depth)]
    return randn(1, width, frames, side, side), randn(width), weights, caches


def test_a_cache_is_copied_from_the_stored_input():
    calls = rewritten(caching_layers, *layers_arguments(8, 3, 4, 2)).calls
    assert calls[calls.index("cat") :][:3] == ["cat", "restride", "slice"]


def peak_of_caching_layers(backend):
    with torch.device("meta"):
        args = layers_arguments(128, 16, 64, 6)
    return memory.peak_bytes(offline.generated_code(caching_layers, args, backend=backend))


@pytest.mark.slow
def test_layers_that_share_a_bias_peak_no_higher_than_under_inductor(pretending):
    assert pretending(peak_of_caching_layers, "fuse_pass") <= 1.05 * pretending(peak_of_caching_layers, "inductor")


def filter_with_a_state(width=16, length=256):
    def fn(x, state, weight, bias):
        padded = torch.cat([state, x.transpose(1, 2)], 2)
        state.copy_(padded[..., -3:])
        return F.silu(F.conv1d(padded, weight, bias, groups=width)).transpose(1, 2)

    return fn, (randn(2, length, width), randn(2, width, 3), filters(width, 1, 4), randn(width))


def test_a_filter_renews_its_state(kernels, pretending):
    check_generated(kernels, pretending, filter_with_a_state, force=True)


@pytest.mark.parametrize(("length", "fused"), [(256, 0), (4096, 1)])
def test_a_filter_with_a_state_must_pay_for_one_more_launch(length, fused, card_of):
    card_of((9, 0))
    with torch.device("meta"):
        fn, args = filter_with_a_state(1024, length)
    assert rewritten(fn, *args, options=Options(), fake_gpu=True).report.fused["convolution"] == fused
