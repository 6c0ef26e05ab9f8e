"""What a site absorbs in front and behind, and when it must not."""

import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from fuse_pass.options import Options
from tests.support.calls import F32, image
from tests.support.checking import Trap, check
from tests.support.graphs import rewriting, rewritten

NO_LAYOUT = Options(force=True, disable=frozenset({"layout"}))


def site(x):
    return F.silu(F.group_norm(x, 2))


def plane():
    return image(2, 8, 5, 6, dtype=F32)


def clip(frames=3):
    return image(1, 8, frames, 4, 5, dtype=F32)


def convolution(axes=2):
    return torch.randn(8, 8, *[1] * axes) / 3, torch.randn(8)


def graph(fn, *args, **more):
    return rewritten(fn, *args, options=NO_LAYOUT, **more).text


def test_bias_and_time_embedding():
    def fn(x, w, b, embedding):
        return site(F.conv2d(x, w, b) + embedding)

    assert_expected_inline(
        graph(fn, plane(), *convolution(), torch.randn(2, 8, 1, 1)),
        """\
t0 = convolution(in0, in1, None)
t1 = group_norm(t0, in2, in3, groups=2):
    y0 = empty(fp32, [2, 8, 5, 6], [0, 1, 2, 3])
    for i0, i1, i2 in rows(2, 5, 6):
        y0[i0, j8, i1, i2] = silu(core(x0[i0, j8, i1, i2] + x1[j8, 0, 0] + x2[i0, j8, 0, 0]))
return t1""",
    )


def test_a_residual_sum_that_is_read_first_becomes_a_second_result():
    def fn(x, w, b):
        total = (F.conv2d(x, w, b) + F.conv2d(x, w, b, groups=1, dilation=2)) / 1.0
        shortcut = F.conv2d(total, w)
        return site(total), shortcut

    assert_expected_inline(
        graph(fn, plane(), *convolution()),
        """\
t0 = convolution(in0, in1, None)
t1 = convolution(in0, in1, None)
t2 = group_norm(t0, in2, t1, in2, groups=2):
    y0 = empty(fp32, [2, 8, 5, 6], [0, 1, 2, 3])
    y1 = empty(fp32, [2, 8, 5, 6], [0, 2, 3, 1])
    for i0, i1, i2 in rows(2, 5, 6):
        t0 = x0[i0, j8, i1, i2] + x1[j8, 0, 0] + (x2[i0, j8, i1, i2] + x3[j8, 0, 0])
        y0[i0, j8, i1, i2] = silu(core(t0))
        y1[i0, j8, i1, i2] = t0
t3 = convolution(t2.1, in1, None)
t4 = restride(t3, [0, 1, 2, 3])
return t2, t4""",
    )


def test_a_bias_is_added_twice_rather_than_stored():
    def fn(x, w, b):
        h = F.conv2d(x, w, b)
        return site(h + F.conv2d(site(h), w))

    assert_expected_inline(
        graph(fn, plane(), *convolution()),
        """\
t0 = convolution(in0, in1, None)
t1 = group_norm(t0, in2, groups=2):
    y0 = empty(fp32, [2, 8, 5, 6], [0, 2, 3, 1])
    for i0, i1, i2 in rows(2, 5, 6):
        y0[i0, j8, i1, i2] = silu(core(x0[i0, j8, i1, i2] + x1[j8, 0, 0]))
t2 = convolution(t1, in1, None)
t3 = group_norm(t0, in2, t2, groups=2):
    y0 = empty(fp32, [2, 8, 5, 6], [0, 1, 2, 3])
    for i0, i1, i2 in rows(2, 5, 6):
        y0[i0, j8, i1, i2] = silu(core(x0[i0, j8, i1, i2] + x1[j8, 0, 0] + x2[i0, j8, i1, i2]))
return t3""",
    )


def test_a_sum_that_the_scale_is_computed_from_stays_outside():
    def fn(x, r):
        total = x + r
        return F.silu(F.group_norm(total, 2) * total.amax((2, 3), keepdim=True))

    assert_expected_inline(
        graph(fn, plane(), plane()),
        """\
t0 = add(in0, in1)
t1 = amax(t0, [2, 3], True)
t2 = group_norm(t0, t1, groups=2):
    y0 = empty(fp32, [2, 8, 5, 6], [0, 1, 2, 3])
    for i0, i1, i2 in rows(2, 5, 6):
        y0[i0, j8, i1, i2] = silu(core(x0[i0, j8, i1, i2]) * x1[i0, j8, 0, 0])
return t2""",
    )


