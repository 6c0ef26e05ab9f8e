"""The report of one graph, as the pass writes it."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import TypeAlias

from torch.fx import Node

from fuse_patterns.near_misses import NearMiss

from . import listing
from .policy import Decision
from .report import Report, SiteReport, source_line

Anchors: TypeAlias = Sequence[tuple[str, Node]]  # the entries of one site: each a family and a node


class Account:
    """Unless it is `detailed`, it lists no nodes, since nobody will read them."""

    def __init__(self, detailed: bool, exact: bool) -> None:
        self.report, self.detailed = Report(), detailed
        self.prefix = "left to eager's operators: " * exact
        self.places: dict[Node, int] = {}

    def describe(self, anchors: Anchors, nodes: Collection[Node], contents: str = "") -> None:
        """Before any edit. Each anchor gets an entry, which `settle` completes."""
        before, saved = (listing.text(nodes), listing.bytes_kept_inside(nodes)) if self.detailed else ("", 0)
        for family, anchor in anchors:
            self.places[anchor] = len(self.report.sites)
            self.report.sites.append(SiteReport(family, source_line(anchor), "left", "", contents, saved, before))
            saved = 0

    def settle(self, anchors: Anchors, decision: Decision) -> None:
        if decision.fuse:
            self._update(anchors, outcome="fused", reason=decision.reason)
        else:
            self._update(anchors, reason=self.prefix + decision.reason, bytes_saved=0)

    def replaced(self, anchors: Anchors, nodes: Collection[Node]) -> None:
        if self.detailed:
            self._update(anchors, after=listing.text(nodes))

    def _update(self, anchors: Anchors, **changes: object) -> None:
        for place in (self.places[anchor] for _, anchor in anchors):
            self.report.sites[place] = dataclasses.replace(self.report.sites[place], **changes)  # type: ignore[arg-type]

    def missed(self, miss: NearMiss, source: str) -> None:
        self.report.near_misses.append(SiteReport(miss.family, source, "left", miss.reason, miss.contents))

    def note(self, text: str) -> None:
        self.report._notes.append(text)
