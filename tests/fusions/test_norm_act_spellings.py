"""Each way to write norm -> SiLU is one fused site with eager's values; each near miss keeps its meaning."""

import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.support.calls import BF16, F16, F32, LAST4, image
from tests.support.graphs import rewritten

C = 24


def vector(*trailing, dtype=BF16):
    return (1 + 0.3 * torch.randn(C, *trailing)).to(dtype)


def gn(x, w=None, b=None, groups=4):
    return F.group_norm(x, groups, w, b, 1e-6)


def last(norm):
    return lambda x, *rest: norm(x.movedim(1, -1), *rest).movedim(-1, 1)


def in_place(x, w, b):
    y = gn(x, w, b)
    y *= torch.sigmoid(y)
    return y


def per_frame(x, w, b):
    batch, channels, frames, height, width = x.shape
    y = gn(x.permute(0, 2, 1, 3, 4).reshape(batch * frames, channels, height, width), w, b, groups=1)
    return F.silu(y.view(batch, frames, channels, height, width).permute(0, 2, 1, 3, 4).contiguous())


def scale_shift(x, w, b, embedding):
    scale, shift = embedding[:, :, None, None].chunk(2, 1)
    return F.silu(gn(x, w, b) * (1 + scale) + shift)


def l2(x, w):
    return F.silu(F.normalize(x.float(), dim=1).to(x.dtype) * C**0.5 * w + 0.0)


def rms_last(x):
    return (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-8)).to(x.dtype)


def layer_norm_by_hand(x, w, b):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return F.silu(w * ((x - mean) / torch.sqrt(variance + 1e-6)) + b)


def layer_norm_by_var_mean(x):
    variance, mean = torch.var_mean(x.float(), 1, keepdim=True)
    return F.silu(((x.float() - mean) * (variance + 1e-3).rsqrt()).to(x.dtype))


def affine(*shape, dtype=BF16, **more):
    return lambda: (image(*shape, dtype=dtype, **more), vector(dtype=dtype), vector(dtype=dtype))


