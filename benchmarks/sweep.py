"""Every kernel over the shapes and layouts that it may meet, beside its floor.

    python -m benchmarks.sweep [--force] [PATTERN ...]

A site that is fused by default may take at most twice its floor. Under --force the others are timed too, which shows
what the policy avoids. Stock Inductor is timed too where it might be faster: at over 1.15 floors. Most cases
move so many bytes that their floor is the memory's speed, not a launch.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fuse_pass
from benchmarks import row_shapes
from benchmarks.gpu_lock import Gpu
from benchmarks.models import BF16, Workload, randn
from benchmarks.shapes import channel_l2, channel_layer_norm, group_norm
from benchmarks.subgraphs import F32, work
from fuse_pass.cost.model import LAUNCH_BOUND
from fuse_pass.tools.timing import cache_flusher, distance, medians, outputs, timed

CLOSE, LIMIT = 1.15, 2.0
ELEMENTS = 2**25
CASES: dict[str, Callable[[bool], Workload]] = {}
NORMS = {"gn32": group_norm(32), "gn1": group_norm(1), "l2": channel_l2, "ln": channel_layer_norm}
PADS = {
    "": lambda y: y,
    "zeros": lambda y: F.pad(y, (1, 1) * min(y.ndim - 2, 2)),
    "edge": lambda y: F.pad(y, (1, 1, 1, 1, 2, 0)[-2 * (y.ndim - 2) :], "replicate"),
    "mirror": lambda y: F.pad(y, (1, 1) * (y.ndim - 2), "reflect"),
    "frames": lambda y: torch.cat([y[:, :, :1], y[:, :, :1], y], 2),
}


def order_of(layout: str, rank: int) -> list[int]:
    """The channels come `first` or `last` in memory. Or the samples or the frames do, as after a permute."""
    dims = list(range(rank))
    innermost = {"first": rank - 1, "last": 1, "samples": 0, "frames": 2}[layout]
    return [*(dim for dim in dims if dim != innermost), innermost]


def laid_out(x: Tensor, layout: str) -> Tensor:
    order = order_of(layout, x.ndim)
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def image(norm: str, sample: tuple[int, ...], layouts: str, pad: str, kind: str, full: bool) -> Workload:
    """`layouts` names those of the input, of a residual if there is one, and of the result."""
    *given, wanted = layouts.split("-")
    elements, dtype = LAUNCH_BOUND // 4 if kind == "small" else ELEMENTS, F32 if kind == "fp32" else BF16
    shape = (max(elements // math.prod(sample), 1) if full else 2, *sample)

    def fn(w: Tensor, b: Tensor, x: Tensor, *residual: Tensor) -> Tensor:
        y = PADS[pad](F.silu(NORMS[norm](sum(residual, x), w, b)))
        return y.permute(order_of(wanted, y.ndim)).contiguous()

    inputs = [laid_out(randn(*shape, dtype=dtype), layout) for layout in given]
    for x in inputs if kind == "dynamic" else ():
        torch._dynamo.maybe_mark_dynamic(x, [0, *range(2, x.ndim)])
    return work(fn, randn(shape[1], dtype=dtype), randn(shape[1], dtype=dtype), *inputs)


def add_images(norms: str, samples: list[tuple[int, ...]], layouts: str, pads: str = "", kind: str = "") -> None:
    for norm, sample, layout, pad in product(norms.split(), samples, layouts.split(), pads.split() or [""]):
        parts = [norm, "x".join(map(str, sample)), layout, pad, kind]
        CASES["_".join(filter(None, parts))] = partial(image, norm, sample, layout, pad, kind)


def add_rows(build: Callable[..., Workload], *cases: tuple[Any, ...]) -> None:
    CASES.update({"_".join([build.__name__, *map(str, case)]): partial(build, *case) for case in cases})


SAME, MIXED = "first-first last-last", "first-last last-first"
SHORT = [(128, 1), (128, 2), (128, 8), (512, 5), (64, 16), (256, 7, 7), (320, 8, 8), (32, 14, 14), (640, 3, 6, 10)]
LONG = [(96, 4, 120, 208), (128, 133, 147), (512, 64, 64), (1024, 2, 30, 52), (160, 1501)]
add_images("gn32 ln", SHORT + LONG, SAME)
add_images("gn32 l2", [(128, 8), (256, 7, 7), (96, 4, 120, 208), (128, 133, 147), (512, 64, 64)], MIXED)
add_images("gn1", [(3, 256, 256), (48, 50), (64, 128, 128), (2048, 16)], SAME)
add_images("l2", [(3, 256, 256), (8, 128, 128), (12, 4, 64, 64), (24, 255, 255), (100, 64, 64), (4100, 16)], SAME)
add_images("gn32 l2", [(128, 8), (256, 16, 16), (128, 256, 256), (96, 4, 120, 208)], SAME, "zeros edge")
add_images("gn32 ln", [(128, 1, 16, 16), (128, 4, 64, 64), (256, 2)], f"{SAME} {MIXED}", "frames")
add_images("gn32 l2", [(64, 4, 4), (128, 128, 128)], SAME, "mirror")
add_images("gn32 ln", [(128, 8), (128, 8, 64, 64)], "samples-samples samples-last frames-frames frames-last")
add_images("gn32 ln", [(128, 8), (128, 8, 64, 64)], "last-first-last last-samples-last first-last-first")
add_images("gn32 l2", [(128, 8), (256, 7, 7), (128, 128, 128)], SAME, kind="fp32")
add_images("gn32 l2", [(256, 8, 8), (128, 128, 128)], SAME, kind="dynamic")
add_images("gn32", [(1280, 8, 8), (1280, 16, 16), (960, 16, 16), (320, 32, 32), (64, 24, 24), (96, 12, 12)], SAME)
add_images("gn32 l2", [(128, 2), (256, 7, 7), (128, 35, 35)], "first-first", kind="small")
add_images("gn32 l2", [(128, 8), (128, 64, 64)], SAME, "zeros", "small")
add_images("gn32", [(256, 4, 4), (256, 8, 8), (1280, 8, 8), (1280, 16, 16)], "last-last", kind="small")
for _width in (8, 20, 24, 48, 50, 72, 100, 127, 264, 520, 1000, 1001, 1536, 5120, 12288, 20000, 32768):
    add_rows(row_shapes.plain_rms, (ELEMENTS // _width, _width))
    add_rows(row_shapes.add_layer_norm, (ELEMENTS // 2 // _width, _width))
for _tokens, _width in [(1, 8), (1, 1024), (2, 48), (3, 1152), (77, 100), (5, 4097), (16, 3072)]:
    add_rows(row_shapes.gate_add, (ELEMENTS // _tokens // _width, _tokens, _width))
    add_rows(row_shapes.modulated, (ELEMENTS // 2 // _tokens // _width, _tokens, _width, True, BF16))
for _width in (8, 50, 1001, 2880):
    add_rows(row_shapes.swiglu_halves, (ELEMENTS // _width, _width))
for _kind, (_heads, _width, _turned) in product(
    ("halves", "pairs"),
    [(1, 16, 16), (1, 128, 128), (3, 72, 72), (5, 100, 100), (7, 64, 6), (2, 512, 64), (40, 32, 32)],
):
    add_rows(row_shapes.rotation, (_kind, ELEMENTS // 2 // _heads // _width, _heads, _heads, _width, _turned, True))
add_rows(row_shapes.across_heads, (2**17, 1), (2**15, 3), (2**12, 40), (2**10, 256))


@cache
def _gpu() -> tuple[Gpu, Tensor]:
    gpu = Gpu()
    with gpu.shared():
        return gpu, cache_flusher()


def measure(name: str, force: bool) -> dict[str, Any]:
    gpu, flush = _gpu()
    torch.compiler.reset()
    torch.manual_seed(0)
    with gpu.shared(), torch.device("cuda"):
        case = CASES[name](True)
    with gpu.alone_between_compilations():
        sites = fuse_pass.explain(case.fn, *case.args).sites if force else []
    call = partial(torch.compile(case.fn, backend=fuse_pass.FusedBackend(force=force)), *case.args)
    with gpu.alone_between_compilations(), fuse_pass.record() as report:
        row = distance(outputs(call()), outputs(case.fn(*case.args)))
    row["left"] = next((site.reason for site in sites or report.sites if site.outcome == "left"), None)

    def times(**calls: Callable[[], Any]) -> dict[str, float]:
        with gpu.alone():
            source, target = (torch.ones(case.floor_bytes // 8, device="cuda") for _ in range(2))
            calls["floor"] = lambda: torch.neg(source, out=target)
            return medians({name: timed(call, True, flush) for name, call in calls.items()}, 5)

    row |= times(us=call)
    if row["us"] > CLOSE * row["floor"] and not row["left"]:
        stock = partial(torch.compile(case.fn), *case.args)
        with gpu.alone_between_compilations():
            stock()
        row |= times(us=call, inductor=stock)
    return row


def attempt(name: str, force: bool) -> dict[str, Any]:
    try:
        with torch.no_grad():
            return measure(name, force)
    except Exception:
        return {"failed": traceback.format_exc()[-1500:]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=[""], help="regular expressions for the names")
    parser.add_argument("--force", action="store_true")
    parser.add_argument("--jobs", type=int, default=15)
    parser.add_argument("--out", default="sweep.json")
    given = parser.parse_args()
    names = [name for name in CASES if any(re.search(pattern, name) for pattern in given.patterns)]
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times over the floor", flush=True)
    results, short = {}, []
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {pool.submit(attempt, name, given.force): name for name in names}
        for job in as_completed(jobs):
            name = jobs[job]
            row = results[name] = job.result()
            ratio = row["us"] / row["floor"] if "us" in row else math.nan
            short += [name] * (not row.get("left") and not ratio <= LIMIT)
            remark = f", Inductor {row['inductor'] / row['floor']:.2f}" if "inductor" in row else ""
            print(
                f"{name}: {row.get('failed') or f'{ratio:.2f}'}{' (left)' if row.get('left') else remark}", flush=True
            )
            with open(given.out, "w") as file:
                json.dump(results, file, indent=1)
    fused = sum(not row.get("left") for row in results.values())
    print(f"{fused} of {len(results)} cases are fused, and {len(short)} of them take over {LIMIT} floors", *short)
    return bool(short)


if __name__ == "__main__":
    sys.exit(main())
