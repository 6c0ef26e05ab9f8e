"""Checks of a direct function's arguments. Each error names the argument."""

import math
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .op import FLOATS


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
    if not isinstance(given, Real | Tensor | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} must be a number, not {type(given).__name__}")


def eps(given: Any) -> None:
    """Not while compiling, where it may be symbolic."""
    if not torch.compiler.is_compiling():
        number("eps", given)
        require(0 <= float(given) < math.inf, f"eps must be finite and not negative, not {given!r}")


def is_expanded(given: Tensor) -> bool:
    """The part of `sizes.may_overlap` that Dynamo can trace."""
    return any(stride == 0 and size > 1 for size, stride in zip(given.shape, given.stride(), strict=True))


def wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(given.requires_grad for given in tensors)
