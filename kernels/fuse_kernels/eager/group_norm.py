"""Functions for eager code that call the kernels directly."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fuse_kernels import hardware
from fuse_kernels._torch.state import is_intercepted
from fuse_kernels.op import FLOATS
from fuse_kernels.ops.image.group_norm import GroupNorm


def apply_group_norm_silu(x: Tensor, norm: nn.Module, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `activation(norm(x))`, fused if it is an affine GroupNorm and a SiLU on a supported GPU with no gradient.

    The fused result is contiguous and rounded once. In every other case the two modules are simply called.
    """
    if not (isinstance(norm, nn.GroupNorm) and _fusable(x, norm, activation)):
        return activation(norm(x))
    if torch.compiler.is_compiling():  # a compiler does better with the plain form, where it sees the neighbours
        return activation(norm(x)).contiguous()
    per_channel = (-1,) + (1,) * (x.ndim - 2)
    operands = [norm.weight.view(per_channel), norm.bias.view(per_channel)]
    return GroupNorm(x, operands, after="silu(x * a + b)", groups=norm.num_groups, eps=norm.eps)()[0]


def _fusable(x: Tensor, norm: nn.GroupNorm, activation: object) -> bool:
    return (
        not (torch.is_grad_enabled() or x.requires_grad)
        and type(norm).forward is nn.GroupNorm.forward  # a subclass may compute something else
        and isinstance(activation, nn.SiLU)
        and type(activation).forward is nn.SiLU.forward
        and not activation.inplace
        and not (is_intercepted(norm) or is_intercepted(activation))
        and 2 <= x.ndim <= 5
        and x.dtype in FLOATS
        and all(
            p is not None and (p.dtype, p.device, p.shape) == (x.dtype, x.device, x.shape[1:2])
            for p in (norm.weight, norm.bias)
        )
        and x.is_cuda
        and (x.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"))  # under which eager gives fp32
        and (torch.compiler.is_compiling() or not hardware.unsupported(x.device))
    )
