"""The driver writes the report of one graph through this log."""

import dataclasses
from collections.abc import Collection

from torch.fx import Node

from fuse_pass.cost.model import Cost, Decision
from fuse_pass.fusion import NearMiss, Site

from . import listing
from .entries import Outcome, Report, SiteReport, source_line


class SiteLog:
    """Unless the log is `detailed`, it lists no nodes, since nobody will read them."""

    def __init__(self, detailed: bool, exact: bool) -> None:
        self.report, self.detailed = Report(), detailed
        self.prefix = "left to eager's operators: " * exact
        self.entries: dict[Node, SiteReport] = {}  # by anchor
        self.declined: set[Node] = set()  # the nodes of the sites that were left

    def decided(self, site: Site, decision: Decision) -> None:
        """Give each anchor an entry, before any edit.

        Several fusions may find the same nodes. The one that fuses them has the entry, or else the first one.
        """
        if not site.is_listed:
            return
        before = listing.text(site.nodes) if self.detailed else ""
        saved = decision.saving
        self.report._lost_to_gradients += [site.description] * decision.lacks_only_no_grad
        reason = decision.reason if decision.fuse else self.prefix + decision.reason
        for node in self.declined.intersection(site.claims) if decision.fuse else ():
            self.entries.pop(node, None)
        anchors = site.anchors + site.guests * (decision.fuse or decision.lacks_only_a_gpu)
        for family, anchor in anchors:
            if decision.fuse or anchor not in self.declined:
                outcome: Outcome = "fused" if decision.fuse else "left"
                self.entries[anchor] = SiteReport(
                    family,
                    source_line(anchor),
                    outcome,
                    reason,
                    site.description,
                    bytes_saved=round(saved.work),
                    launches_saved=int(saved.launches),
                    gpu_would_fuse=decision.lacks_only_a_gpu,
                    before=before,
                )
                saved = Cost()
        if not decision.fuse:
            own = set(site.claims).difference(guest for _, guest in site.guests)
            self.declined.update(own, (anchor for _, anchor in anchors))

    def rewritten(self, site: Site, made: Collection[Node]) -> None:
        after = listing.text(made) if self.detailed else ""
        for anchor in (anchor for _, anchor in site.anchors + site.guests if anchor in self.entries):
            self.entries[anchor] = dataclasses.replace(self.entries[anchor], after=after)

    def missed(self, miss: NearMiss, source: str) -> None:
        self.report.near_misses.append(SiteReport(miss.family, source, "left", miss.reason, miss.description))

    def note(self, text: str, *faults: Exception) -> None:
        self.report._notes.append(text)
        self.report._faults += faults

    def finish(self) -> Report:
        self.report.sites = list(self.entries.values())
        return self.report
