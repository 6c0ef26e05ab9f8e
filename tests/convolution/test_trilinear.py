"""A trilinear upsampling on the way to a convolution is stored once."""

import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.models import randn
from fuse_pass import FusedBackend
from tests.support.checking import Trap, check
from tests.support.convolving import behind_first_frame, filters
from tests.support.generated import code_of
from tests.support.graphs import FORCE, rewritten

NOTE = "trilinear upsamplings stored whole: 1"


def enlarged(x, factors=(2.0, 1.0, 1.0), mode="trilinear", **options):
    return F.interpolate(x.float(), scale_factor=factors, mode=mode, **options).to(x.dtype)


def blended(enlarge=enlarged, shape=(1, 8, 3, 4, 6)):
    def fn(x, w):
        y = enlarge(F.conv3d(x, w, padding=1))
        return y + F.conv3d(behind_first_frame(y), w, padding=(0, 1, 1))

    return fn, (randn(*shape), filters(shape[1], shape[1], 3, 3, 3))


def test_its_graph():
    fn, args = blended()
    assert_expected_inline(
        " ".join(rewritten(fn, *args).work[-14:]),
        """sub clamp_min clamp_max sub mul add convert_element_type restride repeat cat restride convolution add restride""",
    )


SPELLINGS = {
    "frames": enlarged,
    "every_axis": lambda x: enlarged(x, 2.0),
    "corners": lambda x: enlarged(x, 1.5, align_corners=True),
    "in_16_bits": lambda x: F.interpolate(x, scale_factor=2.0, mode="trilinear"),
}


@pytest.mark.many
@pytest.mark.parametrize(("name", "dynamic"), [*((name, False) for name in SPELLINGS), ("frames", True)])
def test_it_keeps_the_values_and_the_strides(name, dynamic):
    fn, args = blended(SPELLINGS[name])
    assert NOTE in str(rewritten(fn, *args, dynamic=dynamic, options=FORCE.updated(verify=not dynamic)).report)


NEAR_MISSES = {
    "nearest": lambda x: enlarged(x, mode="nearest"),
    "bilinear": lambda x: enlarged(x[0], 2.0, "bilinear")[None],
    "in_fp32": lambda x: (enlarged(x.float()) + 1).to(x.dtype),
    "another_blend": lambda x: x + (x.flip(2) - x) * x.sigmoid(),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays(name):
    fn, args = blended(NEAR_MISSES[name])
    assert NOTE not in str(rewritten(fn, *args).report)


def test_one_that_leads_to_no_convolution_stays():
    result = rewritten(lambda x, w: enlarged(F.conv3d(F.conv3d(x, w), w)), randn(1, 8, 6, 6, 6), filters(8, 8, 3, 3, 3))
    assert "made channels-last" in str(result.report) and NOTE not in str(result.report)


@pytest.mark.slow
def test_a_returned_one_is_compiled_to_eagers_values_and_strides(device):
    def fn(x, w):
        y = enlarged(F.conv3d(x, w, padding=1))
        return y, F.conv3d(y, w)

    check(Trap(fn, [blended()[1]], tolerance=0.05), FusedBackend(force=True))


def at_a_real_size():
    with torch.device("meta"):
        return blended(shape=(1, 256, 4, 64, 64))


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_no_term_is_stored_in_fp32(fused, pretending):
    code = pretending(code_of, at_a_real_size, (), False, {} if fused else {"options": {"fuse_pass.disable": "layout"}})
    assert bool(re.search(r"empty_strided_cuda\(\(1, 256, \d+, 64, 64\), .*float32", code)) != fused
