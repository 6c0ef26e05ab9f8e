"""Collecting the reports of compilations as they happen."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator

from torch.fx import GraphModule

from fuse_pass._torch import dynamo

from .entries import GraphBreak, Report


def break_after(module: GraphModule) -> Report:
    """Return a report of the graph break that ended Dynamo's graph, if one did."""
    return Report(graph_breaks=[GraphBreak(*found, eager=False) for found in dynamo.break_after(module)])


class Gaps:
    """What no backend is told of. Dynamo keeps only its last few compilations, so `collect` is called often."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.report, self.log = Report(), dynamo.CompilationLog()
        self.causes: dict[str, str] = {}  # of all graph breaks, by line

    def collect(self) -> None:
        self.report.graph_breaks += [GraphBreak(*found, eager=True) for found in self.log.new_failures()]
        self.causes.update(self.log.new_breaks())

    def finish(self, others: Iterable[Report] = ()) -> Report:
        """Return the report, with the breaks that neither it nor `others` list: those that ended no graph."""
        self.collect()
        known = {each.source for part in (self.report, *others) for each in part.graph_breaks}
        self.report.graph_breaks += [GraphBreak(*at, eager=False) for at in self.causes.items() if at[0] not in known]
        return self.report


_OPEN: contextvars.ContextVar[tuple[Gaps, ...]] = contextvars.ContextVar("fuse_pass_reports", default=())


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collect what this thread's compilations do inside the block, those served from Inductor's caches included."""
    gaps = Gaps()
    token = _OPEN.set((*_OPEN.get(), gaps))
    try:
        yield gaps.report
    finally:
        _OPEN.reset(token)
        gaps.finish()


def recording() -> bool:
    return bool(_OPEN.get())


def publish(part: Report) -> None:
    for gaps in _OPEN.get():
        gaps.collect()
        gaps.report._extend(part)
