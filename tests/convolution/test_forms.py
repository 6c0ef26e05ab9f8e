"""The graphs that the family convolution leaves, and those that it must leave alone."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fuse_pass
from benchmarks.convolutions import CONVOLUTIONS
from benchmarks.models import randn
from fuse_pass.options import Options
from tests.support.checking import F16, F32, Trap, check
from tests.support.convolving import (
    behind_first_frame,
    causal,
    doubled,
    filters,
    first_frame_apart,
    frames_in_batch,
    generate,
)
from tests.support.generated import check_generated
from tests.support.graphs import FORCE, rewriting, rewritten


def entries(result):
    sites = [site for site in result.report.sites if site.family == "convolution"]
    return [site.absorbed if site.outcome == "fused" else site.reason for site in sites]


def conv(x, w, *args, **options):
    return getattr(F, f"conv{w.ndim - 2}d")(x, w, *args, **options)


def test_one_frame_behind_zeros_is_a_2d_convolution():
    result = rewritten(lambda x, w: F.conv3d(causal(x), w).relu(), randn(1, 8, 1, 5, 6), filters(8, 8, 3, 3, 3))
    assert_expected_inline(
        result.text,
        """\
t0 = slice(in0, 2, 2, 3)
t1 = squeeze(in1, 2)
t2 = squeeze(t0, 2)
t3 = restride(t1, [0, 2, 3, 1])
t4 = restride(t2, [0, 2, 3, 1])
t5 = convolution(t3, t4, None)
t6 = unsqueeze(t5, 2)
t7 = relu(t6)
t8 = restride(t7, [0, 1, 2, 3, 4])
return t8""",
    )


def test_one_frame_behind_its_repeats_takes_the_sum_of_the_taps():
    def fn(x, w):
        return F.conv3d(behind_first_frame(x), w, padding=(0, 1, 1)).relu()

    assert_expected_inline(
        rewritten(fn, randn(1, 8, 1, 5, 6), filters(8, 8, 3, 3, 3)).text,
        """\
t0 = convert_element_type(in0, torch.float32)
t1 = slice(t0, 2, 0, 3)
t2 = sum(t1, [2], True)
t3 = clone(t2)
t4 = squeeze(in1, 2)
t5 = squeeze(t3, 2)
t6 = convert_element_type(t5, torch.bfloat16)
t7 = restride(t4, [0, 2, 3, 1])
t8 = restride(t6, [0, 2, 3, 1])
t9 = convolution(t7, t8, None)
t10 = unsqueeze(t9, 2)
t11 = relu(t10)
t12 = restride(t11, [0, 1, 2, 3, 4])
return t12""",
    )


def test_an_upsampling_with_zeros_around_it_is_a_transposed_convolution():
    def fn(x, w, b):
        return F.conv2d(doubled(x), w, b, padding=1).relu()

    assert_expected_inline(
        rewritten(fn, randn(1, 64, 3, 4), filters(64, 64, 3, 3), randn(64)).text,
        """\
t0 = rev(in0, [2])
t1 = convert_element_type(t0, torch.float32)
t2 = constant_pad_nd(t1, [0, 0, 1, 1], 0.0)
t3 = slice(t2, 2, 0, 4)
t4 = slice(t2, 2, 1, 5)
t5 = add(t3, t4)
t6 = rev(t5, [3])
t7 = constant_pad_nd(t6, [1, 1], 0.0)
t8 = slice(t7, 3, 0, 4)
t9 = slice(t7, 3, 1, 5)
t10 = add(t8, t9)
t11 = convert_element_type(t10, torch.bfloat16)
t12 = permute(t11, [1, 0, 2, 3])
t13 = restride(in1, [0, 2, 3, 1])
t14 = restride(t12, [0, 2, 3, 1])
t15 = convolution(t13, t14, in2)
t16 = relu(t15)
t17 = restride(t16, [0, 1, 2, 3])
return t17""",
    )


def test_an_upsampling_with_another_padding_has_a_filter_for_each_phase():
    def fn(x, w):
        return F.conv1d(F.pad(doubled(x), (1, 1), "reflect"), w).relu()

    assert_expected_inline(
        rewritten(fn, randn(2, 8, 5), filters(8, 8, 3)).text,
        """\
