"""The `torch.compile` backend."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import faults
from ._torch import dynamo, imports, inductor_compile
from ._torch.decompositions import Table
from ._torch.inductor_compile import Inductor
from ._torch.workarounds import marker_comparison, stream_waits
from .dynamo_graph import has_supported_device, wants_gradients
from .exact import eager_fallback, eager_ops
from .fusion import Fusion
from .inductor_pass import FusePass, merged_with_hook
from .options import Options, split
from .report import announcing
from .report.entries import Report, joined
from .report.recording import break_after, publish, recording
from .verify import graphs


class _Name(str):
    """JSON writes a user's fusion as its name, while a copy of the backend gets the fusion itself."""

    fusion: Fusion

    @classmethod
    def of(cls, fusion: Fusion) -> "_Name":
        name = cls(fusion.name)
        name.fusion = fusion
        return name


class FusedBackend(dict[str, Any]):
    """A configured backend for `torch.compile`. An entry in `options=` overrides the argument of the same name.

    `force` rewrites every site, on any device, whether or not it pays. `disable` names families to leave alone,
    or `layout` for the channels-last step. `verify` checks each rewritten site and graph against eager at every call.
    `exact` gives eager's bits: by our kernels where that is established, and otherwise by eager's own operators.
    `fusions` are the user's own, which run before ours.

    It is a dict of these arguments only so that `json` can write it, as transformers does to save a `CompileConfig`.
    """

    __name__ = "fuse_pass"

    def __init__(
        self,
        items: Iterable[tuple[str, Any]] = (),  # `dataclasses.asdict` copies a dict through this.
        /,
        *,
        force: bool = False,
        disable: str | Iterable[str] = (),
        verify: bool = False,
        exact: bool = False,
        fusions: Iterable[Fusion] = (),
    ) -> None:
        given = {"force": force, "disable": disable, "verify": verify, "exact": exact, "fusions": fusions}
        if "fusions" in (copied := dict(items)):
            copied["fusions"] = [getattr(each, "fusion", each) for each in copied["fusions"]]
        self._options = own = Options().updated(**given | copied)
        super().__init__(vars(own), disable=sorted(own.disable), fusions=[*map(_Name.of, own.fusions)])

    def __call__(self, module: GraphModule, inputs: Sequence[Any], **given: Any) -> Callable[..., Any]:
        """`given` is what `torch.compile` passes on to a backend: `mode`, `options` and, in newer releases, `name`."""
        ours, inductor = self._configured(**given)
        training, compiled, report = wants_gradients(module), None, None
        faults.warn_if_untested()
        if note := stream_waits.note_on_lost_wait(module):
            publish(Report(_notes=[note]))
            return module.forward if dynamo.must_compile_frame() else dynamo.run_frame_in_python(note)
        marker_comparison.keep_whole(module)
        if training and not (ours.exact or ours.force) and has_supported_device(module.graph):
            announcing.advise_no_grad(lambda: _no_grad_fuses_more(module, inputs, inductor, ours))
        if ours.exact:
            compiled, report = _compile_exactly(module, inputs, inductor, ours, training)
        elif (ours.force or has_supported_device(module.graph)) and not inductor.why_no_sites():
            compiled, report = _compile(module, inputs, inductor, ours, training)
        compiled = compiled or inductor(module, inputs)
        if report is None and announcing.wants_report():  # a cache hit, or a graph that went to Inductor untouched
            report = analyse(module, inputs, inductor, ours)
        announcing.announce(report and joined([report, break_after(module)]), ours.rival)
        return dynamo.for_aot_compile(compiled)

    def _configured(self, options: Mapping[str, Any] | None = None, **given: Any) -> tuple[Options, Inductor]:
        ours, inductor = split(self._options, options or {}, **given)
        rest, ours = merged_with_hook(inductor.config, ours)
        return ours, inductor.patched(rest | (eager_ops.SETTINGS if ours.exact else {}))

    def inductor_settings(self, **given: Any) -> dict[str, Any]:
        """Return the answer of a compiled function's `get_compiler_config`."""
        return self._configured(**given)[1].get_compiler_config()

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        inductor_compile.reset_cuda_graphs()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FusedBackend) and self._options == other._options

    __ne__ = object.__ne__

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._options)

    def __repr__(self) -> str:
        own = self._options
        flags = f"force={own.force}, disable={sorted(own.disable)}, verify={own.verify}, exact={own.exact}"
        return f"FusedBackend({flags}{f', fusions={[each.name for each in own.fusions]}' * bool(own.fusions)})"


