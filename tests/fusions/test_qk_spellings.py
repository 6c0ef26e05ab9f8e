"""Every norm and every rotation of q and k, and their near misses."""

import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.models import randn
from benchmarks.subgraphs import SUBGRAPHS, half_split, rms
from tests.support.rotary import BF16, F16, F32, NORMS, ROTATIONS, complex_product, neighbours, pairs
from tests.support.rows import fused

BOTH = {"qk_norm_rope": 2}
ONE_OP = ["qk_norm_rope"]


def arguments(batch=2, tokens=5, heads=3, width=16, dtype=BF16, table=None, table_dtype=F32):
    tables = (randn(*(table or (1, tokens, 1)), width, dtype=table_dtype) for _ in range(2))
    return (
        randn(batch, tokens, heads, width, dtype=dtype),
        *(randn(heads, width, dtype=dtype) for _ in range(2)),
        *tables,
    )


def test_half_split_with_grouped_keys():
    work = SUBGRAPHS["qk_half_split"](False)
    assert_expected_inline(
        fused(work.fn, *work.args).text,
        """\
t0 = qk_norm_rope(in0, in1, in2, in3, in4, in5):
    y0 = empty(bf16, [1, 32, 6, 128], [0, 2, 1, 3])
    y1 = empty(bf16, [1, 8, 6, 128], [0, 2, 1, 3])
    for i0, h in rows(6, 32):
        t0 = x1[0, i0, h, j64]
        t1 = x1[0, i0, h, j64 + 64]
        t2 = rsqrt((sum(t0 * t0, j64) + sum(t1 * t1, j64)) / 128.0 + 1e-06)
        t3 = bf16(x0[j64] * bf16(t0 * t2))
        t4 = bf16(x0[j64 + 64] * bf16(t1 * t2))
        y0[0, h, i0, j64] = bf16(bf16(t3 * x2[0, 0, i0, j64]) + bf16(neg(t4) * x3[0, 0, i0, j64]))
        y0[0, h, i0, j64 + 64] = bf16(bf16(t4 * x2[0, 0, i0, j64 + 64]) + bf16(t3 * x3[0, 0, i0, j64 + 64]))
    for i0, h in rows(6, 8):
        t0 = x5[0, i0, h, j64]
        t1 = x5[0, i0, h, j64 + 64]
        t2 = rsqrt((sum(t0 * t0, j64) + sum(t1 * t1, j64)) / 128.0 + 1e-06)
        t3 = bf16(x4[j64] * bf16(t0 * t2))
        t4 = bf16(x4[j64 + 64] * bf16(t1 * t2))
        y1[0, h, i0, j64] = bf16(bf16(t3 * x2[0, 0, i0, j64]) + bf16(neg(t4) * x3[0, 0, i0, j64]))
        y1[0, h, i0, j64 + 64] = bf16(bf16(t4 * x2[0, 0, i0, j64 + 64]) + bf16(t3 * x3[0, 0, i0, j64 + 64]))
return t0, t0.1""",
    )


def test_across_heads_by_assignment_on_a_gpu():
    def fn(x, w, b, cos, sin):
        return ROTATIONS["assigned"](NORMS["across_heads_operator"](x, w, b), cos, sin)

    assert_expected_inline(
        fused(fn, *arguments(), fake_gpu=True).text,
        """\
t0 = qk_norm_rope(in0, in1, in2, in3):
    y0 = empty(bf16, [2, 5, 3, 16], [0, 1, 2, 3])
    for i0, i1, h in rows(2, 5, 3):
        t0 = x0[i0, i1, h, 2 * j8]
        t1 = x0[i0, i1, h, 2 * j8 + 1]
        t2 = rsqrt((sum(t0 * t0, j8, h) + sum(t1 * t1, j8, h)) / 48.0 + 1e-06)
        t3 = bf16(t0 * t2 * x1[h, 2 * j8])
        t4 = x2[0, i1, 0, 2 * j8]
        t5 = bf16(t1 * t2 * x1[h, 2 * j8 + 1])
        t6 = x3[0, i1, 0, 2 * j8 + 1]
        y0[i0, i1, h, 2 * j8] = bf16(t3 * t4 - t5 * t6)
        y0[i0, i1, h, 2 * j8 + 1] = bf16(t3 * t6 + t5 * t4)
return t0""",
    )


