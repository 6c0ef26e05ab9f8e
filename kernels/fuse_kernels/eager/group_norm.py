"""Eager code calls the GroupNorm kernels through this function."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fuse_kernels import hardware
from fuse_kernels._torch.state import is_intercepted
from fuse_kernels.ir import images
from fuse_kernels.ir.nodes import CORE, Value
from fuse_kernels.ir.text import text_of
from fuse_kernels.op import FLOATS
from fuse_kernels.ops.group_norm.op import GroupNorm
from fuse_kernels.ops.rowwise import MOST_ROWS


def apply_group_norm_silu(x: Tensor, norm: nn.Module, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `activation(norm(x))`, fused if it is an affine GroupNorm and a SiLU on a supported GPU with no gradient.

    The fused result is contiguous and rounded once. In every other case the two modules are simply called.
    """
    if not (isinstance(norm, nn.GroupNorm) and _fusable(x, norm, activation)):
        return activation(norm(x))
    if torch.compiler.is_compiling():  # a compiler does better with the plain form, where it sees the neighbours
        return activation(norm(x)).contiguous()
    inputs = [x, norm.weight, norm.bias]
    return GroupNorm("group_norm", inputs, _program(x.shape, x.dtype), [], groups=norm.num_groups, eps=norm.eps)()[0]


@functools.lru_cache(maxsize=1024)
def _program(shape: torch.Size, dtype: torch.dtype) -> str:
    x = images.load("x0", shape, shape)
    weight, bias = (Value("load", name, x.args[2]) for name in ("x1", "x2"))
    result = Value("silu", Value("fma", Value(CORE, x), weight, bias))
    return text_of(images.program(shape, images.Output(result, dtype, range(len(shape)))))[0]


def _fusable(x: Tensor, norm: nn.GroupNorm, activation: object) -> bool:
    return (
        not (torch.is_grad_enabled() or x.requires_grad)
        and type(norm).forward is nn.GroupNorm.forward  # a subclass may compute something else
        and isinstance(activation, nn.SiLU)
        and type(activation).forward is nn.SiLU.forward
        and not activation.inplace
        and not (is_intercepted(norm) or is_intercepted(activation))
        and 2 <= x.ndim <= 5
        and x.numel() <= MOST_ROWS * x.shape[1]
        and x.dtype in FLOATS
        and all(
            p is not None and (p.dtype, p.device, p.shape) == (x.dtype, x.device, x.shape[1:2])
            for p in (norm.weight, norm.bias)
        )
        and x.is_cuda
        and (x.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"))  # under which eager gives fp32
        and (torch.compiler.is_compiling() or not hardware.unsupported(x.device))
    )
