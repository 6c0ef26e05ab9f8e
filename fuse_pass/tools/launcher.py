"""`fuse-pass run`: Python itself runs the script, and `startup/sitecustomize.py` sends its compilations here."""

import json
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from fuse_pass.backend import FusedBackend, fused_backend
from fuse_pass.report.entries import Report, joined
from fuse_pass.report.recording import Gaps, record
from fuse_pass.report.tables import counted

_REPORTS: list[Report] = []  # one a graph, from every thread
_GAPS = Gaps()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_REPORTS.clear)
    os.register_at_fork(after_in_child=_GAPS.clear)


def command_line(script: Sequence[str], is_module: bool) -> list[str]:
    """Return the command for a module, a script, or a program such as `torchrun`. This environment's comes first."""
    name, *arguments = script
    if not is_module and Path(name).is_file() and os.access(name, os.X_OK) and _is_program(Path(name)):
        return [os.path.abspath(name), *arguments]
    if is_module or Path(name).is_file() or Path(name, "__main__.py").is_file():
        return [sys.executable, *["-m"] * is_module, *script]
    if program := shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name):
        return [program, *arguments]
    raise FileNotFoundError(f"there is no script or command {name!r}")


def _is_program(file: Path) -> bool:
    """Return whether it is a binary or a shell script. Any other file is taken for Python."""
    with file.open("rb") as stream:
        return bool(re.match(rb"\x7fELF|#!\s*\S*/(env\s+)?(ba|da|z)?sh\b", stream.readline(256)))


def run(command: list[str], tool: str, options: Mapping[str, Any], json_file: Path | None) -> NoReturn:
    """Become that command. `tool` names a module with a `compile_for_script` and a `summary`, as this one has."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]))
    file = json_file and str(json_file.absolute())
    settings = {"tool": tool, "options": options, "json": file, "pid": os.getpid(), "prefix": sys.prefix}
    os.execve(command[0], command, os.environ | {"PYTHONPATH": path, "FUSE_PASS_RUN": json.dumps(settings)})


@dataclass
class _Recorded:
    """A backend that keeps its reports. Equal ones share compiled code, as repeated blocks must."""

    backend: FusedBackend
    overrides: Mapping[str, Any]

    __name__ = "fuse_pass"

    def __call__(
        self, module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> Callable[..., Any]:
        _GAPS.collect()
        with record() as report:
            compiled = self.backend(module, inputs, options={**(options or {}), **self.overrides}, **kwargs)
        _REPORTS.append(report)
        return compiled

    def inductor_settings(self, options: Mapping[str, Any] | None = None, **kwargs: Any) -> dict[str, Any]:
        return self.backend.inductor_settings(options={**(options or {}), **self.overrides}, **kwargs)

    def __hash__(self) -> int:
        return hash(self.backend)

    def reset(self) -> None:
        self.backend.reset()


def backend_for(kwargs: Mapping[str, Any]) -> FusedBackend | None:
    """Return our backend if these keywords of `torch.compile` ask for Inductor or for ours."""
    backend = kwargs.get("backend") or getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
    if backend == "fuse_pass" or (backend == "inductor" and not (kwargs.get("options") or {}).get("use_aoti")):
        return fused_backend
    return backend if isinstance(backend, FusedBackend) else None


def redirected(kwargs: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    backend = backend_for(kwargs)
    return kwargs if backend is None else kwargs | {"backend": _Recorded(backend, options)}


def compile_for_script(stock: Callable[..., Any], overrides: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """This stands in for `torch.compile`, which is `stock`."""
    return stock(*args, **redirected(kwargs, overrides))


def summary() -> tuple[str, str] | None:
    """Return the report of this process as text and as JSON, if it compiled anything."""
    report = joined([*_REPORTS, _GAPS.finish(_REPORTS)])
    if not (_REPORTS or report.graph_breaks):
        return None
    title = f"fuse-pass: {counted(len(_REPORTS), 'graph')} compiled in process {os.getpid()}"
    return f"{title}\n{report}", report.to_json()
