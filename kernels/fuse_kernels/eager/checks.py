"""Checks of a direct function's arguments. Each error names the argument."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from fuse_kernels.op import FLOATS
from fuse_kernels.overlap import share_memory
from fuse_kernels.sizes import may_overlap


class ArgumentError(ValueError, RuntimeError):
    """Both, since callers of the functions that ours stand in for catch either."""


def require(holds: Any, message: str) -> None:
    if not holds:
        raise ArgumentError(message)


def tensor(
    name: str, given: Any, like: Any, shape: Sequence[Any] | None = None, dtypes: Collection[torch.dtype] = FLOATS
) -> None:
    """`like` is the tensor whose device it must have. In `shape`, a string stands for any size."""
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(given).__name__}")
    if given.dtype not in dtypes:
        raise ArgumentError(f"{name} must be {' or '.join(map(str, dtypes))}, not {given.dtype}")
    if given.device != like.device:
        raise ArgumentError(f"{name} is on {given.device}, and the other tensors are on {like.device}")
    if shape is not None and (
        given.ndim != len(shape)
        or any(not isinstance(want, str) and got != want for got, want in zip(given.shape, shape, strict=True))
    ):
        raise ArgumentError(f"{name} must have the shape [{', '.join(map(str, shape))}], not {list(given.shape)}")


def number(name: str, given: Any) -> None:
    if isinstance(given, bool) or not isinstance(given, Real | Tensor | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} must be a number, not {type(given).__name__}")
    if isinstance(given, Tensor) and (given.numel() != 1 or given.is_complex()):
        raise ArgumentError(f"{name} must be one real number, not a tensor of {given.dtype} {list(given.shape)}")


def integer(name: str, given: Any) -> int:
    """Return its value, which is then fixed, also under dynamic shapes."""
    whole_tensor = isinstance(given, Tensor) and given.numel() == 1 and given.dtype in (torch.int32, torch.int64)
    if isinstance(given, bool) or not (whole_tensor or isinstance(given, Integral | torch.SymInt)):
        raise TypeError(f"{name} must be an integer, not {type(given).__name__}")
    return operator.index(given)


def flag(name: str, given: Any) -> None:
    if isinstance(given, Tensor) or getattr(given, "shape", ()) != () or given not in (False, True):
        raise TypeError(f"{name} must be True or False, not {given!r}")


def eps(given: Any) -> None:
    """Its value is not checked while compiling, where it may be symbolic."""
    number("eps", given)
    if not torch.compiler.is_compiling():
        require(0 <= float(given) < math.inf, f"eps must be finite and not negative, not {given!r}")


def apart(written: Mapping[str, Tensor], read: Mapping[str, Tensor]) -> None:
    """Each element that is written must be no other element of these tensors. Dynamo cannot trace this check."""
    others = {**written, **read}
    for name, given in written.items():
        require(not may_overlap(others.pop(name)), f"{name} must not share elements among its own")
        for other in others:
            require(not share_memory(given, others[other]), f"{name} and {other} must not share elements")


def wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(given.requires_grad for given in tensors)