def test_the_bias_is_found_through_folded_frames():
    def fn(x, w, b):
        return site(F.conv2d(x, w, b).view(1, 2, 8, 5, 6).permute(0, 2, 1, 3, 4)).sum(1)

    assert_expected_inline(
        graph(fn, plane(), *convolution()),
        """\
t0 = convolution(in0, in1, None)
t1 = reshape(t0, [1, 2, 8, 5, 6])
t2 = permute(t1, [0, 2, 1, 3, 4])
t3 = group_norm(t2, in2, groups=2):
    y0 = empty(fp32, [1, 8, 2, 5, 6], [0, 2, 3, 4, 1])
    for i0, i1, i2, i3 in rows(1, 2, 5, 6):
        y0[0, j8, i1, i2, i3] = silu(core(x0[0, j8, i1, i2, i3] + x1[0, j8, 0, 0, 0]))
t4 = sum(t3, [1])
return t4""",
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("mode", "letters"), [("constant", "zzz"), ("replicate", "eee"), ("reflect", "rrr")])
def test_padding(mode, letters, dynamic):
    text = graph(lambda x: F.pad(site(x), (1, 2, 3, 1, 2, 0), mode), clip(), dynamic=dynamic)
    assert f"pad=[2, 0, 3, 1, 1, 2], pad_modes='{letters}'" in text
    assert len(re.findall(r"^t\d", text, re.M)) == 1


def test_copies_of_the_edge_frames_are_padding():
    def fn(x):
        y = site(x)
        y = torch.cat([y[:, :, :1].repeat(1, 1, 2, 1, 1), y, y[:, :, -1:]], 2)
        return F.pad(y, (1, 1, 1, 1))

    assert_expected_inline(
        graph(fn, clip()),
        """\
t0 = group_norm(in0, pad=[2, 1, 1, 1, 1, 1], pad_modes='ezz', groups=2):
    y0 = empty(fp32, [1, 8, 6, 6, 7], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(1, 3, 4, 5):
        y0[0, j8, i1 + 2, i2 + 1, i3 + 1] = silu(core(x0[0, j8, i1, i2, i3]))
return t0""",
    )


def stream(x, cache):
    y = site(x)
    new = y[:, :, -2:].clone()
    if new.shape[2] < 2:
        new = torch.cat([cache[:, :, -1:], new], 2)
    return F.pad(torch.cat([cache, y], 2), (1, 1, 1, 1, 2 - cache.shape[2], 0)), new


def test_cached_frames_in_and_out():
    assert_expected_inline(
        graph(stream, clip(), clip(2)),
        """\
t0 = group_norm(in0, in1, pad=[0, 0, 1, 1, 1, 1], pad_modes='zzz', groups=2):
    y0 = empty(fp32, [1, 8, 5, 6, 7], [0, 1, 2, 3, 4])
    y1 = empty(fp32, [1, 8, 2, 4, 5], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(1, 2, 4, 5):
        y0[0, j8, i1, i2 + 1, i3 + 1] = x1[0, j8, i1, i2, i3]
    for i0, i1, i2, i3 in rows(1, 3, 4, 5):
        t0 = silu(core(x0[0, j8, i1, i2, i3]))
        y0[0, j8, i1 + 2, i2 + 1, i3 + 1] = t0
        y1[0, j8, within(i1 + -1, 2), i2, i3] = t0
return t0, t0.1""",
    )
    assert_expected_inline(
        graph(stream, clip(2), clip(1)),
        """\
t0 = group_norm(in0, in1, pad=[1, 0, 1, 1, 1, 1], pad_modes='zzz', groups=2):
    y0 = empty(fp32, [1, 8, 4, 6, 7], [0, 1, 2, 3, 4])
    y1 = empty(fp32, [1, 8, 2, 4, 5], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(1, 1, 4, 5):
        y0[0, j8, 1, i2 + 1, i3 + 1] = x1[0, j8, 0, i2, i3]
    for i0, i1, i2, i3 in rows(1, 2, 4, 5):
        t0 = silu(core(x0[0, j8, i1, i2, i3]))
        y0[0, j8, i1 + 2, i2 + 1, i3 + 1] = t0
        y1[0, j8, i1, i2, i3] = t0
return t0, t0.1""",
    )
    assert_expected_inline(
        graph(stream, clip(1), clip(2)),
        """\
t0 = slice(in0, 2, -1, 9223372036854775807)
t1 = group_norm(in1, in0, pad=[0, 0, 1, 1, 1, 1], pad_modes='zzz', groups=2):
    y0 = empty(fp32, [1, 8, 3, 6, 7], [0, 1, 2, 3, 4])
    y1 = empty(fp32, [1, 8, 1, 4, 5], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(1, 2, 4, 5):
        y0[0, j8, i1, i2 + 1, i3 + 1] = x1[0, j8, i1, i2, i3]
    for i0, i1, i2, i3 in rows(1, 1, 4, 5):
        t0 = silu(core(x0[0, j8, 0, i2, i3]))
        y0[0, j8, 2, i2 + 1, i3 + 1] = t0
        y1[0, j8, 0, i2, i3] = t0
t2 = cat([t0, t1.1], 2)
return t1, t2""",
    )
    assert "within(" in graph(stream, clip(7), clip(2), dynamic=True)


