"""Whether the backend is worth it for one model."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fuse_pass._torch import dynamo, inductor_compile, settings, tensor_meta
from fuse_pass.backend import fused_backend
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
        if not found:
            return "No site was found; the comparison's report has the near misses and graph breaks."
        if not fused:
            return f"No site was fused, of {found} found; print the comparison's report for the reasons."
        speed = "ties with" if abs(self.speedup - 1) <= NOISE else f"is {self.speedup:.2f}x as fast as"
        return f"fuse_pass {speed} stock Inductor, with {fused} of {found} sites fused."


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
        self.model.restore()
        self.snapshot.restore()

    def outputs(self) -> list[torch.Tensor]:
        self.rewind()
        return [tensor.cpu() for tensor in timing.outputs(self.call())]

    def start(self) -> "_Contender":
        with snapshot.same_random_numbers(), record() as self.report, settings.without_caches():
            began = time.perf_counter()
            self.first = self.outputs()
            self.first_seconds = time.perf_counter() - began
        return self

    def result(self, micros: float, on_gpu: bool, want: list[torch.Tensor]) -> Result:
        glue = peak = None
        if on_gpu:
            self.rewind()
            glue = timing.kernels(self.call, repeats=1)["glue_us"] / 1e6
            self.rewind()
            peak = timing.peak_bytes(self.call)
        error = timing.distance(self.first, want)["error"] if want else None
        return Result(micros / 1e6, glue, peak, max(self.first_seconds - micros / 1e6, 0.0), error)


def compare(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Measure `model(*args, **kwargs)` in eager, under stock Inductor and under `fused_backend`.

    Every call starts from the same arguments and buffers, and both compilations are cold. Progress goes to stderr.
    """
    rows, report = _measure(model, (args, kwargs), NAMES[1:])
    if "fuse_pass" not in rows:
        _progress(4, "starting again for fuse_pass, since Dynamo gave a function up under inductor")
        later, report = _measure(model, (args, kwargs), ["fuse_pass"])
        rows |= later
    return Comparison(replace(rows["eager"], compile_seconds=0.0), rows["inductor"], rows["fuse_pass"], report)


def _measure(model: Callable[..., Any], arguments: Any, names: Sequence[str]) -> tuple[dict[str, Result], Report]:
    """Measure eager and those backends, and return the last one's report too.

    It stops at a backend under which Dynamo gives a function up, since Dynamo would skip that for the next one too.
    """
    weights = [weight for module in tensor_meta.modules_of(model) for weight in module.parameters(recurse=False)]
    tensors = [*weights, *tensor_meta.tensors_in(arguments)]
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    # New objects, for which Dynamo has no compiled code yet.
    stock = functools.partial(inductor_compile.Inductor())
    backends = {"inductor": stock, "fuse_pass": functools.partial(fused_backend)}
    ways = {name: torch.compile(model, backend=backends[name]) for name in names}
    with dynamo.leaving_no_trace(model, keep_compiled=False), contextlib.ExitStack() as stack:
        stack.enter_context(snapshot.same_random_numbers())
        stack.callback((state := snapshot.of_model(model)).restore)
        eager = _Contender(functools.partial(_in_eager, model), arguments, state)
        contenders = {name: _Contender(way, arguments, state) for name, way in ways.items()}
        _progress(1, "running in eager")
        started = {"eager": eager.start()}
        torch.compile(torch.neg, backend=stock)(torch.ones(8, device=device))  # the compiler's own start
        for name in names:
            _progress(1 + NAMES.index(name), f"compiling with {name}")
            started[name] = last = contenders[name].start()
            if any(each.eager for each in last.report.graph_breaks):
                break
        _progress(4, "timing")
        flush = timing.cache_flusher() if device.type == "cuda" else None
        samplers = {name: timing.timed(each.call, False, flush, each.rewind) for name, each in started.items()}
        micros, want, eager.first = timing.medians(samplers), eager.first, eager.outputs()
        rows = {name: each.result(micros[name], flush is not None, want) for name, each in started.items()}
    return rows, last.report


def _in_eager(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the model in eager, even if it has been compiled."""
    with torch.compiler.set_stance("force_eager"):
        return model(*args, **kwargs)


def _progress(step: int, doing: str) -> None:
    print(f"fuse_pass.compare [{step}/4] {doing}", file=sys.stderr, flush=True)
