"""What norms take in around convolutions, and the layouts between them."""

import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.models import randn
from fuse_pass import FusedBackend
from fuse_pass.options import Options
from tests.support import offline
from tests.support.checking import F16, Trap, check
from tests.support.convolving import behind_first_frame, doubled, filters, first_frame_apart
from tests.support.generated import check_generated, code_of
from tests.support.graphs import rewritten


def spatial_norm(enlarge=doubled, shape=(2, 16, 8, 12), small=(2, 4, 4, 6)):
    def fn(x, z, scale, shift, b):
        conv = getattr(F, f"conv{x.ndim - 2}d")
        return F.silu(F.group_norm(x, 4) * conv(enlarge(z), scale, b) + conv(enlarge(z), shift, b.flip(0)))

    weights = (filters(16, 4, *[1] * (len(shape) - 2)) for _ in range(2))
    return fn, (randn(*shape), randn(*small), *weights, randn(16))


def in_a_video():
    return spatial_norm(first_frame_apart, (1, 16, 5, 4, 8), (1, 4, 3, 2, 4))


def test_a_spatial_norm_reads_its_scale_and_shift_small_and_adds_their_biases():
    fn, args = spatial_norm()
    assert_expected_inline(
        rewritten(fn, *args).text,
        """\
t0 = restride(in0, [0, 2, 3, 1])
t1 = restride(in1, [0, 2, 3, 1])
t2 = convolution(t0, t1, None)
t3 = rev(in2, [0])
t4 = restride(in3, [0, 2, 3, 1])
t5 = convolution(t0, t4, None)
t6 = reshape(t3, [16, 1, 1])
t7 = group_norm(in4, t2, in2, t5, t6, groups=4):
    y0 = empty(bf16, [2, 16, 8, 12], [0, 1, 2, 3])
    for i0, i1, i2 in rows(2, 8, 12):
        y0[i0, j16, i1, i2] = bf16(silu(bf16(bf16(bf16(core(x0[i0, j16, i1, i2])) * bf16(x1[i0, j16, quotient(i1, 2), quotient(i2, 2)] + x2[j16, 0, 0])) + bf16(x3[i0, j16, quotient(i1, 2), quotient(i2, 2)] + x4[j16, 0, 0]))))
return t7""",
    )


@pytest.mark.slow
@pytest.mark.parametrize("build", [spatial_norm, in_a_video])
def test_the_generated_code_of_a_spatial_norm(kernels, pretending, build):
    assert "quotient(" in rewritten(build()[0], *build()[1]).text
    check_generated(kernels, pretending, build, force=True)


def test_a_spatial_norm_with_symbolic_sizes():
    fn, args = spatial_norm()
    assert "expand" not in rewritten(fn, *args, dynamic=True).calls


def test_an_operand_that_is_rounded_after_its_upsampling_is_not_read_small():
    def fn(x, z):
        return F.silu(F.group_norm(x, 4) * doubled(z).bfloat16())

    assert "_unsafe_index" in rewritten(fn, torch.randn(2, 8, 4, 6), torch.randn(2, 8, 2, 3)).calls


ACTIVATIONS = {
    "relu": lambda y, _: F.relu(y),
    "leaky_relu": lambda y, _: F.leaky_relu(y, 0.2),
    "prelu": F.prelu,
    "gelu": lambda y, _: F.gelu(y),
    "gelu_tanh": lambda y, _: F.gelu(y, approximate="tanh"),
    "quick_gelu": lambda y, _: y * torch.sigmoid(1.702 * y),
    "elu": lambda y, _: F.elu(y),
    "mish": lambda y, _: F.mish(y),
    "hardswish": lambda y, _: F.hardswish(y),
    "relu6": lambda y, _: F.relu6(y),
    "tanh": lambda y, _: y.tanh(),
}


def activated(name):
    return lambda x, slope: ACTIVATIONS[name](F.group_norm(x, 4), slope), (randn(2, 16, 4, 8) * 3, randn(16))


def test_a_group_norm_takes_in_another_activation():
    fn, args = activated("leaky_relu")
    result = rewritten(fn, *args)
    assert [site.absorbed for site in result.report.sites] == ["GroupNorm + activation"]
    assert_expected_inline(
        result.text,
        """\
t0 = group_norm(in0, groups=4):
    y0 = empty(bf16, [2, 16, 4, 8], [0, 1, 2, 3])
    for i0, i1, i2 in rows(2, 4, 8):
        t0 = bf16(core(x0[i0, j16, i1, i2]))
        y0[i0, j16, i1, i2] = bf16(where(gt(t0, 0.0), t0, t0 * 0.2))
return t0""",
    )


@pytest.mark.many
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_in_the_norms_kernel(name, kernels, pretending):
    fn, args = activated(name)
    assert rewritten(fn, *args).work == ["group_norm"]
    check_generated(kernels, pretending, activated, name, force=True)


