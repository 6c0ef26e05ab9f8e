"""Putting a model and its arguments back as they were, so that every call does the same work."""

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fuse_kernels.sizes import last_offset
from fuse_pass._torch import tensor_meta
from fuse_pass.verify import agreement


class Snapshot:
    """The contents of some objects, one level deep, and the values of some tensors."""

    def __init__(self, objects: Iterable[Any], tensors: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Each tensor comes with another that keeps its values."""
        holders: list[Any] = [
            each if type(each) in (list, dict) else getattr(each, "__dict__", None) for each in objects
        ]
        self.contents = [(holder, holder.copy()) for holder in holders if type(holder) in (list, dict)]
        self.tensors = [pair for pair in tensors if pair[0].layout == torch.strided and not pair[0].is_meta]

    def restore(self) -> None:
        for holder, items in self.contents:
            if _identities(holder) == _identities(items):  # a needless write would slow Dynamo's guards down
                continue
            if isinstance(holder, list):
                holder[:] = items
            else:
                holder.clear()
                holder.update(items)
        for tensor, kept in self.tensors:
            if tensor.shape == kept.shape and _has_its_memory(tensor) and not agreement.equal(tensor, kept).all():
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(kept)


def _has_its_memory(tensor: Tensor) -> bool:
    """Offloading may shrink a storage under its tensors, which keep their shapes."""
    last = tensor.storage_offset() + last_offset(tensor)
    return not tensor.numel() or (last + 1) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def _identities(holder: Any) -> list[int]:
    return list(map(id, [*holder, *holder.values()] if isinstance(holder, dict) else holder))


def of_model(model: Any) -> Snapshot:
    """Take a snapshot of its modules' attributes, through lists, tuples and dicts.

    It leaves out the parameters, of which a copy would double the memory.
    """
    modules = tensor_meta.modules_of(model)
    pending, found = [given for module in modules for given in vars(module).values()], {}
    while pending:
        if id(given := pending.pop()) not in found:
            found[id(given)] = given
            pending += given.values() if type(given) is dict else given if type(given) in (list, tuple) else ()
    if any(map(torch.nn.parameter.is_lazy, found.values())):
        raise ValueError("the model has lazy layers; call it once before comparing")
    state = [
        given for given in found.values() if isinstance(given, Tensor) and not isinstance(given, torch.nn.Parameter)
    ]
    containers = [given for given in found.values() if type(given) in (list, dict)]
    return Snapshot([*modules, *containers], [(tensor, tensor.detach().clone()) for tensor in state])


def same_random_numbers() -> contextlib.AbstractContextManager[None]:
    """What is drawn inside is drawn again afterwards."""
    return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])


class _WithoutHistory(torch.overrides.TorchFunctionMode):
    """A tensor with a history cannot be copied deeply, so its values stand in."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone().requires_grad_()
        return func(*args, **(kwargs or {}))


def copied(arguments: Any) -> tuple[Any, Snapshot]:
    memo: dict[int, Any] = {}
    with _WithoutHistory():
        copies = copy.deepcopy(arguments, memo)
    pairs = [(memo[id(original)], original) for original in memo.get(id(memo), ())]  # where deepcopy keeps them alive
    objects = [new for new, _ in pairs if not isinstance(new, Tensor)]
    return copies, Snapshot(objects, [pair for pair in pairs if isinstance(pair[0], Tensor)])
