"""What one call costs and gives. `compare` and the benchmark both stand on this."""

import random
import re
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy
import torch
from torch import Tensor

from fuse_pass._torch import tensor_meta
from fuse_pass.verify import agreement

Call: TypeAlias = Callable[[], Any]
Sampler: TypeAlias = Callable[[], float]  # gives one call's microseconds
Row: TypeAlias = dict[str, Any]
HEAVY = re.compile(
    r"gemm|gemv|nvjet|cutlass|xmma|cudnn_generated|flash_[fb]wd|fmha|convolve|splitKreduce|triton_tem|pass_attention|matvec",
    re.I,
)
GENERATED = re.compile(r"triton_(poi|red|per|for)|fuse_pass(?!_attention|_matvec)")
SAMPLES = 15


def cache_flusher() -> Tensor:
    """Return a tensor that is larger than any card's L2 cache."""
    return torch.zeros(2**26, device="cuda")


def timed(call: Call, cuda_graph: bool, flush: Tensor | None, before: Call = lambda: None) -> Sampler:
    """On a GPU each sample starts from a cold L2 cache. With no `flush`, it is the host's time.

    `before` precedes each call, and is not timed.
    """
    for _ in range(2):
        before()
        call()
    if cuda_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        call = graph.replay

    def on_the_host() -> float:
        before()
        start = time.perf_counter()
        call()
        return 1e6 * (time.perf_counter() - start)

    def on_the_gpu() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before()
        for _ in range(4 if cuda_graph else 1):  # a replay is so short that the host must get well ahead
            flush.amax()  # type: ignore[union-attr]
        start.record()
        call()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end)

    return on_the_host if flush is None else on_the_gpu


def interleaved(samplers: Mapping[str, Sampler], samples: int = SAMPLES) -> dict[str, list[float]]:
    """They take turns in a changing order, so that neither a drifting clock nor a predecessor favours one."""
    orders = (random.Random(seed).sample(list(samplers), len(samplers)) for seed in range(samples))
    rounds = [{name: samplers[name]() for name in order} for order in orders]
    return {name: [each[name] for each in rounds] for name in samplers}


def medians(samplers: Mapping[str, Sampler], samples: int = SAMPLES) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in interleaved(samplers, samples).items()}


def interval(slow: Sequence[float], fast: Sequence[float]) -> tuple[float, float]:
    """Return a 95% confidence interval for the ratio of two medians. The bootstrap draws whole interleaved rounds."""
    drawn = numpy.random.default_rng(0).integers(len(slow), size=(2000, len(slow)))
    over, under = (numpy.median(numpy.asarray(times)[drawn], axis=1) for times in (slow, fast))
    low, high = numpy.quantile(over / under, [0.025, 0.975])
    return float(low), float(high)


def kernels(call: Call, repeats: int = 3) -> Row:
    """Glue is every kernel that is not a matrix product, a convolution or attention."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    counts = Counter(event.name for event in events)
    micros = dict.fromkeys(counts, 0.0)
    busy: dict[int, float] = {}  # until when each stream is; a kernel that was launched early waits that long
    for event in sorted(events, key=lambda event: event.time_range.start):
        start = max(event.time_range.start, busy.get(event.device_resource_id, 0.0))
        busy[event.device_resource_id] = end = max(event.time_range.end, start)
        micros[event.name] += (end - start) / repeats
    glue = {name for name in micros if GENERATED.match(name) or not HEAVY.search(name)}
    longest = sorted(micros, key=lambda name: -micros[name])[:40]
    return {
        "gpu_us": sum(micros.values()),
        "glue_us": sum(micros[name] for name in glue),
        "launches": round(len(events) / repeats),
        "glue_launches": round(sum(counts[name] for name in glue) / repeats),
        "kernels": [(round(micros[n], 1), round(counts[n] / repeats), n in glue, n[:160]) for n in longest],
    }


def peak_bytes(call: Call) -> int:
    """Return the peak of memory beyond what is allocated before the call."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def outputs(result: Any) -> list[Tensor]:
    """Return every tensor returned. A cache object is left out, since it advances with each call."""
    tensors = (tensor.detach().clone() for tensor in tensor_meta.tensors_in(result))
    return [torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor for tensor in tensors]


def distance(got: list[Tensor], want: list[Tensor]) -> Row:
    """Return the worst output's relative error and share of elements equal to eager's, and whether all have eager's
    bits.
    """
    errors, shares = [torch.zeros((), device="cpu")], [1.0]
    for a, b in ((a.float(), b.float()) for a, b in zip(got, want, strict=True) if b.numel()):
        equal = agreement.equal(a, b)
        errors.append(((a - b).masked_fill(equal, 0).norm() / b.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)).cpu())
        shares.append(equal.sum().item() / b.numel())
    same_bits = all(a.dtype == b.dtype and not agreement.other_bits(a, b) for a, b in zip(got, want, strict=True))
    return {"error": torch.stack(errors).max().item(), "identical": min(shares), "same_bits": same_bits}
