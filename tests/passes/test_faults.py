"""A fault of ours, planted at each stage, leaves the work to Inductor and says so."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch._inductor.utils import fresh_cache

import fuse_pass
from benchmarks.subgraphs import half_split, rms
from fuse_pass import FusedBackend, faults
from fuse_pass.cost import rows
from fuse_pass.faults import FusePassWarning
from fuse_pass.fusions import qk_norm_rope
from fuse_pass.lowering import lower
from fuse_pass.rewrite import builder


def model(x, w, cos, sin):
    for _ in range(2):
        x = half_split(rms(x), cos, sin) @ w
    return rms(x) * w[0]


def arguments():
    return torch.randn(5, 3, 16), torch.randn(16, 16), torch.randn(5, 1, 16), torch.randn(5, 1, 16)


def fail(*_, **__):
    raise KeyError("planted")


def half_an_edit(self, old, new):
    old.replace_all_uses_with(old.all_input_nodes[0])
    fail()


STAGES = {
    "matcher": (qk_norm_rope, "_widest", fail),
    "policy": (rows, "_saving", fail),
    "rewrite": (builder.GraphBuilder, "replace", half_an_edit),
    "lowering": (lower.hardware, "unsupported", lambda device: None),  # a CPU then has no multiprocessors to count
}


@pytest.fixture(params=STAGES)
def stage(request, monkeypatch):
    monkeypatch.setattr(*STAGES[request.param])
    if request.param == "lowering":
        monkeypatch.setattr(lower.hardware, "multiprocessors", fail)
    with fresh_cache():
        yield request.param


@pytest.mark.many
def test_a_fault_gives_eagers_values_one_warning_and_a_line_in_the_report(stage):
    args = arguments()
    with pytest.warns(FusePassWarning, match="KeyError: 'planted'") as caught, fuse_pass.record() as report:
        torch.testing.assert_close(torch.compile(model, backend=FusedBackend(force=True))(*args), model(*args))
    assert [warning.category for warning in caught].count(FusePassWarning) == 1
    assert "left to Inductor after a fault in fuse_pass at test_faults.py" in str(report)
    assert report.fused == ({"rms_norm": 3} if stage == "matcher" else {})


def test_under_verify_it_raises(stage):
    with pytest.raises(Exception, match="planted"):
        torch.compile(model, backend=FusedBackend(force=True, verify=True))(*arguments())


def test_in_the_tests_it_raises(monkeypatch):
    monkeypatch.setattr(*STAGES["matcher"])
    with pytest.raises(Exception, match="planted"):
        fuse_pass.explain(model, *arguments())


def test_an_error_that_inductor_has_too_is_not_called_ours():
    with pytest.raises(Exception, match="planted") as raised:
        torch.compile(model, backend=FusedBackend(force=True), options={"joint_custom_post_pass": fail})(*arguments())
    assert "fuse_pass" not in str(raised.value.inner_exception)


@pytest.mark.parametrize(("version", "count"), [("2.11.0+cu130", 0), ("2.16.1", 0), ("2.17.0a0", 1), ("3.0.0", 1)])
def test_an_untested_torch_gives_one_warning(version, count, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    faults.warn_if_untested.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        faults.warn_if_untested()
        faults.warn_if_untested()
    assert [f"not {version}" in str(warning.message) for warning in caught] == [True] * count


MISSING = """
import torch, torch._inductor.compile_fx, torch._inductor.custom_graph_pass as hooks
kept = hooks.CustomGraphPass
del hooks.CustomGraphPass
import fuse_pass
hooks.CustomGraphPass = kept
fn = lambda x: torch.nn.functional.rms_norm(x, (4,))
print(torch.compile(fn, backend=fuse_pass.FusedBackend(force=True))(torch.full((4,), 3.0)))
"""


@pytest.mark.slow
def test_a_missing_private_api_gives_stock_inductor_and_a_message():
    done = subprocess.run([sys.executable, "-c", MISSING], capture_output=True, text=True, check=False)
    assert done.stdout.startswith("tensor([1."), done.stderr
    assert "lacks a private API that fuse_pass needs: cannot import name 'CustomGraphPass'" in done.stderr
