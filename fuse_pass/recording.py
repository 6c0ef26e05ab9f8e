"""Collecting the reports of compilations as they happen."""

import contextlib
import contextvars
from collections.abc import Iterator

from torch.fx import GraphModule

from . import torch_internals as internals
from .report import GraphBreak, Report


def break_after(module: GraphModule) -> Report:
    """Of the graph break that ended Dynamo's graph, if one did."""
    return Report(graph_breaks=[GraphBreak(*found, eager=False) for found in internals.break_after(module)])


class EagerFrames:
    """Dynamo keeps only its last few compilations, so `collect` is called often."""

    def __init__(self, report: Report) -> None:
        self.report, self.log = report, internals.CompilationLog()

    def collect(self) -> None:
        self.report.graph_breaks += [GraphBreak(*found, eager=True) for found in self.log.new_failures()]


_OPEN: contextvars.ContextVar[tuple[EagerFrames, ...]] = contextvars.ContextVar("fuse_pass_reports", default=())


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collect what this thread's compilations do inside the block, those served from Inductor's caches included."""
    frames = EagerFrames(Report())
    token = _OPEN.set((*_OPEN.get(), frames))
    try:
        yield frames.report
    finally:
        _OPEN.reset(token)
        frames.collect()


def recording() -> bool:
    return bool(_OPEN.get())


def publish(part: Report) -> None:
    for frames in _OPEN.get():
        frames.collect()
        frames.report._extend(part)
