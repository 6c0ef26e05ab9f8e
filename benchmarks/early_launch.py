"""Time the direct functions at decode sizes, with and without programmatic dependent launch.

    python -m benchmarks.early_launch

A CUDA graph holds a run of calls, either back to back or each behind a matrix product, as in a model.
"""

import statistics
from functools import partial
from unittest import mock

import torch

import fuse_kernels
from benchmarks.models import randn
from benchmarks.subgraphs import indexer
from fuse_kernels import hardware
from fuse_pass.tools.timing import timed

RUN = 64


def calls():
    projected, weight, bias, table, positions, cache, slots = indexer(16, True, True).args
    k, head, x, w = projected[:, :128], randn(128), randn(16, 4096), randn(4096)
    heads = randn(16, 40, 128).split([32, 8], 1)
    return {
        "fused_k_indexer_norm_rope": lambda f: f(k, weight, bias, 1e-6, table, positions),
        "fused_k_indexer_norm_rope_store": lambda f: f(k, cache, slots, weight, bias, 1e-6, table, positions, 64),
        "fused_inplace_qknorm_rope": lambda f: f(*heads, head, head, table, positions, is_neox=True),
        "residual_gate_add": lambda f: f(x, x, w),
        "zero_centered_rms_norm": lambda f: f(x, w, 1e-6),
        "gated_rms_norm": lambda f: f(x, x, w, 1e-6),
        "SwiGLU7": lambda f: f()(x),
    }


def microseconds(calls, flush):
    """Of one step, which makes these calls: without, and with."""
    samplers = []
    for early in (False, True):
        with mock.patch.object(hardware, "launches_early", return_value=early):
            samplers.append(timed(lambda: [call() for call in calls * RUN], True, flush))
    samples = [[sample() for sample in samplers] for _ in range(31)]
    return [statistics.median(each) / RUN for each in zip(*samples, strict=True)]


@torch.no_grad()
def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds a step, without -> with")
    with torch.device("cuda"):
        flush, cases = torch.zeros(2**26), calls()
        products = {f"behind 16x{n}x{n}": [partial(torch.mm, randn(16, n), randn(n, n))] for n in (4096, 1024)}
    for name, call in cases.items():
        cells = []
        for place, before in ({"alone": []} | products).items():
            times = microseconds([*before, partial(call, getattr(fuse_kernels, name))], flush)
            cells.append("{} {:.2f} -> {:.2f}".format(place, *times))
        print(f"{name}: {' | '.join(cells)}")


if __name__ == "__main__":
    main()
