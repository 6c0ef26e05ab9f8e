"""Spellings from the original code of models, which updates in place and reshapes more freely than libraries do."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fuse_pass
from benchmarks.models import randn
from benchmarks.subgraphs import rms
from fuse_pass.options import Options
from tests.support.checking import Trap, check
from tests.support.generated import check_generated
from tests.support.graphs import rewritten
from tests.support.rows import fused
from tests.support.serving import halves

WIDTH = 16
SPANS = (slice(0, 2), slice(2, None))
WHOLE = "gated add + LayerNorm + modulation"


def entries(fn, *args, **options):
    """Return what a GPU would fuse by default, products aside."""
    sites = rewritten(fn, *args, options=Options(), **options).report.sites
    return [(site.family, site.absorbed) for site in sites if site.reason.endswith("a GPU would fuse it")]


def ln(x):
    return F.layer_norm(x, x.shape[-1:])


def stream(dtype=torch.bfloat16):
    """A stream of two frames, a branch, and a gate, a scale and a shift for each frame."""
    return *(randn(2, 6, WIDTH, dtype=dtype) for _ in range(2)), *(randn(2, 2, 1, WIDTH, dtype=dtype) for _ in range(3))


def by_frames(r, x, gate, scale, shift):
    return (ln(r).unflatten(1, (2, -1)) * (1 + scale) + shift).flatten(1, 2)


def modulated_in_place(r, x, gate, scale, shift):
    y = ln(r)
    for which, span in enumerate(SPANS):
        y[:, span].mul_(1 + scale[:, which]).add_(shift[:, which])
    return y


def assigned_ranges(r, x, gate, scale, shift):
    y = ln(r)
    for which, span in enumerate(SPANS):
        y[:, span] = y[:, span] * (1 + scale[:, which]) + shift[:, which]
    return y


def gated_in_place(r, x, gate, scale, shift):
    r = r.clone()
    for which, span in enumerate(SPANS):
        r[:, span] += x[:, span] * gate[:, which]
    return r, modulated_in_place(r, x, gate, scale, shift)


def gated_in_a_product(r, x, gate, scale, shift):
    r = r @ x[0, :1].expand(WIDTH, -1)
    for which, span in enumerate(SPANS):
        r[:, span].addcmul_(x[:, span], gate[:, which])
    return r, ln(r) * (1 + scale[:, 0])


def for_each_token(r, x, gate, scale, shift):
    r = r + x * gate[:, 0]
    return r, ln(r) * (1 + x.flip(1)) + x


def made_finite(r, x, gate, scale, shift):
    r = (r + x * gate[:, 0]).nan_to_num(0.0, 65504, -65504)
    return r, ln(r) * (1 + scale[:, 0]) + shift[:, 0]


def plain_sum_made_finite(r, x, *_):
    return (r := torch.nan_to_num(r + x)), ln(r)


def overwritten_in_chunks(r, x, gate, scale, shift):
    y = ln(r + x).view(2, 1, 6, WIDTH).mul_(1 + scale[:, :1])
    for rows in y.view(12, WIDTH).split(7):
        rows.copy_(rows @ x[0, :1].expand(WIDTH, -1))
    return y


def into_a_product_of_rank_4(r, x, gate, scale, shift):
    return (ln(r.view(2, 2, 3, WIDTH)) * (1 + scale)).transpose(1, 2) @ x[0].T.clone()


STREAMS = {
    by_frames: "LayerNorm + modulation",
    modulated_in_place: "LayerNorm + modulation",
    assigned_ranges: "LayerNorm + modulation",
    gated_in_place: WHOLE,
    gated_in_a_product: WHOLE,
    for_each_token: WHOLE,
    made_finite: WHOLE,
    plain_sum_made_finite: "add + LayerNorm",
    overwritten_in_chunks: "add + LayerNorm + modulation",
    into_a_product_of_rank_4: "LayerNorm + modulation",
}


@pytest.mark.many
@pytest.mark.parametrize("fn", STREAMS)
@pytest.mark.once
def test_a_stream_is_one_site_that_pays(fn):
    assert entries(fn, *stream()) == [("gated_residual", STREAMS[fn])]
    assert fused(fn, *stream(), identical=0.5).work.count("gated_residual") == 1


def test_gates_and_modulations_in_place_on_ranges_of_tokens():
    assert_expected_inline(
        fused(gated_in_place, *stream()).text,
        """\
t0 = gated_residual(in0, in1, in2, in3, in4):
    y0 = empty(bf16, [2, 6, 16], [0, 1, 2])
    y1 = empty(bf16, [2, 6, 16], [0, 1, 2])
    for i0, h in rows(2, 2):
        t0 = bf16(x0[i0, h, j16] + bf16(x1[i0, h, j16] * x2[i0, 0, 0, j16]))
        t1 = t0 - sum(t0, j16) / 16.0
        y1[i0, h, j16] = bf16(bf16(bf16(t1 * rsqrt(sum(t1 * t1, j16) / 16.0 + 1e-05)) * bf16(x3[i0, 0, 0, j16] + 1.0)) + x4[i0, 0, 0, j16])
        y0[i0, h, j16] = t0
    for i0, h in rows(2, 4):
        t0 = bf16(x0[i0, h + 2, j16] + bf16(x1[i0, h + 2, j16] * x2[i0, 1, 0, j16]))
        t1 = t0 - sum(t0, j16) / 16.0
        y1[i0, h + 2, j16] = bf16(bf16(bf16(t1 * rsqrt(sum(t1 * t1, j16) / 16.0 + 1e-05)) * bf16(x3[i0, 1, 0, j16] + 1.0)) + x4[i0, 1, 0, j16])
        y0[i0, h + 2, j16] = t0