PLANE, CLIP = (2, C, 5, 6), (2, C, 3, 4, 5)
SPELLINGS = {
    "group_norm": (lambda *a: F.silu(gn(*a)), affine(*PLANE)),
    "rank_2": (lambda *a: F.silu(gn(*a)), affine(7, C, dtype=F32)),
    "rank_3": (lambda *a: F.silu(gn(*a)), affine(2, C, 9, dtype=F16)),
    "rank_5": (lambda *a: F.silu(gn(*a)), affine(*CLIP)),
    "channels_last": (lambda *a: F.silu(gn(*a)), affine(*PLANE, order=LAST4)),
    "no_affine": (lambda x: F.silu(gn(x), inplace=True), lambda: (image(*PLANE),)),
    "only_a_bias": (lambda x, w, b: F.silu(gn(x, None, b)), affine(*PLANE, dtype=F32)),
    "sigmoid_in_place": (in_place, affine(*PLANE)),
    "sigmoid_first": (lambda *a: torch.sigmoid(y := gn(*a)) * y, affine(*PLANE)),
    "sigmoid_in_fp32": (lambda *a: (y := gn(*a)) * y.float().sigmoid().to(y.dtype), affine(*PLANE)),
    "by_exp": (lambda *a: (y := gn(*a)) / (1 + torch.exp(-y)), affine(*PLANE)),
    "by_reciprocal": (lambda *a: (y := gn(*a)) * (1 / ((-y).exp() + 1)), affine(*PLANE, dtype=F32)),
    "all_in_fp32": (lambda x, w, b: F.silu(gn(x.float(), w.float(), b.float())).to(x.dtype), affine(*PLANE)),
    "identities": (lambda *a: F.silu(F.dropout(gn(*a) / 1.0, 0.5, False).clone() + 0.0), affine(*PLANE)),
    "per_frame": (per_frame, affine(*CLIP)),
    "scale_shift": (scale_shift, lambda: (*affine(*PLANE)(), image(2, 2 * C))),
    "scale_shift_no_affine": (lambda x, e: scale_shift(x, None, None, e), lambda: (image(*PLANE), image(2, 2 * C))),
    "spatial": (lambda x, s, t: F.silu(t + s * gn(x)), lambda: tuple(image(*CLIP) for _ in range(3))),
    "addcmul": (
        lambda x, s, t: F.silu(torch.addcmul(t, gn(x), s, value=0.5)),
        lambda: (image(*PLANE), vector(1, 1), vector(1, 1)),
    ),
    "alpha": (lambda x, t: F.silu(torch.sub(t, gn(x), alpha=-2)), lambda: (image(*PLANE), vector(1, 1))),
    "fp32_scale_promotes": (lambda x, s: F.silu(gn(x) * s), lambda: (image(*PLANE), vector(1, 1, dtype=F32))),
    "scale_after_a_reshape": (
        lambda x, s: F.silu(gn(x.flatten(0, 1)).unflatten(0, x.shape[:2]) * s),
        lambda: (image(2, 3, C, 5), image(2, 1, C, 1)),
    ),
    "l2": (l2, lambda: (image(*CLIP), vector(1, 1, 1))),
    "l2_by_norm": (lambda x: F.silu(x / (x.norm(dim=1).unsqueeze(1) + 0.5)), lambda: (image(*PLANE, dtype=F32),)),
    "l2_by_sum": (lambda x: F.silu(x * torch.rsqrt((x * x).sum(1, keepdim=True) + 1e-6)), lambda: (image(*PLANE),)),
    "pixel_norm": (
        lambda x: F.silu(x / torch.sqrt(torch.mean(x**2, 1, keepdim=True) + 1e-8)),
        lambda: (image(*PLANE),),
    ),
    "var_in_bf16": (
        lambda x: F.silu((x - x.mean(1, True)) * torch.rsqrt(x.var(1, keepdim=True, unbiased=False) + 1e-5)),
        lambda: (image(*PLANE) + 3,),
    ),
    "std_in_bf16": (
        lambda x: F.silu((x - x.mean(1, True)) / (x.std(1, keepdim=True) + 1e-5)),
        lambda: (image(*PLANE),),
    ),
    "clamped_length": (lambda x: F.silu(x / x.square().sum(1, True).sqrt().clamp(6, 7)), lambda: (image(*PLANE),)),
    "weight_times_statistic": (
        lambda x, w: F.silu(x * (w * torch.rsqrt(x.pow(2).mean(1, True) + 1e-6))),
        lambda: (image(*PLANE), vector(1, 1)),
    ),
    "shuffled_channels": (
        lambda x, w: F.silu(gn(x).view(2, 2, -1, 5, 6).transpose(1, 2).reshape(x.shape) * w),
        lambda: (image(*PLANE), vector(1, 1)),
    ),
    "rms_by_pow": (lambda x: F.silu((x.square().mean(1, True) + 2).pow(-0.5) * x), lambda: (image(*PLANE, dtype=F32),)),
    "weight_first": (
        lambda x, w: F.silu(w * x * (x.pow(2).mean(1, True) + 1e-6).rsqrt()),
        lambda: (image(*PLANE), vector(1, 1)),
    ),
    "rms_moved_last": (lambda x: F.silu(last(rms_last)(x)), lambda: (image(*CLIP),)),
    "rms_modulated": (
        lambda x, s, t: F.silu(last(rms_last)(x) * (1 + s) + t),
        lambda: (image(*CLIP), image(2, C, 1, 1, 1), image(2, C, 1, 1, 1)),
    ),
    "rms_operator": (lambda x, w, b: F.silu(last(F.rms_norm)(x, (C,), w)), affine(*PLANE)),
    "rms_operator_rows": (lambda x, w, b: F.silu(F.rms_norm(x, (C,), w, 1e-3)), affine(2, 5, C)),
    **{
        f"layer_norm_rank_{len(shape)}": (lambda x, w, b: F.silu(last(F.layer_norm)(x, (C,), w, b)), affine(*shape))
        for shape in ((7, C), (2, C, 9), PLANE, CLIP)
    },
    "layer_norm_two_axes": (lambda x, w: F.silu(F.layer_norm(x, (5, 6), w)), lambda: (image(*PLANE), image(5, 6))),
    "layer_norm_by_hand": (layer_norm_by_hand, lambda: (image(*PLANE), vector(1, 1), vector(1, 1))),
    "layer_norm_by_var_mean": (layer_norm_by_var_mean, lambda: (image(*PLANE),)),
    "over_another_axis": (lambda x: F.silu(x * x.pow(2).mean(2, True).rsqrt()), lambda: (image(2, 6, 6, 6),)),
}


