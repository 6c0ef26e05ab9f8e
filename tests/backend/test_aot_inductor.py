"""Packages of AOTInductor, with our kernels in them."""

import subprocess
import sys
import zipfile

import pytest
import torch

import fuse_pass
from benchmarks.models import MODELS, randn
from fuse_pass import inductor_config
from fuse_pass.tools.timing import distance, outputs
from tests.support.graphs import rewritten

LOAD = """
import sys, torch, torch._inductor.codecache
sys.modules.update(fuse_pass=None, fuse_kernels=None, fuse_patterns=None)
package, calls = torch._inductor.aoti_load_package(sys.argv[1] + "/model.pt2"), torch.load(sys.argv[1] + "/calls")
torch.save([package(*args, **kwargs) for args, kwargs in calls], sys.argv[1] + "/results")
"""


class Calling(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args, **kwargs):
        return outputs(self.fn(*args, **kwargs))


def packaged(program, folder, **options):
    with torch.no_grad(), fuse_pass.record() as report:
        path = str(folder / "model.pt2")
        torch._inductor.aoti_compile_and_package(
            program, package_path=path, inductor_configs=inductor_config(**options)
        )
    return report


def norm():
    return torch.export.export(
        torch.nn.Sequential(torch.nn.GroupNorm(4, 16), torch.nn.SiLU()), (torch.randn(2, 16, 5),)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sdxl_vae", "flux_block", "qwen3_prefill_padded"])
def test_a_package_runs_our_kernels_in_a_process_without_fuse_pass(name, tmp_path):
    with torch.device("cuda"):
        work = MODELS[name](False)
    calls, sizes = [(work.args, work.kwargs)], None
    if name == "sdxl_vae":
        calls.append(((work.args[0].repeat(1, 1, 2, 3),), {}))
        sizes = [{2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}]
    with torch.no_grad():
        module = work.fn if isinstance(work.fn, torch.nn.Module) else Calling(work.fn)
        program = torch.export.export(module, work.args, work.kwargs, dynamic_shapes=sizes)
        want = [module(*args, **kwargs) for args, kwargs in calls]
    assert packaged(program, tmp_path, force=True).fused
    with zipfile.ZipFile(tmp_path / "model.pt2") as package:
        assert any(b"fuse_pass_" in package.read(each) for each in package.namelist() if each.endswith(".cubin"))
    torch.save(calls, tmp_path / "calls")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], check=True)
    assert distance(outputs(torch.load(tmp_path / "results")), outputs(want))["error"] < 0.03


@pytest.mark.slow
@pytest.mark.once
def test_with_no_kernel_for_the_device_even_a_forced_site_is_left(tmp_path):
    program, x = norm(), torch.randn(2, 16, 5)
    (site,) = packaged(program, tmp_path, force=True).sites
    assert (site.outcome, site.reason) == ("left", "no supported GPU: the tensors are on cpu")
    torch.save([((x,), {})], tmp_path / "calls")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], check=True)
    torch.testing.assert_close(torch.load(tmp_path / "results")[0], program.module()(x))


def test_verify_is_refused(tmp_path):
    with pytest.raises(Exception, match="verify runs in Python"):
        packaged(norm(), tmp_path, verify=True, force=True)


@pytest.mark.parametrize("batch", [1, 2])
def test_in_cpp_a_wide_head_takes_no_batched_product_in_fp32(batch, card_of):
    card_of((9, 0))

    def fn(q):
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, False)[0]

    with torch._inductor.config.patch(cpp_wrapper=True):
        result = rewritten(fn, randn(batch, 1, 4096, 512), fake_gpu=True)
    assert ("C++ wrapper" in result.report.sites[0].reason, "= mm(" in result.text) == (batch > 1, batch == 1)
