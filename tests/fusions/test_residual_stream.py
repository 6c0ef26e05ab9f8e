"""Gated residuals, modulation, RMSNorms and clamped SwiGLU, and their near misses."""

import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.models import randn
from benchmarks.subgraphs import SUBGRAPHS, rms
from fuse_pass.options import Options
from tests.support.graphs import rewritten
from tests.support.rotary import BF16, F16, F32
from tests.support.rows import fused

WIDTH = 24


def stream(dtype=BF16, gate=(2, 1), gate_dtype=None):
    """A residual, a branch, and a projection that holds a gate, a scale and a shift."""
    return (
        randn(2, 5, WIDTH, dtype=dtype),
        randn(2, 5, WIDTH, dtype=dtype),
        randn(*gate, 3 * WIDTH, dtype=gate_dtype or dtype),
    )


def ln(x):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def test_a_gate_a_norm_and_its_modulation():
    def fn(r, x, projection):
        gate, scale, shift = projection.chunk(3, -1)
        r = r + gate * x
        return r, ln(r) * (1 + scale) + shift

    assert_expected_inline(
        fused(fn, *stream()).text,
        """\
t0 = gated_residual(in0, in1, in2):
    y0 = empty(bf16, [2, 5, 24], [0, 1, 2])
    y1 = empty(bf16, [2, 5, 24], [0, 1, 2])
    for i0, h in rows(2, 5):
        t0 = bf16(x0[i0, h, j24] + bf16(x1[i0, 0, j24] * x2[i0, h, j24]))
        t1 = t0 - sum(t0, j24) / 24.0
        y1[i0, h, j24] = bf16(bf16(bf16(t1 * rsqrt(sum(t1 * t1, j24) / 24.0 + 1e-06)) * bf16(x1[i0, 0, j24 + 24] + 1.0)) + x1[i0, 0, j24 + 48])
        y0[i0, h, j24] = t0
return t0, t0.1""",
    )


def test_a_residual_add_and_an_rms_norm_on_a_gpu():
    def fn(r, x, w, mix):
        r = r + x
        return r + F.rms_norm(r, w.shape, w, 1e-5) @ mix

    assert_expected_inline(
        fused(fn, *stream()[:2], randn(WIDTH), randn(WIDTH, WIDTH), fake_gpu=True).text,
        """\
t0 = rms_norm(in0, in1, in2):
    y0 = empty(bf16, [2, 5, 24], [0, 1, 2])
    y1 = empty(bf16, [2, 5, 24], [0, 1, 2])
    for i0, h in rows(2, 5):
        t0 = bf16(x0[i0, h, j24] + x1[i0, h, j24])
        y1[i0, h, j24] = bf16(t0 * rsqrt(sum(t0 * t0, j24) / 24.0 + 1e-05) * x2[j24])
        y0[i0, h, j24] = t0
t1 = view(t0.1, [10, 24])
t2 = mm(t1, in3)
t3 = view(t2, [2, 5, 24])
t4 = add(t0, t3)
return t4""",
    )


def test_a_gated_rms_norm():
    work = SUBGRAPHS["gated_rms"](False)
    assert_expected_inline(
        fused(work.fn, *work.args).text,
        """\
t0 = rms_norm(in0, in1, in2):
    y0 = empty(bf16, [6, 128], [0, 1])
    for h in rows(6):
        t0 = x1[h, j128]
        y0[h, j128] = bf16(bf16(x0[j128] * bf16(t0 * rsqrt(sum(t0 * t0, j128) / 128.0 + 1e-06))) * silu(x2[h, j128]))
return t0""",
    )


def test_swiglu_with_a_bias_for_each_expert():
    def fn(x, bias, experts):
        x = (x + bias[experts]).masked_fill(experts[:, None] > 1, 0)
        gate, up = x[:, ::2].clamp(max=3.0), x[:, 1::2].clamp(-3.0, 3.0)
        return (up + 1) * (gate * torch.sigmoid(gate * 1.5))

    assert_expected_inline(
        fused(fn, 4 * randn(5, 16), randn(3, 16), torch.tensor([0, 0, 1, 2, 1])).text,
        """\
t0 = unsqueeze(in0, 1)
t1 = gt(t0, 1)
t2 = swiglu(t1, in1, in0, in2):
    y0 = empty(bf16, [5, 8], [0, 1])
    for h in rows(5):
        t0 = bf16(x0[h, 0])
        t1 = bf16(0.0)
        t2 = bf16(min(bf16(where(t0, t1, bf16(x1[h, 2 * j8] + x3[wrap(x2[h], 3), 2 * j8]))), 3.0))
        y0[h, j8] = bf16(bf16(bf16(min(max(bf16(where(t0, t1, bf16(x1[h, 2 * j8 + 1] + x3[wrap(x2[h], 3), 2 * j8 + 1]))), -3.0), 3.0)) + 1.0) * bf16(t2 * bf16(sigmoid(bf16(t2 * 1.5)))))
return t2""",
    )


