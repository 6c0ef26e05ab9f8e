"""Attention through Inductor's generated CUDA code."""

import pytest
import torch
from expecttest import assert_expected_inline

from benchmarks.models import randn
from tests.support import offline
from tests.support.attending import REPEATS, sdpa, written_out
from tests.support.attention import filled, padded, qkv
from tests.support.generated import check_generated, code_of


def decoding_step():
    """The new key and value go into the cache that attention then reads."""

    def step(q, keys, values, new, slot, mask):
        for cache in (keys, values):
            cache.index_copy_(2, slot, new)
        return sdpa(q, *(REPEATS["expand"](cache, 2) for cache in (keys, values)), mask)

    return step, (*qkv(2, 4, 2, 1, 200), 3 * randn(2, 2, 1, 64), torch.tensor([70]), filled(200, 71, 150))


def sinks_and_cap():
    def attend(q, k, v, mask, sinks, cap):
        k, v = (REPEATS["expand"](x, 2) for x in (k, v))
        return written_out(q, k, v, mask, cap=cap.float(), sinks=sinks).transpose(1, 2).flatten(2)

    return attend, (*qkv(2, 2, 1, 150, 150), padded(2, 150, 150), randn(2), torch.tensor(4.0))


@pytest.mark.parametrize("build", [decoding_step, sinks_and_cap])
def test_it_gives_eagers_results(build, kernels, pretending):
    check_generated(kernels, pretending, build)


def test_no_cache_repeat_bias_or_score_is_written(pretending):
    lines = [" ".join(offline.launches(pretending(code_of, build))) for build in (decoding_step, sinks_and_cap)]
    assert_expected_inline(
        "\n".join(lines),
        """\
fuse_pass_visible_blocks triton_poi_fused_index_copy fuse_pass_attention fuse_pass_attention_join
triton_poi_fused_scalar_tensor_where fuse_pass_visible_blocks fuse_pass_attention""",
    )


def symbolic_code(build):
    fn, args = build()
    for x in (x for x in args if x.ndim == 4):
        torch._dynamo.maybe_mark_dynamic(x, [dim for dim, size in enumerate(x.shape) if size > 100])
    return list(offline.build(offline.generated_code(fn, args, backend="fuse_pass")))


@pytest.mark.slow
@pytest.mark.parametrize("build", [decoding_step, sinks_and_cap])
def test_it_builds_with_symbolic_lengths(build, pretending):
    assert any(name.startswith("fuse_pass_attention") for name in pretending(symbolic_code, build))
