"""Ops by their names, such as `aten.add.Tensor` and `higher_order.cond`."""

import operator
from typing import Any

import torch


def name_or_op(target: Any) -> Any:
    """Return an op's name, and any other target of a call as it is."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if isinstance(target, torch._ops.OpOverload) else target


def op(named: Any) -> Any:
    return operator.attrgetter(named)(torch.ops) if isinstance(named, str) else named
