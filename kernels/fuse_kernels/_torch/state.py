"""What the direct functions need to know of a module's hooks and of Inductor's settings."""

import sys

import torch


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
