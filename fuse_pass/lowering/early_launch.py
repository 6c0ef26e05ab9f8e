"""Which kernels of a compiled graph start before the one ahead has ended, and what they may read meanwhile."""

import weakref
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from fuse_kernels import hardware
from fuse_kernels.op import Op
from fuse_kernels.ops.attention.op import Attention
from fuse_kernels.ops.matvec import Matvec
from fuse_pass._torch import inductor_ir
from fuse_patterns.fx.nodes import is_foreign


class _Calls(NamedTuple):
    matvec: bool
    foreign: bool


_KNOWN: weakref.WeakKeyDictionary[Graph, _Calls] = weakref.WeakKeyDictionary()


def _calls() -> _Calls:
    if (graph := inductor_ir.current_graph()) not in _KNOWN:
        matvecs = graph.find_nodes(op="call_function", target=Matvec.overload)
        _KNOWN[graph] = _Calls(bool(matvecs), any(map(is_foreign, graph.nodes)))
    return _KNOWN[graph]


def pays(kind: type[Op], device: torch.device) -> bool:
    """Between a library's products a row kernel gains nothing, and under torch 2.11 it loses the static launcher."""
    return hardware.launches_early(device) and (kind is Attention or _calls().matvec)


def steady(inputs: dict[torch.Tensor, Any]) -> list[torch.Tensor]:
    """Of tensors with their buffers, return those that no kernel can still be writing when ours starts early.

    The graph's first kernel follows its caller's last one, and another library's op may be what fetches a weight.
    """
    if _calls().foreign or not any(map(inductor_ir.is_from_a_kernel, inputs.values())):
        return []
    return [tensor for tensor, buffer in inputs.items() if inductor_ir.is_steady(buffer)]
