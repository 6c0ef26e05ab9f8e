"""The pass over one graph: recognise each site, decide it, rewrite it; then settle the layouts."""

from collections.abc import Callable

from torch.fx import Graph, Node

from fuse_kernels import hardware
from fuse_patterns import norm_act, upsampling
from fuse_patterns.nodes import value
from fuse_patterns.sites import Site

from . import policy, rewrite
from .editor import Editor
from .layout import Layout
from .options import LAYOUT, NORM_ACT, Options
from .policy import Decision
from .report import Outcome, Report, SiteReport, source_line

FAMILIES: dict[str, Callable[[Node], Site | None]] = {NORM_ACT: norm_act.site_at}
DISABLED = Decision(False, "disabled by fuse_pass.disable")


def run(graph: Graph, options: Options, training: bool) -> Report:
    """Sites are taken one at a time, so that each is recognised in the graph that the earlier ones have left."""

    def may_change_layout(node: Node) -> bool:
        allowed = not training and LAYOUT not in options.disable
        return allowed and (options.force or not hardware.unsupported(value(node).device))

    def attempt(site: Site) -> Decision:
        if reason := policy.impossible(site):
            return Decision(False, reason)
        op = rewrite.op_for(site, layout)
        decision = policy.decide(site, rewrite.with_fake_tensors(op), options, training)
        if decision.fuse:
            rewrite.insert(editor, site, op)
        return decision

    report, editor, layout = Report(), Editor(graph), Layout(graph, may_change_layout, training)
    seen: set[Node] = set()
    for family, site_at in FAMILIES.items():
        for node in list(graph.nodes):
            if node not in editor.erased and node not in seen and (site := site_at(node)):
                seen.update(site.anchors)
                sources = list(map(source_line, site.anchors))
                decision = DISABLED if family in options.disable else attempt(site)
                outcome: Outcome = "fused" if decision.fuse else "left"
                report.sites += [SiteReport(family, source, outcome, decision.reason) for source in sources]

    upsamplings = 0
    if layout.is_worth_applying(anything_fused=bool(report.fused)):
        for node in list(graph.nodes):
            if node not in editor.erased and (site := upsampling.site_at(node)) and layout.feeds_convolution(site.end):
                upsamplings += may_change_layout(node) and attempt(site).fuse
        converted = layout.convert(editor)
        report._notes.append(f"layout: {converted} convolutions and {upsamplings} upsamplings made channels-last")
    layout.propagate(editor)
    return report
