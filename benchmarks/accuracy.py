"""The results of a model's weights and inputs in fp32. Ours may lie 1.1 times as far from them as eager's."""

import copy
from typing import Any
from unittest import mock

import torch

from benchmarks.models import Workload


@torch.no_grad()
def in_fp32(work: Workload) -> Any:
    """Call it with every tensor widened, those inside a cache object included. This changes its weights."""
    torch.nn.Module.float(work.module or work.fn)
    widened = {torch.Tensor: lambda x, _: x.float() if x.is_floating_point() else x.clone()}
    with mock.patch.dict("copy._deepcopy_dispatch", widened):
        args, kwargs = copy.deepcopy((work.args, work.kwargs))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return work.fn(*args, **kwargs)