@pytest.mark.parametrize(("dynamic", "offset"), [(False, "1"), (True, "n7")])
def test_a_pad_that_can_only_crop_the_cache_becomes_an_offset_into_it(dynamic, offset):
    result = rewritten(stream, clip(7), clip(3), dynamic=dynamic)
    assert result.calls == ["group_norm"]
    assert f", i1 + {offset}, i2, i3]" in result.text


@pytest.mark.parametrize("verify", [False, True])
def test_one_graph_serves_every_length_of_the_cache(verify):
    calls = [(clip(7), clip(frames)) for frames in (3, 2, 6)]
    backend, result = rewriting(Options(force=True, verify=verify))
    check(Trap(stream, calls, compile_kwargs={"dynamic": True}, one_graph=True), backend)
    assert "pad=" in result.text


FRAME_PADS = {
    "crops_or_pads": (lambda frames: (3 - frames, 0), "constant"),
    "leaves_a_varying_length": (lambda frames: (-1, 0), "constant"),
    "leaves_none_of_the_cache": (lambda frames: (-frames, 0), "constant"),
    "crops_the_result_too": (lambda frames: (-frames - 1, 0), "constant"),
    "crops_behind": (lambda frames: (0, 2 - frames), "constant"),
    "reflects": (lambda frames: (2 - frames, 1), "reflect"),
}


@pytest.mark.parametrize("name", FRAME_PADS)
def test_other_pads_of_a_varying_cache_stay(name):
    widths, mode = FRAME_PADS[name]

    def fn(x, cache):
        return F.pad(torch.cat([cache, site(x)], 2), (1, 1, 1, 1, *widths(cache.shape[2])), mode)

    result = rewritten(fn, clip(7), clip(3), dynamic=True)
    assert (result.fused, "pad=" in result.text) == (1, False)


UNABSORBED = {
    "another_value": lambda y: F.pad(y, (1, 1), value=2.0),
    "circular": lambda y: F.pad(y, (1, 1, 1, 1, 0, 0), "circular"),
    "cropping": lambda y: F.pad(y, (1, -1)),
    "channels": lambda y: F.pad(y, (0, 0, 0, 0, 0, 0, 1, 1)),
    "other_axes": lambda y: F.pad(y.transpose(2, 3), (1, 0)),
    "history_behind": lambda y: torch.cat([y, torch.ones_like(y)], 2),
    "history_from_the_result": lambda y: torch.cat([y.flip(2), y], 2),
    "last_frame_in_front": lambda y: torch.cat([y[:, :, -1:], y], 2),
    "whole_clip_twice": lambda y: torch.cat([y, y], 2),
    "joined_along_width": lambda y: torch.cat([torch.ones_like(y), y], 4),
}


@pytest.mark.parametrize("name", UNABSORBED)
def test_other_placements_stay(name):
    result = rewritten(lambda x: UNABSORBED[name](site(x)), clip())
    assert (result.fused, "pad=" in result.text, result.text.count(" in rows(")) == (1, False, 1)


def changed_afterwards(x, r):
    y = site(x + r)
    x.mul_(2)
    return y, x + r


VISIBLE = {
    "padded_twice": lambda x, r: F.pad(F.pad(site(x), (1, 1, 0, 0, 0, 0), "reflect"), (2, 0)),
    "padded_and_returned": lambda x, r: (F.pad(y := site(x), (1, 1)), y),
    "padded_and_a_view_returned": lambda x, r: (F.pad(y := site(x), (1, 1)), y[:, :, -1:]),
    "two_copies": lambda x, r: ((y := site(x)).clone(), y.clone(), y, y[0]),
    "two_copies_of_the_tail": lambda x, r: (F.pad(y := site(x), (1, 1)), y[:, :, -1:].clone(), y[:, :, -1:].clone()),
    "sum_and_its_copy": lambda x, r: (site(total := x + r), total, total.clone()),
    "sum_in_place": lambda x, r: site(x.add_(r)),
    "sum_of_two_sites": lambda x, r: (site(total := x + r), F.silu(F.normalize(total, dim=1))),
    "sum_added_behind": lambda x, r: F.silu(F.group_norm(total := x + r, 2) + total),
    "reciprocal_before": lambda x, r: site(x + (r * r + 1).reciprocal()),
    "quotient_before": lambda x, r: site(2 / (x * x + 1)),
    "sum_with_itself": lambda x, r: site(x + x),
    "sum_subtracted_from": lambda x, r: site(2 - torch.add(x, r, alpha=3) / 4),
    "sum_of_broadcasts": lambda x, r: site(x[:, :, :1] + r[..., :1]),
    "site_after_site": lambda x, r: site(F.group_norm(x, 2) + site(r)),
    "input_changed_afterwards": changed_afterwards,
    "statistics_returned": lambda x, r: (F.silu(x * (s := x.pow(2).mean(1, True).rsqrt())), s),
    "empty": lambda x, r: site(x[:0] + r[:0]),
}


@pytest.mark.parametrize("name", VISIBLE)
def test_values_strides_and_aliasing_are_eagers(name):
    result = rewritten(VISIBLE[name], clip(), clip())
    assert result.fused == result.report.found["norm_act"] > 0
