"""The encoder and the decoder of the convolutional autoencoders of diffusers, as workloads.

They have the published widths and a typical input, with one layer in each block and random weights.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy
import torch

from benchmarks.models import Workload, prepare, randn

WIDTHS = (128, 256, 512, 512)
ENCODING, DECODING = {"down_block_types": ("DownEncoderBlock2D",) * 4}, {"up_block_types": ("UpDecoderBlock2D",) * 4}
ONE, ONE_RESIDUAL = {"layers_per_block": 1}, {"num_res_blocks": 1}
IMAGE, FRAME, VIDEO, SOUND = (1, 3, 1024, 1024), (1, 3, 1, 1024, 1024), (1, 3, 9, 256, 256), 2**18
# Each class has its options, the encoder's input, and the decoder's arguments. None stands for a part that is not run.
CLASSES: dict[str, tuple[dict[str, Any], tuple[int, ...] | None, list[tuple[int, ...]] | None]] = {
    "AsymmetricAutoencoderKL": (
        ENCODING | DECODING | {"down_block_out_channels": WIDTHS, "up_block_out_channels": (192, 384, 768, 768)},
        IMAGE,
        [(1, 4, 64, 64)],
    ),
    "AutoencoderDC": (
        {"encoder_layers_per_block": (1,) * 6, "decoder_layers_per_block": (1,) * 6},
        IMAGE,
        [(1, 32, 32, 32)],
    ),
    "AutoencoderKL": (ENCODING | DECODING | {"block_out_channels": WIDTHS}, IMAGE, [(1, 4, 128, 128)]),
    "AutoencoderKLAllegro": (ONE, (1, 3, 24, 256, 256), [(1, 4, 6, 32, 32)]),
    "AutoencoderKLCogVideoX": (ONE, VIDEO, [(1, 16, 3, 60, 90)]),
    "AutoencoderKLCosmos": ({"num_layers": 1}, (1, 3, 17, 512, 512), [(1, 16, 3, 64, 64)]),
    "AutoencoderKLFlux2": (ONE, IMAGE, [(1, 32, 128, 128)]),
    "AutoencoderKLHunyuanImage": (
        ONE
        | {"in_channels": 3, "out_channels": 3, "latent_channels": 64, "sample_size": 384}
        | {"block_out_channels": (*WIDTHS, 1024, 1024), "spatial_compression_ratio": 32},
        IMAGE,
        [(1, 64, 32, 32)],
    ),
    "AutoencoderKLHunyuanImageRefiner": (ONE, (1, 3, 4, 512, 512), [(1, 32, 1, 32, 32)]),
    "AutoencoderKLHunyuanVideo": (ONE, VIDEO, [(1, 16, 3, 32, 32)]),
    "AutoencoderKLHunyuanVideo15": (ONE, VIDEO, [(1, 32, 3, 16, 16)]),
    "AutoencoderKLKVAE": ({"num_enc_blocks": 1, "num_dec_blocks": 1}, IMAGE, [(1, 16, 64, 64)]),
    "AutoencoderKLKVAEAudio": ({}, (1, 1, 960 * 256), [(1, 2048, 256)]),
    "AutoencoderKLKVAEVideo": (ONE_RESIDUAL, VIDEO, [(1, 16, 3, 32, 32)]),
    "AutoencoderKLLTXVideo": (
        {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5},
        (1, 3, 17, 512, 768),
        [(1, 128, 3, 16, 24)],
    ),
    "AutoencoderKLLTX2Video": (
        {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 4},
        (1, 3, 17, 512, 768),
        [(1, 128, 3, 16, 24)],
    ),
    "AutoencoderKLLTX2Audio": (ONE_RESIDUAL, (1, 2, 1024, 64), [(1, 8, 256, 16)]),
    "AutoencoderKLMagvit": (ONE, VIDEO, [(1, 16, 3, 32, 32)]),
    "AutoencoderKLMiniMaxH3": (ONE | {"decoder_num_layers": 1}, (1, 3, 17, 256, 256), None),
    "AutoencoderKLMiniMaxH3Audio": ({}, (1, 1, 800 * 256), [(1, 2048, 256)]),
    "AutoencoderKLMiniMaxH3Image": (ONE | {"decoder_num_layers": 1}, FRAME, None),
    "AutoencoderKLMochi": ({"layers_per_block": (1,) * 5}, (1, 3, 7, 256, 256), [(1, 12, 2, 32, 32)]),
    "AutoencoderKLPH3Image": (ONE | {"decoder_num_layers": 1}, FRAME, None),
    "AutoencoderKLPImageOSS": (ONE | {"decoder_num_layers": 1}, FRAME, None),
    "AutoencoderKLQwenImage": (ONE_RESIDUAL, FRAME, [(1, 16, 1, 128, 128)]),
    "AutoencoderKLQwenImage21": (ONE_RESIDUAL, (1, 4, 1, 1024, 1024), None),
    "AutoencoderKLTemporalDecoder": (ENCODING | {"block_out_channels": WIDTHS}, None, [(4, 4, 72, 128), (1, 4)]),
    "AutoencoderKLWan": (ONE_RESIDUAL, (1, 3, 4, 480, 832), [(1, 16, 4, 60, 104)]),
    "AutoencoderOobleck": ({}, (1, 2, SOUND), [(1, 64, 128)]),
    "AutoencoderTiny": ({}, IMAGE, [(1, 4, 128, 128)]),
    "AutoencoderVidTok": (ONE_RESIDUAL, (1, 3, 8, 256, 256), [(1, 4, 2, 32, 32)]),
    "ConsistencyDecoderVAE": ({"decoder_layers_per_block": 1}, IMAGE, [(1, 7, 512, 512)]),
    "Cosmos3AVAEAudioTokenizer": ({}, None, [(1, 64, 128)]),
    "Kandinsky6SRVAE": (ONE, (1, 3, 9, 512, 512), [(1, 64, 3, 16, 16)]),
    "LongCatAudioDiTVae": ({}, (1, 1, SOUND), [(1, 64, 128)]),
    "LTX2Vocoder": ({}, None, [(1, 2, 1024, 64)]),
    "LTX2VocoderWithBWE": ({}, None, [(1, 2, 512, 64)]),
    "MiniMaxMusic3Vocoder": ({}, None, [(1, 128, 512)]),
    "MMAudioVAE": (ONE, (1, 128, 1024), [(1, 40, 512)]),
    "MMAudioVocoder": ({}, None, [(1, 128, 512)]),
    "VQModel": (ENCODING | DECODING | {"block_out_channels": WIDTHS}, IMAGE, [(1, 3, 128, 128)]),
}
KEYWORDS: dict[str, Callable[[], dict[str, Any]]] = {
    "AutoencoderKLTemporalDecoder.decoder": lambda: {"num_frames": 4},
    "ConsistencyDecoderVAE.decoder": lambda: {"timestep": torch.full((1,), 500)},
}
PATHS = {
    "ConsistencyDecoderVAE.decoder": "decoder_unet",
    "MMAudioVAE.encoder": "vae.encoder",
    "MMAudioVAE.decoder": "vae.decoder",
} | {f"{name}.decoder": "" for name in CLASSES if "Vocoder" in name}


def _workload(name: str, part: str, shapes: list[tuple[int, ...]], full: bool) -> Workload:
    import diffusers

    net = torch.nn.Module.bfloat16(prepare(getattr(diffusers, name)(**CLASSES[name][0])))
    for module in net.modules():  # Dynamo would break the graph at a flag that NumPy has computed.
        vars(module).update({key: bool(flag) for key, flag in vars(module).items() if isinstance(flag, numpy.bool_)})
    module = net.get_submodule(PATHS.get(f"{name}.{part}", part)).to(torch.get_default_device())

    def afresh(*args: Any) -> Any:
        net._clear_conv_cache()  # which would make this call the next part of a video
        return module(*args)

    make_cache = getattr(module, "make_cache", None) or getattr(net, f"_make_{part}_cache", None)

    def first_segment(x: torch.Tensor) -> Any:
        return module(x, make_cache())

    fn = afresh if hasattr(net, "_clear_conv_cache") else first_segment if make_cache else module
    return Workload(fn, tuple(randn(*shape) for shape in shapes), KEYWORDS.get(f"{name}.{part}", dict)(), module=module)


AUTOENCODERS: dict[str, Callable[[bool], Workload]] = {
    f"{name}.{part}": functools.partial(_workload, name, part, shapes)
    for name, (_, picture, latents) in CLASSES.items()
    for part, shapes in (("encoder", picture and [picture]), ("decoder", latents))
    if shapes
}
