"""`fuse-pass run`: Python itself runs the script, and `startup/sitecustomize.py` sends its compilations here."""

import json
import os
import sys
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
os.register_at_fork(after_in_child=_REPORTS.clear)
os.register_at_fork(after_in_child=_GAPS.clear)


def run(arguments: Sequence[str], options: Mapping[str, Any]) -> NoReturn:
    """Become `python *arguments`, with those options for the backend."""
    os.execve(sys.executable, [sys.executable, *arguments], environment(options))


def environment(options: Mapping[str, Any]) -> dict[str, str]:
    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    settings = {"options": options, "pid": os.getpid(), "prefix": sys.prefix}
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path)), "FUSE_PASS_RUN": json.dumps(settings)}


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


def redirected(kwargs: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of a call of `torch.compile`, with our backend where they ask for Inductor or for
    ours.
    """
    backend = kwargs.get("backend") or getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
    if backend == "fuse_pass" or (backend == "inductor" and not (kwargs.get("options") or {}).get("use_aoti")):
        backend = fused_backend
    return kwargs | {"backend": _Recorded(backend, options)} if isinstance(backend, FusedBackend) else kwargs


def summary() -> str | None:
    """Return the report of this process, if it compiled anything."""
    report = joined([*_REPORTS, _GAPS.finish(_REPORTS)])
    if not (_REPORTS or report.graph_breaks):
        return None
    return f"fuse-pass: {counted(len(_REPORTS), 'graph')} compiled in process {os.getpid()}\n{report}"
