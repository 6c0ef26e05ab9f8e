"""Whether the backend is worth it for one model."""

import contextlib
import copy
import functools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule

from fuse_pass import options as our_options
from fuse_pass._torch import dynamo, hooks, inductor_compile, settings, tensor_meta
from fuse_pass._torch.writes import Writes
from fuse_pass.backend import FusedBackend, fused_backend
from fuse_pass.report import tables
from fuse_pass.report.entries import Report
from fuse_pass.report.recording import record

from . import snapshot, timing

NOISE = 0.02
NAMES = ("eager", "inductor", "fuse_pass")


@dataclass(frozen=True)
class Result:
    """What only a GPU can measure is None elsewhere."""

    seconds: float
    glue_seconds: float | None
    peak_bytes: int | None
    compile_seconds: float  # what the first call took beyond a later one
    error: float | None  # the relative L2 distance from eager's first call, of the worst tensor returned
    samples: tuple[float, ...] = field(repr=False)  # the seconds of each timed call, whose median is `seconds`


@dataclass(frozen=True)
class Comparison:
    eager: Result
    inductor: Result
    fuse_pass: Result
    report: Report

    @property
    def speedup(self) -> float:
        """This is our speed over stock Inductor's."""
        return self.inductor.seconds / self.fuse_pass.seconds

    @property
    def interval(self) -> tuple[float, float]:
        """This is a 95% confidence interval of `speedup`."""
        return timing.interval(self.inductor.samples, self.fuse_pass.samples)

    def to_json(self) -> str:
        """Return an object with `speedup`, `interval`, `eager`, `inductor`, `fuse_pass` and `report`."""
        rows = {name: dict(vars(getattr(self, name))) for name in NAMES}
        for row in rows.values():
            if not math.isfinite(row["error"] or 0):  # JSON has no such number.
                row["error"] = str(row["error"])
        report = json.loads(self.report.to_json())
        return json.dumps({"speedup": self.speedup, "interval": self.interval, **rows, "report": report}, indent=1)

    def __str__(self) -> str:
        rows = [
            [
                *(name, _milliseconds(row.seconds), _milliseconds(row.glue_seconds), tables.size(row.peak_bytes or 0)),
                *(("-", "-") if row is self.eager else (f"{row.compile_seconds:.1f} s", _distance(row.error))),
            ]
            for name, row in ((name, getattr(self, name)) for name in NAMES)
        ]
        header = ["", "time", "glue", "peak memory", "compile", "distance from eager"]
        lines = [tables.table(header, rows), "", self._verdict()]
        if self.eager.error:
            lines.append(f"Two calls in eager are {self.eager.error:.1e} apart, through random numbers or kept state.")
        return "\n".join(lines)

    def _verdict(self) -> str:
        fused, found = self.report.fused.total(), self.report.found.total()
        if not self.report.graphs:
            return "Nothing was compiled; the comparison's report has the graph breaks."
        if not found:
            return "No site was found; the comparison's report has the near misses and graph breaks."
        if not fused and (would := sum(site.gpu_would_fuse for site in self.report.sites)):
            return f"No site was fused here; a supported GPU would fuse {would} of {found}."
        if not fused:
            return f"No site was fused, of {found} found; print the comparison's report for the reasons."
        low, high = self.interval
        ties = low <= 1 <= high or abs(self.speedup - 1) <= NOISE
        speed = "ties with" if ties else f"is {self.speedup:.2f}x as fast as"
        interval = f"95% interval {low:.2f}x to {high:.2f}x"
        return f"fuse_pass {speed} stock Inductor ({interval}), with {fused} of {found} sites fused."


def _distance(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1e3 * seconds:.3f} ms"


