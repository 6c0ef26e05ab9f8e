"""The account of what was fused, and why not."""

import dataclasses
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch.fx import Node

from . import tables

Outcome = Literal["fused", "left"]  # left: to Inductor or, under `exact`, to eager's operators
NOTHING_COMPILED = "nothing was compiled: no graph reached fuse_pass, and a call that is compiled already sends none"


@dataclass(frozen=True)
class SiteReport:
    family: str
    source: str  # file:line in the model
    outcome: Outcome
    reason: str
    absorbed: str = field(default="", compare=False)  # what the op does, or would do
    # The cost model's estimates of the saving over Inductor. Sites that share an op have it all at the first.
    bytes_saved: int = field(default=0, compare=False)
    launches_saved: int = field(default=0, compare=False)
    gpu_would_fuse: bool = field(default=False, compare=False)  # It is left only for want of a supported GPU.
    module: str = field(default="", compare=False)  # the name of what was given to `torch.compile`
    before: str = field(default="", compare=False, repr=False)
    after: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class GraphBreak:
    source: str
    reason: str
    eager: bool  # whether Dynamo gave up the whole function


@dataclass
class Report:
    """What some compilations fused, what they left, and why."""

    sites: list[SiteReport] = field(default_factory=list)
    near_misses: list[SiteReport] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    graphs: list[str] = field(default_factory=list)  # For each graph, this has the name of its module or function.
    _notes: list[str] = field(default_factory=list, repr=False)  # on whole graphs
    _faults: list[Exception] = field(default_factory=list, repr=False)  # ours, after which Inductor took over
    _lost_to_gradients: list[str] = field(default_factory=list, repr=False)  # some sites that `no_grad` would gain

    @property
    def found(self) -> Counter[str]:
        return Counter(site.family for site in self.sites)

    @property
    def fused(self) -> Counter[str]:
        return Counter(site.family for site in self.sites if site.outcome == "fused")

    def _extend(self, other: "Report") -> None:
        for each in dataclasses.fields(self):
            getattr(self, each.name).extend(getattr(other, each.name))

    def _of_graph(self, module: str) -> "Report":
        """Return this report as that of one graph of the module."""
        sites, misses = ([replace(site, module=module) for site in part] for part in (self.sites, self.near_misses))
        return replace(self, sites=sites, near_misses=misses, graphs=[module])

    def to_json(self) -> str:
        """Return an object with `graphs`, `found`, `fused`, `sites`, `near_misses`, `graph_breaks` and `notes`."""
        counts = {"graphs": self.graphs, "found": self.found, "fused": self.fused}
        lists = {name: list(map(vars, getattr(self, name))) for name in ("sites", "near_misses", "graph_breaks")}
        return json.dumps({**counts, **lists, "notes": self._notes}, indent=1)

    def __str__(self) -> str:
        modules = dict.fromkeys([*self.graphs, *(site.module for site in self.sites + self.near_misses)])
        parts = [*map(self._section, modules)] or [NOTHING_COMPILED]
        parts += [_break_table(self.graph_breaks), "\n".join(dict.fromkeys(self._notes))]
        return "\n\n".join(filter(None, parts))

    def _section(self, module: str) -> str:
        sites, misses = ([site for site in part if site.module == module] for part in (self.sites, self.near_misses))
        title = [f"== {module}, {tables.counted(self.graphs.count(module), 'graph')} =="] * bool(module)
        return "\n".join([*title, *totals(sites), "", _site_table(sites, misses)]).rstrip()


def totals(sites: list[SiteReport]) -> list[str]:
    """Return a line for each family. Where only a GPU is lacking, the lines say what one would fuse."""
    found = Counter(site.family for site in sites)
    fused = Counter(site.family for site in sites if site.outcome == "fused")
    would = Counter(site.family for site in sites if site.gpu_would_fuse)
    if would and not fused:
        return [f"{family}: a supported GPU would fuse {would[family]} of {n} sites" for family, n in found.items()]
    return [f"{family}: {fused[family]} of {n} sites fused" for family, n in found.items()] or ["no sites found"]


def _site_table(sites: list[SiteReport], near_misses: list[SiteReport]) -> str:
    groups: dict[tuple[str, ...], list[SiteReport]] = {}
    for outcome, site in [*((site.outcome, site) for site in sites), *(("near miss", site) for site in near_misses)]:
        why = "" if outcome == "fused" else site.reason
        groups.setdefault((site.family, site.source, outcome, site.absorbed, why), []).append(site)
    rows = [
        [family, os.path.basename(source), len(group), outcome, _saving(group), absorbed, why]
        for (family, source, outcome, absorbed, why), group in groups.items()
    ]
    return tables.table(["family", "source", "count", "outcome", "saved over Inductor", "absorbed"], rows)


def _saving(sites: list[SiteReport]) -> str:
    size, launches = sum(site.bytes_saved for site in sites), sum(site.launches_saved for site in sites)
    parts = [tables.size(size)] * bool(size) + [f"{launches} launch{'es' * (abs(launches) != 1)}"] * bool(launches)
    return ", ".join(parts) or "-"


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
