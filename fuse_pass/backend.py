"""The `torch.compile` backend."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

import fuse_kernels
import fuse_patterns
from fuse_kernels.op import source_hash

from . import eager_only, earlier_reads, exact, faults, fresh_outputs, lowering, pipeline, verifying_graphs, waits
from . import torch_internals as internals
from .captured import has_supported_device, wants_gradients
from .layout import library_settings
from .options import Options, split
from .recording import break_after, publish, recording
from .report import Report, joined
from .torch_internals import Inductor


class FusedBackend:
    """A configured backend for `torch.compile`. An entry in `options=` overrides the argument of the same name.

    `force` rewrites every site, on any device, whether or not it pays. `disable` names families to leave alone,
    or `layout` for the channels-last step. `verify` checks each rewritten site and graph against eager at every call.
    `exact` gives eager's bits: by our kernels where that is established, and otherwise by eager's own operators.
    """

    __name__ = "fuse_pass"

    def __init__(
        self, *, force: bool = False, disable: str | Iterable[str] = (), verify: bool = False, exact: bool = False
    ) -> None:
        self._options = Options().updated(force=force, disable=disable, verify=verify, exact=exact)

    def __call__(self, module: GraphModule, inputs: Sequence[Any], **given: Any) -> Callable[..., Any]:
        """`given` is what `torch.compile` passes on to a backend: `mode`, `options` and, in newer releases, `name`."""
        ours, inductor = self._configured(**given)
        training, compiled, report = wants_gradients(module), None, None
        faults.warn_if_untested()
        if note := waits.note_on_lost_wait(module):
            publish(Report(_notes=[note]))
            return module.forward if internals.must_compile_frame() else internals.run_frame_in_python(note)
        internals.keep_whole(module)
        if ours.exact:
            compiled, report = _compile_exactly(module, inputs, inductor, ours, training)
        elif (ours.force or (not training and has_supported_device(module))) and not inductor.why_no_sites():
            compiled, report = _compile(module, inputs, inductor, ours, training)
        compiled = compiled or inductor(module, inputs)
        if recording() and report is None:  # a cache hit, or a graph that went to Inductor untouched
            report = analyse(module, inputs, inductor, ours)
        if report:
            publish(joined([report, break_after(module)]))
            faults.warn(report, ours.rival)
        return internals.for_aot_compile(compiled)

    def _configured(self, options: Mapping[str, Any] | None = None, **given: Any) -> tuple[Options, Inductor]:
        ours, inductor = split(self._options, options or {}, **given)
        return ours, inductor.patched(exact.SETTINGS if ours.exact else {})

    def inductor_settings(self, **given: Any) -> dict[str, Any]:
        """The answer of a compiled function's `get_compiler_config`."""
        return self._configured(**given)[1].get_compiler_config()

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
    module: GraphModule, inputs: Sequence[Any], inductor: Inductor, options: Options, training: bool
) -> tuple[Callable[..., Any] | None, Report | None]:
    """With our pass. After a fault there is no function, and after a cache hit no report."""
    parts: list[Report] = []
    key = None if options.verify else _cache_key(options, training)
    try:
        internals.require_all()
        lowering.register()
        steps = _steps(options, training, parts, recording())
        if options.verify:
            with_checks = inductor.patched({"triton.cudagraphs": False}).with_pass(module, inputs, steps, key)
            steps = _steps(dataclasses.replace(options, verify=False), training, [], detailed=False)
        compiled = inductor.with_pass(module, inputs, steps, key)
    except Exception as error:
        return None, _after(error, module, inputs, inductor, options)
    if options.verify:
        compiled = verifying_graphs.checked(module, compiled, with_checks)
    return compiled, joined(parts) if parts else None


def _compile_exactly(
    module: GraphModule, inputs: Sequence[Any], inductor: Inductor, options: Options, training: bool
) -> tuple[Callable[..., Any], Report | None]:
    """Stock Inductor would change the bits, so what cannot be compiled stays with eager."""
    if eager_only.split_by_dynamo(module):
        note = "exact: a function runs in eager, since Dynamo may have split a call such as add_ with a factor"
        publish(Report(_notes=[note]))
        internals.run_frame_in_python(note)
    exact.skip_idle_dropouts(module)
    try:
        eager_only.check_captured(module, inductor, training)
        compiled, report = _compile(module, inputs, inductor, options, training)
    except eager_only.EagerOnly as why:
        return module.forward, Report(_notes=[f"exact: a graph runs in eager, since {why}"])
    return eager_only.unless_misaligned(module, compiled) if compiled else module.forward, report


def _steps(options: Options, training: bool, reports: list[Report], detailed: bool = True) -> internals.Steps:
    def run(graph: Graph) -> None:
        if options.exact:
            eager_only.check(graph)
        reports.append(pipeline.run(graph, options, training, detailed))
        if options.exact:
            exact.keep_addresses(graph)

    steps = internals.Steps(run, [fresh_outputs.keep_apart, earlier_reads.restore])
    return steps._replace(last=[exact.hand_to_eager], decomposed=exact.DECOMPOSED) if options.exact else steps


def analyse(module: GraphModule, inputs: Sequence[Any], inductor: Inductor, options: Options) -> Report:
    """What a backend with those options would report of a graph."""
    parts: list[Report] = []
    try:
        internals.require_all()
        inductor.trace_only(module, inputs, _steps(options, wants_gradients(module), parts))
    except Exception as error:
        return _after(error, module, inputs, inductor, options)
    return joined(parts)


def _after(
    error: Exception, module: GraphModule, inputs: Sequence[Any], inductor: Inductor, options: Options
) -> Report:
    if faults.must_raise(error, options):
        raise error
    if refusal := inductor.refusal(module, inputs):
        return Report(_notes=[f"torch itself cannot compile a graph: {faults.summary(refusal)}"])
    return faults.whole_graph(error, options.rival)


def _cache_key(options: Options, training: bool) -> str:
    """All that the pass depends on and Inductor's own key lacks."""
    return repr((_source_hash(), options.force, options.exact, sorted(options.disable), training, library_settings()))


@functools.cache
def _source_hash() -> str:
    return source_hash(__file__, fuse_patterns.__file__, fuse_kernels.__file__)