GATES = {
    "plain": lambda r, x, g: r + g * x,
    "swapped": lambda r, x, g: x * g + r,
    "subtracted": lambda r, x, g: r - g * x,
    "addcmul": lambda r, x, g: torch.addcmul(r, g, x),
    "in_place": lambda r, x, g: r.clone().add_(g * x),
    "fp32_gate": lambda r, x, g: (r.float() + x * g.float()).to(r.dtype),
    "all_widened": lambda r, x, g: (r.float() + g.float() * x.float()).to(r.dtype),
    "product_rounded": lambda r, x, g: r + (g.float() * x.float()).to(r.dtype),
    "tanh": lambda r, x, g: r + g.tanh() * x,
    "sigmoid": lambda r, x, g: r + x * torch.sigmoid(1 - g),
    "number": lambda r, x, g: r + x * 0.22,
    "alpha": lambda r, x, g: torch.add(r, x, alpha=0.25),
    "scaled_residual": lambda r, x, g: g * r + x,
    "dropout": lambda r, x, g: r + F.dropout(g * x, 0.1, training=False),
}
MODULATIONS = {
    "none": lambda y, s, t: [],
    "every_step_rounded": lambda y, s, t: [ln(y) * (1 + s) + t],
    "in_fp32": lambda y, s, t: [(ln(y.float()) * (1 + s.float()) + t.float()).to(y.dtype)],
    "affine_norm": lambda y, s, t: [F.layer_norm(y, (WIDTH,), *(p.flatten()[:WIDTH].to(y.dtype) for p in (s, t)))],
    "scale_alone": lambda y, s, t: [ln(y) * s],
    "rms_norm": lambda y, s, t: [rms(y).to(y.dtype) * (1 + s)],
    "two_modulations": lambda y, s, t: [(n := ln(y)) * (1 + s) + t, n * (1 + t) + s],
    "per_token_range": lambda y, s, t: [
        torch.cat([(n := ln(y))[:, :2] * (1 + s[..., :1, :]), n[:, 2:] + t[..., :1, :]], 1)
    ],
}


def block(gate, modulation):
    def fn(r, x, projection):
        g, s, t = projection.chunk(3, -1)
        return (y := GATES[gate](r, x, g)), *MODULATIONS[modulation](y, s, t)

    return fn


@pytest.mark.parametrize("gate", GATES)
def test_each_gate(gate):
    result = fused(block(gate, "none"), *stream(), identical=1.0 if gate != "addcmul" else 0.5)
    assert (result.work, result.report.fused) == (["gated_residual"], {"gated_residual": 1})


@pytest.mark.parametrize("modulation", MODULATIONS)
def test_each_modulation(modulation, kernels):
    result = fused(block("plain", modulation), *stream(), kernels=kernels)
    assert result.work.count("gated_residual") == 1
    assert not {"mul", "add", "native_layer_norm", "cat"} & set(result.work)
    assert result.report.fused["gated_residual"] == 1
    assert result.report.fused["rms_norm"] == (modulation == "rms_norm")


@pytest.mark.many
@pytest.mark.parametrize("seed", range(12))
def test_random_blocks(seed, kernels):
    draw = random.Random(seed)
    fn = block(draw.choice([gate for gate in GATES if gate != "addcmul"]), draw.choice(list(MODULATIONS)))
    dtype = draw.choice([BF16, F16, F32])
    args = stream(dtype, draw.choice([(2, 1), (1, 1), (2, 5), (5,)]), draw.choice([dtype, F32]))
    result = fused(fn, *args, kernels=kernels if seed % 2 or kernels == "cuda" else None, dynamic=seed % 4 == 1)
    assert result.report.fused == result.report.found
    assert result.work.count("gated_residual") == 1


def gathered_gate(r, x, p):
    return r + p[:, 0, :WIDTH][(r[0, :, 0] > 0).long()] * x


def normalised_branch(r, x, p):
    r = r + p[..., :WIDTH].tanh() * rms(x).to(x.dtype)
    return r, rms(r).to(x.dtype)


def streams_split_and_joined(r, x, p):
    y = r + p[..., :WIDTH] * x
    y = torch.cat([y[:, :2].clip(-1, 1), y[:, 2:]], 1)
    return y, ln(y) * (1 + p[..., -WIDTH:])


def modulation_alone(r, x, p):
    return ln(r) * (1 + p[..., :WIDTH]) + p[..., -WIDTH:]


def plain_add(r, x, p):
    return (r := r + x), ln(r)