def test_a_complex_table_is_built_from_real_pairs():
    def fn(x, angles, more):
        turn = torch.cat([torch.polar(torch.ones_like(angles), angles), more[:, :4].conj()], -1)[:, None]
        return [torch.view_as_real(torch.view_as_complex(rms(y).unflatten(-1, (-1, 2))) * turn) for y in x]

    result = fused(fn, randn(2, 5, 3, 16), torch.randn(5, 4), torch.randn(5, 6, dtype=torch.complex64))
    assert_expected_inline(
        result.text,
        """\
t0 = view_as_real(in0)
t1 = full([5, 4], 1, dtype=torch.float32)
t2 = cos(in1)
t3 = mul(t1, t2)
t4 = sin(in1)
t5 = mul(t1, t4)
t6 = unsqueeze(t3, -1)
t7 = unsqueeze(t5, -1)
t8 = cat([t6, t7], -1)
t9 = slice(t0, 1, 0, 4, 1)
t10 = select(t9, -1, 0)
t11 = select(t9, -1, 1)
t12 = neg(t11)
t13 = unsqueeze(t10, -1)
t14 = unsqueeze(t12, -1)
t15 = cat([t13, t14], -1)
t16 = cat([t8, t15], 1)
t17 = qk_norm_rope(in2, t16):
    y0 = empty(fp32, [5, 3, 8, 2], [0, 1, 2, 3])
    y1 = empty(fp32, [5, 3, 8, 2], [0, 1, 2, 3])
    for i0, h in rows(5, 3):
        t0 = x0[0, i0, h, 2 * j8]
        t1 = x0[0, i0, h, 2 * j8 + 1]
        t2 = rsqrt((sum(t0 * t0, j8) + sum(t1 * t1, j8)) / 16.0 + 1e-06)
        t3 = t0 * t2
        t4 = x1[i0, j8, 0]
        t5 = t1 * t2
        t6 = x1[i0, j8, 1]
        y0[i0, h, j8, 0] = t3 * t4 - t5 * t6
        y0[i0, h, j8, 1] = t3 * t6 + t5 * t4
    for i0, h in rows(5, 3):
        t0 = x0[1, i0, h, 2 * j8]
        t1 = x0[1, i0, h, 2 * j8 + 1]
        t2 = rsqrt((sum(t0 * t0, j8) + sum(t1 * t1, j8)) / 16.0 + 1e-06)
        t3 = t0 * t2
        t4 = x1[i0, j8, 0]
        t5 = t1 * t2
        t6 = x1[i0, j8, 1]
        y1[i0, h, j8, 0] = t3 * t4 - t5 * t6
        y1[i0, h, j8, 1] = t3 * t6 + t5 * t4
return t17, t17.1""",
    )


@pytest.mark.parametrize(
    "table",
    [
        lambda a, b: torch.complex(a.cos(), b[0]),
        lambda a, b: torch.exp(1j * a),
        lambda a, b: a - 2j * b,
        lambda a, b: 0.5 * torch.polar(a.abs(), b) * torch.exp(torch.complex(a, b)[:1]),
    ],
)
def test_no_complex_op_is_left_in_a_table(table):
    def fn(x, a, b):
        return torch.view_as_real(torch.view_as_complex(rms(x).unflatten(-1, (-1, 2))) * table(a, b)[:, None])

    result = fused(fn, randn(2, 5, 3, 16), torch.randn(5, 8), torch.randn(5, 8))
    assert result.report.fused == {"qk_norm_rope": 1}
    assert not {"view_as_real", "complex", "polar"} & set(result.calls)


@pytest.mark.many
@pytest.mark.parametrize("name", NORMS)
def test_each_norm(name, kernels):
    result = fused(lambda x, w, b, *table: neighbours(NORMS[name](x, w, b), *table), *arguments(), kernels=kernels)
    assert result.work == ONE_OP
    assert [site.reason for site in result.report.sites] == ["forced: norm + rotation"]


@pytest.mark.many
@pytest.mark.parametrize("name", ROTATIONS)
def test_each_rotation(name, kernels):
    def fn(x, w, b, cos, sin):
        return ROTATIONS[name](NORMS["weight_last"](x, w, b), cos, sin)

    result = fused(fn, *arguments(), kernels=kernels)
    assert result.report.fused == {"qk_norm_rope": 1}
    assert result.text.count("for ") == 1  # so each row is read once
    assert not {"mul", "add", "mean", "slice_scatter", "view_as_complex"} & set(result.calls)


