"""The `torch.compile` backend."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.fx import Graph, GraphModule

import fuse_kernels
import fuse_patterns

from . import eager_only, earlier_reads, exact, faults, lowering, pipeline
from . import torch_internals as internals
from .captured import has_supported_device, wants_gradients
from .layout import uses_tf32
from .options import Options, split
from .recording import break_after, publish, recording
from .report import Report, joined
from .waits import Waits


class FusedBackend:
    """A configured backend for `torch.compile`. An entry in `options=` overrides the argument of the same name.

    `force` rewrites every site, on any device, whether or not it pays. `disable` names families to leave alone,
    or `layout` for the channels-last step. `verify` checks each rewritten site against eager at every call.
    `exact` gives eager's bits: by our kernels where that is established, and otherwise by eager's own operators.
    """

    __name__ = "fuse_pass"

    def __init__(
        self, *, force: bool = False, disable: str | Iterable[str] = (), verify: bool = False, exact: bool = False
    ) -> None:
        self._options = Options().updated(force=force, disable=disable, verify=verify, exact=exact)

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours, theirs = split(self._options, options or {})
        settings, training = internals.inductor_settings(mode, theirs), wants_gradients(module)
        faults.warn_if_untested()
        internals.keep_whole(module)
        waits, compiled, report = Waits(module), None, None
        if ours.exact:
            settings |= exact.SETTINGS
            compiled, report = _compile_exactly(module, inputs, settings, ours, training)
        elif ours.force or (not training and has_supported_device(module)):
            compiled, report = _compile(module, inputs, settings, ours, training)
        compiled = compiled or internals.compile_stock(module, inputs, settings)
        if recording() and report is None:  # a cache hit, or a graph that went to Inductor untouched
            report = analyse(module, inputs, settings, ours)
        if report:
            publish(joined([report, break_after(module)]))
            faults.warn(report, ours.rival)
        return waits.around(compiled)

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        internals.reset_cuda_graphs()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FusedBackend) and self._options == other._options

    def __hash__(self) -> int:
        return hash(self._options)

    def __repr__(self) -> str:
        own = self._options
        return f"FusedBackend(force={own.force}, disable={sorted(own.disable)}, verify={own.verify}, exact={own.exact})"


fused_backend = FusedBackend()


def _compile(
    module: GraphModule, inputs: Sequence[Any], settings: dict[str, Any], options: Options, training: bool
) -> tuple[Callable[..., Any] | None, Report | None]:
    """With our pass. After a fault there is no function, and after a cache hit no report."""
    parts: list[Report] = []

    key = None if options.verify else _cache_key(options, training)
    settings = settings | {"triton.cudagraphs": False} if options.verify else settings
    try:
        internals.require_all()
        lowering.register()
        compiled = internals.compile_with_pass(
            module, inputs, settings, _steps(options, training, parts, recording()), key
        )
    except Exception as error:
        return None, _after(error, options)
    return compiled, joined(parts) if parts else None


def _compile_exactly(
    module: GraphModule, inputs: Sequence[Any], settings: dict[str, Any], options: Options, training: bool
) -> tuple[Callable[..., Any], Report | None]:
    """Stock Inductor would change the bits, so what cannot be compiled stays with eager."""
    if eager_only.split_by_dynamo(module):
        note = "exact: a function runs in eager, since Dynamo may have split a call such as add_ with a factor"
        publish(Report(_notes=[note]))
        internals.run_frame_in_eager(note)
    exact.skip_idle_dropouts(module)
    call = eager_only.retraced(module)
    try:
        if reason := "gradients are wanted" if training else call and f"tracing changes the bits of {call}":
            raise eager_only.EagerOnly(reason)
        compiled, report = _compile(module, inputs, settings, options, training)
    except eager_only.EagerOnly as why:
        return module.forward, Report(_notes=[f"exact: a graph runs in eager, since {why}"])
    return compiled or module.forward, report


def _steps(options: Options, training: bool, reports: list[Report], detailed: bool = True) -> internals.Steps:
    def run(graph: Graph) -> None:
        if options.exact:
            eager_only.check(graph)
        reports.append(pipeline.run(graph, options, training, detailed))
        if options.exact:
            exact.keep_addresses(graph)

    steps = internals.Steps(run, [earlier_reads.restore])
    return steps._replace(last=[exact.hand_to_eager], decomposed=exact.DECOMPOSED) if options.exact else steps


def analyse(module: GraphModule, inputs: Sequence[Any], settings: dict[str, Any], options: Options) -> Report:
    """What a backend with those options would report of a graph."""
    parts: list[Report] = []
    try:
        internals.require_all()
        internals.trace_only(module, inputs, settings, _steps(options, wants_gradients(module), parts))
    except Exception as error:
        return _after(error, options)
    return joined(parts)


def _after(error: Exception, options: Options) -> Report:
    if faults.must_raise(error, options):
        raise error
    return faults.whole_graph(error, options.rival)


def _cache_key(options: Options, training: bool) -> str:
    """All that the pass depends on and Inductor's own key lacks."""
    return repr((_source_hash(), options.force, options.exact, sorted(options.disable), training, uses_tf32()))


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    for package in (__file__, fuse_patterns.__file__, fuse_kernels.__file__):
        for path in sorted(Path(package).parent.rglob("*.py")):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()
