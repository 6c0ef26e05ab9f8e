"""Tokens a second of a whole `generate` call, with its prompt and the host's work, beside stock Inductor.

python -m benchmarks.generate llama_1b_generate qwen3_generate
"""

import argparse
from functools import partial

import torch
from transformers import CompileConfig

import fuse_pass
from benchmarks import measure
from benchmarks.gpu_lock import Gpu
from benchmarks.models import MODELS
from fuse_pass.tools.timing import Call, medians, timed

PROMPT, NEW = 512, 128
BACKENDS = {"Inductor": "inductor", "ours": fuse_pass.fused_backend}


def generation(name: str, backend: object, gpu: Gpu) -> Call:
    """Each backend has a model of its own, since a model keeps its compiled step and its cache."""
    net = measure.build(name, gpu).fn
    ids = torch.randint(3, net.config.vocab_size, (1, PROMPT), device="cuda")
    options = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
    config = CompileConfig(backend=backend, fullgraph=True)
    call = partial(net.generate, ids, cache_implementation="static", compile_config=config, **options)
    with gpu.alone_between_compilations():
        call()
    return lambda: call().cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[name for name in MODELS if "generate" in name])
    parser.add_argument("--samples", type=int, default=5)
    options = parser.parse_args()
    for name in options.names:
        gpu = measure.ready_for(name)
        calls = {label: generation(name, backend, gpu) for label, backend in BACKENDS.items()}
        with gpu.alone():
            micros = medians({label: timed(call, False, None) for label, call in calls.items()}, options.samples)
        rates = ", ".join(f"{label} {1e6 * NEW / each:.0f}" for label, each in micros.items())
        print(f"{name} on {torch.cuda.get_device_name()}: {rates} tokens a second", flush=True)


if __name__ == "__main__":
    main()
