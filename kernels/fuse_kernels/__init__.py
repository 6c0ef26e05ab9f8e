"""Fused Triton kernels. Importing this package registers them as `torch.ops.fuse_pass.*`."""

from . import channel_norm, group_norm, restride, upsample  # noqa: F401
from .direct import apply_group_norm_silu

__all__ = ["apply_group_norm_silu"]