@pytest.mark.parametrize(
    "fn", [gathered_gate, normalised_branch, streams_split_and_joined, modulation_alone, plain_add]
)
def test_a_whole_chain_is_one_op(fn, kernels):
    result = fused(fn, *stream(), kernels=kernels)
    assert sum(call in ("gated_residual", "rms_norm") for call in result.work) == 1
    assert result.report.fused["gated_residual"] == 1
    assert not {"mul", "add", "mean", "cat", "native_layer_norm", "index"} & set(result.work)


def grouped(x, groups=3):
    return rms(x.unflatten(-1, (groups, -1))).flatten(-2)


RMS_NORMS = {
    "weight_last": lambda x, g, w: w * rms(x).to(x.dtype),
    "rounded_once": lambda x, g, w: (w.float() * rms(x)).to(x.dtype),
    "operator": lambda x, g, w: F.rms_norm(x, (WIDTH,), w),
    "fp32_weight": lambda x, g, w: w.float() * rms(x).to(x.dtype),
    "zero_centred": lambda x, g, w: (rms(x) * (1 + w.float())).to(x.dtype),
    "zero_centred_rounded": lambda x, g, w: rms(x).to(x.dtype) * (1 + w),
    "zero_centred_in_groups": lambda x, g, w: (grouped(x) * (1 + w.float())).to(x.dtype),
    "gate_last": lambda x, g, w: (w * rms(x).to(x.dtype) * F.silu(g.float())).to(x.dtype),
    "gelu_gate": lambda x, g, w: w * rms(x).to(x.dtype) * F.gelu(g),
    "sigmoid_gate_last": lambda x, g, w: (w.float() * rms(x) * g.float().sigmoid()).to(x.dtype),
    "gate_first": lambda x, g, w: w * rms(x.float() * F.silu(g.float())).to(x.dtype),
    "gate_first_in_groups": lambda x, g, w: w * grouped(x.float() * F.silu(g.float())).to(x.dtype),
    "gate_from_the_result": lambda x, g, w: (y := w * rms(x).to(x.dtype)) * (y * 2).sigmoid() * g,
    "statistic_too": lambda x, g, w: ((r := torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 0.5)), x * r),
    "add_after": lambda x, g, w: g + rms(x).to(x.dtype) * w,
}


@pytest.mark.parametrize("name", RMS_NORMS)
def test_each_rms_norm(name, kernels):
    def fn(packed, w):
        return RMS_NORMS[name](packed[..., :WIDTH], packed[..., -WIDTH:], w)

    result = fused(fn, randn(2, 5, 3 * WIDTH), randn(WIDTH), kernels=kernels)
    assert result.work == ["rms_norm"]
    assert result.report.fused["rms_norm"] == 1


def clamped(gate, up, limit=2.0):
    return gate.clamp(min=None, max=limit), up.clamp(min=-limit, max=limit)


def with_slope(u, v):
    return (v + 1) * (u * torch.sigmoid(u * 1.702))


def clamped_in_place(u, v):
    packed = u @ torch.eye(u.shape[1], dtype=u.dtype, device=u.device)
    packed[:, ::2].clamp_(max=2.0)
    return F.silu(packed[:, ::2]) * packed[:, 1::2].clamp_(-2.0, 2.0)


SWIGLUS = {
    "addcmul": lambda u, v: torch.addcmul(gate := F.silu(u.clamp(max=2.0)), gate, v.clamp(-2.0, 2.0)),
    "interleaved": lambda x, y: with_slope(*clamped(x[..., ::2], x[..., 1::2])),
    "in_fp32": lambda x, y: with_slope(*clamped(x.float()[..., ::2], x.float()[..., 1::2])).to(x.dtype),
    "halves": lambda x, y: with_slope(*clamped(*x.chunk(2, -1), 0.5)),
    "silu": lambda x, y: F.silu((pair := clamped(*x.chunk(2, -1)))[0]) * pair[1],
    "two_projections": lambda x, y: (pair := clamped(x, y))[1] * F.silu(pair[0]),
    "limit_on_the_activation": lambda x, y: F.silu(x).clamp(max=1.0) * y.clamp(-1.0, 1.0),
    "limits_on_a_written_activation": lambda x, y: y.clamp(-1.0, 1.0) * (x * x.sigmoid()).clamp(-0.1, 1.0),
    "up_first": lambda x, y: (pair := clamped(x, y))[1] * pair[0] * torch.sigmoid(pair[0]),
}


@pytest.mark.parametrize("name", SWIGLUS)
def test_each_swiglu_passes_nan(name, kernels):
    x = 4 * randn(6, 32)
    x[0, 0] = x[1, 1] = x[2, 20] = torch.nan
    result = fused(SWIGLUS[name], x, x.flip(0), kernels=kernels)
    assert (result.work, result.report.fused) == (["swiglu"], {"swiglu": 1})