@pytest.mark.parametrize("name", ["operator", "layer_norm", "across_heads_operator"])
def test_norms_as_a_gpu_traces_them(name):
    result = fused(lambda x, w, b, *table: neighbours(NORMS[name](x, w, b), *table), *arguments(), fake_gpu=True)
    assert result.work == ONE_OP


@pytest.mark.parametrize("rotation", ["halves_in_fp32", "neighbours"])
@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.many
def test_a_layer_norm_of_a_head_has_atens_bits(width, rotation, kernels):
    def fn(x, w, b, cos, sin):
        return ROTATIONS[rotation](F.layer_norm(x.float(), (width,), w, b), cos, sin).to(BF16)

    def given(tokens):
        return [1 + randn(tokens, 8, width), *torch.randn(2, width), *torch.randn(2, tokens, 1, width)]

    assert "var(" in fused(fn, *given(9), kernels=kernels).text
    if kernels == "cuda":  # with two sums, about one element in 60000 differs
        args = [arg.cuda() for arg in given(8192)]
        assert (torch.compile(fn, backend="fuse_pass")(*args) != fn(*args)).sum() <= 2


@pytest.mark.parametrize("name", ["matrix_columns", "half_tables", "matrix_product", "neighbours"])
def test_tables_as_large_as_the_one_head(name):
    x, tables = randn(3, 1, 16), torch.randn(2, 3, 1, 16)
    result = fused(lambda x, cos, sin: ROTATIONS[name](rms(x).to(BF16), cos, sin), x, *tables)
    assert result.report.fused == {"qk_norm_rope": 1}


def composed(seed):
    draw = random.Random(seed)
    norm, rotation = draw.choice(list(NORMS)), draw.choice(list(ROTATIONS))
    batch, tokens, heads = draw.choice([1, 2]), draw.choice([1, 2, 7]), draw.choice([1, 2, 3, 6])
    dtype, width = draw.choice([BF16, F16, F32]), draw.choice([16, 24, 40, 64])
    transposed, packed, swapped = (draw.random() < 0.5 for _ in range(3))
    table = draw.choice([(1, tokens, 1), (batch, tokens, 1), (batch, tokens, heads)])
    q, w, b, *tables = arguments(batch, tokens, heads, width, dtype, table, draw.choice([dtype, F32]))
    first = torch.cat([q, -2 * q, q.flip(-1)], -1) if packed else torch.stack([q, q.flip(-1)])

    def fn(first, w, b, cos, sin):
        q, k = first.chunk(3, -1)[::2] if packed else first
        normed = [NORMS[norm](x, *parameters) for x, parameters in ((q, (w, b)), (k, (b, w)))]
        given = [t.transpose(1, 2) if transposed else t for t in (*normed, *((sin, cos) if swapped else (cos, sin)))]
        return [ROTATIONS[rotation](x, *given[2:]) for x in given[:2]]

    return fn, (first, w, b, *tables)


@pytest.mark.many
@pytest.mark.parametrize("seed", range(24))
def test_random_compositions(seed, kernels):
    fn, args = composed(seed)
    result = fused(fn, *args, kernels=kernels if seed % 3 == 0 or kernels == "cuda" else None)
    assert result.report.fused == result.report.found == BOTH
    assert result.calls.count("qk_norm_rope") == 1


@pytest.mark.slow
@pytest.mark.parametrize("rotation", ["halves", "assigned", "complex", "leading_part"])
def test_every_size_symbolic(rotation, kernels):
    def fn(x, w, b, cos, sin):
        return ROTATIONS[rotation](NORMS["layer_norm"](x, w, b), cos, sin)

    assert fused(fn, *arguments(), kernels=kernels, dynamic=True).report.fused == {"qk_norm_rope": 1}


def rope(x, cos, sin):
    return half_split(x, cos.to(x.dtype), sin.to(x.dtype))


def normed(x, w):
    return w[0] * rms(x).to(x.dtype)


