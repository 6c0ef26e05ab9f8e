"""The channels-last step, and upsampling."""

import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.support.calls import F16, F32, image
from tests.support.graphs import FORCE, rewritten

UNFOLDED = FORCE.updated(disable="convolution")


def site(x):
    return F.silu(F.group_norm(x, 2))


def weight(axes, dtype=F32, groups=1):
    return (torch.randn(8, 8 // groups, *[3] * axes) / 8).to(dtype)


def test_3d_convolutions_are_channels_last():
    def fn(x, w):
        return F.conv3d(site(F.conv3d(x, w, padding=1)).contiguous(), w).sum()

    assert_expected_inline(
        rewritten(fn, image(1, 8, 4, 5, 6, dtype=F32), weight(3)).text,
        """\
t0 = restride(in0, [0, 2, 3, 4, 1])
t1 = restride(in1, [0, 2, 3, 4, 1])
t2 = convolution(t0, t1, None)
t3 = group_norm(t2, groups=2):
    y0 = empty(fp32, [1, 8, 4, 5, 6], [0, 2, 3, 4, 1])
    for i0, i1, i2, i3 in rows(1, 4, 5, 6):
        y0[0, j8, i1, i2, i3] = silu(core(x0[0, j8, i1, i2, i3]))
t4 = restride(t3, [0, 2, 3, 4, 1])
t5 = convolution(t4, t1, None)
t6 = sum(t5)
return t6""",
    )


def test_2d_convolutions_with_no_site_are_left_to_inductor():
    assert (
        "restride"
        not in rewritten(lambda x, w: F.conv2d(F.conv2d(x, w), w), image(1, 8, 6, 6, dtype=F32), weight(2)).text
    )


def test_a_grouped_3d_convolution_keeps_eagers_layout():
    def fn(x, w, grouped):
        return F.conv3d(site(F.conv3d(x, w, padding=1)), grouped, groups=2)

    text = rewritten(fn, image(1, 8, 4, 5, 6, dtype=F32), weight(3), weight(3, groups=2)).text
    assert_expected_inline(
        text,
        """\
t0 = restride(in0, [0, 2, 3, 4, 1])
t1 = restride(in1, [0, 2, 3, 4, 1])
t2 = convolution(t0, t1, None)
t3 = group_norm(t2, groups=2):
    y0 = empty(fp32, [1, 8, 4, 5, 6], [0, 2, 3, 4, 1])
    for i0, i1, i2, i3 in rows(1, 4, 5, 6):
        y0[0, j8, i1, i2, i3] = silu(core(x0[0, j8, i1, i2, i3]))
t4 = restride(t3, [0, 1, 2, 3, 4])
t5 = convolution(t4, in2, None)
return t5""",
    )


@torch.library.custom_op("fuse_pass_tests::first_in_memory", mutates_args=())
def first_in_memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((7,), (1,)).clone()


first_in_memory.register_fake(lambda x: x.new_empty(7))

OBSERVERS = {
    "returned": lambda y: y,
    "views_of_one_tensor": lambda y: (y, y[:, 2:], y.flatten(1), *y.chunk(2, 2)),
    "view_then_product": lambda y: y.view(2, -1) @ y.view(2, -1).T,
    "as_strided": lambda y: y.as_strided((4, 4), (7, 1), 3) * 2,
    "as_complex": lambda y: torch.view_as_real(torch.view_as_complex(y.unflatten(-1, (-1, 2))) * 1j),
    "as_integers": lambda y: y.view(torch.int16)[..., 1::2] >> 15,
    "custom_op": lambda y: first_in_memory(y + 1),
    "branches": lambda y: torch.cond(
        y.sum() > 0, lambda t: t.view(2, -1).sum(1), lambda t: t.view(2, -1)[:, 5] * 3, (y,)
    ),
    "attention": lambda y: F.scaled_dot_product_attention(y, y, y),
    "pooled": lambda y: F.max_pool2d(y, 2, return_indices=True)[0],
}


@pytest.mark.many
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", OBSERVERS)
@pytest.mark.once
def test_whatever_can_see_strides_sees_eagers(name, dynamic):
    def fn(x, w):
        return OBSERVERS[name](F.conv2d(site(F.conv2d(x, w, padding=1)), w, padding=1))

    assert "restride" in rewritten(fn, image(2, 8, 4, 6, dtype=F32), weight(2), dynamic=dynamic).text


def test_upsampling_takes_the_sum_and_the_padding():
    def fn(x, w):
        h = x + F.conv2d(site(x), w, padding=1)
        return F.conv2d(F.pad(F.interpolate(h, scale_factor=2.0), (1, 1, 1, 1), "replicate"), w)

    assert_expected_inline(
        rewritten(fn, image(1, 8, 4, 6, dtype=F16), weight(2, F16), options=UNFOLDED).text,
        """\
t0 = group_norm(in0, groups=2):
    y0 = empty(fp16, [1, 8, 4, 6], [0, 2, 3, 1])
    for i0, i1, i2 in rows(1, 4, 6):
        y0[0, j8, i1, i2] = fp16(silu(fp16(core(x0[0, j8, i1, i2]))))
t1 = restride(t0, [0, 2, 3, 1])
t2 = restride(in1, [0, 2, 3, 1])
t3 = convolution(t1, t2, None)
t4 = upsample(in0, t3, pad=[1, 1, 1, 1], pad_modes='ee'):
    y0 = empty(fp16, [1, 8, 10, 14], [0, 2, 3, 1])
    for i0, i1, i2 in rows(1, 4, 6):
        t0 = fp16(x0[0, j8, i1, i2] + x1[0, j8, i1, i2])
        y0[0, j8, 2 * i1 + 1, 2 * i2 + 1] = t0
        y0[0, j8, 2 * i1 + 1, 2 * i2 + 2] = t0
        y0[0, j8, 2 * i1 + 2, 2 * i2 + 1] = t0
        y0[0, j8, 2 * i1 + 2, 2 * i2 + 2] = t0
t5 = restride(t4, [0, 2, 3, 1])
t6 = convolution(t5, t2, None)
t7 = restride(t6, [0, 1, 2, 3])
return t7""",
    )


@pytest.mark.many
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("resample", "repeats"),
    [
        (lambda x: F.interpolate(x, scale_factor=2.0, mode="nearest-exact"), [2, 2]),
        (lambda x: F.interpolate(x, scale_factor=(1.0, 4.0)), [1, 4]),
        (lambda x: F.interpolate(x, size=(3 * x.shape[2], 2 * x.shape[3])), [3, 2]),
        (lambda x: F.interpolate(F.interpolate(x, scale_factor=2.0).relu(), scale_factor=4.0), [4, 4]),
        (lambda x: F.interpolate(x, scale_factor=1.5), None),
        (lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), None),
    ],
)
def test_only_whole_repeats_are_ours(resample, repeats, dynamic):
    text = rewritten(
        lambda x, w: F.conv2d(resample(site(x)), w),
        image(1, 8, 4, 6, dtype=F32),
        weight(2),
        dynamic=dynamic,
        options=UNFOLDED,
    ).text
    assert ("upsample(" in text) == bool(repeats)
    assert not repeats or text.rpartition("upsample(")[2].count("  y0[") == math.prod(repeats)


def test_twice_the_size_is_not_always_a_repeat():
    def fn(x, w):
        return F.conv2d(F.interpolate(site(x), scale_factor=2.1), w)

    assert "upsample(" not in rewritten(fn, image(1, 8, 4, 6, dtype=F32), weight(2), fake_gpu=True).text


@pytest.mark.parametrize("other", [lambda u: u, lambda u: u[:, :, -2:].clone(), lambda u: u.sum(1)])
def test_a_padded_upsampling_with_a_second_reader(other):
    def fn(x, w):
        enlarged = F.interpolate(F.conv3d(x, w, padding=1), scale_factor=(1.0, 2.0, 2.0))
        return F.conv3d(F.pad(enlarged, (1, 1, 1, 1, 2, 0)), w).flatten(), other(enlarged)

    assert "upsample(" in rewritten(fn, image(1, 8, 3, 4, 5, dtype=F32), weight(3), options=UNFOLDED).text
