"""Fused Triton kernels. Importing this package registers them as `torch.ops.fuse_pass.*`."""

from .eager.group_norm import apply_group_norm_silu
from .eager.h3 import (
    H3_VAE_OPERATOR_TABLE,
    H3VAEOperatorSet,
    resolve_h3_vae_operators,
    try_qk_norm_rope_exact,
    try_scaled_residual_exact,
)
from .eager.indexer import fused_k_indexer_norm_rope, fused_k_indexer_norm_rope_store
from .eager.norms_and_gates import SwiGLU7, available, gated_rms_norm, residual_gate_add, zero_centered_rms_norm
from .eager.rope import fused_inplace_qknorm_rope
from .kernel_registry import KernelInfo, registry
from .ops import restride  # noqa: F401

__all__ = [
    "H3_VAE_OPERATOR_TABLE",
    "H3VAEOperatorSet",
    "KernelInfo",
    "SwiGLU7",
    "apply_group_norm_silu",
    "available",
    "fused_inplace_qknorm_rope",
    "fused_k_indexer_norm_rope",
    "fused_k_indexer_norm_rope_store",
    "gated_rms_norm",
    "registry",
    "residual_gate_add",
    "resolve_h3_vae_operators",
    "try_qk_norm_rope_exact",
    "try_scaled_residual_exact",
    "zero_centered_rms_norm",
]
