"""Two ComfyUI nodes that compile with fuse_pass. Copy or link this folder into ComfyUI's `custom_nodes`."""

import copy
import logging
from typing import Any

import torch
from comfy_extras.nodes_torch_compile import TorchCompileModel
from torch import nn

from fuse_pass import FusedBackend

RECOMPILE_LIMIT = 64  # Tiles and a video's frame cache take more graphs than Dynamo's 8, beyond which it runs eager.
OPTIONS = {
    "disable": ("STRING", {"default": "", "tooltip": "Fusions to leave out, separated by commas"}),
    "verify": ("BOOLEAN", {"default": False, "tooltip": "Check every call against eager, which is slow"}),
}


class FusePassModel:
    CATEGORY, FUNCTION, RETURN_TYPES = "fuse_pass", "compile", ("MODEL",)
    DESCRIPTION = "Compiles the diffusion model with fuse_pass, in place of TorchCompileModel."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}, "optional": OPTIONS}

    def compile(self, model: Any, **options: Any) -> tuple[Any, ...]:
        """ComfyUI's own node knows how to clone and compile a model in its release, and takes any backend."""
        return TorchCompileModel.execute(model, FusedBackend(**options)).args


class FusePassVAE:
    CATEGORY, FUNCTION, RETURN_TYPES = "fuse_pass", "compile", ("VAE",)
    DESCRIPTION = "Compiles the VAE's decoder and encoder with fuse_pass."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}, "optional": OPTIONS}

    def compile(self, vae: Any, **options: Any) -> tuple[Any]:
        """ComfyUI caches the given VAE for other nodes, so the result is a copy. It shares the weights and patcher."""
        vae.throw_exception_if_invalid()
        backend, model = FusedBackend(**options), copy.copy(vae.first_stage_model)
        parts = {name: part for name, part in model.named_children() if name.endswith(("decoder", "encoder"))}
        if not parts:
            logging.warning("fuse_pass: %s has no decoder or encoder, and is not compiled", type(model).__name__)
        model._modules = model._modules | {name: _compiled(part, backend) for name, part in parts.items()}
        vae = copy.copy(vae)
        vae.first_stage_model = model
        return (vae,)


def _compiled(part: nn.Module, backend: FusedBackend) -> nn.Module:
    """Return a module with the same layers. Unlike the result of `torch.compile`, it keeps the names of the weights."""
    twin: Any = copy.copy(part)
    twin.eager_forward = getattr(part, "eager_forward", part.forward)  # The part may come from another such node.
    with_limit = torch.compiler.config.patch(recompile_limit=RECOMPILE_LIMIT)
    twin.forward = with_limit(torch.compile(twin.eager_forward, backend=backend))
    return twin


NODE_CLASS_MAPPINGS = {"FusePassModel": FusePassModel, "FusePassVAE": FusePassVAE}
NODE_DISPLAY_NAME_MAPPINGS = {"FusePassModel": "Compile Model (fuse_pass)", "FusePassVAE": "Compile VAE (fuse_pass)"}
