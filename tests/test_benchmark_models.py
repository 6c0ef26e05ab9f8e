"""The benchmark's models on a pretended card: their sites, and the launches of each deployment."""

from unittest import mock

import pytest
import torch
from expecttest import assert_expected_inline

from benchmarks.deployments import DEPLOYMENTS
from benchmarks.models import MODELS
from fuse_pass.options import FAMILIES, Options
from fuse_pass.tools import timing
from tests.support import offline
from tests.support.graphs import rewriting

ON_THE_CPU = {"gpt_oss"}  # it makes a real tensor as it is traced


def on_fake_gpu(work):
    cells = getattr(work.fn, "__closure__", None) or ()
    work, held = offline.on_fake_gpu((work, [cell.cell_contents for cell in cells]))
    for cell, contents in zip(cells, held, strict=True):
        cell.cell_contents = contents
    return work


def sites(name):
    """Fused and found, by family."""
    work = MODELS[name](False) if name in ON_THE_CPU else on_fake_gpu(MODELS[name](False))
    backend, result = rewriting(Options(force=name in ON_THE_CPU), run=False)
    with mock.patch.object(torch.cuda, "is_available", lambda: True):
        cast = torch.autocast("cuda", work.autocast or torch.float16, enabled=bool(work.autocast))
    torch.compiler.reset()
    with torch.no_grad(), cast:
        torch.compile(work.fn, backend=backend, fullgraph=True)(*work.args, **work.kwargs)
    found, fused = result.report.found, result.report.fused
    return f"{name}: " + ", ".join(f"{each} {fused[each]}/{found[each]}" for each in FAMILIES if found[each])


@pytest.mark.slow
def test_the_sites_are_the_same_under_every_release(pretending):
    assert_expected_inline(
        "\n".join(pretending(sites, name) for name in MODELS if name != "wan_vae_decode"),  # its graphs break
        """\
flux: qk_norm_rope 8/8, gated_residual 8/8
flux_block: qk_norm_rope 4/4, gated_residual 6/6
qwen_image: qk_norm_rope 4/4, gated_residual 4/4, rms_norm 1/1
wan: qk_norm_rope 4/4, gated_residual 3/4
sdxl_vae: norm_act 14/14
sdxl_vae_dynamic: norm_act 14/14
sd15_unet: norm_act 21/21, gated_residual 8/8
sdxl_unet: norm_act 30/30, gated_residual 14/14
wan_vae: norm_act 21/21, rms_norm 0/1
wan_vae_stream: norm_act 21/21, rms_norm 0/1
hunyuan_vae: norm_act 13/22
h3_vae: qk_norm_rope 2/2, gated_residual 2/2, rms_norm 1/2
movq: norm_act 16/16
vidtok: norm_act 35/37
qwen3_prefill: qk_norm_rope 4/4, rms_norm 5/5
qwen3_decode: qk_norm_rope 4/4, rms_norm 5/5
qwen3_5_decode: qk_norm_rope 2/2, gated_residual 0/3, rms_norm 9/18
gpt_oss: qk_norm_rope 4/4, rms_norm 5/5, swiglu 2/2
deepseek_v32: qk_norm_rope 6/6, indexer_k 2/2, rms_norm 9/9""",
    )


def launches(name, backend):
    with torch.device("meta"):
        work = DEPLOYMENTS[name](True)
    return offline.launches(
        offline.generated_code(work.fn, work.args, work.kwargs, backend=backend, dynamic=work.dynamic)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qk_strided", "gate_strided", "flux_lora", "vae_lora", "qwen3_swapped_lora"])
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
