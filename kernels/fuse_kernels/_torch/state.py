"""What the direct functions and the matchers need to know of modules, of settings and of tensors behind a fake mode."""

import sys
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily


def is_intercepted(module: torch.nn.Module) -> bool:
    """Return whether a call of the module does more than its class's `forward`: by a hook, or a
    `forward` of its own.
    """
    shared = torch.nn.modules.module
    hooks = (module._forward_hooks, module._forward_pre_hooks)
    return any((*hooks, shared._global_forward_hooks, shared._global_forward_pre_hooks)) or "forward" in vars(module)


def wants_batch_invariance() -> bool:
    """Return whether Inductor is compiling with `batch_invariant`, an option of newer releases."""
    return getattr(sys.modules.get("torch._inductor.config"), "batch_invariant", False)


def number_in(dtype: torch.dtype, value: torch.Tensor | float) -> Any:
    """Return a real 0-d tensor or a number as a number of that dtype, even while tensors are being faked."""
    with unset_fake_temporarily():
        return (
            (value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu"))
            .to(dtype)
            .item()
        )
