"""The package as a stranger gets it: installed outside the checkout, and imported into their process."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.snippets import ROOT

PACKAGES = {"fuse_pass": ROOT, "fuse_patterns": ROOT / "patterns", "fuse_kernels": ROOT / "kernels"}


def output(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, done.stderr


def contents(roots):
    """Of each package under its root."""
    paths = ((root, path) for name, root in roots.items() for path in (root / name).rglob("*"))
    return {str(p.relative_to(root)): p.read_bytes() for root, p in paths if p.is_file() and p.suffix != ".pyc"}


@pytest.mark.slow
@pytest.mark.once
def test_a_wheel_and_a_git_url_install_every_file_and_the_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tmp_path / "source"
    for name, root in PACKAGES.items():
        shutil.copytree(root / name, source / root.relative_to(ROOT) / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=All"]):
        output("git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com", *step)

    # This environment's setuptools builds and its torch runs, so nothing is downloaded. It may have no pip.
    output(sys.executable, "-m", "venv", "tools")
    pip = ["tools/bin/pip", "--python", sys.executable, "--disable-pip-version-check", "--no-cache-dir"]
    alone = ["--no-deps", "--no-index", "--no-build-isolation"]
    output(*pip, "install", *alone, "--target=from_git", f"git+{source.as_uri()}", PYTHONPATH="")
    output(*pip, "wheel", *alone, source, PYTHONPATH="")
    output(*pip, "install", *alone, "--target=from_wheel", *tmp_path.glob("*.whl"), PYTHONPATH="")
    for target in ("from_git", "from_wheel"):
        installed = contents(dict.fromkeys(PACKAGES, tmp_path / target))
        assert installed == contents(PACKAGES)
        assert {f"{name}/py.typed" for name in PACKAGES} <= installed.keys()

    site = tmp_path / "from_wheel"
    (tmp_path / "main.py").write_text(
        "import sys, torch\n"
        "torch._dynamo.lookup_backend('fuse_pass')\n"  # by the entry point
        f"print(*(sys.modules[name].__file__ for name in {list(PACKAGES)}))"
    )
    printed, errors = output(site / "bin/fuse-pass", "run", "main.py", PYTHONPATH=str(site))
    assert printed.split() == [str(site / name / "__init__.py") for name in PACKAGES]
    assert "compiled nothing" in errors
    assert "The output matches eager's" in output(site / "bin/fuse-pass", "demo", PYTHONPATH=str(site))[0]


SETTINGS = """
import json, logging, os, random, sys, threading, warnings
import numpy, sympy, torch  # sympy, which Dynamo needs, adds a filter for its own warnings

def settings():
    backends = torch.backends
    return {
        "environment": dict(os.environ),
        "warnings": list(map(str, warnings.filters)),
        "random": str([random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()]),
        "python": [list(sys.path), sys.getrecursionlimit(), threading.active_count(), str(logging.root.handlers)],
        "torch": str([
            torch.compile, torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled(),
            torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
            backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic, backends.cudnn.allow_tf32,
            backends.cuda.matmul.allow_tf32, backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
            backends.cuda.flash_sdp_enabled(), backends.cuda.cudnn_sdp_enabled(), backends.mkldnn.enabled,
        ]),
    }

driver = []
torch.cuda._device_count_nvml = lambda: 1
torch._C._cuda_getDeviceCount = lambda: driver.append("count") or 1
torch._C._cuda_init = lambda: driver.append("init")
before = settings()
import fuse_pass
configs = [torch._inductor.config, torch._dynamo.config, torch._functorch.config, torch.compiler.config]
print(json.dumps([before, settings(), driver, [config.codegen_config() for config in configs]]))
"""
PATH = os.pathsep.join(map(str, PACKAGES.values()))


@pytest.mark.slow
def test_importing_changes_no_setting_and_leaves_the_driver_alone(monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    before, after, driver, configs = json.loads(output(sys.executable, "-c", SETTINGS, PYTHONPATH=PATH)[0])
    assert after == before
    assert driver == []
    stock = SETTINGS.replace("import fuse_pass", "import torch._inductor.compile_fx")
    assert configs == json.loads(output(sys.executable, "-c", stock)[0])[-1]


@pytest.mark.gpu
def test_the_cards_can_still_be_chosen_after_importing():
    """They could not once the driver had started, as it must for a context."""
    script = "import os, torch, fuse_pass; os.environ['CUDA_VISIBLE_DEVICES'] = ''"
    script += "; print(torch.cuda.is_initialized(), torch._C._cuda_getDeviceCount())"
    assert output(sys.executable, "-c", script, PYTHONPATH=PATH)[0].split() == ["False", "0"]
