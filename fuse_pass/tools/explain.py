"""The report of a call, without compiling it."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fuse_pass import faults
from fuse_pass._torch import callers, dynamo, inductor_compile
from fuse_pass._torch.workarounds import marker_comparison, stream_waits
from fuse_pass.backend import analyse
from fuse_pass.options import Options
from fuse_pass.report.entries import Report, joined
from fuse_pass.report.recording import Gaps, break_after

_REACHED: contextvars.ContextVar[dict[int, Report]] = contextvars.ContextVar("fuse_pass_explained")


def _backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A graph reports when it runs, since Dynamo may have kept it from an earlier `explain`."""
    if note := stream_waits.note_on_lost_wait(module):
        report = Report(_notes=[note])
        _REACHED.get()[id(report)] = report
        dynamo.run_frame_in_python(note)
    marker_comparison.keep_whole(module)
    report = joined([analyse(module, inputs, inductor_compile.Inductor(), Options()), break_after(module)])
    report = report._of_graph(callers.compiled_name())
    faults.warn(report)

    def run(*args: Any) -> Any:
        _REACHED.get()[id(report)] = report
        return module(*args)

    return run


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Return what `fused_backend` would do with `fn(*args, **kwargs)`.

    The call runs once, in eager; no code is generated.
    """
    reached: dict[int, Report] = {}
    gaps = Gaps()
    token = _REACHED.set(reached)
    try:
        with dynamo.leaving_no_trace(fn, keep_compiled=True):
            torch.compile(fn, backend=_backend)(*args, **kwargs)
    finally:
        _REACHED.reset(token)
    first = reached.setdefault(next(iter(reached), 0), Report())  # it keeps what Dynamo will not meet again
    first._extend(gaps.finish(reached.values()))
    return joined(reached.values())
