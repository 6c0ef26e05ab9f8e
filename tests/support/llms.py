"""Public transformers models, unchanged, at the smallest sizes and with random weights."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch

from benchmarks.models import Workload, prepare, randn

TOKENS = 7

# A config takes those of these that it has.
SMALL = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "use_cache": False,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 48,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 16,
    "mamba_d_state": 16,
    "mamba_chunk_size": 8,
    "chunk_size": 8,
    "image_size": 16,
    "patch_size": 4,
}
FULL = {"layer_types": ["full_attention"]}
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 4}
BOTH = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}

NORM_AND_ROTATE = {
    "Afmoe": BOTH,
    "Apertus": {},
    "Chameleon": {
        "vocabulary_map": {"<image>": 63},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1, "num_embeddings": 8},
    },
    "Cohere": {"use_qk_norm": True},
    "DeepseekV4": SLIDING
    | {
        "q_lora_rank": 48,
        "o_lora_rank": 16,
        "o_groups": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "partial_rotary_factor": 0.25,
        "mlp_layer_types": ["moe"],
    },
    "Doge": {},
    "Dots1": {"n_shared_experts": 1},
    "Exaone4": BOTH,
    "ExaoneMoe": SLIDING,
    "FlexOlmo": {},
    "Gemma3Text": {},
    "Gemma3nText": FULL | {"num_kv_shared_layers": 0, "laurel_rank": 8},
    "Gemma4Text": BOTH | {"global_head_dim": 64},
    "Gemma4UnifiedText": BOTH | {"global_head_dim": 64},
    "Gemma4Vision": {"pooling_kernel_size": 2, "position_embedding_size": 8},
    "Glm4Moe": {"use_qk_norm": True},
    "HunYuanDenseV1": {},
    "HunYuanMoEV1": {},
    "HYV3": {},
    "Laguna": {},
    "Lfm2": {},
    "Lfm2Moe": FULL,
    "Llama4Text": {"intermediate_size_mlp": 96},
    "Mellum": {},
    "MiniMaxM2": {},
    "MiniMaxM3VLText": {"rotary_dim": 16, "dense_intermediate_size": 96, "shared_intermediate_size": 48},
    "MuseGlimmerText": BOTH,
    "NanoChat": {},
    "Olmo2": {},
    "Olmo3": {},
    "Olmoe": {},
    "OlmoHybrid": HYBRID,
    "Persimmon": {},
    "Phi": {"qk_layernorm": True},
    "Qwen3_5MoeText": FULL,
    "Qwen3Moe": {},
    "Qwen3Next": HYBRID,
    "Qwen3VLText": {"head_dim": 64, "rope_parameters": {"rope_type": "default", "mrope_section": [12, 10, 10]}},
    "Sapiens2": {},
    "StableLm": {"qk_layernorm": True},
    "Step3p7Text": {"sliding_window": 4},
    "T5Gemma2Text": {"dropout_rate": 0.0},
    "Zaya": {"num_experts_per_tok": 1},
}
ROTATE = {
    "DeepseekV2": LATENT,
    "DeepseekV3": LATENT,
    "Ernie4_5": {},
    "Glm": {},
    "GPTJ": {"rotary_dim": 16},
    "GPTNeoX": {},
    "Helium": {},
    "Llama": {},
}
NORM_OR_GATE = {
    "Dinov2": {"use_swiglu_ffn": True},
    "FalconH1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_rms_norm": True},
    "Gemma2": {},
    "Granite": {"residual_multiplier": 0.22, "embedding_multiplier": 12.0},
    "KimiLinear": LATENT | HYBRID | {"linear_num_heads": 2, "linear_head_dim": 16},
    "Mamba2": {"num_heads": 4, "head_dim": 64, "n_groups": 1, "state_size": 16},
    "OpenAIPrivacyFilter": {},
    "Zamba2": {"layers_block_type": ["hybrid"], "n_mamba_heads": 4, "use_mem_rope": True, "use_mamba_kernels": False},
}


def inputs_of(name, net):
    if name == "Gemma4Vision":
        grid = torch.cartesian_prod(torch.arange(4), torch.arange(4))
        return randn(1, 16, 48, dtype=torch.float32), grid[None]
    if net.main_input_name == "pixel_values":
        return (randn(1, 3, 16, 16, dtype=torch.float32),)
    return (torch.randint(3, 60, (1, TOKENS)),)


def build(name, overrides):
    import transformers
    from transformers.models.t5gemma2.modeling_t5gemma2 import T5Gemma2TextEncoder

    config = getattr(transformers, f"{name}Config")
    default = config()
    small = {key: value for key, value in SMALL.items() if key in vars(default) or key in config.attribute_map}
    model = T5Gemma2TextEncoder if name == "T5Gemma2Text" else getattr(transformers, f"{name}Model")
    net = model(config(**small | deepcopy(overrides)))
    return Workload(prepare(net, torch.float32), inputs_of(name, net))


LLMS: dict[str, Callable[[], Workload]] = {
    name: partial(build, name, overrides) for name, overrides in (NORM_AND_ROTATE | ROTATE | NORM_OR_GATE).items()
}
