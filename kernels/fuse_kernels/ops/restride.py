"""A copy with its dimensions in another order in memory. It has no kernel: a compiler folds it into its producer."""

import torch
from torch import Tensor

from fuse_kernels.sizes import dense_strides


def _empty(x: Tensor, order: list[int]) -> Tensor:
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"fuse_pass::restride: order must list each of the {x.ndim} dimensions once")
    return x.new_empty_strided(x.shape, dense_strides(x.shape, order))


@torch.library.custom_op("fuse_pass::restride", mutates_args=())
def _restride(x: Tensor, order: list[int]) -> Tensor:
    """`order` lists the dimensions from the outermost in memory to the innermost."""
    return _empty(x, order).copy_(x)


_restride.register_fake(_empty)
restride = torch.ops.fuse_pass.restride.default
