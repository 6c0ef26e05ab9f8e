"""Which memory a call changes in place."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fuse_kernels._torch.write_order import by_name, written_names

from .tensor_meta import tensors_in, tree_leaves

UNDECLARED = ("running_mean", "running_var")  # The schemas of batch norms do not say that they write these.


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    if not isinstance(op, torch._ops.OpOverload):
        return []
    given = by_name(op, args, kwargs)
    return tree_leaves([given[name] for name in (*written_names(op), *UNDECLARED) if name in given])


class Writes(TorchDispatchMode):
    """Before the first write to memory that is older than this mode, it adds that memory and a copy of it to `kept`."""

    supports_higher_order_operators = True

    def __init__(self, kept: list[tuple[Tensor, Tensor]], ignored: Iterable[Tensor]) -> None:
        super().__init__()
        whole = [each for each in ignored if each.numel() * each.itemsize == each.untyped_storage().nbytes()]
        self.kept, self.settled = kept, set(_memories(whole))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for memory, tensor in _memories(written_arguments(func, args, kwargs)).items():
            if memory not in self.settled:
                self.settled.add(memory)
                self.kept.append((whole := _whole(tensor), whole.clone()))
        result = func(*args, **kwargs)
        self.settled |= _memories(result).keys() - _memories((args, kwargs)).keys()
        return result


def _memories(values: Any) -> dict[int, Tensor]:
    stored = (each for each in tensors_in(values) if each.layout == torch.strided and not each.is_meta)
    return {each.untyped_storage()._cdata: each for each in stored}


def _whole(tensor: Tensor) -> Tensor:
    """The next write may go to another part of its storage. A subclass keeps its values elsewhere."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return tensor.detach()
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
