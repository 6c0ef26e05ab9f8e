"""The policy on the sweep's cases: a kernel that would run at under half of memory speed is left."""

import pytest
import torch

from benchmarks.sweep import CASES
from fuse_pass.options import Options
from tests.support.graphs import rewritten


def reason(name, full=True):
    with torch.device("meta"):
        work = CASES[name](full)
    sites = rewritten(work.fn, *work.args, options=Options(), fake_gpu=True).report.sites
    assert sites
    return sites[0].reason if sites[0].outcome == "left" else None


@pytest.mark.many
@pytest.mark.parametrize(
    ("slow", "cause", "fast"),
    [
        ("l2_128x256x256_first-first_zeros", "its padding lies along memory", "l2_128x256x256_last-last_zeros"),
        ("ln_160x1501_first-first", "not known to be whole vectors", "ln_160x1501_last-last"),
        ("gn32_128x133x147_first-last", "not known to be whole vectors", "l2_128x133x147_first-last"),
        ("gn32_128x128x128_first-first_dynamic", "not known to be whole", "gn32_128x128x128_last-last_dynamic"),
        ("gn32_320x8x8_last-last", "its groups are no power of two wide", "gn32_256x7x7_last-last"),
        ("gn32_256x8x8_last-last_dynamic", "cannot be held in registers", "gn32_320x8x8_first-first"),
        ("plain_rms_1677721_20", "its rows are so narrow", "plain_rms_699050_48"),
        ("rotation_pairs_1048576_1_1_16_16_True", "its rows are so narrow", "rotation_pairs_13107_40_40_32_32_True"),
        ("gn32_128x8x64x64_frames-frames", "neither its channels nor its last axis", "ln_128x8x64x64_frames-frames"),
        ("gn32_128x8x64x64_first-last-first", "have different layouts", "ln_128x8x64x64_first-last-first"),
        ("gn1_3x256x256_last-last", "its channels lie along memory", "gn1_3x256x256_first-first"),
        ("rotation_halves_37449_7_7_64_6_True", "it turns a few channels", "rotation_halves_16384_2_2_512_64_True"),
    ],
)
def test_a_slow_case_is_left_and_its_neighbour_is_fused(slow, cause, fast, card_of):
    card_of((9, 0))
    assert cause in reason(slow)
    assert reason(fast) is None


def test_a_small_tensor_is_fused_all_the_same(card_of):
    card_of((9, 0))
    assert reason("gn32_320x8x8_last-last", full=False) is None
