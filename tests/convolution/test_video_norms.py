"""What stands between a video's convolutions and its GroupNorms: frames in the batch, repeated frames, blends."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.support.convolving import causal, filters, frames_in_batch
from tests.support.generated import check_generated
from tests.support.graphs import FORCE, rewritten

NO_LAYOUT = FORCE.updated(disable="layout")


def tensors(batch=2, frames=3):
    return torch.randn(batch, 8, frames, 4, 5), filters(8, 8, 1, 1, 1, dtype=torch.float32), torch.randn(8)


def norm(x, b):
    return F.group_norm(x, 2, b, b)


def each_frame(x, b, apply=norm):
    return apply(frames_in_batch(x), b).unflatten(0, (x.shape[0], -1)).transpose(1, 2)


def in_chunks(count):
    return lambda x, b: torch.cat([norm(chunk, b) for chunk in x.split(count)])


def padded_frames(x, w, b, apply=norm):
    return causal(F.silu(each_frame(F.conv3d(x, w, b), b, apply)), "replicate")


def test_a_norm_of_each_frame_pads_the_video():
    assert_expected_inline(
        rewritten(padded_frames, *tensors(), options=NO_LAYOUT).text,
        """\
t0 = convolution(in0, in1, None)
t1 = group_norm(t0, in2, in2, in2, pad=[2, 0, 1, 1, 1, 1], pad_modes='eee', groups=2):
    y0 = empty(fp32, [2, 8, 5, 6, 7], [0, 1, 2, 3, 4])
    for i0, i2, i3 in rows(6, 4, 5):
        y0[quotient(i0, 3), j8, remainder(i0, 3) + 2, i2 + 1, i3 + 1] = silu(core(x0[quotient(i0, 3), j8, remainder(i0, 3), i2, i3] + x1[j8, 0, 0, 0]) * x2[j8, 0, 0, 0] + x3[j8, 0, 0, 0])
return t1""",
    )


def streamed(x, w, b):
    y = F.silu(each_frame(F.conv3d(x, w, b), b))
    return F.pad(torch.cat([x[:, :, :1], y], 2), (1, 1, 1, 1)), y[:, :, -1:].clone()


PER_FRAME = {
    "plain": padded_frames,
    "with_an_axis_of_one": lambda *args: padded_frames(
        *args, lambda x, b: norm(x[:, :, None], b)[:, :, 0:1].squeeze(2)
    ),
    "in_one_chunk": lambda *args: padded_frames(*args, in_chunks(8)),
    "in_chunks": lambda *args: padded_frames(*args, in_chunks(2)),
    "modulated": lambda x, w, b: padded_frames(x, w, b, lambda y, b: norm(y, b) * frames_in_batch(x)[:, :, :1, :1]),
    "streamed": streamed,
}


@pytest.mark.many
@pytest.mark.parametrize("sizes", [(2, 3), (1, 3), (3, 1)])
@pytest.mark.parametrize("name", PER_FRAME)
def test_each_spelling_is_one_op(name, sizes):
    result = rewritten(PER_FRAME[name], *tensors(*sizes), options=FORCE.updated(verify=True))
    assert result.calls.count("group_norm") == 1 and not {"cat", "constant_pad_nd", "replication_pad3d"} & {
        *result.calls
    }


def test_the_batch_and_the_frames_may_be_symbolic():
    assert "pad_modes='eee'" in rewritten(padded_frames, *tensors(), dynamic=True).text


NOT_FRAMES = {
    "frames_outermost": lambda x, b: norm(x.movedim(2, 0).flatten(0, 1), b).unflatten(0, (3, 3)).movedim(0, 2),
    "rows": lambda x, b: norm(x.movedim(3, 1).flatten(0, 1), b).unflatten(0, (3, 4)).movedim(1, 3),
    "sides_swapped": lambda x, b: each_frame(x, b).transpose(3, 4),
    "only_a_reshape": lambda x, b: norm(x.reshape(9, 8, 4, 5), b).view(x.shape),
}


@pytest.mark.parametrize("name", NOT_FRAMES)
def test_another_batch_leaves_the_padding(name):
    x, _, b = tensors(3, 3)
    assert "constant_pad_nd" in rewritten(lambda x, b: causal(F.silu(NOT_FRAMES[name](x, b))), x, b).calls


def ends_repeated(x):
    x = torch.cat([x[:, :, :1], x], 2)
    return torch.cat([x, x[:, :, -1:]], 2)


def behind(pad):
    return lambda x, w, b: F.silu(norm(pad(F.conv3d(x, w, b)), b))


def test_repeated_frames_are_read_and_not_stored():
    assert_expected_inline(
        rewritten(behind(ends_repeated), *tensors(), options=NO_LAYOUT).text,
        """\
