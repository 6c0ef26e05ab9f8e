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


class Gaps:
    """What no backend is told of. Dynamo keeps only its last few compilations, so `collect` is called often."""

    def __init__(self, report: Report) -> None:
        self.report, self.log = report, internals.CompilationLog()
        self.causes: dict[str, str] = {}  # of all graph breaks, by line

    def collect(self) -> None:
        self.report.graph_breaks += [GraphBreak(*found, eager=True) for found in self.log.new_failures()]
        self.causes.update(self.log.new_breaks())

    def other_breaks(self, listed: Report) -> Report:
        """Those that ended no graph, as before a function's first operation."""
        known = {each.source for each in listed.graph_breaks}
        return Report(graph_breaks=[GraphBreak(*at, eager=False) for at in self.causes.items() if at[0] not in known])

    def clear(self) -> None:
        self.report, self.log, self.causes = Report(), internals.CompilationLog(), {}


_OPEN: contextvars.ContextVar[tuple[Gaps, ...]] = contextvars.ContextVar("fuse_pass_reports", default=())


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collect what this thread's compilations do inside the block, those served from Inductor's caches included."""
    gaps = Gaps(Report())
    token = _OPEN.set((*_OPEN.get(), gaps))
    try:
        yield gaps.report
    finally:
        _OPEN.reset(token)
        gaps.collect()
        gaps.report._extend(gaps.other_breaks(gaps.report))


def recording() -> bool:
    return bool(_OPEN.get())


def publish(part: Report) -> None:
    for gaps in _OPEN.get():
        gaps.collect()
        gaps.report._extend(part)
