"""A product added to a partial sum. It has no kernel: a compiler turns it into `addmm_` on that sum's memory.

A plain `addmm` would first copy the partial sum, and a functional graph cannot hold `addmm_` itself.
"""

import torch
from torch import Tensor


@torch.library.custom_op("fuse_pass::accumulate", mutates_args=())
def _accumulate(partial: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return torch.addmm(partial, x, weight)


_accumulate.register_fake(lambda partial, x, weight: partial.new_empty(partial.shape))
accumulate = torch.ops.fuse_pass.accumulate.default
