"""Unchanged convolutional models at tiny sizes."""

import re

import diffusers
import pytest
import torch
from torch.utils._pytree import tree_leaves

import fuse_pass
from benchmarks.models import MODELS
from benchmarks.targets import SITES
from tests.support.graphs import rewritten

EXPECTED = {name: sites["norm_act"] for name, sites in SITES.items() if "norm_act" in sites}
EXPECTED |= {"sdxl_vae_dynamic": EXPECTED["sdxl_vae"], "wan_vae_stream": EXPECTED["wan_vae"]}


def errors(outputs, expected):
    pairs = [pair for pair in zip(*map(tree_leaves, (outputs, expected)), strict=True) if torch.is_tensor(pair[0])]
    return [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in pairs]


@pytest.mark.many
@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.once
def test_every_site_of_a_benchmark_model_is_found(name):
    work = MODELS[name](False)
    with torch.no_grad():
        assert fuse_pass.explain(work.fn, *work.args, **work.kwargs).found["norm_act"] >= EXPECTED[name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXPECTED)
def test_a_benchmark_model_is_fused_and_gives_eagers_results(name):
    with torch.device("cuda"):
        work = MODELS[name](False)
    with torch.no_grad(), fuse_pass.record() as report:
        want = work.fn(*work.args, **work.kwargs)
        got = torch.compile(work.fn, backend="fuse_pass")(*work.args, **work.kwargs)
    left = [site for site in report.sites if re.search("few positions|Inductor fuses it", site.reason)]  # by the policy
    assert report.fused["norm_act"] + len(left) >= EXPECTED[name] > 2 * len(left)
    with torch.no_grad():
        stock = torch.compile(work.fn)(*work.args, **work.kwargs)
    assert max(errors(got, want)) <= 1.25 * max(errors(stock, want))  # as for the full sizes
    for a, b in zip(*(filter(torch.is_tensor, tree_leaves(result)) for result in (got, want)), strict=True):
        assert all(size == 1 or i == j for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True))


def wan_stream():
    net, cache = (
        diffusers.AutoencoderKLWan(
            base_dim=8, dim_mult=[1, 2, 2], temperal_downsample=[True, True], num_res_blocks=1
        ).decoder,
        [None] * 32,
    )
    with torch.no_grad():
        net(torch.randn(1, 16, 1, 2, 3), feat_cache=cache, feat_idx=[0], first_chunk=True)

    def step(z):
        after = list(cache)
        return net(z, feat_cache=after, feat_idx=[0]), [frames for frames in after if torch.is_tensor(frames)]

    return step, (1, 16, 1, 2, 3)


def cogvideox():
    net = diffusers.AutoencoderKLCogVideoX(block_out_channels=(8,) * 4, layers_per_block=0, norm_num_groups=2).decoder
    return lambda z: net(z)[0], (1, 16, 3, 2, 2)


def ltx():
    options = {"spatio_temporal_scaling": (True, False), "decoder_spatio_temporal_scaling": (True, False)}
    options |= {"block_out_channels": (8, 8), "decoder_block_out_channels": (8, 8), "latent_channels": 8}
    options |= {
        "layers_per_block": (1, 1, 1),
        "decoder_layers_per_block": (1, 1, 1),
        "decoder_inject_noise": (False,) * 3,
    }
    options |= {
        "down_block_types": ("LTXVideoDownBlock3D",) * 2,
        "upsample_residual": (False,) * 2,
        "upsample_factor": (1, 1),
    }
    return diffusers.AutoencoderKLLTXVideo(**options, patch_size=1).decoder, (1, 8, 2, 3, 3)


def cosmos():
    options = {"encoder_block_out_channels": (8,) * 4, "decode_block_out_channels": (8,) * 4, "num_layers": 1}
    return diffusers.AutoencoderKLCosmos(**options, latent_channels=4).decoder, (1, 4, 2, 2, 2)


def scale_shift_unet():
    blocks = {
        "down_block_types": ("ResnetDownsampleBlock2D", "DownBlock2D"),
        "up_block_types": ("ResnetUpsampleBlock2D", "UpBlock2D"),
    }
    net = diffusers.UNet2DModel(
        **blocks,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        resnet_time_scale_shift="scale_shift",
    )
    return lambda x: net(x, torch.tensor([5]), return_dict=False), (2, 3, 8, 8)


def hunyuan():
    net = diffusers.AutoencoderKLHunyuanVideo(block_out_channels=(8,) * 4, layers_per_block=0, norm_num_groups=2)
    return net.decoder, (1, 16, 2, 2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("build", [wan_stream, cogvideox, ltx, cosmos, scale_shift_unet, hunyuan])
@pytest.mark.once
def test_rewritten_models_give_eagers_values_in_fp32(build):
    fn, shape = build()
    z = torch.randn(shape)
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn(z)
    activations = [event for event in profile.events() if event.name == "aten::silu"]
    result = rewritten(lambda z: [t.flatten() for t in tree_leaves(fn(z))], z)
    assert not re.search(r"(?m)^\w+ = silu\(", result.text)
    assert sum("SiLU" in site.reason for site in result.report.sites) == len(activations) > 0
