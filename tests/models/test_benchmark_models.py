"""The launches of the benchmark's deployments on a pretended card, and its comparison of bits."""

import pytest
import torch

from benchmarks.deployments import DEPLOYMENTS
from fuse_pass.tools import timing
from tests.support import offline


def launches(name, backend):
    with torch.device("meta"):
        work = DEPLOYMENTS[name](True)
    return offline.launches(
        offline.generated_code(work.fn, work.args, work.kwargs, backend=backend, dynamic=work.dynamic)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qk_strided", "gate_strided", "flux_lora", "vae_lora", "qwen3_swapped_lora"])
@pytest.mark.once
def test_a_deployment_is_fused_and_has_no_more_launches_than_under_inductor(pretending, name):
    ours, stock = (pretending(launches, name, backend) for backend in ("fuse_pass", "inductor"))
    assert any(launch.startswith("fuse_pass") for launch in ours)
    assert len(ours) <= len(stock)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.complex64])
def test_the_benchmark_compares_bits(dtype):
    def same_bits(a, b):
        return timing.distance(timing.outputs(a), timing.outputs(b))["same_bits"]

    def same(a, b):
        return same_bits(*(torch.tensor([[1.0, value]] * 2).to(dtype).T for value in (a, b)))

    assert same(2.0, 2.0) and same(torch.nan, -torch.nan)
    assert not (same(0.0, -0.0) or same(2.0, 3.0) or same(torch.nan, 2.0))
    assert not same_bits(torch.zeros(2, dtype=dtype), torch.zeros(2, *[2] * dtype.is_complex, dtype=torch.float16))
