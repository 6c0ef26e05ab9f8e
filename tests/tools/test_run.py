"""`fuse-pass run`, against Python's own running of the same script."""

import copy
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from fuse_pass import FusedBackend
from fuse_pass._torch import inductor_compile
from fuse_pass.tools import cli, launcher
from tests.support.snippets import ROOT

NOTHING = "fuse-pass: this process compiled nothing with Inductor or fuse_pass. Its children report separately.\n"
COMMAND = [sys.executable, "-c", "import fuse_pass.tools.cli; fuse_pass.tools.cli.main()", "run"]


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    roots = os.pathsep.join(str(ROOT / part) for part in ("", "patterns", "kernels"))
    monkeypatch.setenv("PYTHONPATH", roots, prepend=os.pathsep)


def finished(command, environment=None):
    done = subprocess.run(command, env=environment, input="piped", capture_output=True, text=True, timeout=900)
    return done.returncode, done.stdout, done.stderr


class Replaced(Exception):
    pass


@pytest.fixture
def command(monkeypatch):
    """Runs the command line, with a child process in place of the replaced one."""

    def execve(program, arguments, environment):
        settings = environment["FUSE_PASS_RUN"].replace(f'"pid": {os.getpid()}', "\"pid\": '$$'")
        raise Replaced(finished(["sh", "-c", f"FUSE_PASS_RUN='{settings}' exec \"$@\"", "sh", *arguments], environment))

    def run(*arguments, tool="run"):
        with pytest.raises(Replaced) as replaced:
            cli.main([tool, *arguments])
        return replaced.value.args[0]

    monkeypatch.setattr(os, "execve", execve)
    return run


SURROUNDINGS = """
import sys
print(sys.argv, sys.path, __name__, __file__, sys.modules["__main__"].__dict__ is globals(), input())
print("torch" in sys.modules)
"""
ENDINGS = {
    "": 0,
    "sys.exit(7)": 7,
    "sys.exit('why')": 1,
    "1 / 0": 1,
    "(": 1,
    "raise KeyboardInterrupt": -signal.SIGINT,
    "sys.stderr.close()": 0,
}