t0 = replication_pad1d(in0, [1, 1])
t1 = convert_element_type(in1, torch.float32)
t2 = constant_pad_nd(t1, [1, 1], 0.0)
t3 = slice(t2, 2, 0, 4)
t4 = slice(t2, 2, 1, 5)
t5 = add(t3, t4)
t6 = convert_element_type(t5, torch.bfloat16)
t7 = view(t6, [1, -1, 8, 2, 2])
t8 = rev(t7, [4])
t9 = permute(t8, [0, 4, 1, 2, 3])
t10 = clone(t9, memory_format=torch.contiguous_format)
t11 = view(t10, [16, 8, 2])
t12 = unsqueeze(t0, 2)
t13 = restride(t12, [0, 2, 3, 1])
t14 = unsqueeze(t11, 2)
t15 = restride(t14, [0, 2, 3, 1])
t16 = convolution(t13, t15, None)
t17 = squeeze(t16, 2)
t18 = view(t17, [2, 1, 2, 8, 6])
t19 = permute(t18, [0, 4, 2, 1, 3])
t20 = clone(t19, memory_format=torch.contiguous_format)
t21 = view(t20, [2, 12, 8])
t22 = permute(t21, [0, 2, 1])
t23 = slice(t22, 2, 1, -1)
t24 = restride(t23, [0, 2, 1])
t25 = relu(t24)
t26 = restride(t25, [0, 1, 2])
return t26""",
    )


def test_a_filter_of_one_tap_goes_in_front_of_the_upsampling():
    result = rewritten(lambda x, w: F.conv2d(doubled(x), w).relu(), randn(1, 8, 3, 4), filters(16, 8, 1, 1))
    assert_expected_inline(
        result.text,
        """\
t0 = restride(in0, [0, 2, 3, 1])
t1 = restride(in1, [0, 2, 3, 1])
t2 = convolution(t0, t1, None)
t3 = view(t2, [1, 1, 16, 1, 3, 1, 4, 1])
t4 = expand(t3, [1, 1, 16, 1, 3, 2, 4, 2])
t5 = clone(t4, memory_format=torch.contiguous_format)
t6 = view(t5, [1, 16, 6, 8])
t7 = relu(t6)
return t7""",
    )


def test_a_filter_of_an_awkward_width_is_padded():
    def fn(x, w, b):
        return F.conv3d(x, w, b).relu()

    assert_expected_inline(
        rewritten(fn, randn(1, 96, 3, 4, 4), filters(96, 96, 3, 3, 3), randn(96)).text,
        """\
t0 = constant_pad_nd(in0, [0, 0, 0, 0, 0, 0, 0, 0, 0, 32], 0.0)
t1 = restride(in1, [0, 2, 3, 4, 1])
t2 = restride(t0, [0, 2, 3, 4, 1])
t3 = convolution(t1, t2, None)
t4 = slice(t3, 1, 0, 96)
t5 = view(in2, [-1, 1, 1, 1])
t6 = add(t4, t5)
t7 = relu(t6)
return t7""",
    )


def test_a_one_sided_pad_becomes_the_librarys_own():
    def fn(x, w):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), w, stride=2).relu()

    assert_expected_inline(
        rewritten(fn, randn(1, 8, 80, 80), filters(8, 8, 3, 3)).text,
        """\
