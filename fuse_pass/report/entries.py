"""The account of what was fused, and why not."""

import dataclasses
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch.fx import Node

from . import tables

Outcome = Literal["fused", "left"]  # left: to Inductor or, under `exact`, to eager's operators


@dataclass(frozen=True)
class SiteReport:
    family: str
    source: str  # file:line in the model
    outcome: Outcome
    reason: str
    absorbed: str = field(default="", compare=False)  # what the op does, or would do
    bytes_saved: int = field(default=0, compare=False)  # by sites that share an op, counted at the first
    before: str = field(default="", compare=False, repr=False)
    after: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class GraphBreak:
    source: str
    reason: str
    eager: bool  # whether Dynamo gave up the whole function


@dataclass
class Report:
    sites: list[SiteReport] = field(default_factory=list)
    near_misses: list[SiteReport] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list, repr=False)  # on whole graphs
    _faults: list[Exception] = field(default_factory=list, repr=False)  # ours, after which Inductor took over

    @property
    def found(self) -> Counter[str]:
        return Counter(site.family for site in self.sites)

    @property
    def fused(self) -> Counter[str]:
        return Counter(site.family for site in self.sites if site.outcome == "fused")

    def _extend(self, other: "Report") -> None:
        for each in dataclasses.fields(self):
            getattr(self, each.name).extend(getattr(other, each.name))

    def to_json(self) -> str:
        """Return an object with `found`, `fused`, `sites`, `near_misses`, `graph_breaks` and `notes`."""
        lists = {name: list(map(vars, getattr(self, name))) for name in ("sites", "near_misses", "graph_breaks")}
        return json.dumps({"found": self.found, "fused": self.fused, **lists, "notes": self._notes}, indent=1)

    def __str__(self) -> str:
        totals = [f"{family}: {self.fused[family]} of {count} sites fused" for family, count in self.found.items()]
        parts = ["\n".join(totals or ["no sites found"]), _site_table(self.sites, self.near_misses)]
        parts += [_break_table(self.graph_breaks), "\n".join(dict.fromkeys(self._notes))]
        return "\n\n".join(filter(None, parts))


def _site_table(sites: list[SiteReport], near_misses: list[SiteReport]) -> str:
    groups: dict[tuple[str, ...], list[int]] = {}
    for outcome, site in [*((site.outcome, site) for site in sites), *(("near miss", site) for site in near_misses)]:
        why = "" if outcome == "fused" else site.reason
        groups.setdefault((site.family, site.source, outcome, site.absorbed, why), []).append(site.bytes_saved)
    rows = [
        [family, os.path.basename(source), len(saved), outcome, tables.size(sum(saved)), absorbed, why]
        for (family, source, outcome, absorbed, why), saved in groups.items()
    ]
    return tables.table(["family", "source", "count", "outcome", "saved over eager", "absorbed"], rows)


def _break_table(breaks: list[GraphBreak]) -> str:
    rows = [
        [os.path.basename(each.source), count, "runs in eager" if each.eager else "graph break", each.reason]
        for each, count in Counter(breaks).items()
    ]
    title = "No site is found across a graph break, or in a function that runs in eager:\n"
    return title * bool(rows) + tables.table(["source", "count", "outcome", "reason"], rows)


def joined(parts: Iterable[Report]) -> Report:
    report = Report()
    for part in parts:
        report._extend(part)
    return report


def source_line(node: Node) -> str:
    """Return the innermost line that is the model's and not torch's.

    A model of torch's layers alone has only their names.
    """
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
    layers = [(f"model{name.rpartition(']')[2]}", "0") for name, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return ":".join((outside or layers or frames or [("unknown", "0")])[-1])
