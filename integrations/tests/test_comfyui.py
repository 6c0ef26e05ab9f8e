"""The nodes in ComfyUI itself, on the CPU, with tiny models. COMFYUI names the folder of its source."""

import asyncio
import os
import sys
from pathlib import Path

import pytest
import torch

import fuse_pass

if "COMFYUI" not in os.environ:
    pytest.skip("needs COMFYUI", allow_module_level=True)
sys.path.insert(0, os.environ["COMFYUI"])
from comfy.cli_args import args

args.cpu = args.use_pytorch_cross_attention = True  # The modules below read these as they are imported.
import comfy.lora  # noqa: E402
import comfy.model_patcher  # noqa: E402
import comfy.sd  # noqa: E402
import comfy.supported_models  # noqa: E402
import nodes  # noqa: E402
from comfy.ldm.wan.vae import WanVAE  # noqa: E402

CPU, CLOSE = torch.device("cpu"), {"rtol": 1e-3, "atol": 1e-3}


@pytest.fixture(scope="module")
def node():
    """Runs a node of ours, loaded as ComfyUI loads a custom one. Only `force` rewrites on a CPU."""
    assert asyncio.run(nodes.load_custom_node(str(Path(__file__).parents[1] / "comfyui")))

    def run(name, given, force=True):
        kind = nodes.NODE_CLASS_MAPPINGS[name]
        inputs = {name: how["default"] for name, (_, how) in kind.INPUT_TYPES()["optional"].items()}
        inputs |= dict.fromkeys(kind.INPUT_TYPES()["required"], given)
        (result,) = getattr(kind(), kind.FUNCTION)(**inputs, force=force)
        return result

    return run


@pytest.fixture(autouse=True)
def as_in_a_workflow():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.inference_mode():
        yield


def randomised(module):
    for name, weight in module.named_parameters():
        scale = weight.ndim == 1 or "gamma" in name
        weight.normal_(*((0 if "bias" in name else 1, 0.1) if scale else (0, weight[0].numel() ** -0.5)))
    return module.eval()


def image_vae():
    sizes = {"ch": 32, "ch_mult": [1, 1], "num_res_blocks": 0, "z_channels": 4, "in_channels": 3, "out_ch": 3}
    config = sizes | {"double_z": True, "resolution": 16, "attn_resolutions": []}
    vae = comfy.sd.VAE({}, config={"params": {"embed_dim": 4, "ddconfig": config}})
    vae.upscale_ratio = vae.downscale_ratio = 2
    randomised(vae.first_stage_model)
    return vae


def test_a_vae_decodes_and_encodes_whole_and_in_tiles(node):
    vae, latent, image = image_vae(), torch.randn(1, 4, 8, 8), torch.rand(1, 16, 16, 3)
    compiled = node("FusePassVAE", vae)
    for call in (
        lambda vae: vae.decode(latent),
        lambda vae: vae.encode(image),
        lambda vae: vae.decode_tiled(latent, tile_x=8, tile_y=8, overlap=2),
    ):
        with fuse_pass.record() as report, torch.random.fork_rng():
            got = call(compiled)
        with fuse_pass.record() as upstream:
            want = call(vae)
        torch.testing.assert_close(got, want, **CLOSE)
        assert want.std() > 0.05 and report.fused["norm_act"] and not upstream.sites
        assert not [each for each in report.graph_breaks if each.eager]


def test_the_given_vae_is_unchanged_and_shares_its_weights(node):
    vae, latent = image_vae(), torch.randn(1, 4, 8, 8)
    before = dict(vae.first_stage_model.named_modules())
    compiled = node("FusePassVAE", node("FusePassVAE", vae, force=False))
    assert dict(vae.first_stage_model.named_modules()) == before
    assert not any("forward" in vars(module) for module in before.values())
    assert list(compiled.get_sd()) == list(vae.get_sd())
    with fuse_pass.record() as report:
        first = compiled.decode(latent)
    assert report.fused["norm_act"] == report.found["norm_act"] > 0
    comfy.utils.set_attr_param(vae.first_stage_model, "decoder.conv_out.bias", torch.full((3,), 0.5))
    torch.testing.assert_close(compiled.decode(latent), vae.decode(latent), **CLOSE)
    assert not torch.allclose(compiled.decode(latent), first, **CLOSE)


def test_a_video_is_decoded_through_its_frame_cache(node):
    vae, latent = image_vae(), torch.randn(1, 4, 4, 4, 4)
    sizes = {"dim": 16, "z_dim": 4, "dim_mult": [1, 2], "num_res_blocks": 0, "temperal_downsample": [True]}
    vae.first_stage_model = randomised(WanVAE(**sizes))
    vae.patcher = comfy.model_patcher.ModelPatcher(vae.first_stage_model, CPU, CPU)
    with fuse_pass.record() as report:
        got = node("FusePassVAE", vae).decode(latent)
    torch.testing.assert_close(got, vae.decode(latent), **CLOSE)
    assert report.fused["norm_act"] and not [each for each in report.graph_breaks if each.eager]


def test_a_vae_with_no_decoder_is_passed_on_with_a_warning(node, caplog):
    vae = image_vae()
    vae.first_stage_model = comfy.sd.StageA(c_hidden=8, bottleneck_blocks=1, codebook_size=4)
    assert list(node("FusePassVAE", vae).first_stage_model.children()) == list(vae.first_stage_model.children())
    assert "StageA has no decoder or encoder" in caplog.text


def flux():
    sizes = {"hidden_size": 64, "num_heads": 2, "axes_dim": [8, 12, 12], "depth": 1, "depth_single_blocks": 1}
    sizes |= {"in_channels": 16, "out_channels": 16, "patch_size": 2, "vec_in_dim": 8, "context_in_dim": 8}
    others = {"image_model": "flux", "mlp_ratio": 2.0, "theta": 10000, "qkv_bias": True, "guidance_embed": False}
    config = comfy.supported_models.FluxSchnell(sizes | others)
    config.set_inference_dtype(torch.float32, None)
    return comfy.model_patcher.ModelPatcher(randomised(config.get_model({})), CPU, CPU)


def test_sampling_follows_a_lora_before_or_after_the_node_and_leaves_the_given_model_alone(node):
    model, prompt = flux(), [[torch.randn(1, 6, 8), {"pooled_output": torch.randn(1, 8)}]]
    layer = "diffusion_model.double_blocks.0.img_attn.qkv"
    lora = {f"{layer}.lora_up.weight": torch.randn(192, 2), f"{layer}.lora_down.weight": torch.randn(2, 64)}

    def with_lora(model):
        return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0)[0]

    def sample(model):
        latent = {"samples": torch.zeros(1, 16, 8, 8)}
        return nodes.KSampler().sample(model, 0, 2, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]

    compiled = node("FusePassModel", model)
    with fuse_pass.record() as upstream:
        plain, adapted = sample(model), sample(with_lora(model))
    assert not upstream.sites and not torch.allclose(plain, adapted, **CLOSE)
    with fuse_pass.record() as report:
        torch.testing.assert_close(sample(compiled), plain, **CLOSE)
    assert report.fused["gated_residual"] and report.fused["qk_norm_rope"]
    torch.testing.assert_close(sample(with_lora(compiled)), adapted, **CLOSE)
    torch.testing.assert_close(sample(node("FusePassModel", with_lora(model))), adapted, **CLOSE)
    torch.testing.assert_close(sample(compiled), plain, **CLOSE)
