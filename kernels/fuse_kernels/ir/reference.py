"""What a row program means, in plain PyTorch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fuse_kernels.codegen.aten_exact.orders import MEAN, MEAN_SQUARE, VARIANCE

from .nodes import (
    BOUNDED,
    BUTTERFLY,
    CLAMPED,
    COLUMN,
    CONVERSIONS,
    CORE,
    DIVISIONS,
    ELEMENT,
    JOINS,
    LANE,
    MATMUL,
    REDUCTIONS,
    TERM,
    VECTOR,
    Index,
    LoopNest,
    Part,
    Value,
    Var,
    walk,
)
from .primitives import PRIMITIVES

STATISTICS: dict[str, Callable[..., Tensor]] = {  # any other reduction is a sum
    "amax": torch.amax,
    **dict.fromkeys(("mean", MEAN), torch.mean),
    **dict.fromkeys(("var", VARIANCE), functools.partial(torch.var, correction=0)),
    MEAN_SQUARE: lambda x, *axes, keepdim: x.square().mean(*axes, keepdim=keepdim),
}


def run(nest: LoopNest, tensors: Mapping[Any, Tensor], core: Callable[[Tensor], Tensor]) -> None:
    """Each value is a tensor with an axis for each row variable and a last one for the lanes."""
    device, rank = tensors[nest.stores[0].tensor].device, len(nest.rows) + 1

    def axis(var: Var) -> int:
        return rank - 1 if var.name in (LANE, COLUMN) else rank - 2 if var.name == TERM else nest.rows.index(var)

    def constant(item: float, dtype: torch.dtype) -> Tensor:
        return torch.full((1,) * rank, item, dtype=dtype, device=device)

    def valid(index: tuple[Index, ...]) -> Tensor | None:
        skipping = [value.args for value in walk(index) if value.op == "within"]
        masks = [(of(given) >= 0) & (of(given) < size.constant) for given, size in skipping]
        return functools.reduce(torch.logical_and, masks) if masks else None

    def load(tensor: Tensor, index: tuple[Index, ...]) -> Tensor:
        loaded = (
            _indexable(tensor)[tuple(map(of, index))].view(tensor.dtype)
            if index
            else tensor.to(device).view((1,) * rank)
        )
        if not tensor.is_floating_point():
            return loaded.long()
        loaded = loaded if tensor.dtype == torch.float64 else loaded.float()
        return loaded if (mask := valid(index)) is None else loaded.where(mask, torch.nan)

    def bounded(op: str, given: Tensor, size: int) -> Tensor:
        return torch.arange(size, device=device)[given] if op == "wrap" else given.clamp(0, size - 1)

    def typed(value: Value, dtype: torch.dtype) -> Tensor:
        return (constant(value.args[0], torch.float64) if value.op == "number" else of(value)).to(dtype)

    def function(value: Value) -> Tensor:
        wide = any(arg.op != "number" and of(arg).dtype == torch.float64 for arg in value.args)
        dtype = torch.float64 if wide else torch.float32
        return PRIMITIVES[value.op].reference(*(typed(arg, dtype) for arg in value.args))

    @functools.cache
    def of(part: Part) -> Tensor:
        if isinstance(part, Var):
            return torch.arange(part.extent, device=device).view([-1 if d == axis(part) else 1 for d in range(rank)])
        if isinstance(part, Index):
            return sum((of(term) * factor for term, factor in part.terms.items()), constant(part.constant, torch.int64))
        if part.op == "number":
            return constant(part.args[0], torch.float32)
        if part.op == "size":
            return constant(part.args[0].constant, torch.float32)
        if part.op == "load":
            return load(tensors[part.args[0]], part.args[1:])
        if part.op in (*BOUNDED, CLAMPED):
            return bounded(part.op, of(part.args[0]), part.args[1].constant)
        if part.op in CONVERSIONS:
            converted = typed(part.args[0], CONVERSIONS[part.op])
            return converted if part.op == "fp64" else converted.float()
        if part.op in DIVISIONS:
            return (torch.floor_divide if part.op == "quotient" else torch.remainder)(
                of(part.args[0]), part.args[1].constant
            )
        if part.op == MATMUL:
            rows = typed(part.args[0], tensors[part.args[1].args[0]].dtype).float()
            return rows @ of(part.args[1]).flatten(0, -2)
        if part.op in (VECTOR, *JOINS, BUTTERFLY, ELEMENT):
            return _on_vectors(part, *map(of, part.args))
        if part.op in REDUCTIONS:
            terms = torch.broadcast_tensors(*map(of, part.args))[0]
            return STATISTICS.get(part.op, torch.sum)(terms, list(map(axis, part.args[1:])), keepdim=True)
        if part.op == CORE:
            return core(of(part.args[0]))
        if part.op == "byte":
            whole, place = torch.broadcast_tensors(of(part.args[0]), of(part.args[1]))
            floats = whole.new_empty(*whole.shape, 1, dtype=CONVERSIONS[part.args[0].op]).copy_(whole[..., None])
            return floats.view(torch.uint8).gather(-1, place[..., None])[..., 0]
        return function(part)

    if all(var.extent for var in nest.rows):
        writes = [torch.broadcast_tensors(of(store.value), *map(of, store.index)) for store in nest.stores]
        for store, (value, *index) in zip(nest.stores, writes, strict=True):
            if (mask := valid(store.index)) is not None:
                value, *index = (part[mask.expand_as(part)] for part in (value, *index))
            target = tensors[store.tensor]
            value = value if store.value.op == "byte" else value.to(target.dtype)
            _indexable(target)[tuple(index)] = _indexable(value)
    of.cache_clear()


def _on_vectors(step: Value, first: Tensor, second: Tensor) -> Tensor:
    if step.op == VECTOR:
        return torch.broadcast_tensors(first, second)[0]
    if step.op in JOINS:
        return torch.stack(torch.broadcast_tensors(first, second), -2 if step.op == "cat" else -1).flatten(-2)
    if step.op == BUTTERFLY:
        low, high = first.unflatten(-1, (-1, 2, step.args[1].constant)).unbind(-2)
        return torch.stack([low + high, low - high], -2).flatten(-3)
    return first


def pointwise(value: Value, arguments: Mapping[Value, Tensor]) -> Tensor:
    """Return a function of fp32 arguments that has only primitives and roundings."""
    known, like = dict(arguments), next(iter(arguments.values()))
    for part in walk([value]):
        if part.op == "number":
            known[part] = like.new_full((), part.args[0])
        elif part.op in CONVERSIONS:
            known[part] = known[part.args[0]].to(CONVERSIONS[part.op]).float()
        elif part not in known:
            known[part] = PRIMITIVES[part.op].reference(*map(known.get, part.args))
    return known[value]


def _indexable(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
