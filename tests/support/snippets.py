"""The Python snippets of the manual, and tiny models under the names that they use.

Every block fenced as `python` runs, after the earlier ones of its page. Fence an excerpt that cannot run as `py`.
"""

import ast
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import fuse_pass

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


class Snippet(NamedTuple):
    heading: str
    page: Path
    tree: ast.Module  # with the page's line numbers


def snippets(page):
    text, found = page.read_text(), []
    for block in re.finditer(r"^( *)```python\n(.*?)^ *```", text, re.M | re.S):
        before = text[: block.start(2)]
        source = "\n" * before.count("\n") + re.sub(f"(?m)^{block[1]}", "", block[2])
        found.append(Snippet(["", *re.findall(r"(?m)^##+ (.*)", before)][-1], page, ast.parse(source, str(page))))
    return found


def run(chosen, device="cpu", **given):
    """The names that the snippets leave. Only the models that they mention are built."""
    names = {"__name__": "__main__", "torch": torch, "fuse_pass": fuse_pass, "device": device}
    mentioned = {node.id for snippet in chosen for node in ast.walk(snippet.tree) if isinstance(node, ast.Name)}
    for supplied, build in PRELUDE.items():
        if mentioned.intersection(supplied.split()):
            torch.manual_seed(0)
            names.update(zip(supplied.split(), build(device), strict=True))
    names |= given
    for snippet in chosen:
        exec(compile(snippet.tree, str(snippet.page), "exec"), names)
    return names


def layer(device):
    norm, activation = nn.GroupNorm(4, 32), nn.SiLU()
    model = nn.Sequential(nn.Conv2d(32, 32, 1), norm, activation, nn.Conv2d(32, 32, 1)).to(device).eval()
    return model, torch.randn(2, 32, 16, 16).to(device), norm, activation, torch.compile(model, backend="fuse_pass")


def image_vae(device):
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(block_out_channels=(32,), layers_per_block=0, norm_num_groups=4, sample_size=16, shift_factor=0)
    vae.decoder.mid_block.attentions[0] = None
    return vae.to(device).eval(), torch.randn(1, 4, 16, 16).to(device)


def pipeline(device):
    """Flux, with an image of two tiles."""
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12), "in_channels": 16}
    text = {"joint_attention_dim": 8, "pooled_projection_dim": 8}
    transformer = FluxTransformer2DModel(num_layers=0, num_single_layers=3, **sizes, **text).to(device).eval()
    pipe = FluxPipeline(FlowMatchEulerDiscreteScheduler(), image_vae(device)[0], None, None, None, None, transformer)
    pipe.set_progress_bar_config(disable=True)
    prompt = {"prompt_embeds": torch.randn(1, 6, 8).to(device), "pooled_prompt_embeds": torch.randn(1, 8).to(device)}
    return pipe, prompt | {"height": 12, "width": 20, "num_inference_steps": 2, "output_type": "pt"}


def video_vae(device):
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan(base_dim=16, dim_mult=[1, 2], temperal_downsample=[True], num_res_blocks=0)
    return vae.to(device).eval(), torch.randn(1, 16, 5, 8, 8).to(device)


def language_model(device):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    config = Qwen3Config(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1, initializer_range=0.5, **heads
    )
    return Qwen3ForCausalLM(config).to(device).eval(), torch.randint(64, (1, 5)).to(device)


def rotary(device):
    q, k, k_input = torch.randn(3, 2, 16), torch.randn(3, 1, 16), torch.randn(3, 16)
    weights, table, indices = torch.randn(4, 16), torch.randn(8, 16), torch.arange(3)
    cache = torch.zeros(2, (16 + 4) * 4, dtype=torch.uint8)
    return *(tensor.to(device) for tensor in (q, k, k_input, *weights, table, indices, indices, cache)), 1e-6, 4


PRELUDE = {
    "model x norm activation compiled": layer,
    "vae latent": image_vae,
    "pipe request": pipeline,
    "wan_vae video_latent": video_vae,
    "llm input_ids": language_model,
    "engine_pass": lambda device: [lambda graph: None],
    "q k k_input q_weight k_weight weight bias cos_sin_cache positions out_cache_loc cache eps page_size": rotary,
}
