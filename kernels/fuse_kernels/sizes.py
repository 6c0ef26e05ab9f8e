"""Arithmetic on sizes that may be symbolic. Nothing here adds a guard."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Size: TypeAlias = Any  # an int or a torch.SymInt, which torch's own annotations call int


def hint(size: Size) -> int:
    """Return the value at the first call. It may steer a launch shape, never decide whether a kernel is right."""
    return size if isinstance(size, int) else size.node.hint


def plain(size: Size) -> Size:
    """Return an int, unless the size really is symbolic."""
    return size if isinstance(size, int) or not size.node.expr.is_number else int(size.node.expr)


def size_key(size: Size) -> Hashable:
    """Return something to hash and compare in place of the size. Sizes with one key are the same."""
    return size if isinstance(size := plain(size), int) else size.node.expr


def surely(condition: Any) -> bool:
    """Return whether a comparison of sizes holds at every call."""
    return statically_known_true(condition)


def same(a: Size, b: Size) -> bool:
    """Return whether two sizes are equal at every call."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def broadcasts_to(shape: Sequence[Size], full: Sequence[Size]) -> bool:
    """Judge by the hints, since a graph guards that its operands fit even where their sizes are
    different expressions.
    """
    pairs = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(same(a, 1) or hint(a) == hint(b) for a, b in pairs)


def spans(shape: Sequence[Size], full: Sequence[Size]) -> bool:
    """Return whether `shape` fills `full` without being broadcast."""
    return broadcasts_to(shape, full) and broadcasts_to(full, shape)


def cdiv(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def power_of_two(size: Size) -> int:
    """Return the least power of two that holds the size's hint."""
    return 1 << max(hint(size) - 1, 0).bit_length()


def channels_last(rank: int) -> list[int]:
    """Return a dimension order, outermost first, as `Tensor.dim_order` gives it."""
    return [0, *range(2, rank), 1]


def dimension_order(tensor: torch.Tensor) -> list[int]:
    """Return the order of the dimensions in memory. Where that is ambiguous, the one nearest to contiguous."""
    strides = [hint(stride) for stride in tensor.stride()]
    placed = [dim for dim, size in enumerate(tensor.shape) if not same(size, 1) and strides[dim]]
    by_stride = iter(sorted(placed, key=lambda dim: -strides[dim]))
    return [next(by_stride) if dim in placed else dim for dim in range(tensor.ndim)]


def has_strides(tensor: torch.Tensor, strides: Sequence[Size]) -> bool:
    return all(same(size, 1) or same(a, b) for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))


def is_dense(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    return has_strides(tensor, dense_strides(tensor.shape, order))


def is_dense_in_any_order(tensor: torch.Tensor) -> bool:
    return is_dense(tensor, dimension_order(tensor))


def starts_at_a_vector(tensor: torch.Tensor) -> bool:
    """Return whether it starts at a multiple of 16 bytes within its storage."""
    return same(tensor.storage_offset() % (16 // tensor.itemsize), 0)


def last_offset(tensor: torch.Tensor) -> Size:
    """Return how many elements lie in memory from its first one to its last."""
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def may_overlap(tensor: torch.Tensor) -> bool:
    """Return whether two elements may share memory, as in an expanded or an unfolded tensor. By the hints."""
    reach = 0
    for stride, size in sorted(zip(map(hint, tensor.stride()), map(hint, tensor.shape), strict=True)):
        if size > 1 and stride <= reach:
            return hint(tensor.numel()) > 0
        reach += (size - 1) * stride
    return False


def dense_strides(shape: Sequence[Size], order: Sequence[int]) -> list[Size]:
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return strides
