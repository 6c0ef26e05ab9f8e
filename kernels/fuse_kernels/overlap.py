"""Whether two tensors have bytes in common."""

import functools
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from .sizes import hint

Geometry = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # first byte, bytes an element, shape, strides


def share_memory(a: Tensor, b: Tensor) -> bool:
    """The answer is exact for any strides and dtypes. Fake tensors are judged by the sizes of the first call."""
    first, second = a.untyped_storage(), b.untyped_storage()
    if first is second:
        gap = 0
    elif type(a) is Tensor and type(b) is Tensor and a.device == b.device and not a.is_meta:
        gap = second.data_ptr() - first.data_ptr()  # DLPack and NumPy give one memory several storages
        if not -second.nbytes() < gap < first.nbytes():
            return False
    else:
        return False
    one, other = _geometry(a, max(-gap, 0)), _geometry(b, max(gap, 0))
    return bool(one and other and _intersect(one, other))


def _geometry(tensor: Tensor, start: int) -> Geometry | None:
    """None is for a tensor whose place depends on the data."""
    offset, shape, strides = (
        hint(tensor.storage_offset()),
        *(tuple(map(hint, n)) for n in (tensor.shape, tensor.stride())),
    )
    return (
        None
        if None in (offset, *shape, *strides)
        else (start + offset * tensor.itemsize, tensor.itemsize, shape, strides)
    )


@functools.lru_cache(maxsize=256)
def _intersect(first: Geometry, second: Geometry) -> bool:
    """NumPy solves this from addresses alone, so its arrays need no memory behind them."""

    def array(start: int, size: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
        place = {"data": (1 + start, True), "shape": shape, "strides": tuple(size * step for step in strides)}
        return np.asarray(SimpleNamespace(__array_interface__=place | {"typestr": f"V{size}", "version": 3}))

    return np.shares_memory(array(*first), array(*second))