return t0, t0.1""",
    )


def test_an_update_of_a_few_tokens_does_not_copy_the_stream():
    def fn(r, x, gate, *_):
        r[:, :1] += x[:, :1] * gate[:, 0]

    assert "slice_scatter" in fused(fn, *stream()).work


def test_a_stream_is_made_finite_as_in_eager(kernels):
    r, x, *others = stream(torch.float16)
    r[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    r[0, 1, 0] = x[0, 1, 0] = 60000.0
    assert_expected_inline(
        fused(made_finite, r, x, *others, kernels=kernels).text,
        """\
t0 = gated_residual(in0, in1, in2, in3, in4):
    y0 = empty(fp16, [2, 6, 16], [0, 1, 2])
    y1 = empty(fp16, [2, 6, 16], [0, 1, 2])
    for i0, h in rows(2, 6):
        t0 = fp16(x0[i0, h, j16] + fp16(x1[i0, h, j16] * x2[i0, 0, 0, j16]))
        t1 = fp16(where(fp16(gt(t0, 3.4028234663852886e+38)), fp16(65504.0), fp16(where(fp16(gt(neg(t0), 3.4028234663852886e+38)), fp16(-65504.0), fp16(where(fp16(ne(t0, t0)), fp16(0.0), t0))))))
        t2 = t1 - sum(t1, j16) / 16.0
        y1[i0, h, j16] = fp16(fp16(fp16(t2 * rsqrt(sum(t2 * t2, j16) / 16.0 + 1e-05)) * fp16(x3[i0, 0, 0, j16] + 1.0)) + x4[i0, 0, 0, j16])
        y0[i0, h, j16] = t1
return t0, t0.1""",
    )


def test_a_gate_on_a_normalised_branch_is_no_modulation():
    found = entries(lambda r, x, gate, *_: r + gate[:, 0] * rms(x).to(x.dtype), *stream())
    assert sorted(found) == [(family, "RMSNorm + gated add") for family in ("gated_residual", "rms_norm")]


def test_gradients_add_no_site():
    args = [arg.requires_grad_() for arg in stream()]
    (site,) = fuse_pass.explain(for_each_token, *args).sites
    assert (site.absorbed, site.reason.endswith("use torch.no_grad() for inference")) == (WHOLE, True)


@pytest.mark.parametrize("transposes", [False, True])
def test_a_result_for_a_convolution_is_judged_as_the_convolution_sees_it(transposes):
    def fn(r, x, gate, filters):
        y = ln(r + gate * x)
        return F.conv2d(y if transposes else y.permute(0, 3, 1, 2), filters)

    args = (*(randn(2, WIDTH, 8, WIDTH) for _ in range(2)), randn(WIDTH), randn(8, WIDTH, 2, 2))
    (site,) = rewritten(fn, *args, options=Options(force=False), fake_gpu=True).report.sites
    assert ("transposed" in site.reason) == transposes


# q and k


def packed():
    angles = torch.rand(5, 1, WIDTH // 2)
    return (
        randn(2, 5, 24),
        randn(24, 6 * WIDTH) / 4,
        randn(WIDTH),
        *(f(angles).bfloat16() for f in (torch.cos, torch.sin)),
    )


def attend(q, k, v, cos, sin):
    return F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (halves(q, cos, sin), halves(k, cos, sin), v)))


def turned_and_summed(q, k, v, cos, sin):
    return halves(q, cos, sin), halves(k, cos, sin), v.sum(1)


def step_by_step(x, weight, gain, cos, sin, then=attend):
    q, k, v = (x @ weight).unflatten(-1, (3, 2, WIDTH)).permute(2, 0, 1, 3, 4)
    for y in (q, k):
        y.mul_(y.square().mean(-1, keepdim=True).add_(1e-6).rsqrt_()).mul_(gain)
    return then(q, k, v, cos, sin)


def copied_into_each_head(x, weight, gain, cos, sin):
    qkv = (x @ weight).unflatten(-1, (2, 3, WIDTH))
    for which in (0, 1):
        qkv[..., which, :].copy_(F.rms_norm(qkv[..., which, :], (WIDTH,), gain))
    return attend(*qkv.unbind(-2), cos, sin)


def assigned_across_heads(x, weight, gain, cos, sin):
    qkv = x @ weight
    for span in (slice(0, 2 * WIDTH), slice(2 * WIDTH, 4 * WIDTH)):
        qkv[..., span] = rms(qkv[..., span]).to(x.dtype)
    return attend(*qkv.unflatten(-1, (3, 2, WIDTH)).unbind(2), cos, sin)


@pytest.mark.parametrize(("fn", "dynamic"), [(copied_into_each_head, True), (assigned_across_heads, False)])
@pytest.mark.once
def test_a_norm_in_place_in_a_packed_projection_joins_its_rotation(fn, dynamic):
    result = fused(fn, *packed(), dynamic=dynamic, identical=0.0, options=Options(force=True, verify=not dynamic))
    assert [site.absorbed for site in result.report.sites if site.family != "attention"] == ["norm + rotation"] * 2
    assert not any(call.endswith("scatter") or call == "copy" for call in result.work)


def test_v_is_then_read_from_the_product():
    def fn(x, weight, gain, cos, sin):
        q, v = (x @ weight).unflatten(-1, (2, 3, WIDTH)).unbind(2)
        q.copy_(rms(q))
        return halves(q, cos, sin), v.sum(1)

    assert_expected_inline(
        fused(fn, *packed()).text,
        """\
