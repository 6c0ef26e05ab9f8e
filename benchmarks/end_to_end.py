"""What a user waits for, beside stock Inductor: a whole image pipeline and a whole `generate` call.

    python -m benchmarks.end_to_end [--out FILE] [NAME ...]

Each backend has a process with empty caches, whose first call is the cold start. A second process on those caches gives
the warm start, and then takes turns with the other backend's on the clock. Imports and the model's making do not count.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from benchmarks import measure
from benchmarks.gpu_lock import Gpu
from benchmarks.models import BF16, MODELS, prepare, randn
from fuse_pass import fused_backend
from fuse_pass.tools.timing import Call, interleaved, interval, timed

BACKENDS = {"inductor": "inductor", "fuse_pass": fused_backend}


def flux_pipeline(backend: Any, full: bool) -> Call:
    """FLUX.1-schnell at its whole depth: four steps and the decoder, from the prompt's embeddings to a PIL image."""
    import diffusers

    small = {} if full else {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    torch.set_default_dtype(BF16)
    transformer = diffusers.FluxTransformer2DModel(**small)
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512) if full else (32,) * 4,
        layers_per_block=2 * full,
        latent_channels=16,
        shift_factor=0.1159,
        use_post_quant_conv=False,
    )
    torch.set_default_dtype(torch.float32)
    with torch.device("cpu"):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, prepare(vae), None, None, None, None, prepare(transformer))
    pipe.set_progress_bar_config(disable=True)
    pipe.transformer.compile_repeated_blocks(backend=backend, fullgraph=True)
    pipe.vae.decoder.compile(backend=backend)
    prompt, side = {"prompt_embeds": randn(1, 256, 4096), "pooled_prompt_embeds": randn(1, 768)}, 1024 if full else 32
    return partial(pipe, **prompt, height=side, width=side, num_inference_steps=4, guidance_scale=0.0)


def generation(name: str, backend: Any, full: bool) -> Call:
    """A prompt of 512 tokens, which transformers runs in eager, and 128 new ones."""
    from transformers import CompileConfig

    net, (prompt, new) = MODELS[name](full).fn, (512, 128) if full else (8, 4)
    ids = torch.randint(3, net.config.vocab_size, (1, prompt))
    options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    config = CompileConfig(backend=backend, fullgraph=True)
    return lambda: net.generate(ids, cache_implementation="static", compile_config=config, **options).cpu()


CALLS: dict[str, Callable[[Any, bool], Call]] = {
    "flux_pipeline": flux_pipeline,
    **{name: partial(generation, name) for name in ("llama_1b_generate", "qwen3_generate")},
}
_started: list[Call] = []  # A worker process keeps its call here.


def start_up(name: str, backend: str, caches: str) -> float:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/{backend}", TRITON_CACHE_DIR=f"{caches}/{backend}/triton")
    gpu = Gpu()
    CALLS[name](BACKENDS[backend], False)  # for the imports, which must not hold the GPU
    with gpu.shared(), torch.device("cuda"):
        _started.append(CALLS[name](BACKENDS[backend], True))
    with gpu.free_while_triton_compiles(), gpu.alone_between_compilations():
        return measure.first_call(_started[0], gpu)[1]


def one_call() -> float:
    if len(_started) == 1:
        _started.append(timed(_started[0], False, None))
    return _started[1]() / 1e6


def compared(name: str, samples: int) -> dict[str, Any]:
    found: dict[str, Any] = {"card": torch.cuda.get_device_name()}
    with tempfile.TemporaryDirectory() as caches:
        for start in ("cold", "warm"):
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, context) as stock, ProcessPoolExecutor(1, context) as ours:
                pools = dict(zip(BACKENDS, (stock, ours), strict=True))
                jobs = [pool.submit(start_up, name, backend, caches) for backend, pool in pools.items()]
                found[f"{start}_s"] = [job.result() for job in jobs]
                if start == "warm":
                    samplers = {each: lambda pool=pool: pool.submit(one_call).result() for each, pool in pools.items()}
                    with Gpu().alone():
                        times = interleaved(samplers, samples).values()
    return found | {"call_s": list(map(statistics.median, times)), "interval": interval(*times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CALLS), help=", ".join(CALLS))
    parser.add_argument("--samples", type=int, default=7)
    parser.add_argument("--out", default="end_to_end.json")
    options, results = parser.parse_args(), {}
    for name in options.names:
        results[name] = compared(name, options.samples)
        print(name, results[name], flush=True)
        with open(options.out, "w") as file:
            json.dump(results, file, indent=1)


if __name__ == "__main__":
    main()
