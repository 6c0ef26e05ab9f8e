"""Where there is no Triton that our kernels can use, everything still imports, and graphs go to stock Inductor."""

import json
import os
import re
import runpy
import sys
from importlib import metadata

import pytest
import torch

from fuse_kernels import hardware, toolchain
from tests.project.test_installation import PATH, output
from tests.project.test_structure import SOURCES, imports
from tests.support.snippets import ROOT

WITHOUT_TRITON = """
import json, sys
import filelock  # Without fcntl it would wait for the lock files that other processes leave in Inductor's cache.
sys.modules["triton"] = sys.modules["fcntl"] = None  # so that importing them fails
import torch
import fuse_kernels, fuse_pass
from tests.support import snippets

torch.cuda.get_device_capability = lambda *_: (9, 0)
model, x, *_ = snippets.layer("cpu")
llm, input_ids = snippets.language_model("cpu")
reports = {}
with torch.no_grad():
    for name, how in {
        "backend": {"backend": "fuse_pass"},
        "config": {"options": fuse_pass.inductor_config()},
        "forced": {"backend": fuse_pass.FusedBackend(force=True)},
    }.items():
        torch.compiler.reset()
        with fuse_pass.record() as reports[name]:
            torch.testing.assert_close(torch.compile(model, **how)(x), model(x))
    reports["llm"] = fuse_pass.explain(llm, input_ids)
    with torch._subclasses.FakeTensorMode():
        on_gpu = torch.empty(2, 32, 64, 64, device="cuda")
        assert not fuse_kernels.available(on_gpu)
    normed = lambda x: torch.nn.functional.silu(torch.nn.functional.group_norm(x, 4))
    reports["gpu"] = fuse_pass.explain(normed, on_gpu)
    torch.testing.assert_close(fuse_kernels.residual_gate_add(x, x, x), x + x * x)
snippets.run(snippets.snippets(snippets.ROOT / "docs/direct.md"))
print(json.dumps({name: [[site.outcome, site.reason] for site in each.sites] for name, each in reports.items()}))
"""


@pytest.mark.slow
def test_without_triton_the_results_are_right_and_the_report_says_why_nothing_was_fused():
    command = (sys.executable, "-W", "error:Some work was left", "-c", WITHOUT_TRITON)
    sites = json.loads(output(*command, PYTHONPATH=PATH, CUDA_VISIBLE_DEVICES="")[0].splitlines()[-1])
    assert [outcome for outcome, _ in sites.pop("forced")] == ["fused"]
    ((outcome, reason),) = sites.pop("gpu")
    assert outcome == "left" and "need Triton 3.6 or later" in reason
    for name, found in sites.items():
        assert {outcome for outcome, _ in found} == {"left"}, name
        assert any("the tensors are on cpu" in reason for _, reason in found), name


@pytest.mark.parametrize(
    ("platform", "release", "reason"),
    [
        ("linux", "3.6.0+git1234", None),
        ("linux", "3.10.0", None),
        ("linux", "3.2.0", "the kernels need Triton 3.6 or later (3.2.0 is installed)"),
        ("win32", "3.6.0", "the kernels are built only for Linux"),
    ],
)
def test_an_old_triton_or_another_system_is_a_reason(platform, release, reason, monkeypatch, card_of):
    with monkeypatch.context() as pretending:
        pretending.setattr(sys, "platform", platform)
        pretending.setattr("triton.__version__", release)
        unusable = runpy.run_path(toolchain.__file__)["UNUSABLE"]
    monkeypatch.setattr(toolchain, "UNUSABLE", unusable)
    card_of((9, 0))
    assert hardware.unsupported(torch.device("cuda")) == (reason and f"no supported GPU: {reason}")


def test_one_module_imports_triton_and_none_what_windows_lacks():
    def importing(*modules):
        return [path.name for path in SOURCES if any(name.split(".")[0] in modules for name in imports(path))]

    assert importing("triton") == [os.path.basename(toolchain.__file__)]
    assert importing("fcntl", "resource", "pwd", "termios") == []


def test_triton_is_left_to_torch():
    (required,) = re.findall(r"(?m)^dependencies = (\[.*?\])", (ROOT / "pyproject.toml").read_text())
    assert "triton" not in required
    if torch.version.cuda and sys.platform == "linux":
        assert any(each.startswith("triton") for each in metadata.requires("torch"))
