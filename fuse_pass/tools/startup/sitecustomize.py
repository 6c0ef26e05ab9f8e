"""Python runs this as it starts a process of `fuse-pass run` or `compare`, which put this directory on PYTHONPATH.

It imports neither torch nor fuse_pass, since a script may first set variables that they read as they are imported.
"""

import atexit
import functools
import importlib.util
import json
import os
import platform
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

RUN = json.loads(os.environ.get("FUSE_PASS_RUN", "{}"))


class TorchFinder:
    """Has torch found as usual, and `torch.compile` replaced once it is imported."""

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, *args) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(torch: Any) -> None:
                execute(torch)
                redirect(torch)

            spec.loader.exec_module = exec_module
        return spec


def redirect(torch: Any) -> None:
    stock = torch.compile

    @functools.wraps(stock)
    def compile(*args: Any, **kwargs: Any) -> Any:
        tool = importlib.import_module(RUN["tool"])
        return tool.compile_for_script(stock, RUN["options"], *args, **kwargs)

    torch.compile = compile


def print_report() -> None:
    tool = sys.modules.get(RUN["tool"])
    if summary := tool and tool.summary():
        text, as_json = summary
        say(text)
        if RUN["json"]:
            json_file().write_text(as_json)
    elif os.getpid() == RUN["pid"]:
        say("fuse-pass: this process compiled nothing with Inductor or fuse_pass. Its children report separately.")


def json_file() -> Path:
    """Return the file of this process. Those that the script has started have their host and id in the name."""
    file = Path(RUN["json"])
    return file if os.getpid() == RUN["pid"] else file.with_stem(f"{file.stem}.{platform.node()}.{os.getpid()}")


def say(text: str) -> None:
    with open(2, "w", closefd=False) as stderr:  # the script may have replaced or closed sys.stderr
        print(text, file=stderr)


def run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if RUN.get("prefix") == sys.prefix:  # a child process in another environment may not have fuse_pass
    atexit.register(print_report)
    if "torch" in sys.modules:  # by a .pth file
        redirect(sys.modules["torch"])
    else:
        sys.meta_path.insert(0, TorchFinder())
run_the_hidden_sitecustomize()