class _Contender:
    """One way to run the model, with its own copy of the arguments."""

    def __init__(self, fn: Callable[..., Any], arguments: Any, model: snapshot.Snapshot) -> None:
        (args, kwargs), self.snapshot = snapshot.copied(arguments)
        self.call, self.model = functools.partial(fn, *args, **kwargs), model

    def rewind(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        self.model.restore()
        self.snapshot.restore()

    def outputs(self) -> list[torch.Tensor]:
        self.rewind()
        return [tensor.cpu() for tensor in timing.outputs(self.call())]

    def find_other_state(self) -> None:
        """Add whatever else a call writes, such as parameters or global tensors, to the model's snapshot.

        A second call finds the state that the first has made, as an optimiser does.
        """
        for _ in range(2):
            self.rewind()
            with Writes(self.model.tensors, (tensor for tensor, _ in self.model.tensors + self.snapshot.tensors)):
                self.call()

    def start(self) -> "_Contender":
        with snapshot.same_random_numbers(), record() as self.report, settings.without_caches():
            began = time.perf_counter()
            self.first = self.outputs()
            self.first_seconds = time.perf_counter() - began
        return self

    def result(self, micros: Sequence[float], on_gpu: bool, replays: bool, want: list[torch.Tensor]) -> Result:
        """A call that `replays` a CUDA graph allocates nothing, so its peak of memory would mislead."""
        glue = peak = None
        if on_gpu:
            self.rewind()
            glue = timing.kernels(self.call, repeats=1)["glue_us"] / 1e6
            self.rewind()
            peak = None if replays else timing.peak_bytes(self.call)
        error = timing.distance(self.first, want)["error"] if want else None
        seconds = statistics.median(samples := tuple(each / 1e6 for each in micros))
        return Result(seconds, glue, peak, max(self.first_seconds - seconds, 0.0), error, samples)


def compare(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Measure `model(*args, **kwargs)` in eager, under stock Inductor and under `fused_backend`.

    Every call starts from the same arguments and tensors, and both compilations are cold. Progress goes to stderr.
    """
    return compare_with()(model, *args, **kwargs)


def compare_with(*, backend: FusedBackend | str = fused_backend, **keywords: Any) -> Callable[..., Comparison]:
    """Return a `compare` that compiles with those keywords of `torch.compile`, such as `mode` and `dynamic`.

    Stock Inductor gets them too, but for the `backend` and our `options`.
    """
    ours = fused_backend if backend == "fuse_pass" else backend
    if not isinstance(ours, FusedBackend):
        raise TypeError(f"backend must be a FusedBackend or 'fuse_pass', not {backend!r}")
    return functools.partial(_compare, _Deployment(ours, keywords))


class _Deployment:
    """How the user would compile. A wrong mode or option raises here, before anything is measured."""

    def __init__(self, backend: FusedBackend, keywords: Mapping[str, Any]) -> None:
        self.backends: dict[str, Any] = {"inductor": _stock, "fuse_pass": backend}
        self.keywords = keywords
        trial = self._compiled(torch.neg, backend, fullgraph=False)  # Under `fullgraph`, torch keeps no config.
        self.cuda_graphs = trial.get_compiler_config()["triton.cudagraphs"]

    def compiled(self, model: Callable[..., Any], name: str) -> Callable[..., Any]:
        """The backend is a new object, for which Dynamo has no compiled code yet."""
        return self._compiled(model, functools.partial(self.backends[name]))

    def _compiled(self, model: Callable[..., Any], backend: Any, **changes: Any) -> Any:
        keywords = {**self.keywords, **changes}
        keywords["options"] = copy.copy(keywords.get("options"))  # `torch.compile` takes entries out of it.
        return torch.compile(model, backend=backend, **keywords)


def _stock(module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, **given: Any) -> Any:
    """Compile with Inductor alone, even if its settings hold our options or our pass."""
    theirs = {name: value for name, value in (options or {}).items() if name not in our_options.NAMES}
    inductor = inductor_compile.Inductor(options=theirs, **given)
    return inductor.patched(hooks.without_our_passes(inductor.config)[0])(module, inputs)


def _compare(how: _Deployment, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    rows, report = _measure(how, model, (args, kwargs), NAMES[1:])
    if "fuse_pass" not in rows:
        _progress(4, "starting again for fuse_pass, since Dynamo gave a function up under inductor")
        later, report = _measure(how, model, (args, kwargs), ["fuse_pass"])
        rows |= later
    return Comparison(replace(rows["eager"], compile_seconds=0.0), rows["inductor"], rows["fuse_pass"], report)


def _measure(
    how: _Deployment, model: Callable[..., Any], arguments: Any, names: Sequence[str]
) -> tuple[dict[str, Result], Report]:
    """Measure eager and those backends, and return the last one's report too.

    It stops at a backend under which Dynamo gives a function up, since Dynamo would skip that for the next one too.
    """
    weights = [weight for module in tensor_meta.modules_of(model) for weight in module.parameters(recurse=False)]
    tensors = [*weights, *tensor_meta.tensors_in(arguments)]
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    ways = {name: how.compiled(model, name) for name in names}
    with dynamo.leaving_no_trace(model, keep_compiled=False), contextlib.ExitStack() as stack:
        stack.enter_context(snapshot.same_random_numbers())
        stack.callback((state := snapshot.of_model(model)).restore)
        eager = _Contender(functools.partial(_in_eager, model), arguments, state)
        contenders = {name: _Contender(way, arguments, state) for name, way in ways.items()}
        _progress(1, "running in eager")
        eager.find_other_state()
        started = {"eager": eager.start()}
        torch.compile(torch.neg, backend=functools.partial(_stock))(
            torch.ones(8, device=device)
        )  # the compiler's own start
        for name in names:
            _progress(1 + NAMES.index(name), f"compiling with {name}")
            started[name] = last = contenders[name].start()
            if any(each.eager for each in last.report.graph_breaks):
                break
        _progress(4, "timing")
        flush = timing.cache_flusher() if device.type == "cuda" else None
        samplers = {name: timing.timed(each.call, False, flush, each.rewind) for name, each in started.items()}
        micros, want, eager.first = timing.interleaved(samplers), eager.first, eager.outputs()
        rows = {
            name: each.result(micros[name], flush is not None, how.cuda_graphs and each is not eager, want)
            for name, each in started.items()
        }
    return rows, last.report


def _in_eager(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the model in eager, even if it has been compiled."""
    with torch.compiler.set_stance("force_eager"):
        return model(*args, **kwargs)


def _progress(step: int, doing: str) -> None:
    print(f"fuse_pass.compare [{step}/4] {doing}", file=sys.stderr, flush=True)