t0 = view(in0, [10, 24])
t1 = mm(t0, in1)
t2 = qk_norm_rope(t1, in2, in3):
    y0 = empty(bf16, [2, 5, 3, 16], [0, 1, 2, 3])
    for i0, i1, h in rows(2, 5, 3):
        t0 = x0[5 * i0 + i1, 16 * h + j8]
        t1 = x0[5 * i0 + i1, 16 * h + j8 + 8]
        t2 = rsqrt((sum(t0 * t0, j8) + sum(t1 * t1, j8)) / 16.0 + 1e-06)
        t3 = bf16(t0 * t2)
        t4 = x1[i1, 0, j8]
        t5 = bf16(t1 * t2)
        t6 = x2[i1, 0, j8]
        y0[i0, i1, h, j8] = bf16(bf16(t3 * t4) - bf16(t5 * t6))
        y0[i0, i1, h, j8 + 8] = bf16(bf16(t5 * t4) + bf16(t3 * t6))
t3 = reshape(t1, [2, 5, 6, 16])
t4 = slice(t3, 2, 3, 6)
t5 = sum(t4, [1])
return t2, t5""",
    )


@pytest.mark.parametrize("also", [lambda qkv: qkv, lambda qkv: qkv[..., 2, :], lambda qkv: qkv[..., 1:, :].sum()])
@pytest.mark.once
def test_assignments_stay_if_the_projection_is_seen_or_read_across_them(also):
    def fn(x, weight, gain, cos, sin):
        qkv = (x @ weight).unflatten(-1, (2, 3, WIDTH))
        qkv[..., 1, :] = rms(qkv[..., 1, :])
        return halves(qkv[..., 1, :], cos, sin), also(qkv)

    assert "select_scatter" in fused(fn, *packed()).work


def test_tables_that_are_made_in_the_layer_and_cast_for_each_use():
    def fn(x, angles):
        cos, sin = 1.3 * angles.cos(), 1.3 * angles.sin()
        return [halves(y, cos.to(x.dtype), sin.to(x.dtype)) for y in x.split([4, 1], 1)]

    assert entries(fn, randn(6, 5, WIDTH), torch.rand(6, 1, WIDTH // 2)) == [("qk_norm_rope", "rotation")] * 2


def case_of(name):
    if name == "step_by_step":  # The emulation has no attention.
        return lambda *args: step_by_step(*args, then=turned_and_summed), packed()
    return globals()[name], stream(torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated_in_place", "step_by_step"])
@pytest.mark.once
def test_generated_code_gives_eagers_values(kernels, pretending, name):
    check_generated(kernels, pretending, case_of, name)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [("made_finite", "gated_residual"), ("step_by_step", "qk_norm_rope")])
@pytest.mark.once
def test_a_decomposed_graph_has_the_same_sites(name, family):
    fn, args = case_of(name)
    with fuse_pass.record() as report:
        check(Trap(fn, [args]), "inductor", fuse_pass.inductor_config(force=True))
    assert {site.absorbed for site in report.sites if site.family == family} <= {WHOLE, "norm + rotation"}
    assert report.fused[family]


@torch.library.custom_op("other_library::turn", mutates_args=())
def turn(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return halves(x, cos, sin)


@torch.library.custom_op("other_library::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


turn.register_fake(lambda x, *_: torch.empty_like(x))
project.register_fake(lambda x, _: torch.empty_like(x))


@pytest.mark.parametrize("opaque", [turn, project])
def test_an_opaque_op_in_a_chain_is_a_near_miss_and_a_product_is_none(opaque):
    def fn(q, weight, cos, sin):
        y = rms(q).to(q.dtype)
        y = (turn(y, cos, sin) if opaque is turn else project(y, weight)).transpose(1, 2)
        return F.scaled_dot_product_attention(y, y, y)

    misses = rewritten(fn, randn(2, 5, 2, WIDTH), randn(WIDTH, WIDTH), *packed()[3:]).report.near_misses
    assert [(miss.absorbed, miss.reason.split(" of another")[0]) for miss in misses] == [
        ("norm, then opaque op, then attention", "other_library.turn is an opaque op")
    ] * (opaque is turn)
