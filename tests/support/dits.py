"""Public diffusers models with a q/k norm, unchanged, at the smallest sizes and with random weights."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from benchmarks.models import Workload, prepare, randn

HEADS, HEAD, WIDTH, AXES = 2, 32, 64, (8, 12, 12)
CHANNELS, TEXT, TEXT_WIDTH, PATCHES = 4, 5, 24, 12
TOKENS = TEXT + PATCHES


def each(names, value):
    return dict.fromkeys(names.split(), value)


def noise(*shape):
    """Stands for a random tensor, drawn when the model is built."""
    return torch.empty(shape, device="meta")


def grid(*sizes):
    return torch.cartesian_prod(*map(torch.arange, sizes))


def table():
    """The cosines and sines that a pipeline would pass, one value a pair."""
    angles = torch.arange(PATCHES)[:, None] * torch.logspace(0, -2, HEAD // 2)
    return angles.cos().repeat_interleave(2, -1), angles.sin().repeat_interleave(2, -1)


# A constructor takes those of CONFIG that it names, and `forward` those of INPUTS.
CONFIG = {
    **each("num_layers num_single_layers num_refiner_layers num_hidden_layers n_layers n_refiner_layers depth", 1),
    **each("num_text_blocks num_visual_blocks num_audio_blocks num_layerwise_text_blocks num_refiner_text_blocks", 1),
    **each("num_attention_heads num_heads n_heads n_kv_heads num_kv_heads num_key_value_heads", HEADS),
    **each("audio_num_attention_heads num_cross_attention_heads text_num_attention_heads", HEADS),
    **each("attention_head_dim head_dim audio_attention_head_dim cross_attention_head_dim", HEAD),
    **each("hidden_size dim model_dim embed_dim cross_attention_dim audio_cross_attention_dim", WIDTH),
    **each("ffn_dim ff_dim ffn_hidden_size intermediate_size text_intermediate_size", 96),
    **each("time_embed_dim time_embed_hidden_dim time_dim adaln_dim adaln_lora_dim condition_dim multiple_of", 16),
    **each("in_channels out_channels in_visual_dim out_visual_dim audio_in_channels audio_out_channels", CHANNELS),
    **each("joint_attention_dim text_dim text_embed_dim text_in_dim in_text_dim in_text_dim2 cap_feat_dim", TEXT_WIDTH),
    **each("caption_channels context_in_dim pooled_projection_dim llm_features_dim text_encoder_dim", TEXT_WIDTH),
    **each("axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim_list rope_dim", AXES),
    "rope_freq_dim": 4,
}
PROMPT, MASK, TIME, SIZE = (
    noise(1, TEXT, TEXT_WIDTH),
    torch.ones(1, TEXT, dtype=torch.bool),
    torch.tensor([0.5]),
    torch.tensor([[6.0, 8.0]]),
)
POSITIONS = torch.cat([torch.zeros(TEXT, 3, dtype=torch.long), grid(2, 2, 3)])
INPUTS = {
    **each("timestep timesteps timestep_r t", TIME),
    **each("encoder_hidden_states text_bth encoder_hidden_states_t5", PROMPT),
    **each("encoder_attention_mask encoder_mask", MASK),
    **each("pooled_projections pooled_embeds", noise(1, TEXT_WIDTH)),
    **each("original_size target_size crop_coords", SIZE),
    "img_ids": grid(2, 2, 3).float(),
    "txt_ids": torch.zeros(TEXT, 3),
    "return_dict": False,
}

PACKED = {"hidden_states": noise(1, PATCHES, CHANNELS)}
IMAGE = {"hidden_states": noise(1, CHANNELS, 6, 8)}
SQUARE = {"hidden_states": noise(1, CHANNELS, 8, 8)}
VIDEO = {"hidden_states": noise(1, CHANNELS, 2, 4, 6)}
FRAMES = {"hidden_states": noise(1, 2, CHANNELS, 4, 6)}
CHANNELS_LAST = {"hidden_states": noise(1, 2, 4, 6, CHANNELS)}
FOUR_AXES = {"img_ids": grid(1, 3, 4, 1).float(), "txt_ids": grid(1, 1, 1, TEXT).float()}
GUIDED = {"guidance": TIME}
CONTROL = {"controlnet_cond": noise(1, PATCHES, CHANNELS)}
STILL, STILL_AT = noise(1, 1, 2, 4, CHANNELS), [torch.arange(n) for n in (1, 1, 2)]
EXTENT = {"num_frames": 2, "height": 2, "width": 3}
AUDIO = {"audio_hidden_states": noise(1, 3, CHANNELS)}
LTX2 = PACKED | EXTENT | AUDIO | {"audio_encoder_hidden_states": PROMPT, "audio_num_frames": 3}
KANDINSKY = {"visual_rope_pos": [torch.arange(n) for n in (2, 2, 3)], "text_rope_pos": torch.arange(TEXT)}
COG = {
    "use_rotary_positional_embeddings": True,
    "sample_height": 4,
    "sample_width": 6,
    "sample_frames": 5,
    "max_text_seq_length": TEXT,
}
H3 = {
    "hidden_states": noise(1, PATCHES, 4 * CHANNELS),
    "timestep_indices": torch.zeros(TOKENS, dtype=torch.long),
    "token_tags": (torch.arange(TOKENS) < TEXT).long(),
    "position_ids": POSITIONS.float(),
    "text_indices": torch.arange(TEXT),
}
VAE = {
    "block_out_channels": (32,) * 6,
    "layers_per_block": 1,
    "decoder_num_layers": 1,
    "decoder_num_attention_heads": HEADS,
}

# A key is the name of a class, then a variant after "-" or the part that is called after ".".
MODELS = {
    "AceStepTransformer1DModel": (
        {"in_channels": 12, "audio_acoustic_hidden_dim": CHANNELS},
        PACKED | {"encoder_hidden_states": noise(1, TEXT, WIDTH), "context_latents": noise(1, PATCHES, 8)},
    ),
    "AnimaTextConditioner": (
        {"source_dim": TEXT_WIDTH, "target_dim": WIDTH, "target_vocab_size": 8, "min_sequence_length": 8},
        {"source_hidden_states": PROMPT, "target_input_ids": torch.arange(7)[None]},
    ),
    "AnyFlowTransformer3DModel": ({}, FRAMES | each("timestep r_timestep", torch.ones(1, 2))),
    "AutoencoderKLMiniMaxH3Image.decoder": (VAE, {"hidden_states": noise(1, 24, 2, 3)}),
    "AutoencoderKLPH3Image.decoder": (VAE, {"hidden_states": noise(1, 24, 1, 2, 3)}),
    "AutoencoderSAME": (
        {
            "patch_size": 4,
            "encoder_channels": 32,
            "encoder_c_mults": (2,),
            "encoder_strides": (4,),
            "encoder_transformer_depths": (1,),
            "latent_dim": 8,
            "dim_heads": HEAD,
        },
        {"sample": noise(1, 2, 64)},
    ),
    "BriaTransformer2DModel": ({}, PACKED),
    "BriaFiboTransformer2DModel": ({}, PACKED | {"text_encoder_layers": [PROMPT, PROMPT]}),
    "BriaFibo2Transformer2DModel": (
        {
            "injection_layer_ids": (0,),
            "perceiver_num_layers": 1,
            **each("min_num_gist_tokens gist_step gist_min_text_len", 4),
            **each("max_num_gist_tokens gist_max_text_len", 8),
        },
        IMAGE | {"encoder_hidden_states": noise(1, 2, TEXT, TEXT_WIDTH)},
    ),
    "ChromaTransformer2DModel": ({"approximator_hidden_dim": 16, "approximator_layers": 1}, PACKED),
    "ChronoEditTransformer3DModel": ({}, VIDEO),
    "CogVideoXTransformer3DModel": (COG, FRAMES | {"image_rotary_emb": table()}),
    "CogView4Transformer2DModel": ({}, IMAGE),
    "ConsisIDTransformer3DModel": (COG, FRAMES | {"image_rotary_emb": table()}),
    "CosmosTransformer3DModel": ({"max_size": (4, 8, 8), "concat_padding_mask": False}, VIDEO),
    "Cosmos3OmniTransformer": (
        {
            "dtype": "float32",
            "latent_channel": CHANNELS,
            "patch_latent_dim": 16,
            "vocab_size": 8,
            "rope_axes_dim": (6, 5, 5),
        },
        {
            **each("input_ids text_indexes", torch.arange(TEXT)),
            **each("vision_sequence_indexes vision_mse_loss_indexes", torch.arange(TEXT, TOKENS)),
            "position_ids": POSITIONS.T,
            "und_len": TEXT,
            "sequence_length": TOKENS,
            "vision_tokens": [VIDEO["hidden_states"]],
            "vision_token_shapes": [(2, 2, 3)],
            "vision_timesteps": torch.ones(PATCHES),
            "vision_noisy_frame_indexes": [torch.arange(2)],
        },
    ),
    "EasyAnimateTransformer3DModel": ({"patch_size": 2, "mmdit_layers": 1}, VIDEO | {"encoder_hidden_states_t5": None}),
    "ErnieImageTransformer2DModel": ({"patch_size": 2}, IMAGE | {"text_lens": torch.tensor([TEXT])}),
    "Flux2Transformer2DModel": ({"axes_dims_rope": (8,) * 4}, PACKED | FOUR_AXES | GUIDED),
    "Flux3Transformer2DModel": ({"axes_dims_rope": (8,) * 4}, PACKED | FOUR_AXES),
    "GlmImageTransformer2DModel": (
        {"prior_vq_quantizer_codebook_size": PATCHES},
        IMAGE | {"prior_token_id": torch.arange(PATCHES)[None], "prior_token_drop": torch.tensor([False])},
    ),
    "HeliosTransformer3DModel": ({}, VIDEO),
    "HiDreamImageTransformer2DModel": (
        {
            "patch_size": 2,
            "caption_channels": [TEXT_WIDTH] * 2,
            "text_emb_dim": TEXT_WIDTH,
            "max_resolution": (8, 8),
            "llama_layers": [0, 1],
        },
        SQUARE | {"encoder_hidden_states_llama3": noise(2, 1, TEXT, TEXT_WIDTH), "img_ids": None},
    ),
    "HunyuanDiT2DModel": (
        {
            "patch_size": 2,
            "sample_size": 8,
            **each("cross_attention_dim cross_attention_dim_t5", TEXT_WIDTH),
            **each("text_len text_len_t5", TEXT),
            "use_style_cond_and_image_meta_size": False,
        },
        IMAGE | each("text_embedding_mask text_embedding_mask_t5", MASK) | {"image_rotary_emb": table()},
    ),
    "HunyuanImageTransformer2DModel": ({"patch_size": (2, 2), "rope_axes_dim": (16, 16)}, IMAGE | {"timestep_r": None}),
    "HunyuanVideoTransformer3DModel": ({}, VIDEO | GUIDED),
    "HunyuanVideo15Transformer3DModel": (
        {"patch_size": 2, **each("text_embed_2_dim image_embed_dim", TEXT_WIDTH)},
        VIDEO
        | each("encoder_hidden_states_2 image_embeds", PROMPT)
        | {"encoder_attention_mask_2": MASK, "timestep_r": None},
    ),
    "HunyuanVideoFramepackTransformer3DModel": (
        {"has_image_proj": True, "image_proj_dim": TEXT_WIDTH, "has_clean_x_embedder": True},
        VIDEO
        | GUIDED
        | {
            "image_embeds": PROMPT,
            "indices_latents": torch.arange(1, 3),
            **each("latents_clean latents_history_2x latents_history_4x", noise(1, CHANNELS, 1, 4, 6)),
            **each("indices_latents_clean indices_latents_history_2x indices_latents_history_4x", torch.arange(1)),
        },
    ),
    "Ideogram4Transformer2DModel": (
        {"mrope_section": (6, 5, 5)},
        {
            "hidden_states": noise(1, TOKENS, CHANNELS),
            "encoder_hidden_states": noise(1, TOKENS, TEXT_WIDTH),
            "position_ids": POSITIONS[None],
            "segment_ids": torch.ones(1, TOKENS),
            "indicator": 2 + H3["token_tags"][None],
        },
    ),
    "JoyImageEditTransformer3DModel": ({}, VIDEO),
    "JoyImageEditPlusTransformer3DModel": (
        {},
        {"hidden_states": noise(1, PATCHES, CHANNELS, 1, 2, 2), "shape_list": [[(1, 3, 4)]]},
    ),
    "Kandinsky5Transformer3DModel": ({}, CHANNELS_LAST | KANDINSKY),
    "Kandinsky6Transformer3DModel": (
        {"visual_cond": False, **each("in_audio_dim out_audio_dim", CHANNELS)},
        CHANNELS_LAST | AUDIO,
    ),
    "Kandinsky6SRTransformer3DModel": ({}, {"hidden_states": noise(1, 1, 8, 8, 2 * CHANNELS + 1)}),
    "Krea2Transformer2DModel": (
        {"text_hidden_dim": WIDTH, "num_text_layers": 3, "text_num_key_value_heads": HEADS},
        PACKED | {"encoder_hidden_states": noise(1, TEXT, 3, WIDTH), "position_ids": POSITIONS},
    ),
    "LongCatAudioDiTTransformer": (
        {"dit_dim": WIDTH, "dit_depth": 1, "dit_heads": HEADS, "dit_text_dim": TEXT_WIDTH, "latent_dim": CHANNELS},
        PACKED,
    ),
    "LongCatImageTransformer2DModel": ({}, PACKED),
    "LTXVideoTransformer3DModel": ({}, PACKED | EXTENT),
    "LTX2VideoTransformer3DModel": ({}, LTX2),
    "LTX2VideoTransformer3DModel-split": ({"rope_type": "split"}, LTX2),
    "Lumina2Transformer2DModel": ({}, IMAGE),
    "LuminaNextDiT2DModel": (
        {"cross_attention_dim": TEXT_WIDTH},
        IMAGE
        | {"image_rotary_emb": torch.exp(1j * torch.linspace(0, 9, 256)).view(4, 4, 16), "cross_attention_kwargs": {}},
    ),
    "MiniMaxH3Transformer3DModel": (
        {},
        H3
        | AUDIO
        | {
            "hidden_states": noise(1, PATCHES - 3, 4 * CHANNELS),
            "video_indices": torch.arange(TEXT, TOKENS - 3),
            "audio_indices": torch.arange(TOKENS - 3, TOKENS),
        },
    ),
    "MiniMaxH3ImageTransformer2DModel": ({}, H3 | {"image_indices": torch.arange(TEXT, TOKENS), "pdd_step_index": 0}),
    "MochiTransformer3DModel": ({}, VIDEO),
    "MotifVideoTransformer3DModel": ({}, VIDEO),
    "NucleusMoEImageTransformer2DModel": ({"moe_enabled": False}, PACKED | {"img_shapes": [(1, 3, 4)]}),
    "OvisImageTransformer2DModel": ({}, PACKED),
    "PAN2Transformer3DModel": ({}, VIDEO),
    "PRXTransformer2DModel": ({"axes_dim": [16, 16]}, IMAGE),
    "QwenImage21Transformer2DModel": (
        {},
        {
            "hidden_states": noise(1, 16, CHANNELS),
            "img_shapes": [[(1, 4, 4)]],
            "img_mask": (torch.arange(TEXT + 4) >= TEXT)[None],
        },
    ),
    "SanaVideoTransformer3DModel": ({}, VIDEO),
    "SD3Transformer2DModel": (
        {"qk_norm": "rms_norm", "num_layers": 2, "caption_projection_dim": WIDTH, "pos_embed_max_size": 8},
        IMAGE,
    ),
    "SkyReelsV2Transformer3DModel": ({}, VIDEO),
    "StableAudio3DiTModel": (
        {"io_channels": CHANNELS, "num_memory_tokens": 2, **each("cond_token_dim global_cond_dim", TEXT_WIDTH)},
        {"hidden_states": noise(1, CHANNELS, PATCHES), "global_hidden_states": noise(1, TEXT_WIDTH)},
    ),
    "WanVACETransformer3DModel": (
        {"vace_layers": [0], "vace_in_channels": CHANNELS},
        VIDEO | {"control_hidden_states": VIDEO["hidden_states"]},
    ),
    "ZImageTransformer2DModel": ({}, {"x": [noise(CHANNELS, 1, 6, 8)], "cap_feats": [noise(TEXT, TEXT_WIDTH)]}),
    "FluxControlNetModel": ({}, PACKED | CONTROL),
    "QwenImageControlNetModel": ({}, PACKED | CONTROL | {"img_shapes": [(1, 3, 4)]}),
    "KandinskyS2VTransformer3DModel": (
        {"in_audio_dim": CHANNELS, "enable_framepack": False, "audio_inject_layers": (0,)},
        CHANNELS_LAST
        | KANDINSKY
        | AUDIO
        | {
            "reference_hidden_states": STILL,
            "memory_hidden_states": [STILL] * 3,
            "reference_rope_pos": STILL_AT,
            "memory_rope_pos": [STILL_AT] * 3,
            "audio_rope_pos": torch.tensor([0, 0, 1]),
        },
    ),
    "SanaWMTransformer3DModel": (
        {"num_layers": 2, "softmax_every_n": 2, "linear_head_dim": HEAD},
        {
            "hidden_states": noise(1, CHANNELS, 2, 2, 3),
            "timestep": torch.ones(1, 1, 2),
            "encoder_hidden_states": PROMPT[None],
        },
    ),
    "SanaWMLTX2RefinerTransformer3DModel": (
        {},
        PACKED
        | {"timestep": torch.ones(1, PATCHES), "video_rotary_emb": [half.repeat(1, 1, HEADS) for half in table()]},
    ),
    "WanAnimateTransformer3DModel": (
        {
            "in_channels": 12,
            "latent_channels": CHANNELS,
            "image_dim": None,
            "inject_face_latents_blocks": 1,
            "motion_encoder_channel_sizes": each("4 8", 8),
            "motion_encoder_size": 8,
            "face_encoder_num_heads": HEADS,
            **each("motion_style_dim motion_encoder_dim face_encoder_hidden_dim", 24),
        },
        {
            "hidden_states": noise(1, 12, 2, 4, 6),
            "pose_hidden_states": noise(1, CHANNELS, 1, 4, 6),
            "face_pixel_values": noise(1, 3, 4, 8, 8),
        },
    ),
}


def named_by(function, values):
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in values.items() if name in parameters}


def drawn(tensor):
    if tensor.is_meta:
        return randn(*tensor.shape, dtype=torch.float32)
    return tensor.to(torch.get_default_device(), copy=True)


def build(key, config, inputs):
    import diffusers

    name, _, part = key.partition("-")[0].partition(".")
    model = getattr(diffusers, name)
    net = prepare(model(**named_by(model.__init__, CONFIG) | config), torch.float32).get_submodule(part)
    for parameter in net.parameters():
        if not parameter.any():  # a projection that starts at zero would hide the layers before it
            parameter.normal_(std=0.05)
    return Workload(net, kwargs=tree_map_only(torch.Tensor, drawn, named_by(net.forward, INPUTS) | inputs))


DITS: dict[str, Callable[[], Workload]] = {key: partial(build, key, *row) for key, row in MODELS.items()}
