"""Peak memory and launches of generated code beside stock Inductor's, and the means by which they are kept down."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.models import MODELS, randn
from benchmarks.subgraphs import rms
from fuse_kernels.ops.group_norm.op import LARGE
from fuse_pass.rewrite import paired_tables
from tests.support import memory, offline
from tests.support.calls import LAST4, group_norm, l2
from tests.support.calls import image as tensor
from tests.support.decisions import on_fake_gpu
from tests.support.graphs import rewritten


def peak(name, backend):
    with torch.device("meta"):
        work = MODELS[name](True)
    work = on_fake_gpu(work)
    return memory.peak_bytes(offline.generated_code(work.fn, work.args, work.kwargs, backend=backend))


@pytest.mark.survey
def test_a_spatial_norms_decoder_peaks_no_higher_than_under_inductor(pretending):
    assert pretending(peak, "movq", "fuse_pass") <= 1.05 * pretending(peak, "movq", "inductor")


@pytest.mark.parametrize(
    ("how", "overwrites"),
    [
        ({}, True),
        ({"pad": [1] * 4, "pad_modes": "zz"}, False),
        ({"dtype": torch.float32}, False),
        ({"order": []}, False),
    ],
)
@pytest.mark.parametrize("norm", [lambda x, **how: group_norm(x, 32, **how), l2], ids=["group_norm", "channel_norm"])
def test_a_result_takes_a_dying_inputs_memory_only_element_for_element(norm, how, overwrites):
    with torch.device("meta"):
        op = norm(x := tensor(1, 128, 128, 128, order=LAST4), **{"order": LAST4} | how).op
    assert x.numel() >= LARGE
    assert [old is x for _, old in op.plan(132, [x]).overwrites] == [True] * overwrites
    assert not op.plan(132).overwrites


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 128, 256, 256), (64, 320, 8, 8), (2, 320, 64, 64)])
def test_a_convolutions_result_is_normalised_where_it_lies(shape):
    def fn(x, w):
        y = F.conv2d(F.silu(F.group_norm(F.conv2d(x, w), 32)), w)
        return F.conv2d(F.silu(F.normalize(y, dim=1) * 8), w)

    args = randn(*shape).cuda(), randn(shape[1], shape[1], 1, 1).cuda() / shape[1] ** 0.5
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(fn, backend="fuse_pass")(*args), fn(*args), rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("spread", "halved"), [(lambda t: t.repeat_interleave(2, -1), True), (lambda t: t.tile(2), False)]
)
def test_a_table_with_each_value_twice_is_kept_at_half_its_size(spread, halved, monkeypatch):
    def fn(x, angles, w):
        cos, sin = (torch.cat([torch.ones(6, 4), spread(part)], -1) for part in (angles.cos(), angles.sin()))
        for _ in range(2):
            a, b = (x := rms(x @ w)).unflatten(-1, (-1, 2)).unbind(-1)
            x = x * cos + torch.stack([-b, a], -1).flatten(-2) * sin
        return x

    monkeypatch.setattr(paired_tables, "LARGE", 0)
    result = rewritten(fn, torch.randn(6, 32), torch.randn(6, 14), torch.randn(32, 32))
    assert result.report.fused["qk_norm_rope"] == 2
    assert result.calls.count("restride") == 2 * halved


def quantised_block(x, w, residual, gate, scale, shift):
    residual = residual + gate * (x @ w)
    rows = (F.layer_norm(residual, (3072,)) * (1 + scale) + shift).reshape(-1, 3072)
    step = rows.abs().amax().float() / 448
    return residual, (rows.float() / step).clamp(-448, 448).to(torch.float8_e4m3fn), step


def quantised_launches(backend):
    with torch.device("meta"):
        args = randn(2, 4096, 3072), randn(3072, 3072), randn(2, 4096, 3072), *(randn(2, 1, 3072) for _ in range(3))
    return len(offline.launches(offline.generated_code(quantised_block, args, backend=backend)))


def test_a_quantiser_with_one_scale_costs_no_launch_more_than_under_inductor(pretending):
    assert pretending(quantised_launches, "fuse_pass") <= pretending(quantised_launches, "inductor")


def launches_of_caching_layers():
    def fn(x, w):
        caches = []
        for _ in range(3):
            padded = F.pad(F.silu(F.group_norm(x, 32)), (0, 0, 0, 0, 2, 0), "replicate")
            caches.append(padded[:, :, -2:].clone())
            x = F.conv3d(padded, w, padding=(0, 1, 1))
        return x, caches

    with torch.device("meta"):
        args = randn(1, 128, 9, 64, 64), randn(128, 128, 3, 3, 3)
    options = {"reorder_for_peak_memory": False}  # That search finds the same order only in simple graphs.
    return offline.launches(offline.generated_code(fn, args, backend="fuse_pass", options=options))


@pytest.mark.slow
def test_a_cache_of_the_last_frames_is_copied_out_in_its_own_layer(pretending):
    launches = pretending(launches_of_caching_layers)
    steps = ["cache" if "slice" in name else name for name in launches if "slice" in name or "extern" in name]
    assert steps == ["cache", "extern_kernels.convolution"] * 3
