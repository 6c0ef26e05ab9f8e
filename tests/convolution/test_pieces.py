"""A convolution that a model computes a few frames at a time."""

import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from fuse_pass.options import Options
from tests.support.convolving import filters
from tests.support.generated import check_generated
from tests.support.graphs import FORCE, rewritten

JOINED = "its pieces joined"
NO_LAYOUT = FORCE.updated(disable="layout")


def tensors(frames=5):
    return torch.randn(2, 4, frames, 3, 4), filters(6, 4, 3, 1, 1, dtype=torch.float32), torch.randn(6)


def is_joined(result):
    return any(JOINED in site.reason for site in result.report.sites if site.outcome == "fused")


def frame_by_frame(x, w, b):
    return torch.cat([F.conv3d(x[:, :, i : i + 3], w, b) for i in range(x.shape[2] - 2)], 2)


def head_and_rest(x, w, b, cached=None):
    front = x[:, :, :1].expand(-1, -1, 2, -1, -1) if cached is None else cached
    y = x.new_empty(x.shape[0], w.shape[0], *x.shape[2:])
    y[:, :, :2] = F.conv3d(torch.cat([front, x[:, :, :2]], 2), w, b)
    y[:, :, 2:] = F.conv3d(x, w, b)
    return y, x[:, :, -2:].clone()


def test_windows_of_one_tensor():
    assert_expected_inline(
        rewritten(frame_by_frame, *tensors(), options=NO_LAYOUT).text,
        """\
t0 = convolution(in0, in1, in2)
t1 = restride(t0, [0, 1, 2, 3, 4])
return t1""",
    )


def test_a_head_behind_cached_frames():
    assert_expected_inline(
        rewritten(head_and_rest, *tensors(), tensors(2)[0], options=NO_LAYOUT).text,
        """\
t0 = cat([in0, in1], 2)
t1 = convolution(t0, in2, in3)
t2 = restride(t1, [0, 1, 2, 3, 4])
t3 = slice(in1, 2, -2, 9223372036854775807)
t4 = clone(t3)
return t2, t4""",
    )


def behind_a_norm():
    return lambda x, w, b: head_and_rest(F.silu(F.group_norm(x, 2)), w, b), tensors()


def test_the_norm_in_front_writes_the_repeated_frames():
    fn, args = behind_a_norm()
    assert_expected_inline(
        rewritten(fn, *args, options=NO_LAYOUT).text,
        """\
t0 = group_norm(in0, pad=[2, 0, 0, 0, 0, 0], pad_modes='ezz', groups=2):
    y0 = empty(fp32, [2, 4, 7, 3, 4], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(2, 5, 3, 4):
        y0[i0, j4, i1 + 2, i2, i3] = silu(core(x0[i0, j4, i1, i2, i3]))
t1 = convolution(t0, in1, in2)
t2 = restride(t1, [0, 1, 2, 3, 4])
t3 = slice(t0, 2, 2, 7)
t4 = slice(t3, 2, -2, 9223372036854775807)
t5 = clone(t4)
return t2, t5""",
    )


@pytest.mark.slow
def test_its_generated_code_gives_eagers_values(kernels, pretending):
    check_generated(kernels, pretending, behind_a_norm, force=True)


def test_stores_into_an_argument_reach_the_caller():
    def fn(x, w, b, y):
        y[:, :, :1], y[:, :, 1:] = F.conv3d(x[:, :, :3], w, b), F.conv3d(x[:, :, 1:], w, b)

    assert is_joined(rewritten(fn, *tensors(), torch.zeros(2, 6, 3, 3, 4), options=FORCE.updated(verify=True)))


def random_windows(seed):
    """Return a function, and whether its windows follow on from each other."""
    pick = random.Random(seed).choice
    stride, dilation, slip = pick([1, 1, 2, 3]), pick([1, 1, 2]), pick([0, 0, 0, 1, -1])
    windows, start = [], pick([1, 2])
    for results in (pick([1, 2]) for _ in range(pick([2, 3]))):
        windows.append((start, start + (results - 1) * stride + 2 * dilation + 1 + pick(range(stride))))
        start += results * stride + slip

    def fn(x, w, b):
        options = {"stride": (stride, 1, 2), "dilation": (dilation, 1, 1), "padding": (0, 1, 0)}
        return torch.cat([F.conv3d(x[:, :, first:end], w, b, **options) for first, end in windows], -3)

    return fn, not slip


@pytest.mark.many
@pytest.mark.parametrize("number", range(12))
def test_only_adjacent_windows_are_joined(number):
    fn, adjacent = random_windows(number)
    assert is_joined(rewritten(fn, *tensors(28))) == adjacent


def two(x, w, b, second=None, **options):
    return [F.conv3d(x[:, :, :3], w, b, **options), F.conv3d(x[:, :, 1:4], *second or (w, b), **options)]


def partly_filled(x, w, b):
    y = x.new_ones(2, 6, 3, 3, 4)
    y[:, :, 1:2], y[:, :, 2:] = two(x, w, b)
    return y


def broadcast(x, w, b):
    y = x.new_empty(2, 6, 3, 3, 4)
    y[:, :, :1], y[:, :, 1:] = two(x, w, b)
    return y


def with_gaps(x, w, b):
    y = torch.empty_strided((2, 6, 2, 3, 4), (400, 64, 32, 8, 1))
    y[:, :, :1], y[:, :, 1:] = two(x, w, b)
    return y


def of_its_own_result(x, w, b):
    y = F.conv3d(x, w := w[:4, :, :1])
    return torch.cat([y, F.conv3d(y, w)], 2)


NEAR_MISSES = {
    "one_piece_twice": lambda x, w, b: torch.cat([F.conv3d(x, w[:, :, :1])] * 2, 2),
    "of_its_own_result": of_its_own_result,
    "with_gaps": with_gaps,
    "another_filter": lambda x, w, b: torch.cat(two(x, w, b, (-w, b)), 2),
    "another_bias": lambda x, w, b: torch.cat(two(x, w, b, (w, None)), 2),
    "zeros_around_each": lambda x, w, b: torch.cat(two(x, w, b, padding=(1, 0, 0)), 2),
    "out_of_order": lambda x, w, b: torch.cat(two(x, w, b)[::-1], 2),
    "along_the_channels": lambda x, w, b: torch.cat(two(x, w, b), 1),
    "a_piece_that_is_read": lambda x, w, b: (torch.cat(pieces := two(x, w, b), 2), pieces[0] + 1),
    "other_frames": lambda x, w, b: torch.cat([two(x, w, b)[0], two(-x, w, b)[1]], 2),
    "partly_filled": partly_filled,
    "broadcast": broadcast,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays(name):
    assert not is_joined(rewritten(NEAR_MISSES[name], *tensors()))


@pytest.mark.parametrize(("side", "joined"), [(256, True), (1024, False)])
def test_pieces_that_may_save_memory_are_left(side, joined, card_of):
    card_of((9, 0))
    with torch.device("meta"):
        args = torch.empty(1, 128, 5, side, side), torch.empty(128, 128, 3, 1, 1), None
    result = rewritten(frame_by_frame, *args, options=Options(), fake_gpu=True)
    assert (is_joined(result), "to save memory" in str(result.report)) == (joined, not joined)
