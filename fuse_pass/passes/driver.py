"""The driver runs each fusion over a graph. It alone handles faults, the options, the decision and the report."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.fx import Graph, Node

from fuse_kernels import hardware
from fuse_kernels._torch.write_order import has_our_op
from fuse_pass import faults
from fuse_pass._torch import fx_graph, settings
from fuse_pass._torch.workarounds import fresh_outputs
from fuse_pass.cost.model import Decision, decide
from fuse_pass.fusion import Context, Declined, Fusion, NearMiss, Site
from fuse_pass.options import Options
from fuse_pass.report.entries import Report, source_line
from fuse_pass.report.site_log import SiteLog
from fuse_pass.report.tables import counted
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_pass.verify.sites import checked
from fuse_patterns.fx.nodes import fake

from .channels_last import LAYOUT, Layout, may_change_layouts

Found = TypeVar("Found")
FAILED = Decision(False, "a fault in fuse_pass")
DISABLED = Decision(False, "disabled by fuse_pass.disable")
INEXACT = Decision(False, "eager's order of summation is not established for this family")


def run(graph: Graph, options: Options, training: bool, detailed: bool = True, barred: str | None = None) -> Report:
    """Sites are taken one at a time, so that each is matched in the graph that the earlier ones have left.

    `barred` is a reason to fuse nothing. A fault that only reads the graph ends up in the report. After one that is
    raised, the graph is of no use.
    """
    driver = _Driver(graph, options, training, SiteLog(detailed, options.exact), barred)
    misses = driver.near_misses() if detailed else []
    for fusion in options.all_fusions:
        driver.apply(fusion)
    driver.settle_layouts()
    if driver.builder.erased or has_our_op(graph):
        fresh_outputs.mark(graph)
    graph.lint()
    for miss, source in misses:
        if not any(miss.node in nodes for nodes in (driver.claimed, driver.log.declined, driver.builder.erased)):
            driver.log.missed(miss, source)
    return driver.log.finish()


class _Driver:
    def __init__(self, graph: Graph, options: Options, training: bool, log: SiteLog, barred: str | None) -> None:
        self.graph, self.options, self.training, self.log = graph, options, training, log
        self.barred = barred or settings.why_no_sites(graph, options.exact)  # This holds even under `force`.
        self.builder = GraphBuilder(graph)
        self.differentiated = fx_graph.differentiated_nodes(graph) if training else set()
        self.layout = Layout(graph, self._may_change_layout, training)
        self.claimed = fx_graph.backward_nodes(graph) if training else set()

    def near_misses(self) -> list[tuple[NearMiss, str]]:
        finders = [fusion.near_miss for fusion in self.options.all_fusions if fusion.near_miss]
        nodes = self._calls(self.claimed)
        found = (next(filter(None, (self._reading(node, find, node) for find in finders)), None) for node in nodes)
        return [(miss, source_line(miss.node)) for miss in found if miss]

    def apply(self, fusion: Fusion) -> None:
        """A site that is left keeps from later fusions only what it reserves. Its own fusion skips its nodes."""
        options = self.options
        context = Context(set(self.claimed), self.layout, options.disable, options.exact, self.training, options.force)
        waiting: Site | None = None
        count = 0
        for node in self._calls(context.claimed, fusion.roots):
            site = self._reading(node, self._match, fusion, node, context)
            both = waiting and site and waiting.merged(site)
            if waiting and site and not both:
                self._rewrite(waiting)
                waiting = None
                if not site.is_current(self.builder):
                    site = self._reading(node, self._match, fusion, node, context)
            if site is None:
                continue
            decision = self._reading(node, self._decide, site) or FAILED
            if not fusion.note:
                self.log.decided(site, decision)
            context.claimed.update(site.claims)
            if decision.fuse or decision is DISABLED:
                self.claimed.update(site.claims)
            if not (decision.fuse or decision.lacks_only_a_gpu):
                self.claimed.update(site.reserved)
            if decision.fuse and site.can_merge:
                waiting = both or site
            elif decision.fuse:
                self._rewrite(site)
            count += decision.fuse
        if waiting:
            self._rewrite(waiting)
        if fusion.note and count:
            self.log.note(fusion.note.format(count))

    def settle_layouts(self) -> None:
        if self.layout.is_worth_applying():
            self.log.note(f"layout: {counted(self.layout.convert(self.builder), 'convolution')} made channels-last")
        self.layout.propagate(self.builder)

    def _calls(self, claimed: set[Node], roots: Any = ()) -> Iterator[Node]:
        calls = [
            node for node in self.graph.nodes if node.op == "call_function" and (not roots or node.target in roots)
        ]
        return (node for node in calls if node not in self.builder.erased and node not in claimed)

    def _reading(self, node: Node, step: Callable[..., Found], *args: Any) -> Found | None:
        """Run a step at `node` that edits nothing, so that the pass can go on if it fails."""
        try:
            return step(*args)
        except Exception as error:
            if faults.must_raise(error, self.options):
                raise
            where = f"{source_line(node)} was left to {self.options.rival}"
            self.log.note(f"{where} after {faults.reason(error)}", error)
            return None

    def _match(self, fusion: Fusion, node: Node, context: Context) -> Site | None:
        site = fusion.match(node, context)
        if site is not None and not isinstance(site, Site):
            raise TypeError(f"the fusion {fusion.name} must return a Match, a Declined or None, not {site!r}")
        if site and not site.anchors:
            site.anchors, site.description = ((fusion.name, node),), site.description or fusion.name
        return site

    def _decide(self, site: Site) -> Decision:
        if site.anchors[0][0] in self.options.disable:
            return DISABLED
        if self.barred:
            return Decision(False, self.barred)
        if self.options.exact and not (site.exact or isinstance(site, Declined)):
            return INEXACT
        if isinstance(estimate := site.estimate(), str):
            return Decision(False, estimate)
        if estimate.no_kernel and settings.makes_a_package():  # The op's reference cannot stand in, even if forced.
            return Decision(False, estimate.no_kernel)
        if not self.claimed.isdisjoint(site.claims):
            return Decision(False, "it is part of another site")
        needs_backward = not (site.differentiable or self.differentiated.isdisjoint(site.nodes))
        return decide(estimate, site.description, self.options.force, needs_backward)

    def _rewrite(self, site: Site) -> None:
        first = len(self.builder.made)
        olds, news = zip(*site.emit(self.builder), strict=True)
        self.log.rewritten(site, self.builder.made[first:])
        if site.is_final:
            self.claimed.update(self.builder.made[first:])
        if self.options.verify:
            names = dict.fromkeys(f"the {family} site at {source_line(node)}" for family, node in site.anchors)
            news = tuple(checked(self.builder, " or ".join(names), self.options.exact, olds, news, site.rounds_again))
        site.replace(self.builder, list(zip(olds, news, strict=True)))

    def _may_change_layout(self, node: Node) -> bool:
        allowed = not (
            node in self.differentiated or self.options.exact or self.barred or LAYOUT in self.options.disable
        )
        return allowed and may_change_layouts() and (self.options.force or not hardware.unsupported(fake(node).device))