def opposite_sign(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([b, -a], -1) * sin


# Each looks like the usual form and computes something else. It is fused as written, which the values show.
VARIANTS = {
    "l2_not_rms": lambda x, w, b, *t: rope(x * torch.rsqrt((x * x).sum(-1, keepdim=True).float() + 1e-6), *t),
    "eps_as_a_floor": lambda x, w, b, *t: rope(F.normalize(x.float() * 1e-3, dim=-1, eps=4e-3).to(x.dtype) * 4, *t),
    "default_eps": lambda x, w, b, *t: rope(F.rms_norm(x.float() * 1e-4, x.shape[-1:]).to(x.dtype), *t),
    "one_plus_weight_rounded": lambda x, w, b, *t: rope(F.layer_norm(x, x.shape[-1:], w[0] + 1, b[0]), *t),
    "head_statistics_row_weight": lambda x, w, b, *t: rope((rms(x).flatten(2) * w.flatten()).view(x.shape), *t),
    "fp32_weight_promotes": lambda x, w, b, *t: rope(w[0].float() * rms(x).to(x.dtype), *t),
    "rotation_first": lambda x, w, b, *t: normed(rope(x, *t), w),
    "rotation_first_across_heads": lambda x, w, b, *t: rms(rope(x, *t).flatten(2)).to(x.dtype),
    "relu_between": lambda x, w, b, *t: rope(normed(x, w).relu(), *t),
    "clip_between": lambda x, w, b, *t: rope(normed(x, w).clamp_(-0.5, 0.5), *t),
    "constant_between": lambda x, w, b, *t: rope(normed(x, w) * 0.37, *t),
    "mask_between": lambda x, w, b, *t: rope(normed(x, w).masked_fill(b[:, :1] > 0, 0), *t),
    "opposite_sign": lambda x, w, b, *t: opposite_sign(normed(x, w), *t),
    "no_norm": lambda x, w, b, *t: rope(x, *t),
    "conjugate": lambda x, w, b, c, s: torch.view_as_real(
        torch.view_as_complex(rms(x).unflatten(-1, (-1, 2))) * torch.complex(c[..., ::2], s[..., ::2]).conj()
    ),
}


@pytest.mark.many
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_fused_as_written(name):
    result = fused(VARIANTS[name], *arguments())
    assert result.report.fused == {"qk_norm_rope": 1}
    assert result.calls.count("qk_norm_rope") == 1
    assert not {"mean", "sum", "cat"} & set(result.calls)


@pytest.mark.parametrize("user", ["norm", "statistic"])
def test_an_inner_value_with_another_user_is_computed_once(user):
    def fn(x, w, b, cos, sin):
        scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
        y = (x * scale).to(x.dtype)
        return rope(y, cos, sin), y if user == "norm" else scale

    result = fused(fn, *arguments())
    assert result.report.fused["qk_norm_rope"] == 1
    assert result.text.count("rsqrt") == 1


def test_latent_attention_normalises_one_slice_and_rotates_another():
    def fn(x, w, b, cos, sin):
        return normed(x[..., :16], w), rope(x[..., 16:], cos, sin)

    result = fused(fn, randn(2, 5, 3, 32), *arguments()[1:])
    assert {site.family: site.reason for site in result.report.sites} == {
        "qk_norm_rope": "forced: rotation",
        "rms_norm": "forced: RMSNorm",
    }


NO_ROTATION = {
    "norm_alone": lambda x, w, b, cos, sin: normed(x, w),
    "weighted_halves": lambda x, w, b, cos, sin: pairs(x)[0] * cos[..., ::2] + pairs(x)[1] * sin[..., ::2],
    "token_shift": lambda x, w, b, cos, sin: x * cos + torch.cat([x[:, -1:], x[:, :-1]], 1) * sin,
    "two_tensors": lambda x, w, b, cos, sin: x * cos + torch.cat([-w[:, 8:], w[:, :8]], -1) * sin,
    "product_of_spectra": lambda x, w, b, cos, sin: torch.fft.irfft(torch.fft.rfft(x.float()) * torch.fft.rfft(cos)),
}


@pytest.mark.parametrize("name", NO_ROTATION)
def test_what_is_no_rotation_stays(name):
    assert "qk_norm_rope" not in fused(NO_ROTATION[name], *arguments()).report.found


def test_lanes_that_cannot_be_followed_stay_with_a_reason():
    def fn(x, order, cos, sin):
        return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1)[..., order] * sin

    x, _, _, cos, sin = arguments()
    (site,) = fused(fn, x, torch.randperm(16), cos, sin).report.sites
    assert (site.outcome, site.reason) == ("left", "an index from data reaches into its parts")


def test_a_rotation_in_fp64_keeps_its_precision(kernels):
    x, _, _, cos, sin = (t.double() for t in arguments(dtype=F32))
    assert fused(lambda *t: complex_product(*t, torch.float64), x / 3, cos / 3, sin, kernels=kernels).report.fused
