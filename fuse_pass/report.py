"""The account of what was fused, and why not."""

import contextlib
import contextvars
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch.fx import Node

Outcome = Literal["fused", "left"]  # left: to Inductor


@dataclass(frozen=True)
class SiteReport:
    family: str
    source: str  # file:line in the model
    outcome: Outcome
    reason: str


@dataclass
class Report:
    sites: list[SiteReport] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list, repr=False)  # on whole graphs
    _faults: list[Exception] = field(default_factory=list, repr=False)  # ours, after which Inductor took over

    @property
    def found(self) -> Counter[str]:
        return Counter(site.family for site in self.sites)

    @property
    def fused(self) -> Counter[str]:
        return Counter(site.family for site in self.sites if site.outcome == "fused")

    def _extend(self, other: "Report") -> None:
        self.sites += other.sites
        self._notes += other._notes
        self._faults += other._faults

    def __str__(self) -> str:
        lines = [f"{family}: {self.fused[family]} of {count} sites fused" for family, count in self.found.items()]
        for site, count in Counter(self.sites).items():
            lines.append(f"{count:4} x {site.family} {site.outcome} at {os.path.basename(site.source)}: {site.reason}")
        return "\n".join([*(lines or ["no sites found"]), *dict.fromkeys(self._notes)])


def joined(parts: Iterable[Report]) -> Report:
    report = Report()
    for part in parts:
        report._extend(part)
    return report


_OPEN: contextvars.ContextVar[tuple[Report, ...]] = contextvars.ContextVar("fuse_pass_reports", default=())


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collect what this thread's compilations do inside the block, those served from Inductor's caches included."""
    report = Report()
    token = _OPEN.set((*_OPEN.get(), report))
    try:
        yield report
    finally:
        _OPEN.reset(token)


def recording() -> bool:
    return bool(_OPEN.get())


def publish(part: Report) -> None:
    for report in _OPEN.get():
        report._extend(part)


def source_line(node: Node) -> str:
    """The innermost line that is the model's and not torch's."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
    return ":".join((outside or frames or [("unknown", "0")])[-1])