def test_a_swiglu_that_clamps_its_projection_in_place(kernels):
    result = fused(clamped_in_place, 4 * randn(6, 32), None, kernels=kernels)
    assert result.work[-2:] == ["mm", "swiglu"]


def copied_and_assigned(r, x, g):
    y = r + x * g
    z = y.clone()
    z[:, :2] = y[:, 1:3]
    return y, z


def one_token_not_normalised(r, x, g):
    y = r + x * g
    z = rms(y)
    z[:, 0] = y[:, 0]
    return y, z


def two_tokens_scaled(r, x, g):
    y = r + x * g
    y[:, :2] *= 2
    return rms(y)


@pytest.mark.parametrize("fn", [copied_and_assigned, one_token_not_normalised, two_tokens_scaled])
def test_a_write_into_the_sites_own_values_is_no_cache_write(fn):
    args = (randn(2, 5, WIDTH), randn(2, 5, WIDTH), randn(2, 1, WIDTH))
    assert not any("cache write" in site.reason for site in fused(fn, *args).report.sites)


def test_a_result_that_is_only_copied_on_stays_with_the_copy():
    def fn(r, x, g):
        y = r + x * g
        return y, F.pad(rms(y), (0, 0, 1, 0))

    args = (randn(2, 5, WIDTH), randn(2, 5, WIDTH), randn(2, 1, WIDTH))
    site, *_ = rewritten(fn, *args, options=Options()).report.sites
    assert "fuses it with the operation after it" in site.reason


@pytest.mark.parametrize("fn", [rms, lambda x: F.silu(x[:, ::2].clamp(max=1.0)) * x[:, 1::2].clamp(-1.0, 1.0)])
def test_a_single_row_of_two(fn, kernels):
    assert fused(fn, randn(1, 2), kernels=kernels).report.fused


NEAR_MISSES = {
    "blend": lambda r, x, p: p[..., :WIDTH] * r + (1 - p[..., :WIDTH]) * x,
    "both_scaled": lambda r, x, p: 1.5 * r + 0.5 * x,
    "gate_with_no_residual": lambda r, x, p: x * r.sigmoid(),
    "scale_and_shift": lambda r, x, p: x * p[..., :WIDTH] + p[..., -WIDTH:],
    "plain_add": lambda r, x, p: r + x,
    "gelu": lambda r, x, p: F.gelu(x, approximate="tanh"),
    "layer_norm_alone": lambda r, x, p: F.layer_norm(x, (WIDTH,), p[0, 0, :WIDTH], p[1, 0, :WIDTH]),
    "statistic_alone": lambda r, x, p: torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6),
    "only_the_activation_clamped": lambda r, x, p: F.silu(r).clamp(-1.0, 1.0) * x,
    "quick_gelu": lambda r, x, p: x * torch.sigmoid(1.702 * x),
    "plain_swiglu": lambda r, x, p: F.silu(r) * x,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays(name):
    assert not rewritten(NEAR_MISSES[name], *stream()).report.found


def test_a_norm_that_is_left_out_of_a_site_is_left_whole():
    """The gated add cannot take the `cat` in, whose other part is transposed."""

    def fn(r, x, projection):
        return torch.cat([rms(r + projection[..., :WIDTH] * x), (x.mT @ x).mT], 1)

    assert rewritten(fn, *stream(F32)).report.found == {"gated_residual": 1, "rms_norm": 1}


def test_a_disabled_family_is_not_taken_in_by_a_neighbour():
    options = Options(force=True, disable=frozenset({"rms_norm"}))
    result = rewritten(block("plain", "rms_norm"), *stream(), options=options)
    assert {site.family: site.outcome for site in result.report.sites} == {
        "gated_residual": "fused",
        "rms_norm": "left",
    }
    assert "mean" in result.work


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda r, x, p: r + p[..., :WIDTH] * x, "a GPU would fuse it"),
        (lambda r, x, p: r + p[..., :WIDTH] * x.sin(), "the operation before it"),
        (lambda r, x, p: (r + p[..., :WIDTH] * x).softmax(-1).sin(), "the operation after it"),
        (lambda r, x, p: r + p[..., :WIDTH].sin() * x, "the work on one of its operands"),
        (lambda r, x, p: rms(x.mT), "rows do not lie along memory"),
        (lambda r, x, p: rms(x[:0]), "the tensor is empty"),
        (lambda r, x, p: rms(x.new_ones(2, 40000) * x[0, :2, :1]), "read twice"),
    ],
)
def test_the_policy(fn, reason):
    (site,) = rewritten(fn, *stream(), options=Options()).report.sites
    assert reason in site.reason