@pytest.mark.parametrize(
    "rest", [lambda y, x: (y.relu(), y), lambda y, x: y.relu() * y.sum(), lambda y, x: torch.where(x > 0, y, y * y)]
)
def test_an_activation_whose_argument_others_need_stays(rest):
    result = rewritten(lambda x: rest(F.group_norm(x, 4), x), randn(2, 16, 4, 8))
    assert [site.absorbed for site in result.report.sites] == ["GroupNorm"]


def test_zeros_and_cached_frames_go_into_the_norm():
    def fn(x, cached):
        return torch.cat([torch.zeros_like(cached), cached, F.silu(F.group_norm(x, 4))], 2)

    assert_expected_inline(
        rewritten(fn, randn(1, 8, 2, 3, 4), randn(1, 8, 1, 3, 4)).text,
        """\
t0 = group_norm(in0, in1, pad=[1, 0, 0, 0, 0, 0], pad_modes='zzz', groups=4):
    y0 = empty(bf16, [1, 8, 4, 3, 4], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(1, 1, 3, 4):
        y0[0, j8, 1, i2, i3] = x1[0, j8, 0, i2, i3]
    for i0, i1, i2, i3 in rows(1, 2, 3, 4):
        y0[0, j8, i1 + 2, i2, i3] = bf16(silu(bf16(core(x0[0, j8, i1, i2, i3]))))
return t0""",
    )


def test_1d_convolutions_are_channels_last():
    def fn(x, w, up):
        return F.conv_transpose1d(F.conv1d(x, w, dilation=2).sin(), up, stride=2, output_padding=1).sum(2)

    args = randn(4, 8, 24, dtype=F16), filters(8, 8, 3, dtype=F16), filters(8, 16, 4, dtype=F16)
    assert_expected_inline(
        rewritten(fn, *args).text,
        """\
t0 = unsqueeze(in0, 2)
t1 = restride(t0, [0, 2, 3, 1])
t2 = unsqueeze(in1, 2)
t3 = restride(t2, [0, 2, 3, 1])
t4 = convolution(t1, t3, None)
t5 = squeeze(t4, 2)
t6 = sin(t5)
t7 = unsqueeze(t6, 2)
t8 = restride(t7, [0, 2, 3, 1])
t9 = unsqueeze(in2, 2)
t10 = restride(t9, [0, 2, 3, 1])
t11 = convolution(t8, t10, None)
t12 = squeeze(t11, 2)
t13 = sum(t12, [2])
return t13""",
    )
    assert "restride" not in rewritten(fn, *(arg.float() for arg in args)).calls


def test_the_filter_in_front_of_a_pixel_shuffle_is_reordered():
    def fn(x, w, b):
        return F.pixel_shuffle(F.conv2d(F.group_norm(x, 2), w, b), 2).sum(2)

    assert_expected_inline(
        rewritten(fn, randn(1, 8, 4, 5), filters(32, 8, 3, 3), randn(32)).text,
        """\
t0 = group_norm(in0, groups=2):
    y0 = empty(bf16, [1, 8, 4, 5], [0, 2, 3, 1])
    for i0, i1, i2 in rows(1, 4, 5):
        y0[0, j8, i1, i2] = bf16(core(x0[0, j8, i1, i2]))
t1 = permute(in1, [1, 2, 0, 3, 4, 5])
t2 = reshape(t1, [32, 8, 3, 3])
t3 = restride(t0, [0, 2, 3, 1])
t4 = restride(t2, [0, 2, 3, 1])
t5 = convolution(t3, t4, None)
t6 = reshape(t5, [1, 2, 2, 8, 2, 3])
t7 = permute(t6, [0, 3, 1, 2, 4, 5])
t8 = add(t7, in2)
t9 = permute(t8, [0, 1, 4, 2, 5, 3])
t10 = clone(t9, memory_format=torch.contiguous_format)
t11 = view(t10, [1, 8, 4, 6])
t12 = clone(t11, memory_format=torch.contiguous_format)
t13 = sum(t12, [2])
return t13""",
    )


def video(between):
    def fn(x, w):
        return F.conv3d(F.silu(F.group_norm(BETWEEN[between](F.conv3d(x, w, padding=1)), 4)), w).sum()

    with torch.device("meta"):
        return fn, (randn(1, 64, 4, 32, 32), randn(64, 64, 3, 3, 3))


def twice_joined(x):
    x = behind_first_frame(x.sin() + x.cos().exp())
    return torch.cat([x, x[:, :, :1]], 2)


BETWEEN = {"cats": twice_joined, "trilinear": lambda x: doubled(x, (2.0, 1.0, 1.0), "trilinear")}


