"""Putting a model and its arguments back as they were, so that every call does the same work."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from . import torch_internals as internals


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
            if tensor.shape == kept.shape and not torch.equal(tensor, kept):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(kept)


def _identities(holder: Any) -> list[int]:
    return list(map(id, [*holder, *holder.values()] if isinstance(holder, dict) else holder))


def of_model(model: Any) -> Snapshot:
    """Its modules' attributes and buffers. The parameters are taken to stay as they are."""
    owner = getattr(model, "__self__", model)
    modules = list(owner.modules()) if isinstance(owner, torch.nn.Module) else []
    attributes = [given for module in modules for given in vars(module).values() if type(given) in (list, dict)]
    buffers = owner.buffers() if modules else ()
    return Snapshot([*modules, *attributes], [(buffer, buffer.detach().clone()) for buffer in buffers])


def copied(arguments: Any) -> tuple[Any, Snapshot]:
    """A deep copy. A tensor with a history cannot be copied deeply, so its values stand in."""
    derived = [tensor for tensor in internals.tensors_in(arguments) if not tensor.is_leaf]
    memo: dict[int, Any] = {id(tensor): tensor.detach().clone().requires_grad_() for tensor in derived}
    copies = copy.deepcopy(arguments, memo)
    pairs = [(memo[id(original)], original) for original in (*derived, *memo.get(id(memo), ()))]
    objects = [new for new, _ in pairs if not isinstance(new, Tensor)]
    return copies, Snapshot(objects, [pair for pair in pairs if isinstance(pair[0], Tensor)])
