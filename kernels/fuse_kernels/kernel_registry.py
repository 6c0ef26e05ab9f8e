"""The public list of the kernels, and whether each runs on a device."""

from dataclasses import dataclass

import torch

from . import hardware
from .eager.h3 import sums_agree

ANY_CARD = "compute capability 8.0"
FP8_CARD = "compute capability 8.9"
EITHER = "compute capability 8.0, and 8.9 for fp8"
EAGERS_SUM = "compute capability 8.0, and eager's order of summation"

_OPS = {
    "rows": (EITHER, "Norms, rotations, gates and quantisers over the rows of tensors, into new tensors"),
    "rows_": (EITHER, "The same, written into given tensors such as a KV cache"),
    "matvec": (EITHER, "Matrix products of a few rows, with the norms and gates around them"),
    "images": (ANY_CARD, "A channel norm, an upsampling or a depthwise filter of images, with padding"),
    "group_norm": (ANY_CARD, "GroupNorm with the bias, activation and padding around it"),
    "attention": (ANY_CARD, "Attention that repeats no keys and skips masked blocks"),
    "visible_blocks": (ANY_CARD, "The list of the blocks that an attention mask leaves visible"),
    "softmax": (ANY_CARD, "The softmax between the two products of wide heads with symbolic sizes"),
    "narrow_convolution": (ANY_CARD, "A convolution with a handful of output channels"),
}
_FUNCTIONS = {
    "apply_group_norm_silu": (ANY_CARD, "GroupNorm and SiLU"),
    "residual_gate_add": (ANY_CARD, "residual + update * gate"),
    "zero_centered_rms_norm": (ANY_CARD, "RMSNorm with the scale 1 + weight"),
    "gated_rms_norm": (ANY_CARD, "RMSNorm times the SiLU of a gate"),
    "SwiGLU7": (ANY_CARD, "Clamped SwiGLU of interleaved columns"),
    "fused_inplace_qknorm_rope": (ANY_CARD, "RMSNorm and RoPE of queries and keys, in place"),
    "fused_k_indexer_norm_rope": (ANY_CARD, "LayerNorm and RoPE of an indexer's keys"),
    "fused_k_indexer_norm_rope_store": (FP8_CARD, "The same keys, quantised to fp8 and stored in a paged cache"),
    "try_qk_norm_rope_exact": (EAGERS_SUM, "The RMSNorm and RoPE of MiniMax H3's decoder, with eager's bits"),
    "try_scaled_residual_exact": (ANY_CARD, "The scaled residual of MiniMax H3's decoder, with eager's bits"),
}


@dataclass(frozen=True)
class KernelInfo:
    """One op of the backend or one direct function, on one device."""

    name: str  # `fuse_pass::NAME` for an op, or the name of a function in `fuse_kernels`
    computes: str
    needs: str  # the least that the NVIDIA card must have
    why_not: str | None  # why it does not run on the device

    @property
    def runs(self) -> bool:
        return self.why_not is None


def registry(device: torch.device | str | None = None) -> list[KernelInfo]:
    """Return every kernel, and whether it runs on `device`. The default is the current GPU, or else the CPU."""
    at = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    rows = {f"fuse_pass::{name}": row for name, row in _OPS.items()} | _FUNCTIONS
    return [KernelInfo(name, computes, needs, _why_not(needs, at)) for name, (needs, computes) in rows.items()]


def _why_not(needs: str, device: torch.device) -> str | None:
    if reason := hardware.unsupported(device):
        return reason
    if needs == EAGERS_SUM and not sums_agree(device):
        return "eager sums in another order on this card"
    return hardware.lacks_fp8(device) if needs == FP8_CARD else None
