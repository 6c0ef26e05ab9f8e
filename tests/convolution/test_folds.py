"""Each form of a convolution against the plain one, in fp64, over random geometries."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fuse_kernels.ops.pad_border import MODES
from fuse_pass.rewrite.convolution.folds import folded, padded_evenly, with_own_padding
from fuse_pass.rewrite.convolution.form import Form
from fuse_patterns.convolution.found import Axis


def random_axis(pick):
    while True:
        factor, mode, taps = pick([1, 1, 2, 2, 3, 4]), pick("zzer"), pick([1, 2, 3, 3, 3, 4, 5])
        stride, dilation = (pick([1] * (2 if factor == 1 else 12) + [2, 3]) for _ in range(2))
        pad = pick([(taps // 2,) * 2, (taps // 2,) * 2, (taps - 1, 0), (pick(range(5)), pick(range(5)))])
        own = pick(range(min(pad) + 1)) * (mode == "z")
        axis = Axis(pick([1, 1, 2, 3, 6]), taps, stride, dilation, own, pad, mode, factor, pick([0, 0, factor - 1]))
        if axis.outputs > 0 and (mode != "r" or max(pad) < axis.size * factor - axis.skipped):
            return axis


def plainly(x, weight, bias, axes, groups, frames):
    if frames:
        x = x.unflatten(0, (-1, frames.size)).repeat_interleave(frames.factor, 1)[:, frames.skipped :].flatten(0, 1)
    for dim, axis in enumerate(axes, 2):
        widths = [width * (other == dim) for other in range(x.ndim - 1, 1, -1) for width in axis.pad]
        x = x.repeat_interleave(axis.factor, dim).movedim(dim, 0)[axis.skipped :].movedim(0, dim)
        x = F.pad(x, widths, MODES[axis.mode])
    strides, dilations, none = [axis.stride for axis in axes], [axis.dilation for axis in axes], [0] * len(axes)
    return torch.convolution(x, weight, bias, strides, none, dilations, False, none, groups)


def forms(axes, groups, frames):
    folds = list(map(folded, axes))
    for way in () if any(isinstance(fold, str) for fold in folds) else (folds, list(map(padded_evenly, folds))):
        form = Form(tuple(with_own_padding(way)), groups, frames)
        if form.can_be_transposed:
            yield replace(form, transposed=True)
        if all(fold.is_even for fold in way):
            yield form
            if groups == form.phases == 1 and not (form.repeats or frames):
                yield replace(form, idle_channels=3)


def kinds(form):
    yield from (
        name for name in ("transposed", "interleaves", "repeats", "is_flat", "is_cut_out") if getattr(form, name)
    )
    yield from (f"shorter {fold.mode}" for fold in form.folds if len(fold.kept) < fold.axis.taps)
    yield from ("first frame apart" for fold in form.folds if fold.axis.skipped and fold.phases > 1)


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_every_form_gives_the_plain_result_and_spreads_no_nan(dimensions):
    pick, seen = random.Random(dimensions).choice, Counter()
    for _ in range(700):
        axes, groups = [random_axis(pick) for _ in range(dimensions)], pick([1, 1, 2])
        frames = pick([None, None, None, Axis(2, factor=2, skipped=pick([0, 1]))])
        x = torch.randn(2 * pick([1, 2]), 2 * groups, *(axis.size for axis in axes), dtype=torch.float64)
        weight = torch.randn(3 * groups, 2, *(axis.taps for axis in axes), dtype=torch.float64)
        bias = pick([None, torch.randn(3 * groups, dtype=torch.float64)])
        x.view(-1)[pick(range(x.numel()))] = torch.nan
        for form in forms(axes, groups, frames):
            want = plainly(x, weight, bias, axes, groups, frames)
            torch.testing.assert_close(
                form(x, weight, bias), want, equal_nan=True, msg=lambda text, f=form: f"{f}\n{text}"
            )
            seen.update(kinds(form))
    assert len(seen) == 7 + (dimensions == 3), seen