t0 = convolution(in0, in1, None)
t1 = group_norm(t0, in2, in2, in2, groups=2):
    y0 = empty(fp32, [2, 8, 5, 4, 5], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(2, 5, 4, 5):
        y0[i0, j8, i1, i2, i3] = silu(core(x0[i0, j8, clamped(i1 + -1, 3), i2, i3] + x1[j8, 0, 0, 0]) * x2[j8, 0, 0, 0] + x3[j8, 0, 0, 0])
return t1""",
    )


PADS = {
    "by_a_pad": (lambda x: F.pad(x, (0, 0, 0, 0, 2, 1), "replicate"), True),
    "of_a_sum": (lambda x: ends_repeated(x + x.sin()), True),
    "zeros": (lambda x: F.pad(x, (0, 0, 0, 0, 1, 1)), False),
    "a_reflection": (lambda x: F.pad(x, (0, 0, 0, 0, 1, 1), "reflect"), False),
    "rows_too": (lambda x: causal(x, "replicate"), False),
    "the_last_frame_first": (lambda x: torch.cat([x[:, :, -1:], x], 2), False),
}


@pytest.mark.many
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PADS)
def test_only_repeats_of_the_end_frames_are_taken_in(name, dynamic):
    pad, taken = PADS[name]
    assert ("clamped(" in rewritten(behind(pad), *tensors(), dynamic=dynamic).text) == taken


def test_a_convolution_that_others_read_keeps_its_bias():
    def fn(x, w, b):
        y = F.conv3d(x, w, b)
        return F.silu(norm(ends_repeated(y), b)), y

    assert "clamped(" in rewritten(fn, *tensors()).text


def blended(x, w, b, alpha):
    return F.silu(norm(alpha * x + (1 - alpha) * F.conv3d(x, w, b), b))


def test_a_learnt_blend_joins_the_sum():
    assert_expected_inline(
        rewritten(blended, *tensors(), torch.rand(1), options=NO_LAYOUT).text,
        """\
t0 = sub(1, in0)
t1 = convolution(in1, in2, None)
t2 = group_norm(in1, in0, t0, t1, in3, in3, in3, groups=2):
    y0 = empty(fp32, [2, 8, 3, 4, 5], [0, 1, 2, 3, 4])
    for i0, i1, i2, i3 in rows(2, 3, 4, 5):
        y0[i0, j8, i1, i2, i3] = silu(core(x1[0] * x0[i0, j8, i1, i2, i3] + x2[0] * (x3[i0, j8, i1, i2, i3] + x4[j8, 0, 0, 0])) * x5[j8, 0, 0, 0] + x6[j8, 0, 0, 0])
return t2""",
    )


def test_a_blend_by_a_mask_does_not():
    assert "mul" in rewritten(blended, *tensors(), torch.rand(4, 5)).calls


def block(batch):
    def fn(x, w, b):
        return F.conv3d(padded_frames(behind(ends_repeated)(x, w, b), w, b), w)

    return fn, tuple(tensor.bfloat16() for tensor in tensors(batch))


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.once
def test_generated_code_gives_eagers_values(batch, kernels, pretending):
    check_generated(kernels, pretending, block, batch, force=True)
