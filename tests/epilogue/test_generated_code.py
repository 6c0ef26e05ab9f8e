"""Products with a GELU in Inductor's generated CUDA code."""

import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fuse_pass
from benchmarks.models import MODELS, randn
from fuse_pass import FusedBackend
from tests.support import memory, offline
from tests.support.generated import check_generated
from tests.support.mlps import activated, block_operands, layer, new_gelu, operands, single_block

WITH_GELU = "torch.ops.aten._addmm_activation.default"


def gated_blocks(rows=24, width=64, wide=128, depth=2):
    def fn(x, w, bias, attended, down, down_bias, gate):
        for _ in range(depth):
            x = x + gate * single_block(F.layer_norm(x, (width,)) * (1 + gate), w, bias, attended, down, down_bias)
        return x

    return fn, (*block_operands(rows, width, wide), randn(width) / 4)


def mlps(rows, width, wide, depth):
    def fn(x, w, bias, down, down_bias):
        for _ in range(depth):
            x = x + F.linear(activated(x, w, bias), down, down_bias)
        return x

    return fn, (*operands(rows, width, wide), *layer(wide, width))


def test_it_gives_eagers_results(kernels, pretending):
    check_generated(kernels, pretending, gated_blocks, force=True)


def peaks(build):
    with torch.device("meta"):
        fn, args = build(2304, 3072, 12288, 8)
    codes = [offline.generated_code(fn, args, backend=FusedBackend(disable=off)) for off in ((), "epilogue")]
    assert [code.count(f"{WITH_GELU}(") for code in codes] == [8, 0]
    return list(map(memory.peak_bytes, codes))


@pytest.mark.slow
@pytest.mark.parametrize("build", [gated_blocks, mlps])
def test_the_peak_memory_does_not_grow(build, pretending):
    ours, without = pretending(peaks, build)
    assert ours <= without


def in_stock_inductor():
    def fn(x, w, bias):
        return new_gelu(F.linear(x, w, bias)), activated(x[0], w, bias)

    return offline.launches(offline.generated_code(fn, operands(), options=fuse_pass.inductor_config()))


def test_stock_decompositions_are_matched(pretending):
    assert pretending(in_stock_inductor) == [WITH_GELU] * 2


def launches_of(name):
    """Of one block of each kind, from the first attention on."""
    with torch.device("meta"):
        work = MODELS[name](True)
    for blocks in ("transformer_blocks", "single_transformer_blocks", "blocks"):
        del getattr(work.fn, blocks, [])[1:]
    calls = offline.launches(offline.generated_code(work.fn, work.args, work.kwargs, backend=FusedBackend()))
    names = [re.sub(r"^(torch\.ops\.aten|extern_kernels)\.|\.default$|(?<=^triton)_.*", "", call) for call in calls]
    return names[names.index("_scaled_dot_product_cudnn_attention") + 1 :]


@pytest.mark.slow
def test_fluxs_blocks_have_no_kernel_for_a_gelu_or_a_cat(pretending):
    calls = pretending(launches_of, "flux")
    assert calls.count("_addmm_activation") == 3
    single = calls[calls.index("_scaled_dot_product_cudnn_attention") + 1 :]
    assert sorted(single[:3]) == ["_addmm_activation", "addmm", "addmm_"]
    assert_expected_inline(" ".join(single[3:]), """fuse_pass_gated_residual addmm""")
    assert all(calls[place + 1].startswith(("addmm", "_addmm")) for place in places(calls, "_addmm_activation"))


@pytest.mark.slow
def test_wans_block_has_no_kernel_for_a_gelu(pretending):
    calls = pretending(launches_of, "wan")
    assert calls[places(calls, "_addmm_activation")[-1] - 1 :][:3] == [
        "fuse_pass_gated_residual",
        "_addmm_activation",
        "addmm",
    ]


def places(calls, name):
    return [place for place, call in enumerate(calls) if call == name]
