"""Products of a few rows through Inductor's generated CUDA code."""

import re

import pytest
import torch
from expecttest import assert_expected_inline

from benchmarks.models import decode, qwen3_config
from tests.support import offline
from tests.support.generated import check_generated
from tests.support.products import feed_forward, named


@pytest.mark.many
@pytest.mark.parametrize("name", ["ragged", "projections", "experts", "int8", "weight_is_a_view", "residual_in_place"])
def test_it_gives_eagers_results(name, kernels, pretending):
    check_generated(kernels, pretending, named, name, force=True)


def launches_of_a_step(layers):
    with torch.device("meta"):
        work = decode(qwen3_config(1024, 3072, 16, 8, layers), 1, 512)
    code = offline.generated_code(work.fn, work.args, work.kwargs, backend="fuse_pass")
    return " ".join(re.sub(r"fuse_pass_|(?<=triton_...).*", "", name) for name in offline.launches(code))


@pytest.mark.slow
def test_the_launches_of_a_decoding_step(pretending):
    assert_expected_inline(
        pretending(launches_of_a_step, 3),
        """matvec triton_poi qk_norm_rope triton_poi visible_blocks attention attention_join matvec matvec matvec matvec qk_norm_rope attention attention_join matvec matvec matvec matvec qk_norm_rope attention attention_join matvec matvec matvec rms_norm triton_for""",
    )


def loads_and_barriers():
    with torch.device("meta"):
        program = feed_forward(1, 4096, 14336)
    kernels = offline.build(offline.generated_code(*program, backend="fuse_pass")).values()
    return [re.findall(r"ld\.global\S*\.(v4)\.b32|ld\.global|(bar)\.sync", kernel.asm["ptx"]) for kernel in kernels]


def test_whole_vectors_are_in_flight_before_the_first_sum(pretending):
    orders = [
        "".join("V" if vector else "|" if barrier else "s" for vector, barrier in each)
        for each in pretending(loads_and_barriers)
    ]
    assert len(orders) == 2 and all(re.fullmatch(r"(s?V){14,}s?\|+", order) for order in orders), orders
