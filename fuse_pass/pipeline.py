"""The pass over one graph: recognise each site, decide it, rewrite it; then settle the layouts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch.fx import Graph, Node

from fuse_kernels import hardware
from fuse_kernels.torch_internals import has_our_op
from fuse_patterns import norm_act, qk_norm_rope, residual_stream, upsampling
from fuse_patterns.near_misses import NearMiss, near_miss_at
from fuse_patterns.nodes import value
from fuse_patterns.plain_arithmetic import is_plain
from fuse_patterns.row_sites import RowSite, exactly
from fuse_patterns.sites import Site

from . import faults, fresh_outputs, image_costs, image_rewrite, masks, policy, row_costs, row_rewrite, verifying
from . import torch_internals as internals
from .account import Account, Anchors
from .editor import Check, Editor
from .layout import Layout, may_change_layouts
from .options import LAYOUT, NORM_ACT, Options
from .paired_tables import PairedTables
from .policy import Decision
from .real_tables import RealTables
from .report import Report, source_line
from .tables import counted

Recogniser = Callable[[Node, Collection[Node]], RowSite | None]
Found = TypeVar("Found")
FAILED = Decision(False, "a fault in fuse_pass")
DISABLED = Decision(False, "disabled by fuse_pass.disable")


def run(graph: Graph, options: Options, training: bool, detailed: bool = True) -> Report:
    """Sites are taken one at a time, so that each is recognised in the graph that the earlier ones have left.

    A fault that only reads the graph ends up in the report. After one that is raised, the graph is of no use.
    """
    state = _Pass(graph, options, training, Account(detailed, options.exact))
    misses = state.near_misses()
    state.image_sites()
    state.row_sites(qk_norm_rope.site_at)  # larger patterns first
    state.row_sites(qk_norm_rope.unrotated_site_at)
    state.claim_disabled_cores()
    state.row_sites(residual_stream.site_at)
    state.share_masks()
    state.settle_layouts()
    if has_our_op(graph):
        fresh_outputs.mark(graph)
    graph.lint()
    for miss, source in misses:
        if miss.node not in state.claimed and miss.node not in state.editor.erased:
            state.account.missed(miss, source)
    return state.report


def _exactly(site_at: Recogniser, node: Node, claimed: Collection[Node]) -> RowSite | None:
    return (site := site_at(node, claimed)) and exactly(site)


class _Pass:
    def __init__(self, graph: Graph, options: Options, training: bool, account: Account) -> None:
        self.graph, self.options, self.training = graph, options, training
        self.barred = internals.why_no_sites(graph, options.exact)  # a reason that holds even under `force`
        self.account, self.report, self.editor = account, account.report, Editor(graph)
        self.layout = Layout(graph, self._may_change_layout, training)
        self.tables = RealTables(self.editor, only_moves=options.exact)
        self.pairs = PairedTables(self.editor)
        self.claimed = internals.backward_nodes(graph) if training else set()

    def _unclaimed(self) -> Iterator[Node]:
        return (node for node in list(self.graph.nodes) if node not in self.editor.erased and node not in self.claimed)

    def _reading(self, step: Callable[..., Found], node: Node, *args: Any) -> Found | None:
        """A step at `node` that edits nothing, so that the pass can go on if it fails."""
        try:
            return step(*args)
        except Exception as error:
            if faults.must_raise(error, self.options):
                raise
            self.report._faults.append(error)
            self.account.note(f"{source_line(node)} was left to {self.options.rival} after {faults.reason(error)}")
            return None

    def _check(self, anchors: Anchors) -> Check:
        """For the rewrite that follows."""
        first = len(self.editor.made)

        def check(olds: Sequence[Node], news: Sequence[Node]) -> Sequence[Node]:
            self.account.replaced(anchors, self.editor.made[first:])
            if not self.options.verify:
                return news
            name = " or ".join(dict.fromkeys(f"the {family} site at {source_line(node)}" for family, node in anchors))
            return verifying.checked(self.editor, name or "an upsampling", self.options.exact, olds, news)

        return check

    def near_misses(self) -> list[tuple[NearMiss, str]]:
        found = (self._reading(near_miss_at, node, node) for node in self._unclaimed() if self.account.detailed)
        return [(miss, source_line(miss.node)) for miss in found if miss]

    def image_sites(self) -> None:
        for node in self._unclaimed():
            if site := self._reading(norm_act.site_at, node, node):
                self.claimed.update(site.anchors, site.chain.nodes)
                anchors = [(NORM_ACT, anchor) for anchor in site.anchors]
                self.account.describe(anchors, site.nodes, image_costs.contents(site))
                self.account.settle(
                    anchors, DISABLED if NORM_ACT in self.options.disable else self._attempt(site, anchors)
                )

    def _attempt(self, site: Site, anchors: Anchors = ()) -> Decision:
        if self.options.exact:
            return Decision(False, "eager's order of summation is not established for this family")
        if reason := self.barred or image_costs.impossible(site):
            return Decision(False, reason)
        op = image_rewrite.op_for(site, self.layout)
        fake = image_rewrite.with_fake_tensors(op)
        if reason := fake.unsupported():
            return Decision(False, reason)
        decision = policy.decide(image_costs.costs(site, fake, self.layout), self.options, self.training)
        if decision.fuse:
            image_rewrite.insert(self.editor, site, op, self._check(anchors))
        return decision

    def claim_disabled_cores(self) -> None:
        """So that no neighbour of another family takes them in."""
        for node in self._unclaimed() if self.options.disable else ():
            if (core := residual_stream.core_at(node)) and core.family in self.options.disable:
                self.account.describe([(core.family, node)], core.nodes, core.step)
                self.account.settle([(core.family, node)], DISABLED)
                self.claimed.update(core.nodes)

    def row_sites(self, site_at: Recogniser) -> None:
        """A site waits for the next, with which it may share a launch, as q does with k."""
        waiting: RowSite | None = None
        site_at = partial(_exactly, site_at) if self.options.exact else site_at
        for node in self._unclaimed():
            site = self._reading(site_at, node, node, self.claimed)
            if site and waiting and not row_costs.should_share_a_launch(waiting, site):
                self._insert(waiting)
                waiting = None
                if not (
                    self.editor.erased.isdisjoint([*site.nodes, *site.needs]) and (site.lost or site.is_one_step())
                ):
                    site = self._reading(site_at, node, node, self.claimed)
            if site:
                decision = self._reading(self._decide, node, site) or FAILED
                self.account.describe(site.anchors, site.nodes, " + ".join(site.steps))
                self.account.settle(site.anchors, decision)
                self.claimed.update(site.nodes)
                if decision.fuse:
                    waiting = waiting.joined(site) if waiting else site
        if waiting:
            self._insert(waiting)

    def _insert(self, site: RowSite) -> None:
        row_rewrite.insert(self.editor, self.tables, self.pairs.halved(site), self._check(site.anchors))

    def _decide(self, site: RowSite) -> Decision:
        if site.family in self.options.disable:
            return DISABLED
        if reason := self.barred or site.lost:
            return Decision(False, reason)
        op = row_rewrite.with_fake_tensors(site)
        if reason := op.unsupported():
            return Decision(False, reason)
        costs = row_costs.costs(site, op, self.layout)
        if self.options.exact and not all(map(is_plain, site.nodes)):  # an operator of eager is a barrier too
            costs = replace(costs, before=0, after=0, launches=0)
        return policy.decide(costs, self.options, self.training)

    def share_masks(self) -> None:
        if set(self.report.fused) - {NORM_ACT} and not self.training and (shared := masks.share(self.editor)):
            self.account.note(f"masks: {shared} attention layers read an earlier one's")

    def _may_change_layout(self, node: Node) -> bool:
        allowed = not (self.training or self.options.exact or self.barred or LAYOUT in self.options.disable)
        return allowed and may_change_layouts() and (self.options.force or not hardware.unsupported(value(node).device))

    def settle_layouts(self) -> None:
        layout, upsamplings = self.layout, 0
        if layout.is_worth_applying(anything_fused=bool(self.report.fused[NORM_ACT])):
            for node in self._unclaimed():
                if (site := upsampling.site_at(node)) and layout.feeds_convolution(site.end):
                    upsamplings += self._may_change_layout(node) and self._attempt(site).fuse
            converted = counted(layout.convert(self.editor), "convolution")
            self.account.note(f"layout: {converted} and {counted(upsamplings, 'upsampling')} made channels-last")
        layout.propagate(self.editor)