@pytest.mark.many
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("start", [["tool/main.py"], ["-m", "tool.main"]], ids=["script", "module"])
def test_a_script_runs_and_ends_as_under_python(start, ending, command, tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/main.py").write_text(SURROUNDINGS + ending)
    arguments = [*start, "--force", "-m", "two words", "--", "-h"]
    code, printed, errors = finished([sys.executable, *arguments])
    assert code == ENDINGS[ending]
    assert command("--verify", *arguments) == (code, printed, errors + NOTHING)


def test_a_sitecustomize_of_the_users_still_runs(command, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    (tmp_path / "main.py").write_text("import sitecustomize; print(sitecustomize.__file__)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert command("main.py") == (0, f"theirs\n{tmp_path}/sitecustomize.py\n", NOTHING)


def test_a_child_process_that_compiles_nothing_is_silent(command, tmp_path):
    (tmp_path / "main.py").write_text("import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(1)'])")
    assert command("main.py") == (0, "1\n", NOTHING)


def test_the_flags_become_options(command, tmp_path):
    (tmp_path / "main.py").write_text("import os; print(os.environ['FUSE_PASS_RUN'])")
    _, printed, _ = command("--exact", "--disable", "layout,swiglu", "--disable=rms_norm", "main.py", "--force")
    assert json.loads(printed)["options"] == {"fuse_pass.exact": True, "fuse_pass.disable": "layout,swiglu,rms_norm"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["--disable", "rope", "main.py"], "unknown family 'rope'"),
        (["absent.py"], "no script or command 'absent.py'"),
        (["--json", "main.py", "python"], "would overwrite main.py"),
        (["--json", "absent/out.json", "python"], "No such file"),
    ],
)
def test_a_wrong_command_line_runs_nothing(arguments, message, command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("kwargs", [{"backend": "eager"}, {"backend": print}, {"options": {"use_aoti": True}}])
def test_another_backend_is_left_alone(kwargs):
    assert launcher.redirected(kwargs, {}) == kwargs


@pytest.mark.parametrize("backend", [None, "inductor", "fuse_pass", FusedBackend(disable="layout")])
def test_a_call_keeps_its_settings_and_shares_code_with_an_equal_one(backend, monkeypatch):
    seen, counts = [], counters["stats"]
    monkeypatch.setattr(launcher, "_REPORTS", [])
    monkeypatch.setattr(
        inductor_compile.Inductor, "__call__", lambda own, graph, _: seen.append(own.config) or graph.forward
    )
    counts.clear()
    for tokens in (6, 9):
        kwargs = {"mode": "reduce-overhead", "dynamic": True} | ({"backend": backend} if backend else {})
        kwargs = copy.deepcopy(launcher.redirected(kwargs, {"fuse_pass.disable": "rms_norm"}))
        torch.compile(lambda x: torch.rms_norm(x, (64,)), **kwargs)(torch.randn(tokens, 64))
    assert (seen, counts["unique_graphs"]) == ([{"triton.cudagraphs": True}], 1)
    assert [site.outcome for site in launcher._REPORTS[0].sites] == ["left"]
    assert "disable" in launcher._REPORTS[0].sites[0].reason


# Each way of compiling takes a norm of its own, and prints how many graphs have then reached the backend.
SPELLINGS = """
import os, sys, threading
os.environ["TORCHINDUCTOR_SIZE_ASSERTS"] = "0"
import torch
from torch import compile
from torch.nn.attention.flex_attention import flex_attention
from tests.support import snippets
from fuse_pass.tools.launcher import _REPORTS

assert not torch._inductor.config.size_asserts
device = sys.argv[1]
x = torch.randn(4, 16).to(device)

def norm(x):
    return torch.rms_norm(x, (16,))

def decorated():
    @torch.compile
    def bare(x): return norm(x)
    @torch.compile(options={"size_asserts": False})
    def configured(x): return norm(x)
    bare(x), configured(x)

def method():
    layer = torch.nn.Module()
    layer.forward = lambda x: norm(x)
    layer.compile(fullgraph=True)
    layer(x)

def threaded():
    thread = threading.Thread(target=torch.compile(lambda x: norm(x)), args=(x,))
    thread.start(), thread.join()

def others():
    torch.compile(lambda x: norm(x), backend="aot_eager")(x)
    torch.cond(x.sum() > 0, norm, norm, (x,))
    flex_attention(*[x[None, None]] * 3)

@torch.no_grad()
def blocks():
    pipe, request = snippets.pipeline(device)
    pipe.transformer.compile_repeated_blocks(fullgraph=True)
    pipe(**request)

def generate():
    from transformers import CompileConfig
    llm, ids = snippets.language_model(device)
    config = CompileConfig(backend="inductor")
    config._compile_all_devices = True
    llm.generate(ids, max_new_tokens=3, cache_implementation="static", compile_config=config)

ways = {
    "function": lambda: torch.testing.assert_close(torch.compile(lambda x: norm(x))(x), norm(x)),
    "imported": lambda: compile(lambda x: norm(x), backend="inductor")(x),
    "compiler": lambda: torch.compiler.compile(lambda x: norm(x))(x),
    "nested": lambda: torch.compile(lambda x: torch.compile(norm)(x), fullgraph=True)(x),
}
for name, way in [*ways.items(), *((f.__name__, f) for f in (decorated, method, threaded, others, blocks, generate))]:
    before = len(_REPORTS)
    way()
    print(name, sum(bool(report.fused) for report in _REPORTS[before:]), len(_REPORTS) - before)
raise ValueError("the script's own")
"""


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_every_way_of_compiling_is_redirected_and_reported_after_a_failure(device, tmp_path):
    (tmp_path / "main.py").write_text(SPELLINGS)
    code, printed, errors = finished([*COMMAND, "--force", "main.py", device])
    graphs = dict.fromkeys(["function", "imported", "compiler", "nested"], 1)
    graphs |= {"decorated": 2, "method": 1, "threaded": 1, "others": 0, "blocks": 2, "generate": 1}
    assert (code, printed.splitlines()) == (1, [f"{name} {n} {n}" for name, n in graphs.items()]), errors
    report = errors.split("ValueError: the script's own\n")[1]
    assert "fuse-pass: 11 graphs compiled" in report
    assert all(part in report for part in ("rms_norm", "qk_norm_rope", "main.py:"))


GIVEN_UP = """
import torch

def scaled(x, factor):
    return x * factor

torch._dynamo.config.recompile_limit = 1
for factor in (1, 2):
    torch.compile(scaled, dynamic=False)(torch.ones(4), factor)
"""


@pytest.mark.slow
def test_a_function_that_dynamo_gives_up_after_the_last_graph_is_reported(command, tmp_path):
    (tmp_path / "main.py").write_text(GIVEN_UP)
    code, _, errors = command("main.py")
    assert code == 0
    assert re.search(r"main.py:4 +1 +runs in eager", errors)


@pytest.mark.slow
def test_a_script_whose_only_function_runs_in_eager_is_told_so(command, tmp_path):
    source = "import torch\n@torch.compile\ndef fn(x):\n for _ in x:\n  print(end='')\nfn(torch.ones(2))"
    (tmp_path / "main.py").write_text(source)
    assert re.search(r"(?s)0 graphs compiled.*main.py:5 +1 +runs in eager", command("main.py")[2])


@pytest.mark.slow
def test_a_break_before_the_first_operation_is_reported(command, tmp_path):
    source = "import torch\n@torch.compile\ndef fn(x):\n print(end='')\n return x\nfn(torch.ones(2))"
    (tmp_path / "main.py").write_text(source)
    assert re.search(r"main.py:4 +1 +graph break", command("main.py")[2])


WORKER = """
import multiprocessing, torch

def work():
    torch.compile(lambda x: torch.rms_norm(x, (16,)))(torch.randn(4, 16))

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start(), worker.join()
    print(worker.pid, end="")
"""


@pytest.mark.slow
def test_a_worker_process_prints_its_own_report(command, tmp_path):
    (tmp_path / "main.py").write_text(WORKER)
    code, pid, errors = command("--force", "main.py")
    assert code == 0
    assert "rms_norm" in errors.split(f"fuse-pass: 1 graph compiled in process {pid}\n")[1]
    assert errors.endswith(NOTHING)


def test_a_command_on_the_path_gets_its_arguments_as_they_are(command, tmp_path, monkeypatch):
    program = tmp_path / "bin/serve"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable}\nimport sys; print(sys.argv[1:])")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    (tmp_path / "serve").mkdir()  # A project often has a folder of its command's name.
    (file := tmp_path / 'a "b" $c.json').write_text("stale")
    assert command("--json", file.name, "serve", "$HOME; *", "--json") == (0, "['$HOME; *', '--json']\n", NOTHING)
    assert json.loads(file.read_text())["graphs"] == []


def test_a_file_is_python_unless_it_is_a_binary_or_a_shell_script(tmp_path):
    for name, first in {"shell": "#!/bin/sh", "script": "#!/usr/bin/env -S uv run", "plain": ""}.items():
        (file := tmp_path / name).write_text(f"{first}\n")
        file.chmod(0o755)
        assert launcher.command_line([str(file)], False) == [sys.executable] * (name != "shell") + [str(file)]
    assert launcher.command_line([sys.executable, "x.py"], False) == [sys.executable, "x.py"]


def test_this_environments_torchrun_is_found_off_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert launcher.command_line(["torchrun", "a b"], False) == [f"{sys.prefix}/bin/torchrun", "a b"]


RANKS = """
import os, subprocess, sys, torch

rank = int(sys.argv[1])
os.chdir(os.sep)
torch.compile(lambda x: [torch.rms_norm(x + n, (16,)) for n in range(rank + 1)])(torch.randn(4, 16))
for child in (1, 2) * (rank == 0):
    subprocess.run([sys.executable, __file__, str(child)], check=True)
"""


@pytest.mark.slow
@pytest.mark.once
def test_each_process_writes_a_json_file_of_its_own(command, tmp_path):
    (tmp_path / "main.py").write_text(RANKS)
    code, _, errors = command("--json", "out.json", "main.py", "0")
    assert code == 0, errors
    found = {file.name: json.loads(file.read_text())["found"]["rms_norm"] for file in tmp_path.glob("out*.json")}
    assert (found["out.json"], sorted(found.values())) == (1, [1, 2, 3])


STATEFUL = """
import atexit, sys, threading, torch

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.randn(64)), torch.nn.Buffer(torch.zeros(()))

    def forward(self, x):
        assert not torch.is_grad_enabled()
        return torch.rms_norm(x + self.steps.add_(1), (64,), self.weight)

class Early(torch.nn.Module):
    def __init__(self):
        torch.compile(lambda x: self(x))

Early()

def count(x, cache):
    total.add_(1)
    return x + cache.add_(1) + total

torch.manual_seed(0)
with torch.device(sys.argv[1]):
    blocks, x, cache, total = [Block(), Block()], torch.randn(4, 64), torch.zeros(64), torch.zeros(())
blocks[0].compile(fullgraph=True)
blocks[1].compile(fullgraph=True)
counting, whole = torch.compile(dynamic=True)(count), torch.compile(torch.nn.SiLU())
uncopied = torch.compile(lambda x, lock: x)
torch.compile(torch.sin), torch.compile(torch.cos, backend="eager")(x)
with torch.inference_mode():
    for _ in range(3):
        x = whole(counting(blocks[1](blocks[0](x)), cache))
        print(x.sum().item(), total.item(), torch.rand(()).item())
uncopied(x, threading.Lock())
atexit.register(lambda: print([block.steps.item() for block in blocks], cache.sum().item(), total, torch.rand(()).item()))
sys.exit(3)
"""


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_compare_measures_each_compiled_function_and_changes_no_result(device, command, tmp_path):
    (tmp_path / "main.py").write_text(STATEFUL)
    code, printed, errors = command("--force", "--json", "out.json", "main.py", device, tool="compare")
    assert (code, printed) == (3, finished([sys.executable, "main.py", device])[1]), errors
    block, count, silu, uncopied = found = json.loads((tmp_path / "out.json").read_text())
    names = [(each["name"], each["calls"]) for each in found]
    assert names == [("Block", 6), ("count", 3), ("SiLU", 3), ("<lambda>", 1)]
    assert [each["failure"] for each in (block, count, silu)] == [None] * 3
    assert block["comparison"]["report"]["fused"] == {"rms_norm": 1}
    assert block["comparison"]["fuse_pass"]["error"] < 1e-5
    assert count["measured"] == "a call with float32[4, 64], float32[64]"
    assert "could not be copied" in uncopied["failure"]
    assert re.search(r"(?s)== Block, 6 calls ==.*95% interval.*== count, 3 calls ==", errors)


KINDS = """
import functools, torch
from fuse_pass.tools.script_comparison import kind_of

class Holder:
    def __init__(self, model): self.model = model
    def __call__(self, x): return self.model(x)

class Scale(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))

def around(model, index):
    def recursive(x): return model(x) + index + recursive + unset
    return recursive
    unset = 0

def functions(index):
    models = Scale(4), Scale(8), torch.nn.LazyLinear(4), torch.sin, torch.cos
    ways = lambda m: m, Holder, lambda m: Holder(m).__call__, lambda m: around([m], index), lambda m: functools.partial(Holder(m), index)
    return [kind_of(way(model)) for way in ways for model in models]

print(len(set(functions(0))), functions(0) == functions(1))
"""


@pytest.mark.slow
def test_compare_tells_functions_apart_but_not_repeated_blocks():
    code, printed, errors = finished([sys.executable, "-c", KINDS])
    assert (code, printed) == (0, "25 True\n"), errors
