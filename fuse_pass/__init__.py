"""A `torch.compile` backend that rewrites unchanged models to fused Triton kernels."""

from . import importing

with importing.without_side_effects():
    from . import torch_internals

from .backend import FusedBackend, fused_backend
from .comparing import compare
from .explaining import explain
from .recording import record

__all__ = ["FusedBackend", "compare", "explain", "fused_backend", "record"]

torch_internals.register_backend("fuse_pass", FusedBackend())
