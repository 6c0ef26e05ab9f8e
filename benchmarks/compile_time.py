"""Cold compile time beside stock Inductor's on a GPU, or the time of the pass alone as a model grows.

    python -m benchmarks.compile_time [NAME ...]
    python -m benchmarks.compile_time --layers 2

Each workload and backend has a new process with empty caches, and all start together. The time is that of the first
call: tracing, compiling and autotuning. `--layers N` needs no GPU, and compares N layers with ten times as many.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from benchmarks import measure
from benchmarks.models import MODELS, Workload, decode, prefill, prepare, qwen3_config

BACKENDS = ["inductor", "fuse_pass:fused_backend"]


def cold(name: str, backend: str, directory: str, start: Any) -> float:
    try:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=directory)
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=directory)
        gpu = measure.ready_for(name)
        work, spare = measure.build(name, gpu), measure.build(name, gpu)
        with gpu.shared():
            measure.bind(spare, spare.fn)()  # loads the libraries' kernels
        del spare
        with gpu.alone_between_compilations():
            measure.compile_with(backend, lambda x: x + 1)(torch.ones(8, device="cuda"))  # and the compiler
        call = measure.bind(work, measure.compile_with(backend, work.fn, work.dynamic))
    finally:
        start.wait()
    with gpu.alone_between_compilations():
        return measure.first_call(call, gpu)[1]


def compare_cold(names: list[str], threads: int | None) -> dict[str, Any]:
    count, context = len(names) * len(BACKENDS), multiprocessing.get_context("spawn")
    threads = threads or max(len(os.sched_getaffinity(0)) // count, 1)
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS=str(threads), OMP_NUM_THREADS="1")
    print(f"torch {torch.__version__}, {threads} compile threads each; seconds", flush=True)
    results = {}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        context.Manager() as manager,
        ProcessPoolExecutor(count, context) as pool,
    ):
        start = manager.Barrier(count)
        jobs = {name: [pool.submit(cold, name, backend, directory, start) for backend in BACKENDS] for name in names}
        for name, pair in jobs.items():
            if error := pair[0].exception() or pair[1].exception():
                print(f"{name}: FAILED {error!r}", flush=True)
                continue
            stock, ours = (job.result() for job in pair)
            results[name] = dict(zip(BACKENDS, (stock, ours), strict=True))
            print(f"{name}: Inductor {stock:.1f}, ours {ours:.1f}, {ours / stock:.2f} x", flush=True)
    return results


def deep_flux(layers: int) -> Workload:
    from diffusers import FluxTransformer2DModel

    net = FluxTransformer2DModel(num_layers=layers, num_single_layers=layers, num_attention_heads=2)
    return replace(MODELS["flux"](False), fn=prepare(net))


def deep_vae(layers: int) -> Workload:
    from diffusers import AutoencoderKL

    net = AutoencoderKL(block_out_channels=(64,), layers_per_block=4 * layers - 3)  # the decoder has three more
    return replace(MODELS["sdxl_vae"](False), fn=prepare(net).decoder)


DEEP: dict[str, Callable[[int], Workload]] = {
    "flux": deep_flux,
    "vae": deep_vae,
    "qwen3_prefill": lambda layers: prefill(qwen3_config(192, 256, 4, 2, layers), 12),
    "qwen3_decode": lambda layers: decode(qwen3_config(192, 256, 4, 2, layers), 2, 32),
}


def pass_alone(work: Workload) -> dict[str, float]:
    """The processor time of the pass, with every site rewritten."""
    from fuse_pass._torch import decompositions, inductor_compile
    from fuse_pass.options import Options
    from fuse_pass.passes import driver

    row = {"nodes": 0, "sites": 0, "seconds": 0.0}

    def run(graph: torch.fx.Graph) -> None:
        row["nodes"] += len(graph.nodes)
        start = time.process_time()
        row["sites"] += driver.run(graph, Options(force=True), False).fused.total()
        decompositions.decompose(decompositions.calls_of(graph, Options().kept_whole))
        row["seconds"] += time.process_time() - start

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        inductor_compile.Inductor().trace_only(module, inputs, decompositions.Table(Options().kept_whole), run)
        return module

    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(work.fn, backend=backend)(*work.args, **work.kwargs)
    return row


def compare_depths(names: list[str], layers: int) -> dict[str, Any]:
    results = {}
    for name in names:
        pass_alone(DEEP[name](1))  # imports
        few, many = results[name] = [pass_alone(DEEP[name](depth)) for depth in (layers, 10 * layers)]
        cells = [f"{key} {few[key]:.4g} -> {many[key]:.4g} ({many[key] / few[key]:.1f} x)" for key in few]
        print(f"{name}: {', '.join(cells)}", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"workloads of measure.py or, with --layers, of {', '.join(DEEP)}")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--threads", type=int, help="Inductor's compile threads; by default the cores are shared out")
    parser.add_argument("--out", default="compile_time.json")
    options = parser.parse_args()
    if options.layers:
        results = compare_depths(options.names or list(DEEP), options.layers)
    else:
        results = compare_cold(options.names or ["flux", "wan", "qwen3_prefill", "sdxl_vae"], options.threads)
    with open(options.out, "w") as file:
        json.dump(results, file, indent=1)


if __name__ == "__main__":
    main()
