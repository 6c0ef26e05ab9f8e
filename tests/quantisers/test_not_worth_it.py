"""Programs near the quantisers and the in-place spellings, on which a site would be slower or would share memory."""

import pytest
import torch

from benchmarks.models import randn
from benchmarks.subgraphs import rms
from fuse_pass.options import Options
from tests.support.generated import check_generated
from tests.support.graphs import rewritten
from tests.support.serving import divided
from tests.support.transforms import batched_indexer


@pytest.fixture
def by_default(card_of):
    card_of((9, 0))
    return lambda fn, *args: rewritten(fn, *args, options=Options(), fake_gpu=True).report


def test_a_softmax_in_front_of_a_quantiser_is_no_activation(by_default):
    assert not by_default(lambda x: divided(x.float().softmax(-1)), randn(64, 4096)).sites


def two_ranges(r, x, g):
    r = r.clone()
    r[:, :2] += x[:, :2] * g[0]
    r[:, 2:4] += x[:, 2:4] * g[1]
    return r


def test_gates_on_small_ranges_of_a_computed_tensor_are_left_and_can_be_forced(by_default):
    args = randn(2, 64, 64), randn(2, 64, 64), randn(2, 64)
    assert [site.outcome for site in by_default(two_ranges, *args).sites] == ["left"] * 2
    assert rewritten(two_ranges, *args).report.fused["gated_residual"] == 2


def other_butterflies(x, _):
    for step in (1, 2, 4, 8, 16):
        a, b = x.unflatten(-1, (-1, 2, step)).unbind(-2)
        x = torch.stack([a + b, b - a], -2).flatten(-3)
    return x


@pytest.mark.slow
@pytest.mark.once
def test_a_row_that_would_go_value_by_value_is_left(by_default):
    fn, args = batched_indexer(other_butterflies)
    assert any("value by value" in site.reason for site in by_default(fn, *args).sites)


def test_no_tokens_in_front_of_a_transform(by_default):
    fn, args = batched_indexer("matmul", tokens=0)
    assert not by_default(fn, *args).fused


def assigned():
    def fn(x, w, given):
        packed = (x @ w).view(2, 4, 3, 2, 16)
        packed[:, :, 0].copy_(rms(packed[:, :, 0]))
        packed[:, :, 2].copy_(given)
        return packed[:, :, 0] * 2, packed[:, :, 2].flatten(1)

    return fn, (randn(2, 4, 8), randn(8, 96), randn(2, 4, 2, 16))


@pytest.mark.slow
def test_an_input_that_is_assigned_to_a_packed_projection_is_not_returned_itself(kernels, pretending):
    check_generated(kernels, pretending, assigned)