@pytest.mark.many
@pytest.mark.parametrize("trace", ["cpu", "cuda", "dynamic"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_is_one_fused_site(name, trace):
    fn, arguments = SPELLINGS[name]
    result = rewritten(fn, *arguments(), fake_gpu=trace == "cuda", dynamic=trace == "dynamic")
    assert result.fused == result.report.found["norm_act"] == 1
    assert not set(result.calls) & {
        "silu",
        "sigmoid",
        "exp",
        "mul",
        "mean",
        "sum",
        "native_group_norm",
        "native_layer_norm",
    }


def graph_of(name):
    fn, arguments = SPELLINGS[name]
    return rewritten(fn, *arguments()).text


def test_group_norm_graphs():
    assert_expected_inline(
        graph_of("group_norm"),
        """\
t0 = group_norm(in2, in0, in1, groups=4, eps=1e-06):
    y0 = empty(bf16, [2, 24, 5, 6], [0, 1, 2, 3])
    for i0, i1, i2 in rows(2, 5, 6):
        y0[i0, j24, i1, i2] = bf16(silu(bf16(core(x0[i0, j24, i1, i2]) * x1[j24, 0, 0] + x2[j24, 0, 0])))
return t0""",
    )
    assert_expected_inline(
        graph_of("sigmoid_in_place"),
        """\
t0 = group_norm(in2, in0, in1, groups=4, eps=1e-06):
    y0 = empty(bf16, [2, 24, 5, 6], [0, 1, 2, 3])
    for i0, i1, i2 in rows(2, 5, 6):
        t0 = bf16(core(x0[i0, j24, i1, i2]) * x1[j24, 0, 0] + x2[j24, 0, 0])
        y0[i0, j24, i1, i2] = bf16(t0 * bf16(sigmoid(t0)))
return t0""",
    )
    assert_expected_inline(
        graph_of("scale_shift"),
        """\
t0 = unsqueeze(in0, 2)
t1 = unsqueeze(t0, 3)
t2 = split(t1, 24, 1)
t3 = group_norm(in3, in1, in2, t2, t2.1, groups=4, eps=1e-06):
    y0 = empty(bf16, [2, 24, 5, 6], [0, 1, 2, 3])
    for i0, i1, i2 in rows(2, 5, 6):
        y0[i0, j24, i1, i2] = bf16(silu(bf16(bf16(bf16(core(x0[i0, j24, i1, i2]) * x1[j24, 0, 0] + x2[j24, 0, 0]) * bf16(x3[i0, j24, 0, 0] + 1.0)) + x4[i0, j24, 0, 0])))
return t3""",
    )
    assert_expected_inline(
        graph_of("per_frame"),
        """\
t0 = permute(in0, [0, 2, 1, 3, 4])
t1 = reshape(t0, [6, 24, 4, 5])
t2 = group_norm(t1, in1, in2, eps=1e-06):
    y0 = empty(bf16, [6, 24, 4, 5], [0, 1, 2, 3])
    for i0, i1, i2 in rows(6, 4, 5):
        y0[i0, j24, i1, i2] = bf16(silu(bf16(core(x0[i0, j24, i1, i2]) * x1[j24, 0, 0] + x2[j24, 0, 0])))
t3 = reshape(t2, [2, 3, 24, 4, 5])
t4 = permute(t3, [0, 2, 1, 3, 4])
t5 = restride(t4, [0, 1, 2, 3, 4])
return t5""",
    )


def test_channel_norm_graphs():
    assert_expected_inline(
        graph_of("l2"),
        """\
t0 = channel_norm(in0, in1):
    y0 = empty(bf16, [2, 24, 3, 4, 5], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(2, 3, 4, 5):
        t0 = x0[i0, j24, i1, i2, i3]
        y0[i0, j24, i1, i2, i3] = bf16(silu(bf16(bf16(bf16(t0 * (1.0 / max(sqrt(sum(t0 * t0, j24)), 1e-12))) * 4.898979485566356) * x1[j24, 0, 0, 0])))
return t0""",
    )
    assert_expected_inline(
        graph_of("pixel_norm"),
        """\
t0 = channel_norm(in0):
    y0 = empty(bf16, [2, 24, 5, 6], [0, 1, 2, 3])
    for i0, i1, i2 in rows(2, 5, 6):
        t0 = x0[i0, j24, i1, i2]
        y0[i0, j24, i1, i2] = bf16(silu(bf16(t0 * (1.0 / bf16(sqrt(bf16(bf16(sum(bf16(t0 * t0), j24) / 24.0) + 1e-08)))))))
return t0""",
    )
    assert_expected_inline(
        graph_of("rms_modulated"),
        """\
t0 = channel_norm(in0, in1, in2):
    y0 = empty(bf16, [2, 24, 3, 4, 5], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(2, 3, 4, 5):
        t0 = x0[i0, j24, i1, i2, i3]
        y0[i0, j24, i1, i2, i3] = bf16(silu(bf16(bf16(bf16(t0 * rsqrt(sum(t0 * t0, j24) / 24.0 + 1e-08)) * bf16(x1[i0, j24, 0, 0, 0] + 1.0)) + x2[i0, j24, 0, 0, 0])))
return t0""",
    )
    assert_expected_inline(
        graph_of("layer_norm_rank_3"),
        """\
t0 = channel_norm(in2, in0, in1):
    y0 = empty(bf16, [2, 24, 9], [0, 2, 1])
    for i0, i1 in rows(2, 9):
        t0 = x0[i0, j24, i1]
        t1 = t0 - sum(t0, j24) / 24.0
        y0[i0, j24, i1] = bf16(silu(bf16(t1 * rsqrt(sum(t1 * t1, j24) / 24.0 + 1e-05) * x1[0, j24, 0] + x2[0, j24, 0])))
return t0""",
    )


def per_chunk(chunks, w, b):
    return F.silu(torch.cat([gn(chunk, w, b) for chunk in chunks], 2).permute(0, 2, 3, 4, 1))


def test_per_chunk_of_frames_is_one_op():
    result = rewritten(lambda x, w, b: per_chunk(x.split(2, 2), w, b), *affine(*CLIP)())
    assert result.fused == 2
    assert_expected_inline(
        result.text,
        """\
t0 = group_norm(in2, in0, in1, groups=4, eps=1e-06):
    y0 = empty(bf16, [2, 24, 3, 4, 5], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(2, 2, 4, 5):
        y0[i0, j24, i1, i2, i3] = bf16(silu(bf16(core(x0[i0, j24, i1, i2, i3]) * x1[j24, 0, 0, 0] + x2[j24, 0, 0, 0])))
    for i0, i1, i2, i3 in rows(2, 1, 4, 5):
        y0[i0, j24, 2, i2, i3] = bf16(silu(bf16(core(x0[i0, j24, 2, i2, i3]) * x1[j24, 0, 0, 0] + x2[j24, 0, 0, 0])))
t1 = permute(t0, [0, 2, 3, 4, 1])
return t1""",
    )


@pytest.mark.many
@pytest.mark.parametrize("fake_gpu", [False, True])
@pytest.mark.parametrize(
    ("fn", "joined"),
    [
        (lambda x, w: per_chunk(x.split([1, 2], 2), w, w), True),
        (lambda x, w: per_chunk((x + x.flip(2)).chunk(3, -3), w, None), True),
        (lambda x, w: per_chunk([x[:, :, :-1].contiguous(), x[:, :, -1:]], None, None), True),
        (lambda x, w: per_chunk(x.split(2, 2)[::-1], w, w), False),
        (lambda x, w: per_chunk(x.split(1, 2)[:2], w, w), False),
        (lambda x, w: per_chunk([x[:, :, :2], x[:, :, 1:2]], w, w), False),
        (lambda x, w: per_chunk([x[:, :, :2], (-x)[:, :, 2:]], w, w), False),
        (lambda x, w: per_chunk(x.split(2, 3), w, w), False),
        (lambda x, w: F.silu(torch.cat([gn(x[:, :, :2], w), gn(x[:, :, 2:], None, w)], 2)), False),
        (lambda x, w: F.silu(torch.cat([gn(x[:, :, :2], w), gn(x[:, :, 2:], w, groups=2)], 2)), False),
    ],
)
def test_only_all_chunks_in_order_with_one_norm_are_joined(fn, joined, fake_gpu):
    result = rewritten(fn, image(2, C, 3, 4, 5), vector(), fake_gpu=fake_gpu)
    has_chunks = result.text.count("core(") > result.calls.count("group_norm")
    assert (has_chunks, "silu" in result.calls) == (joined, not joined)


def test_a_function_that_no_kernel_has_stays_behind_the_group_norm():
    assert rewritten(lambda *a: F.gelu(gn(*a)).sin(), *affine(*PLANE)()).work == ["group_norm", "sin"]


def global_response(x):
    spatial = torch.norm(x, p=2, dim=(2, 3), keepdim=True)
    return F.silu(x * (spatial / (spatial.mean(1, keepdim=True) + 1e-6)) + x)


def scale(x):
    return torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6)


NEAR_MISSES = {
    "no_activation": lambda x, y: x * scale(x),
    "relu": lambda x, y: F.relu(x * scale(x)),
    "quick_gelu": lambda x, y: (n := x * scale(x)) * torch.sigmoid(1.702 * n),
    "sigmoid_of_another": lambda x, y: x * scale(x) * torch.sigmoid(y),
    "gated": lambda x, y: x * scale(x) * F.silu(y),
    "silu_first": lambda x, y: (s := F.silu(x)) * scale(s),
    "silu_of_a_sum": lambda x, y: F.silu(x + y),
    "statistic_of_another": lambda x, y: F.silu(y * scale(x)),
    "product_not_square": lambda x, y: F.silu(x * (x * y).abs().mean(1, keepdim=True).rsqrt()),
    "cubes": lambda x, y: F.silu(x * x.pow(3).mean(1, keepdim=True)),
    "broadcast_along_the_wrong_axis": lambda x, y: F.silu(x * x.pow(2).mean(3).rsqrt().unsqueeze(2)),
    "statistic_not_kept_in_place": lambda x, y: F.silu(x * x.pow(2).mean(1).rsqrt()),
    "mean_of_another_axis": lambda x, y: F.silu((x - x.mean(2, True)) / x.var(1, keepdim=True).sqrt()),
    "variance_without_centring": lambda x, y: F.silu(x / x.var(1, keepdim=True).sqrt()),
    "divided_by_the_norm": lambda x, y: F.silu(y / (x * scale(x)).abs().add(1)),
    "global_response_norm": lambda x, y: global_response(x),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_is_no_site(name):
    result = rewritten(NEAR_MISSES[name], image(6, 6, 6, 6, dtype=F32), image(6, 6, 6, 6, dtype=F32))
    assert not result.report.found["norm_act"]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: F.silu(gn(x.double())), "not torch.float64"),
        (lambda x: F.silu(gn(x) * (x > 0)), "not torch.bool"),
    ],
)
def test_other_dtypes_are_left_with_a_reason(fn, reason):
    (site,) = rewritten(fn, image(*PLANE, dtype=F32)).report.sites
    assert (site.outcome, reason in site.reason) == ("left", True)


