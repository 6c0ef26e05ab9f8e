"""Numbers that reach a site from the host or from the data, and sizes at the edge."""

import re

import pytest
import torch
import torch.nn.functional as F

import fuse_pass
from benchmarks.models import randn
from benchmarks.subgraphs import half_split, rms
from tests.support import offline
from tests.support.checking import Trap, check
from tests.support.graphs import rewritten


def branch(r, x, mix, scale):
    r = r + scale * (x @ mix)
    return r, rms(r).to(r.dtype) @ mix


def image(x, w, _, scale):
    return F.silu(F.group_norm(x.view(2, 32, -1), 4) * scale + w[0, 0])


def branch_arguments():
    return randn(64, 256), randn(64, 256), randn(256, 256) / 16


def scaled_code(fn, as_tensor):
    args = offline.on_fake_gpu(branch_arguments())
    for arg in args:
        torch._dynamo.mark_static(arg)
    torch.compiler.reset()
    compiled = torch.compile(fn, backend="fuse_pass", mode="reduce-overhead", dynamic=True)
    with torch.no_grad(), pytest.raises(offline.Generated) as stopped:
        compiled(*args, torch.tensor(0.5) if as_tensor else 0.5)
    return stopped.value.args[0]


@pytest.mark.parametrize(("fn", "as_tensor"), [(branch, False), (branch, True), (image, True)])
@pytest.mark.many
def test_a_cuda_graph_captures_no_number_of_the_hosts(fn, as_tensor, pretending):
    (captured,) = re.findall(r"(?s)def partition_\d.*?\n    return", pretending(scaled_code, fn, as_tensor))
    assert "fuse_pass" in captured
    assert not re.search(r"\.item\(|cpu|cpp_", captured)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [float, torch.tensor, lambda scale: torch.tensor([0, scale])[1]])
@pytest.mark.parametrize("fn", [branch, image])
def test_a_number_that_changes_under_cuda_graphs(fn, kind):
    calls = [(*(arg.cuda() for arg in branch_arguments()), kind(scale)) for scale in (0.5, 3.0, 1.5, -2.0, 7.0, 0.25)]
    with fuse_pass.record() as report:
        check(Trap(fn, calls, compile_kwargs={"mode": "reduce-overhead"}, tolerance=0.1), "fuse_pass")
    assert report.fused


def table_launches():
    args = offline.on_fake_gpu(branch_arguments())
    torch.compiler.reset()
    with torch.no_grad(), pytest.raises(offline.Generated) as stopped:
        torch.compile(lambda *args: branch(*args[:3], args[3][3]), backend="fuse_pass")(*args, torch.rand(10))
    return offline.launches(stopped.value.args[0])


def test_an_element_of_a_table_on_the_cpu(pretending):
    assert "fuse_pass_gated_residual" in pretending(table_launches)


@pytest.mark.gpu
def test_an_element_of_a_table_on_the_cpu_has_its_value():
    calls = [(*(arg.cuda() for arg in branch_arguments()), torch.randn(10)) for _ in range(2)]
    check(Trap(lambda *args: branch(*args[:3], args[3][3]), calls, tolerance=0.1), "fuse_pass")


def narrowed():
    def fn(k, cos, sin, place, keys):
        at = place.item()
        torch._check(at >= 0)
        torch._check(at + 4 <= 64)
        keys.narrow(1, at, 4).copy_(half_split(rms(k), cos.narrow(0, at, 4), sin.narrow(0, at, 4)))

    tables = torch.randn(64, 1, 32), torch.randn(64, 1, 32)
    return fn, (torch.randn(2, 4, 8, 32), *tables, torch.tensor(9), torch.randn(2, 64, 8, 32))


def test_a_place_that_comes_from_item(device):
    fn, args = narrowed()
    with fuse_pass.record() as report:
        check(Trap(fn, [args]), fuse_pass.FusedBackend(force=True))
    assert report.fused == {"qk_norm_rope": 1}


def test_rows_of_no_width():
    (site,) = rewritten(lambda x, w: w * rms(x), torch.randn(70, 0), torch.randn(0)).report.sites
    assert (site.outcome, site.reason) == ("left", "the tensor is empty")


def test_a_mean_in_fp64_is_summed_in_fp64():
    def norm(x, w):
        return x * (x.square().mean(-1, keepdim=True, dtype=torch.float64) + 1e-6).rsqrt() * w

    rewritten(norm, torch.randn(4, 128).clamp(-2, 2) * 8e18, torch.randn(128))


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("correction", [8, 20])
def test_a_correction_that_leaves_no_degree_of_freedom(correction, axis):
    def norm(x):
        variance = x.var(axis, keepdim=True, correction=correction)
        return F.silu((x - x.mean(axis, keepdim=True)) * (variance + 1e-6).rsqrt())

    assert rewritten(norm, torch.randn(2, 8, 3, 8)).report.fused


def chain_of_norms(x, w, branches):
    for each in branches:
        x = F.layer_norm(x + each, (256,), w)
    return x


def test_a_chain_of_norms_is_not_walked_as_a_tree():
    """As a tree, it has more than 2**30 paths."""
    report = fuse_pass.explain(chain_of_norms, torch.randn(8, 256), torch.randn(256), list(torch.randn(30, 8, 256)))
    assert report.found.total() == 30
