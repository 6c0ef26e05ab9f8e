"""`fuse-pass run` reaches the process in which SGLang compiles."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")
def test_the_norms_of_a_spawned_scheduler_are_fused():
    path = os.pathsep.join(str(ROOT / part) for part in ("", "patterns", "kernels"))
    fuse_pass = [sys.executable, "-c", "from fuse_pass.tools.cli import main; main()"]
    command = [*fuse_pass, "run", "--force", Path(__file__).with_name("sglang_worker.py")]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rms_norm: 2 of 2 sites fused" in done.stderr