@pytest.mark.many
@pytest.mark.parametrize("seed", range(25))
def test_random_compositions(seed):
    draw = random.Random(seed)
    dtype, shape = (
        draw.choice([F16, F32]),
        (draw.randint(1, 2), C, *(draw.randint(2, 4) for _ in range(draw.randint(1, 3)))),
    )
    norm = draw.choice([gn, last(rms_last), lambda x: F.normalize(x, dim=1), last(lambda x: F.layer_norm(x, (C,)))])
    steps = draw.choices(
        [
            lambda y, t: y * t,
            lambda y, t: t + y,
            lambda y, t: y - t,
            lambda y, t: (1 + t) * y,
            lambda y, t: y.float(),
            lambda y, t: 0.75 * y,
            lambda y, t: (y.flatten(1) / 2).view(y.shape),
            lambda y, t: (y.transpose(1, -1) * t.transpose(1, -1)).transpose(1, -1),
        ],
        k=draw.randint(0, 4),
    )
    operands = [image(*(draw.choice([1, size]) for size in shape), dtype=dtype) / 2 for _ in steps]
    silu, residual = draw.choice([F.silu, lambda y: y.sigmoid() * y]), draw.random() < 0.5

    def fn(x, r, *operands):
        y = norm(total := x + r if residual else x)
        for step, operand in zip(steps, operands, strict=True):
            y = step(y, operand)
        return silu(y), total

    assert rewritten(fn, image(*shape, dtype=dtype), image(*shape, dtype=dtype), *operands).fused == 1
