"""Whether the backend is worth it for one model."""

import copy
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import measuring, tables
from . import torch_internals as internals
from .backend import fused_backend
from .report import Report, record

NOISE = 0.02
BACKENDS = {"eager": None, "inductor": "inductor", "fuse_pass": fused_backend}


@dataclass(frozen=True)
class Result:
    """What only a GPU can measure is None elsewhere."""

    seconds: float
    glue_seconds: float | None
    peak_bytes: int | None
    compile_seconds: float  # what the first call took beyond a later one
    error: float  # the relative L2 distance from eager, of the worst output


@dataclass(frozen=True)
class Comparison:
    eager: Result
    inductor: Result
    fuse_pass: Result
    report: Report

    @property
    def speedup(self) -> float:
        """Over stock Inductor."""
        return self.inductor.seconds / self.fuse_pass.seconds

    def __str__(self) -> str:
        rows = [
            [
                *(name, _milliseconds(row.seconds), _milliseconds(row.glue_seconds), tables.size(row.peak_bytes or 0)),
                *(("-", "-") if row is self.eager else (f"{row.compile_seconds:.1f} s", f"{row.error:.1e}")),
            ]
            for name, row in ((name, getattr(self, name)) for name in BACKENDS)
        ]
        header = ["", "time", "glue", "peak memory", "compile", "distance from eager"]
        return f"{tables.table(header, rows)}\n\n{self._verdict()}"

    def _verdict(self) -> str:
        fused, found = self.report.fused.total(), self.report.found.total()
        if not fused:
            return f"None of {found} sites was fused; print the comparison's report for the reasons."
        speed = "ties with" if abs(self.speedup - 1) <= NOISE else f"is {self.speedup:.2f}x as fast as"
        return f"fuse_pass {speed} stock Inductor, with {fused} of {found} sites fused."


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1e3 * seconds:.3f} ms"


def compare(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Measure `model(*args, **kwargs)` in eager, under stock Inductor and under `fused_backend`.

    Each makes 22 calls on its own copy of the arguments. Progress goes to stderr.
    """
    calls, firsts, results, reports = {}, {}, {}, {}
    with internals.leaving_no_trace():
        for step, (name, backend) in enumerate(BACKENDS.items(), 1):
            _progress(step, f"compiling with {name}" if backend else "running in eager")
            calls[name] = _bound(torch.compile(model, backend=backend) if backend else model, args, kwargs)
            with torch.random.fork_rng(_gpus()), record() as reports[name]:
                start = time.perf_counter()
                results[name] = [tensor.cpu() for tensor in measuring.outputs(calls[name]())]
                firsts[name] = time.perf_counter() - start
        _progress(4, "timing")
        on_gpu = any(leaf.is_cuda for leaf in _tensors(model, args, kwargs))
        flush = measuring.cache_flusher() if on_gpu else None
        micros = measuring.medians({name: measuring.timed(call, False, flush) for name, call in calls.items()})
        rows = [
            Result(
                micros[name] / 1e6,
                measuring.kernels(call)["glue_us"] / 1e6 if on_gpu else None,
                measuring.peak_bytes(call) if on_gpu else None,
                max(firsts[name] - micros[name] / 1e6, 0.0) if BACKENDS[name] else 0.0,
                measuring.distance(results[name], results["eager"])["error"],
            )
            for name, call in calls.items()
        ]
    return Comparison(rows[0], rows[1], rows[2], reports["fuse_pass"])


def _bound(fn: Callable[..., Any], args: Any, kwargs: Any) -> measuring.Call:
    """A tensor with a history cannot be copied deeply, so its values stand in."""
    derived = (tensor for tensor in _tensors(None, args, kwargs) if not tensor.is_leaf)
    args, kwargs = copy.deepcopy((args, kwargs), {id(t): t.detach().clone().requires_grad_() for t in derived})
    return lambda: fn(*args, **kwargs)


def _tensors(model: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    owner = getattr(model, "__self__", model)
    weights = list(owner.parameters()) if isinstance(owner, torch.nn.Module) else []
    return [*weights, *filter(torch.is_tensor, internals.tree_leaves((args, kwargs)))]


def _gpus() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


def _progress(step: int, doing: str) -> None:
    print(f"fuse_pass.compare [{step}/4] {doing}", file=sys.stderr, flush=True)
