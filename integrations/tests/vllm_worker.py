"""A stand-in for vLLM's worker, whose own needs a GPU: `python vllm_worker.py FOLDER` runs the model in FOLDER.

The model, its layers, the configuration and the whole of compilation are vLLM's. The device and attention are ours.
"""

import dataclasses
import json
import pickle
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import vllm.platforms
from torch import Tensor
from vllm.platforms.interface import Platform, PlatformEnum


class CompilingCpu(Platform):
    """vLLM's own CPU platform turns piecewise compilation off. This one keeps the defaults that a GPU gets."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "unused"
        vllm_config.compilation_config.compile_sizes = vllm_config.compilation_config.compile_sizes or []


vllm.platforms.current_platform = CompilingCpu()

# vLLM's last pass looks these up. The library that declares them needs the CUDA driver, and no graph here calls one.
for name in (
    "rotary_embedding", "rms_norm", "fused_add_rms_norm", "silu_and_mul", "fused_qk_norm_rope", "silu_and_mul_quant",
    "rms_norm_static_fp8_quant", "fused_add_rms_norm_static_fp8_quant", "rms_norm_dynamic_per_token_quant",
):  # fmt: skip
    torch.library.define(f"_C::{name}", "(Tensor x) -> ()")


def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, output: Tensor, **__: Any) -> None:
    heads = (each.transpose(0, 1) for each in (query, key, value))
    output.copy_(F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(0, 1))


def load(config: Any, folder: Path) -> torch.nn.Module:
    from vllm import distributed, ir
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config.kernel_config.ir_op_priority.set_default()
    ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
    (folder / "store").unlink(missing_ok=True)
    distributed.init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
    distributed.initialize_model_parallel()
    with set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config).model.eval()
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(*((1, 0.2) if weight.ndim == 1 else (0, weight.shape[1] ** -0.5)))
    for layer in config.compilation_config.static_forward_context.values():
        layer.impl.forward = attend
    return model


def on_the_cpu(model: torch.nn.Module) -> dict[str, Any]:
    """Return the relative errors against eager at several token counts, and the calls of our ops in one step."""
    errors = []
    for tokens in (64, 7, 1):
        args = torch.randint(64, (tokens,)), torch.arange(tokens)
        got, want = model(*args).float(), model.forward(*args).float()
        errors.append(float((got - want).norm() / want.norm()))
    with torch.profiler.profile() as profile:
        model(*args)
    calls = {event.key: event.count for event in profile.key_averages() if event.key.startswith("fuse_pass::")}
    return {"errors": errors, "calls": calls}


def on_a_pretended_gpu(model: torch.nn.Module) -> dict[str, Any]:
    """Return the launches in the CUDA code of the first piece, and those of our kernels that build for an H100."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.fx_passes import fuse_attention

    from tests.support import offline

    offline.pretend_gpu()
    fuse_attention._sfdp_init = lambda *_: None  # Tracing these patterns starts the driver, and no piece has attention.
    torch._inductor.config.force_disable_caches = False  # vLLM needs them, and has a new folder for them here.
    trials: list[str] = []  # standalone_compile launches each kernel once, as it compiles.
    PythonWrapperCodegen.generate_and_run_autotune_block = lambda w: trials.append(w.kernel_autotune_calls.getvalue())
    tables = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    real = [{name: torch.empty(x.shape, dtype=x.dtype) for name, x in t.items() if x is not None} for t in tables]
    fakes, args = offline.on_fake_gpu((real, (torch.randint(64, (64,)), torch.arange(64))))
    for table, fake in zip(tables, fakes, strict=True):
        table.update(fake)
    try:
        model(*args)
    except offline.Generated as stopped:
        (code,) = stopped.args
        return {"launches": offline.launches(code), "built": list(offline.build(code)), "trials": "".join(trials)}
    raise AssertionError("no code was generated")


def main(folder: Path, device: str = "cpu") -> None:
    from vllm.compilation.counter import compilation_counter
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    config = pickle.loads((folder / "config.pickle").read_bytes())  # as a spawned worker gets it
    with set_current_vllm_config(config):
        model = load(config, folder)
        with torch.inference_mode(), set_forward_context(None, config):
            result = on_the_cpu(model) if device == "cpu" else on_a_pretended_gpu(model)
    (folder / "result.json").write_text(json.dumps(result | dataclasses.asdict(compilation_counter)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