fused_backend = FusedBackend()


def _compile(
    module: GraphModule, inputs: Sequence[Any], inductor: Inductor, options: Options, training: bool
) -> tuple[Callable[..., Any] | None, Report | None]:
    """Compile with our pass. After a fault there is no function, and after a cache hit no report."""

    def compiled_with(fuse: FusePass) -> Any:
        return inductor.patched(fuse.added_to(inductor.config)).with_table(module, inputs, _table(inductor, options))

    fuse = FusePass(options, training, recording())
    try:
        compiled = compiled_with(fuse)
        if options.verify:
            unchecked = FusePass(dataclasses.replace(options, verify=False), training, detailed=False)
            unchecked.cached = False
            compiled = graphs.checked(module, compiled_with(unchecked), compiled)
    except Exception as error:
        return None, _after(error, module, inputs, inductor, options)
    return compiled, joined(fuse.reports) if fuse.reports else None


def _compile_exactly(
    module: GraphModule, inputs: Sequence[Any], inductor: Inductor, options: Options, training: bool
) -> tuple[Callable[..., Any], Report | None]:
    """Stock Inductor would change the bits, so what cannot be compiled stays with eager."""
    if eager_fallback.split_by_dynamo(module):
        note = "exact: a function runs in eager, since Dynamo may have split a call such as add_ with a factor"
        publish(Report(_notes=[note]))
        dynamo.run_frame_in_python(note)
    eager_ops.skip_idle_dropouts(module)
    try:
        eager_fallback.check_captured(module, inductor, training)
        compiled, report = _compile(module, inputs, inductor, options, training)
    except eager_fallback.EagerOnly as why:
        return module.forward, Report(_notes=[f"exact: a graph runs in eager, since {why}"])
    return eager_fallback.unless_misaligned(module, compiled) if compiled else module.forward, report


def _table(inductor: Inductor, options: Options) -> Table:
    return inductor.table(options.kept_whole, eager_ops.DECOMPOSED if options.exact else None)


def analyse(
    module: GraphModule, inputs: Sequence[Any], inductor: Inductor, options: Options, no_grad: bool = False
) -> Report:
    """Return what a backend with those options would report of a graph, or of that graph under `no_grad`."""
    fuse = FusePass(options, wants_gradients(module) and not no_grad)
    try:
        imports.require_all()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not no_grad):
            inductor.trace_only(module, inputs, _table(inductor, options), fuse.fuse)
    except Exception as error:
        return _after(error, module, inputs, inductor, options)
    return joined(fuse.reports)


def _no_grad_fuses_more(module: GraphModule, inputs: Sequence[Any], inductor: Inductor, options: Options) -> bool:
    options = dataclasses.replace(options, verify=False)
    fused = analyse(module, inputs, inductor, options, no_grad=True).fused
    return bool(fused and fused - analyse(module, inputs, inductor, options).fused)


def _after(
    error: Exception, module: GraphModule, inputs: Sequence[Any], inductor: Inductor, options: Options
) -> Report:
    if faults.must_raise(error, options):
        raise error
    if refusal := inductor.refusal(module, inputs):
        return Report(_notes=[f"torch itself cannot compile a graph: {faults.summary(refusal)}"])
    return faults.whole_graph(error, options.rival)
