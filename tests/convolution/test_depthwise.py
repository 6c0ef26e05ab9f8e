"""Short depthwise filters along one axis."""

import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.convolutions import alias_free, haar, plain_depthwise, smoothly_enlarged, smoothly_reduced
from benchmarks.models import randn
from fuse_pass.options import Options
from tests.support import offline
from tests.support.convolving import filters
from tests.support.generated import check_generated, code_of
from tests.support.graphs import FORCE, rewritten


def test_an_upsampler_takes_in_its_padding_its_gain_and_its_crop():
    assert_expected_inline(
        rewritten(lambda x, w: smoothly_enlarged(x, w) + 1, randn(2, 3, 9), randn(1, 1, 4)).text,
        """\
t0 = expand(in0, [3, -1, -1])
t1 = depthwise(in1, t0):
    y0 = empty(bf16, [2, 3, 18], [0, 1, 2])
    for i0, i1 in rows(2, 9):
        t0 = x0[i0, j3, clamped(i1, 9)]
        y0[i0, j3, 2 * i1] = bf16(fma(x0[i0, j3, clamped(i1 + -1, 9)], x1[j3, 0, 3], fma(t0, x1[j3, 0, 1], 0.0))) * 2.0
        y0[i0, j3, 2 * i1 + 1] = bf16(fma(t0, x1[j3, 0, 2], fma(x0[i0, j3, clamped(i1 + 1, 9)], x1[j3, 0, 0], 0.0))) * 2.0
t2 = add(t1, 1)
return t2""",
    )