t0 = restride(in0, [0, 2, 3, 1])
t1 = restride(in1, [0, 2, 3, 1])
t2 = convolution(t0, t1, None)
t3 = slice(t2, 2, 1)
t4 = slice(t3, 3, 1)
t5 = relu(t4)
t6 = restride(t5, [0, 1, 2, 3])
return t6""",
    )


def split_apart(x):
    first, rest = x.split((1, x.shape[2] - 1), 2)
    return torch.cat([doubled(first.squeeze(2)).unsqueeze(2), doubled(rest)], 2)


FOLDED, IN_FRONT, FLAT = "upsampling folded in", "in front of the upsampling", "taps on zeros dropped + 2-D"
PICTURE, FRAME, VIDEO = (2, 8, 3, 5), (2, 8, 1, 4, 5), (2, 8, 3, 4, 5)
# Each has what stands in front of the convolution, the input's shape, the filter's taps, and the report's entry.
SPELLINGS = {
    "nearest_exact_in_fp32": (lambda x: F.pad(doubled(x.float(), mode="nearest-exact").to(x.dtype), [1] * 4), PICTURE, (3, 3), FOLDED),
    "by_size": (lambda x: F.interpolate(x, (2 * x.shape[2], 2 * x.shape[3])), PICTURE, (3, 3), FOLDED),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3), PICTURE, (5, 3), FOLDED),
    "thrice": (lambda x: F.pad(doubled(x, 3.0), [1] * 4), PICTURE, (3, 3), FOLDED),
    "replicated": (lambda x: F.pad(doubled(x), (2, 1, 0, 3), "replicate"), PICTURE, (3, 3), FOLDED),
    "video": (lambda x: causal(doubled(x)), VIDEO, (3, 3, 3), FOLDED),
    "first_frame_selected": (lambda x: causal(first_frame_apart(x), "replicate"), VIDEO, (3, 3, 3), FOLDED),
    "first_frame_split": (lambda x: causal(split_apart(x), "replicate"), VIDEO, (3, 3, 3), FOLDED),
    "first_frame_cut": (lambda x: behind_first_frame(x.repeat_interleave(2, 2)[:, :, 1:]), VIDEO, (3, 1, 1), FOLDED),
    "frames_in_batch": (lambda x: frames_in_batch(first_frame_apart(x)), VIDEO, (3, 3), f"{FOLDED} + {IN_FRONT}"),
    "one_enlarged_frame": (lambda x: causal(doubled(x[:, :, 0]).unsqueeze(2)), FRAME, (3, 3, 3), f"{FOLDED} + {FLAT}"),
    "same_size": (lambda x: F.interpolate(x, x.shape[2:]), PICTURE, (1, 1), IN_FRONT),
    "zeros_by_cat": (lambda x: torch.cat([x.new_zeros(2, 8, 2, *x.shape[3:]), x], 2), FRAME, (3, 3, 3), FLAT),
    "both_ends": (lambda x: F.pad(x, (0, 0, 0, 0, 1, 1), "replicate"), FRAME, (3, 3, 3), "taps on repeats summed + 2-D"),
    "zeros_around_edges": (lambda x: F.pad(F.pad(x, [1] * 6, "replicate"), [1] * 6), VIDEO, (3, 3, 3), "its own padding"),
    "even_zeros": (lambda x: F.pad(x, (2, 2, 1, 1)), PICTURE, (3, 3), "its own padding"),
}  # fmt: skip
NEAR_MISSES = {
    "fractional": (lambda x: doubled(x, 1.5), PICTURE, (3, 3), "not known to repeat each position"),
    "odd_size": (lambda x: F.interpolate(x, (5, 10), mode="nearest-exact"), PICTURE, (3, 3), "not known to repeat"),
    "far_reflection": (lambda x: F.pad(doubled(x), [2] * 4, "reflect"), PICTURE, (5, 5), "reflection reaches beyond"),
    "uneven_phases": (lambda x: F.pad(doubled(x, 3.0), [1] * 4, "replicate"), PICTURE, (3, 3), "would spread a NaN"),
    "zeros_before_one_copy": (lambda x: causal(first_frame_apart(x)), VIDEO, (3, 3, 3), "zeros stand in front"),
    "padding_of_a_sum": (lambda x: F.pad(x + 1, (0, 0, 0, 0, 2, 0)), VIDEO, (3, 1, 1), "more zeros at one end"),
    "bilinear": (lambda x: doubled(x, mode="bilinear"), PICTURE, (3, 3), None),
    "tiled": (lambda x: x.unsqueeze(2).expand(-1, -1, 2, -1, -1).flatten(2, 3), PICTURE, (3, 3), None),
    "first_frame_twice": (lambda x: first_frame_apart(x, rest_from=0), VIDEO, (3, 3, 3), None),
    "filled_with_ones": (lambda x: F.pad(x, (0, 0, 0, 0, 2, 0), value=1), FRAME, (3, 3, 3), None),
    "last_frame_in_front": (lambda x: torch.cat([x[:, :, -1:]] * 2 + [x[:, :, :2]], 2), VIDEO, (3, 3, 3), None),
    "activation_between": (lambda x: causal(x).cos(), FRAME, (3, 3, 3), None),
}


def applied(cases, name, **how):
    front, shape, taps, _ = cases[name]
    return entries(
        rewritten(lambda x, w: conv(front(x), w), torch.randn(shape), filters(8, 8, *taps, dtype=F32), **how)
    )


@pytest.mark.many
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_found(name):
    assert applied(SPELLINGS, name) == [SPELLINGS[name][-1]]


@pytest.mark.many
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_values_and_has_its_reason(name):
    reason = NEAR_MISSES[name][-1]
    assert [reason in entry for entry in applied(NEAR_MISSES, name)] == [True] * bool(reason)


@pytest.mark.many
@pytest.mark.parametrize(
    "name", ["by_size", "replicated", "first_frame_split", "frames_in_batch", "zeros_around_edges"]
)
def test_symbolic_sizes_get_no_guard(name):
    front, shape, taps, entry = SPELLINGS[name]
    weight = torch.nn.Parameter(filters(8, 8, *taps, dtype=F32), False)
    calls = [(torch.randn(*shape[:2], *(size + more for size in shape[2:])),) for more in (1, 0)]
    backend, result = rewriting()
    check(Trap(lambda x: conv(front(x), weight), calls, compile_kwargs={"dynamic": True}, one_graph=True), backend)
    assert entries(result) == [entry]


@pytest.mark.many
def test_a_random_program_keeps_its_values(seed):
    fn, args, source = generate(seed, F32)
    print(source)
    try:
        fn(*args)
    except (RuntimeError, NotImplementedError):
        pytest.skip("PyTorch refuses it")
    assert "convolution(" in rewritten(fn, *args, dynamic=seed % 8 == 0).text


def test_a_cast_that_rounds_stays():
    def fn(x, w):
        return F.conv2d(doubled(x.bfloat16()).float(), w, padding=1)

    result = rewritten(fn, torch.randn(PICTURE), filters(8, 8, 3, 3, dtype=F32))
    assert entries(result) == [FOLDED]


@pytest.mark.parametrize("padding", ["constant", "replicate"])
def test_a_nan_stays_where_it_was(padding):
    x = randn(1, 96, 3, 4, 5)
    x[0, 5, 1, 2, 2] = torch.nan

    def fn(x, w):
        return F.conv3d(x, w), F.conv3d(causal(doubled(x), padding), w)

    assert entries(rewritten(fn, x, filters(96, 96, 3, 3, 3))) == ["padded filter", FOLDED]


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"backend": "fuse_pass"}, {"backend": "inductor"}], ids=["backend", "inductor_config"])
def test_a_weight_that_changes_is_folded_again(how, device):
    layer, x = torch.nn.Conv2d(16, 16, 3).to(F16).requires_grad_(False), randn(1, 16, 6, 6, dtype=F16)

    def fn(x):
        return layer(F.pad(doubled(x), [1] * 4, "reflect"))

    options = {"fuse_pass.force": True} if how["backend"] == "fuse_pass" else fuse_pass.inductor_config(force=True)
    compiled = torch.compile(fn, options=options, **how)
    with fuse_pass.record() as report:
        for _ in range(2):
            layer.weight.data.neg_()
            torch.testing.assert_close(compiled(x), fn(x), rtol=5e-3, atol=5e-3)
    assert report.fused["convolution"] == 1


def decoder():
    def fn(x, w, up, w3, b):
        h = F.conv2d(doubled(F.silu(F.group_norm(x, 4))), up, b, padding=1)
        h = F.conv3d(causal(F.silu(F.group_norm(h, 4)).unsqueeze(2)), w, b) + h.unsqueeze(2)
        h = F.conv3d(causal(h.repeat_interleave(2, 2), "replicate"), w3)
        return F.silu(F.group_norm(h, 4))

    sizes = (64, 64, 3, 3, 3), (64, 64, 3, 3), (8, 64, 3, 3, 3)
    return fn, (randn(1, 64, 3, 4, dtype=F16), *(filters(*size, dtype=F16) for size in sizes), randn(64, dtype=F16))


@pytest.mark.slow
def test_the_generated_code_of_a_decoder(kernels, pretending):
    check_generated(kernels, pretending, decoder, force=True)


def upsampler(x, w, **options):
    return F.conv2d(doubled(x), w, padding=1, **options)


# Each has a function, the shapes of its input and its filter, the card, and what the default policy does.
POLICY = {
    "vae": (upsampler, (1, 256, 256, 256), (256, 256, 3, 3), (9, 0), "transposed"),
    "vae_on_another_card": (upsampler, (1, 256, 256, 256), (256, 256, 3, 3), (8, 0), FOLDED),
    "few_outputs": (upsampler, (1, 256, 256, 256), (8, 256, 3, 3), (9, 0), FOLDED),
    "small_picture": (upsampler, (1, 1280, 8, 8), (1280, 1280, 3, 3), (9, 0), "so small"),
    "widening": (upsampler, (1, 128, 256, 256), (256, 128, 3, 3), (8, 0), "more memory"),
    "grouped": (lambda x, w: upsampler(x, w, groups=2), (1, 256, 256, 256), (256, 128, 3, 3), (9, 0), "its groups"),
    "strided": (lambda x, w: upsampler(x, w, stride=2), (1, 256, 256, 256), (256, 256, 3, 3), (9, 0), "a stride"),
    "thrice": (lambda x, w: F.conv2d(doubled(x, 3.0), w, padding=1), (1, 256, 256, 256), (256, 256, 3, 3), (9, 0), "not known to be fast"),
    "awkward_width": (lambda x, w: F.conv3d(F.conv3d(x, w), w[:16]), (1, 96, 6, 256, 256), (96, 96, 3, 3, 3), (9, 0), "padded filter"),
    "awkward_width_at_the_end": (F.conv3d, (1, 96, 6, 256, 256), (96, 96, 3, 3, 3), (9, 0), "peak memory"),
    "few_causal_frames": (lambda x, w: F.conv3d(causal(x), w), (1, 96, 4, 256, 256), (16, 96, 3, 3, 3), (9, 0), "more zeros"),
    "new_padded_copy": (lambda x, w: F.conv3d(x, w, stride=2, padding=1), (1, 32, 2, 64, 64), (32, 32, 3, 3, 3), (9, 0), "so small"),
    "awkward_width_elsewhere": (F.conv3d, (1, 96, 6, 256, 256), (96, 96, 3, 3, 3), (8, 0), None),
    "awkward_width_behind_a_wider_one": (lambda x, w: F.conv3d(x, w).sum(), (1, 192, 6, 256, 256), (96, 192, 3, 3, 3), (9, 0), None),
    "another_awkward_width": (lambda x, w: F.conv3d(F.conv3d(x, w).relu(), w[:16].repeat(1, 2, 1, 1, 1)[:, :80]), (1, 64, 6, 256, 256), (80, 64, 3, 3, 3), (9, 0), "padded filter"),
    "zeros_around_large_frames": (lambda x, w: F.conv3d(F.pad(x, [1] * 4), w), (1, 128, 6, 256, 256), (128, 128, 3, 3, 3), (9, 0), "slower with a padding"),
    "zeros_around_small_frames": (lambda x, w: F.conv3d(F.pad(x, [1] * 4), w), (1, 128, 6, 64, 64), (128, 128, 3, 3, 3), (9, 0), "its own padding"),
    "awkward_width_of_one_tap": (F.conv3d, (1, 96, 6, 256, 256), (96, 96, 1, 1, 1), (9, 0), None),
}  # fmt: skip


@pytest.mark.parametrize("name", POLICY)
def test_the_default_policy(name, card_of):
    fn, x, w, card, expected = POLICY[name]
    card_of(card)
    result = rewritten(
        fn, *(torch.empty(shape, dtype=F16, device="meta") for shape in (x, w)), options=Options(), fake_gpu=True
    )
    assert [expected in entry for entry in entries(result)] == [expected != "transposed"] * bool(expected)
    assert ("rev(" in result.text and "slice(" not in result.text.rpartition("convolution(")[2]) == (
        expected == "transposed"
    )


def test_only_the_third_of_the_layers_that_gain_most_get_a_summed_filter(card_of):
    def fn(x, *weights):
        for w in weights:
            x = F.conv3d(causal(x.relu(), "replicate"), w)
        return x

    card_of((9, 0))
    widths = [64, 64, 256, 256, 256, 64, 64]
    shapes = [(1, 64, 1, 256, 256), *((out, given, 3, 3, 3) for given, out in itertools.pairwise(widths))]
    for dtype, summed in ((F16, [False, False, True, True, False, False]), (F32, [True] * 6)):
        args = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
        found = entries(rewritten(fn, *args, options=Options(), fake_gpu=True))
        assert ["rounded again" not in entry for entry in found] == summed


def report_by_default(name):
    with torch.device("meta"):
        work = CONVOLUTIONS[name](True)
    return rewritten(work.fn, *work.args, options=Options(), fake_gpu=True).report


@pytest.mark.many
@pytest.mark.parametrize("name", [name for name in CONVOLUTIONS if not name.startswith(("width", "lines"))])
def test_a_workload_of_the_benchmark_is_rewritten_by_default(name, card_of):
    card_of((9, 0))
    assert report_by_default(name).fused["convolution"] == (2 if name.startswith(("alias_free", "haar")) else 1)


@pytest.mark.many
@pytest.mark.parametrize("name", [name for name in CONVOLUTIONS if name.startswith("lines")])
def test_a_1d_workload_of_the_benchmark_is_made_channels_last(name, card_of):
    card_of((9, 0))
    assert "made channels-last" in str(report_by_default(name))


def test_verify_allows_for_a_summed_filter_whose_terms_cancel():
    w = torch.randn(8, 32, 3, 3)
    args = (torch.rand(1, 32, 6, 6) + 3).bfloat16(), (w - w.mean((1, 2, 3), keepdim=True)).bfloat16()

    def fn(x, w):
        return F.conv2d(F.pad(doubled(x), [1] * 4, "replicate"), w)

    assert entries(rewritten(fn, *args, options=FORCE.updated(verify=True), tolerance=0.2)) == [FOLDED]
