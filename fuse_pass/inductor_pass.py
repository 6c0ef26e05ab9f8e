"""Our pass as Inductor calls it, and the settings that put it into stock Inductor."""

import functools
from collections.abc import Mapping
from typing import Any

from torch.fx import Graph

from . import cache_key, faults
from ._torch import decompositions, fx_graph, hooks, imports, settings
from ._torch.workarounds.install import install
from .dynamo_graph import has_supported_device
from .exact import eager_fallback, eager_ops
from .lowering import lower
from .options import Options
from .passes import driver
from .passes.recompose import recompose
from .report import announcing
from .report.entries import Report
from .report.recording import recording


class FusePass(hooks.ChainedPass):
    """The pass runs in Inductor's first hook, where a graph is functional and its layouts are not yet fixed."""

    def __init__(self, options: Options, training: bool | None = None, detailed: bool = True) -> None:
        self.options, self.training, self.detailed = options, training, detailed
        self.cached = not options.verify  # A check names its site by a number that only this process knows.
        self.reports: list[Report] = []  # There is one for each graph and subgraph, and none after a cache hit.

    def added_to(self, given: Mapping[str, Any]) -> dict[str, Any]:
        _prepare_inductor()
        checks = {"triton.cudagraphs": False} if self.options.verify else {}  # A check waits for the GPU.
        patched = super().added_to({settings.STATIC_LAUNCH: True, **given, **checks})
        return eager_ops.HandToEager().added_to(patched) if self.options.exact else patched

    def key(self) -> str | None:
        return cache_key.key_of(self.options, self.training) if self.cached else None

    def fuse(self, graph: Graph) -> None:
        if self.options.exact:
            eager_fallback.check(graph)
        self.reports.append(driver.run(graph, self.options, bool(self.training), self.detailed))

    def __call__(self, graph: Graph) -> None:
        self.fuse(graph)
        if self.options.exact:
            eager_ops.keep_addresses(graph)
        else:
            decompositions.decompose(decompositions.calls_of(graph, self.options.kept_whole))
        self.call_theirs(graph)


class StandalonePass(FusePass):
    """With no backend around it, the pass gets decomposed graphs, and handles its own faults and reports."""

    __reduce__ = object.__reduce__  # A serving engine pickles its settings for the processes that compile.

    def key(self) -> str | None:
        return cache_key.key_of(self.options, None, must_run=announcing.wants_report()) if self.cached else None

    def __eq__(self, other: object) -> bool:
        """Functions that are compiled with equal settings share their code, as repeated blocks must."""
        return isinstance(other, StandalonePass) and (self.options, self.theirs) == (other.options, other.theirs)

    def __hash__(self) -> int:
        return hash(self.options)

    def __call__(self, graph: Graph) -> None:
        training = hooks.is_partitioning()
        if self.options.verify and settings.makes_a_package():
            raise ValueError("verify runs in Python, so it cannot be part of an AOTInductor package")
        if self.options.force or announcing.wants_report() or has_supported_device(graph):
            report = self._fused_or_untouched(graph, training)
            if training and not self.options.force:  # A norm whose statistics are saved is not recomposed, or found.
                report._notes.append("gradients are wanted, so only attention and what needs no gradient is rewritten")
            announcing.announce(report)
            if report._lost_to_gradients:
                announcing.advise_no_grad(lambda: True)
        self.call_theirs(graph)

    def _fused_or_untouched(self, graph: Graph, training: bool) -> Report:
        try:
            with fx_graph.undone_on_error(graph):
                _prepare_inductor()
                hooks.remember_caller()
                given = set(graph.nodes)
                recompose(graph, self.options.kept_whole)
                report = driver.run(graph, self.options, training, recording(), settings.why_not_without_backend())
                whole = decompositions.calls_of(graph, self.options.kept_whole)
                decompositions.decompose(node for node in whole if node not in given)
                return report
        except Exception as error:
            if faults.must_raise(error, self.options):
                raise
            return faults.whole_graph(error, self.options.rival)


def _prepare_inductor() -> None:
    imports.require_all()
    install()
    lower.register()


def merged_with_hook(given: Mapping[str, Any], options: Options) -> tuple[dict[str, Any], Options]:
    """Our pass runs once. If the settings have it already, it leaves the hook, and its options join these."""
    rest, earlier = hooks.without_our_passes(given)
    return rest, functools.reduce(Options.merged, (each.options for each in earlier), options)


def inductor_config(given: Mapping[str, Any] | None = None, /, **options: Any) -> dict[str, Any]:
    """Return the settings that put the pass into stock Inductor, added to those that are `given`.

    The options are those of `FusedBackend`, but for `exact`. A pass that is already in the hook runs after ours.
    """
    given, chosen = merged_with_hook(given or {}, Options().updated(**options))
    if chosen.exact:
        raise ValueError("exact must also steer Dynamo and the decompositions, so it needs FusedBackend(exact=True)")
    faults.warn_if_untested()
    return StandalonePass(chosen).added_to(given)
