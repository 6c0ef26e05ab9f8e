"""Two-layer models as they are deployed: dynamic, in training, with a LoRA, offloaded or quantised.

Each deployment is a function from a workload to a workload, which the tests use too.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.models import MODELS, Workload, decode, prefill, prepare, qwen3_config, randn
from benchmarks.subgraphs import SUBGRAPHS

Build = Callable[[bool], Workload]


def flux(full: bool) -> Workload:
    """One double-stream block and one single-stream block."""
    work = MODELS["flux"](full)
    del work.fn.transformer_blocks[1:], work.fn.single_transformer_blocks[1:]
    return work


def qwen3(full: bool) -> Workload:
    return prefill(qwen3_config(2048, 6144, 16, 8, 2), 8192) if full else MODELS["qwen3_prefill"](False)


def qwen3_decode(full: bool) -> Workload:
    return decode(qwen3_config(2048, 6144, 16, 8, 2), 1, 512) if full else MODELS["qwen3_decode"](False)


def vae(full: bool) -> Workload:
    """The last two levels of SDXL's decoder."""
    from diffusers import AutoencoderKL

    net = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(128, 256) if full else (32, 64),
        layers_per_block=0,
        mid_block_add_attention=False,
    )
    side = 256 if full else 8
    return Workload(prepare(net).decoder, (randn(1, 4, side, side + 8),))


def dynamic(work: Workload) -> Workload:
    return replace(work, dynamic=True)


def strided(work: Workload) -> Workload:
    """Each large input is a part of a wider tensor, as q is of a packed projection, so its strides are symbols.

    The last axis stays fixed, as a model's width does.
    """

    def part(x: Tensor) -> Tensor:
        x = torch.cat([x, x, x], 2)[:, :, : x.shape[2]] if x.ndim > 2 and min(x.shape[1:]) > 1 else x
        torch._dynamo.mark_static(x, x.ndim - 1)
        return x

    return replace(work, args=tuple(map(part, work.args)), dynamic=True)


def training(work: Workload) -> Workload:
    return replace(work, trained=tuple(work.fn.requires_grad_().parameters()))


def gradients(work: Workload, result: Any) -> tuple[Tensor, ...]:
    outputs = [output for output in tree_leaves(result) if output.requires_grad]
    return torch.autograd.grad(outputs, work.trained, [output.detach().flip(-1) for output in outputs])


def lora_config(net: nn.Module, within: str = "") -> Any:
    """For every layer with a matrix or a filter whose name has `within`. It has an effect before any training."""
    from peft import LoraConfig

    layers = [name for name, part in net.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    chosen = [name.removesuffix(".base_layer") for name in layers if within in name and "lora_" not in name]
    return LoraConfig(r=16, lora_alpha=8, target_modules=chosen, init_lora_weights=False)


def lora(work: Workload, name: str = "default", within: str = "") -> Workload:
    """Unmerged. PEFT keeps an adapter in fp32."""
    from peft import inject_adapter_in_model

    inject_adapter_in_model(lora_config(work.fn, within), work.fn, name).eval()
    return work


def narrow_lora(work: Workload) -> Workload:
    """In the model's dtype, as diffusers loads it."""
    dtype = next(work.fn.parameters()).dtype
    nn.Module.to(lora(work).fn, dtype)
    return work


def lora_training(work: Workload) -> Workload:
    """The first layer is frozen, so no gradient passes through it."""
    net = lora(work, within="layers.1.").fn
    return replace(work, trained=tuple(weight for weight in net.parameters() if weight.requires_grad))


def swapped_lora(work: Workload) -> Workload:
    """New weights and a new scale go into the compiled model."""
    from peft.utils.hotswap import hotswap_adapter_from_state_dict, prepare_model_for_compiled_hotswap

    net, config = lora(work).fn, lora_config(work.fn)
    prepare_model_for_compiled_hotswap(net)
    config.lora_alpha = 12
    weights = {name: weight.flip(0) for name, weight in net.state_dict().items() if "lora_" in name}
    return replace(work, change=partial(hotswap_adapter_from_state_dict, net, weights, "default", config))


def device_of(net: nn.Module) -> torch.device:
    return next(net.parameters()).device


def offload(work: Workload) -> Workload:
    """With accelerate's hooks, which bring each layer's weights from the CPU as it is called."""
    from accelerate import cpu_offload

    layers = {type(part).__name__ for part in work.fn.layers}
    cpu_offload(work.fn, device_of(work.fn), preload_module_classes=list(layers))
    return replace(work, dynamic=False)


def group_offload(work: Workload) -> Workload:
    from diffusers.hooks import apply_group_offloading

    device = device_of(work.fn)
    apply_group_offloading(work.fn, device, num_blocks_per_group=1, use_stream=device.type == "cuda")
    return replace(work, dynamic=False)


def quantised(config: str, work: Workload) -> Workload:
    from torchao import quantization

    quantization.quantize_(work.fn, getattr(quantization, config)(set_inductor_config=False))
    return work


int8 = partial(quantised, "Int8WeightOnlyConfig")
fp8 = partial(quantised, "Float8DynamicActivationFloat8WeightConfig")


def fp8_rows(work: Workload) -> Workload:
    """As a DiT is served: the blocks' products, with a scale for each row, in a CUDA graph."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    def in_a_block(module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Linear) and "blocks" in name and "norm" not in name

    quantize_(work.fn, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()), in_a_block)
    return replace(work, cuda_graph=True)


def deployed(deploy: Callable[[Workload], Workload], build: Build) -> Build:
    return lambda full: deploy(build(full))


DEPLOYMENTS = {
    "flux_dynamic": deployed(dynamic, flux),
    "qwen3_dynamic": deployed(dynamic, qwen3),
    "qk_strided": deployed(strided, SUBGRAPHS["qk_interleaved"]),
    "gate_strided": deployed(strided, SUBGRAPHS["gate_norm_modulate"]),
    "vae_strided": deployed(strided, vae),
    "qwen3_training": deployed(training, qwen3),
    "qwen3_lora_training": deployed(lora_training, qwen3),
    "flux_lora": deployed(narrow_lora, flux),
    "vae_lora": deployed(narrow_lora, vae),
    "qwen3_swapped_lora": deployed(swapped_lora, qwen3),
    "flux_offload": deployed(group_offload, flux),
    "qwen3_offload": deployed(offload, qwen3),
    "qwen3_decode_int8": deployed(int8, qwen3_decode),
    "flux_fp8_per_tensor": deployed(fp8, flux),
    "flux_fp8": deployed(fp8_rows, MODELS["flux"]),  # torchao turns Inductor's tuner on, which takes minutes
}
