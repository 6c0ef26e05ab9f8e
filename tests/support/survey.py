"""The public models of the survey, and one call of each."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves

from .dits import DITS
from .llms import LLMS

SURVEY = DITS | LLMS


@contextlib.contextmanager
def inference(work, device):
    with torch.no_grad(), torch.autocast(device, work.autocast, enabled=bool(work.autocast)):
        yield


def call(work, fn, device="cpu"):
    torch.manual_seed(1)
    with inference(work, device):
        return [leaf for leaf in tree_leaves(fn(*work.args, **work.kwargs)) if torch.is_tensor(leaf)]