@pytest.mark.slow
@pytest.mark.parametrize("between", BETWEEN)
def test_what_inductor_stores_between_convolutions_is_channels_last(between, pretending):
    code = pretending(code_of, video, (between,), True)
    strides = re.findall(r"empty_strided_cuda\(\(1, 64, \d+, 32, 32\), \(\d+, (\d+),", code)
    assert len(strides) > 2 and set(strides) == {"1"}


def cached_line():
    def fn(x, w):
        padded = behind_first_frame(F.silu(F.layer_norm(x, (64,)).mT))
        return F.conv1d(padded, w).sum(), padded.clone()

    return fn, (randn(32, 8, 64), filters(64, 64, 3))


@pytest.mark.slow
def test_a_convolution_does_not_read_the_transposed_copy_that_the_caller_gets(pretending):
    code = pretending(code_of, cached_line, (), True)
    written = re.search(r"fuse_pass_fill_border\w+\.run\((\w+)", code)[1]
    assert f"convolution(reinterpret_tensor({written}," in code
    assert offline.launches(code).count("extern_kernels.convolution") == 1


def test_a_norm_behind_a_fractional_upsampling_of_symbolic_sizes():
    assert rewritten(lambda x: F.group_norm(doubled(x, 1.5), 2), torch.randn(2, 4, 3, 5), dynamic=True).fused == 1


def twice(x, w):
    return F.conv1d(F.conv1d(x, w), w)


def lines():
    return randn(4, 8, 24, dtype=F16), filters(8, 8, 3, dtype=F16)


def test_1d_convolutions_share_their_input_with_each_other_and_with_the_residual():
    def fn(x, w):
        x = x.relu()
        return (F.conv1d(x, w, padding=1) + F.conv1d(x, w, padding=2, dilation=2) + x).sum()

    result = rewritten(fn, *lines())
    assert result.calls.count("restride") == 2
    assert len(re.findall(r"\bt0\b", result.text)) == 2  # The ReLU is computed, and has one reader.


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: twice(x[x[:, 0, 0] > -9], w),
        lambda x, w: twice(x[x[:, 0, 0] > -9][:, None].flatten(0, 1), w),
        lambda x, w: ((y := x + 1).view(torch.int32) >> 31, twice(y, w)),
    ],
    ids=["batch_from_data", "reshaped_batch_from_data", "seen_as_integers"],
)
def test_1d_convolutions_whose_input_cannot_change_its_layout(fn):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(Trap(fn, [lines()]), FusedBackend(force=True))


def test_a_1d_convolution_behind_a_contiguous_norm_that_is_left_stays(card_of):
    card_of((9, 0))
    with torch.device("meta"):
        args = randn(8, 512, 31999), randn(512, 512, 3)
    result = rewritten(lambda x, w: twice(F.gelu(F.group_norm(x, 512)), w), *args, options=Options(), fake_gpu=True)
    assert (result.fused, result.calls.count("squeeze")) == (0, 1)


@pytest.mark.parametrize("heads", [lambda y: y.permute(0, 1, 3, 2), lambda y: y.transpose(2, 3).flatten(0, 1)])
def test_a_split_into_heads_is_no_shuffle(heads):
    def fn(x, w, wide):
        return heads(F.conv1d(F.conv1d(x, w), wide).unflatten(1, (8, 4))).softmax(-1).sum()

    assert "permute" not in rewritten(fn, *lines(), filters(32, 8, 1, dtype=F16)).text.rpartition("convolution")[0]


def test_a_norm_of_each_frame_takes_in_the_padding_of_a_single_frame():
    def fn(x):
        y = F.group_norm(x.transpose(1, 2).flatten(0, 1), 4).unflatten(0, (2, -1)).transpose(1, 2)
        return F.pad(F.silu(y).flatten(1, 2), [1] * 4, "reflect")

    assert rewritten(fn, randn(2, 8, 1, 4, 6)).work == ["group_norm"]


def kept_frames():
    def fn(x, w):
        padded = behind_first_frame(F.silu(F.group_norm(F.conv3d(x, w), 4)))
        return F.conv3d(padded, w).sum(), padded

    return fn, (randn(1, 64, 6, 34, 34), filters(64, 64, 3, 3, 3))


@pytest.mark.slow
def test_the_copy_that_transposes_a_result_of_ours_is_tiled(pretending):
    code = pretending(code_of, kept_frames, (), True)
    written = re.search(r"fuse_pass_fill_border\w+\.run\((\w+)", code)[1]
    assert re.search(rf"triton_poi\w+\.run\({written}, \w+, 64, 6144,", code)


@pytest.mark.parametrize(("length", "taps", "converted"), [(128, 3, True), (8, 3, False), (128, 1, False)])
def test_1d_convolutions_with_large_filters_are_converted_if_cudnn_would_transpose_them(length, taps, converted):
    result = rewritten(twice, randn(1, 512, length), filters(512, 512, taps), fake_gpu=True)
    assert ("made channels-last" in str(result.report)) == converted