def test_a_downsampler_takes_in_its_padding():
    assert_expected_inline(
        rewritten(smoothly_reduced, randn(2, 3, 9), randn(3, 1, 3)).text,
        """\
t0 = expand(in0, [3, -1, -1])
t1 = depthwise(in1, t0):
    y0 = empty(bf16, [2, 3, 5], [0, 1, 2])
    for i0, i1 in rows(2, 5):
        y0[i0, j3, i1] = fma(x0[i0, j3, clamped(2 * i1 + 1, 9)], x1[j3, 0, 2], fma(x0[i0, j3, clamped(2 * i1, 9)], x1[j3, 0, 1], fma(x0[i0, j3, clamped(2 * i1 + -1, 9)], x1[j3, 0, 0], 0.0)))
return t1""",
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_alias_free_activation_keeps_its_values(dtype, dynamic):
    lowpass = torch.nn.Parameter(filters(1, 1, 12, dtype=dtype))
    result = rewritten(
        alias_free, randn(2, 8, 21).to(dtype), lowpass, dynamic=dynamic, options=FORCE.updated(verify=not dynamic)
    )
    assert [call for call in result.work if call != "verify"] == ["depthwise", "relu", "depthwise"]


def random_filter(seed):
    pick = random.Random(seed).choice
    axes, transposed, taps, channels = pick([1, 1, 3]), pick([False, True]), pick([2, 2, 3, 4, 7]), pick([1, 3, 8])
    axis = pick(range(axes))

    def along(number, others):
        return [number if each == axis else others for each in range(axes)]

    options = {"stride": along(pick([1, 2, 2, 3]), 1), "dilation": along(pick([1, 1, 1, 2]), 1), "groups": channels}
    options["padding"] = along(pick([0, 0, taps - 1] if transposed else [0] * 5 + [1]), 0)
    widths, mode = [pick(range(3)) for _ in range(2 * axes)], pick(["replicate"] * 3 + ["constant", "reflect"])
    start, cut, gain = pick([0, taps - 1, taps, 2 * taps]), pick([0, taps - 1, taps, 2 * taps]), pick([1, 2, 0.3])

    def fn(x, w, b):
        y = getattr(F, f"conv{'_transpose' * transposed}{axes}d")(F.pad(x, widths, mode), w, b, **options)
        return ((gain * y).narrow(2 + axis, start, y.shape[2 + axis] - start - cut) if transposed else y) + 1

    x = torch.randn(pick([1, 2]), channels, *along(pick([40, 41]), 3))
    return fn, (x, torch.randn(channels, 1, *along(taps, 1)), pick([None, torch.randn(channels)]))


def test_random_filters_keep_their_values():
    results = [rewritten(fn, *args) for fn, args in map(random_filter, range(30))]
    assert 10 <= sum("depthwise" in result.calls for result in results) < 30


NEAR_MISSES = {
    "its_own_zeros": lambda x, w: F.conv1d(x, w, padding=1, groups=8),
    "ends_that_meet_zeros": lambda x, w: F.conv_transpose1d(x, w, stride=2, groups=8),
    "one_end_that_does": lambda x, w: F.conv_transpose1d(x, w, stride=2, groups=8)[..., 2:] + 1,
    "a_phase_with_no_tap": lambda x, w: F.conv_transpose1d(x, w, stride=5, groups=8)[..., :-4] + 1,
    "a_crop_whose_strides_are_seen": lambda x, w: smoothly_enlarged(x, w),
    "two_outputs_a_channel": lambda x, w: F.conv1d(x[:, :4], w, groups=4),
    "two_inputs_a_group": lambda x, w: F.conv1d(x, w.view(8, 2, 2), groups=4),
    "many_taps": lambda x, w: F.conv1d(x, w.repeat(1, 1, 5), groups=8),
    "two_axes": lambda x, w: F.conv3d(x.view(1, 8, 2, 3, 4), w.view(8, 1, 1, 2, 2), groups=8),
    "in_2_d": lambda x, w: F.conv2d(x[:, :, None], w[:, :, None], groups=8),
    "in_fp64": lambda x, w: plain_depthwise(x.double(), w.double()),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays(name):
    assert "depthwise" not in rewritten(NEAR_MISSES[name], randn(1, 8, 24), filters(8, 1, 4)).calls


def test_a_step_of_decoding_is_left(card_of):
    card_of((9, 0))
    result = rewritten(plain_depthwise, randn(2, 512, 5), filters(512, 1, 4), options=Options(), fake_gpu=True)
    assert [site.reason for site in result.report.sites] == [
        "its samples are so short that our kernel would be mostly idle"
    ]


def between_convolutions(width=16, length=150, filters_of_each=False):
    def fn(x, w, lowpass):
        return F.conv1d(alias_free(F.conv1d(x, w, padding=1), lowpass), w, padding=1)

    return fn, (randn(2, width, length), filters(width, width, 3), filters(width if filters_of_each else 1, 1, 12))


def alone(fn, shape, taps):
    return fn, (torch.randn(shape), torch.randn(shape[1], 1, taps))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        (between_convolutions, 24),
        (between_convolutions, 16, 150, True),
        (alone, alias_free, (2, 3, 1100), 12),
        (alone, haar, (2, 3, 2, 5, 14), 2),
    ],
    ids=["channels_last", "own_filters", "contiguous", "wavelets"],
)
@pytest.mark.once
def test_its_generated_code_gives_eagers_values(case, kernels, pretending):
    check_generated(kernels, pretending, *case, force=True)


def at_a_real_size():
    with torch.device("meta"):
        return between_convolutions(96, 65536)


def built():
    return len(offline.build(code := code_of(at_a_real_size))), code


@pytest.mark.slow
def test_nothing_is_padded_or_transposed_between_two_convolutions(pretending):
    count, code = pretending(built)
    launches = offline.launches(code)
    first, last = (index for index, name in enumerate(launches) if name == "extern_kernels.convolution")
    assert count and [name for name in launches[first + 1 : last] if "relu" not in name] == ["fuse_pass_pointwise"] * 2
    assert "(2, 96, 131072), (12582912, 131072, 1)" not in code and "(2, 96, 131072), (12582912, 1, 96)" in code
