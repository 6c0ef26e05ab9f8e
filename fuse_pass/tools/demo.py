"""A VAE decoder and an LLM's decoding step through the backend: what is fused, whether it is right, and how fast."""

import copy
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fuse_kernels import hardware
from fuse_pass.backend import FusedBackend
from fuse_pass.report.recording import record

from . import timing
from .compare import compare_with

GPU_TOLERANCE, CPU_TOLERANCE = 5e-2, 1e-4  # on the relative error of the whole output, in bf16 and in fp32


@dataclass
class _Call:
    title: str
    model: torch.nn.Module
    x: torch.Tensor
    kwargs: dict[str, Any] = field(default_factory=dict)
    mode: str | None = None  # on a GPU


def _vae(on_gpu: bool, dtype: torch.dtype) -> _Call:
    from diffusers import AutoencoderKL

    widths, side = ((128, 256, 512, 512), 128) if on_gpu else ((32, 64), 16)
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=2 if on_gpu else 1,
    )
    title = f"the decoder of diffusers' AutoencoderKL, with widths {widths}"
    return _Call(title, vae.decoder.to(dtype).eval(), torch.randn(1, 4, side, side, dtype=dtype))


def _decoding_step(on_gpu: bool, dtype: torch.dtype) -> _Call:
    """The step is compiled as `generate` does it: against a static cache, and with CUDA graphs."""
    transformers: Any = importlib.import_module("transformers")
    heads, layers, prompt, slots = (16, 6, 512, 2048) if on_gpu else (2, 1, 8, 32)
    widths = {"hidden_size": 128 * heads, "intermediate_size": 384 * heads, "vocab_size": 512 * heads}
    config = transformers.Qwen3Config(
        num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=heads // 2, **widths
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by release
    kwargs = {cache: transformers.StaticCache(config, max_cache_len=slots), "use_cache": True}
    model(torch.randint(config.vocab_size, (1, prompt)), **kwargs)
    title = f"a decoding step of transformers' Qwen3, {config.hidden_size} wide and {layers} deep"
    return _Call(title, model, torch.randint(config.vocab_size, (1, 1)), kwargs, "reduce-overhead")


PARTS = {"diffusers": _vae, "transformers": _decoding_step}  # by the package that has the model


@torch.no_grad()
def run() -> bool:
    """Print the account of each model, and return whether all outputs agree with eager's."""
    on_gpu = torch.cuda.is_available() and not hardware.unsupported(torch.device("cuda"))
    where = torch.cuda.get_device_name() if on_gpu else "the CPU with every site forced, since no supported GPU is here"
    print(f"The models have random weights, and run on {where}.")
    agreements = [_show(package, build, on_gpu) for package, build in PARTS.items()]
    if not on_gpu:
        print("\nNothing was timed, since there is no GPU.")
    return all(agreements)


def _show(package: str, build: Callable[[bool, torch.dtype], _Call], on_gpu: bool) -> bool:
    if importlib.util.find_spec(package) is None:
        print(f"\nOne model is left out: pip install {package}")
        return True
    importlib.import_module(package)  # What it makes as it is imported stays on the CPU.
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        call = build(on_gpu, torch.bfloat16 if on_gpu else torch.float32)
    print(f"\nCompiling {call.title}.\n", flush=True)
    error = _timed(call) if on_gpu else _forced(call)
    agrees = error is not None and error <= (GPU_TOLERANCE if on_gpu else CPU_TOLERANCE)
    print(f"\nThe output {'matches' if agrees else 'DOES NOT match'} eager's: relative error {error:.1e}.", flush=True)
    return agrees


def _timed(call: _Call) -> float | None:
    comparison = compare_with(mode=call.mode)(call.model, call.x, **call.kwargs)
    print(f"{comparison.report}\n\n{comparison}")
    return comparison.fuse_pass.error


def _forced(call: _Call) -> float | None:
    want = timing.outputs(call.model(call.x, **copy.deepcopy(call.kwargs)))
    with record() as report:
        got = timing.outputs(torch.compile(call.model, backend=FusedBackend(force=True))(call.x, **call.kwargs))
    print(report)
    return timing.distance(got, want)["error"]
