"""Questions about tensors and modules that only private APIs answer."""

from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fuse_kernels.sizes import hint

from . import imports

with imports.optional():
    from torch._prims_common import are_strides_like_channels_last_or_false


tree_leaves, tree_map_only = pytree.tree_leaves, pytree.tree_map_only


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def modules_of(model: Any) -> list[torch.nn.Module]:
    """Return the modules of a model, or of a method's owner. A function has none that can be seen."""
    owner = getattr(model, "__self__", model)
    return list(owner.modules()) if isinstance(owner, torch.nn.Module) else []


def was_written(fake: torch.Tensor) -> bool:
    """Return whether the graph that Dynamo traced with this fake input changes it in place."""
    return fake.is_inference() or fake._version > 0


def address(tensor: torch.Tensor) -> int:
    """Return the address of its first element.

    A subclass that wraps other tensors, as DTensor does, gives its offset.
    """
    return tensor.storage_offset() * tensor.itemsize if is_traceable_wrapper_subclass(tensor) else tensor.data_ptr()


def hints(x: torch.Tensor) -> list[list[Any]]:
    """Return the hints of the shape and the strides, with None for one that depends on the data. Hints add no guard."""
    return [list(map(hint, sizes)) for sizes in (x.shape, x.stride())]


def counts_as_channels_last(x: torch.Tensor) -> bool:
    """Return whether an operator takes it for channels-last, which depends on the strides of axes of size 1 too."""
    shape, strides = hints(x)
    return None not in shape + strides and are_strides_like_channels_last_or_false(shape, strides)
