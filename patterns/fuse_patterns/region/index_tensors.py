"""Index tensors as indices. Counting, shifting and paging go into the kernel, where they take no launch."""

import math
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.ir.nodes import Index, Value, Var
from fuse_kernels.sizes import Size, same, size_key
from fuse_patterns.fx.nodes import aten, fake, is_cast, is_noop, is_tensor, prims, source

from .index_maps import At, along, broadcast, gathered, viewed_origin
from .index_ranges import Ranges, Unsupported

LONGEST = 10  # nodes
REMAINDERS = (aten.remainder.Scalar, aten.remainder.Tensor)
LOW_BITS = (aten.bitwise_and.Scalar, aten.__and__.Scalar)
SHIFTS = (aten.__rshift__.Scalar, aten.bitwise_right_shift.Tensor_Scalar)
DIVISIONS = (*REMAINDERS, *LOW_BITS, *SHIFTS, aten.div.Tensor_mode, aten.fmod.Scalar)


def is_whole(given: Any) -> bool:
    given = fake(given)
    return isinstance(given, torch.SymInt) or (torch.is_tensor(given) and given.dtype in (torch.int32, torch.int64))


def integer_at(node: Any, index: At, ranges: Ranges, depth: int = LONGEST) -> Index:
    if not is_tensor(node):
        return Index.of(fake(node))
    if viewed := viewed_origin(node, index, ranges):
        return integer_at(*viewed, ranges, depth)

    def operand(place: int) -> Index:
        given = node.args[place]
        return integer_at(given, broadcast(index, given) if is_tensor(given) else (), ranges, depth - 1)

    def position(given: Node, index: At, size: Size) -> Index:
        return in_range(integer_at(given, index, ranges, depth - 1), size, ranges)

    if depth and node.op == "call_function" and _takes_integers(node):
        by_number = len(node.args) > 1 and not is_tensor(node.args[1])
        if node.target is prims.iota.default:
            return index[0] * fake(node.kwargs["step"]) + fake(node.kwargs["start"])
        if node.target in (aten.add.Tensor, aten.sub.Tensor) and not node.kwargs:
            return _with_remainders(operand(0) + operand(1) * (1 if node.target is aten.add.Tensor else -1))
        if node.target is aten.index.Tensor:
            return integer_at(source(node), gathered(source(node), node.args[1], index, position), ranges, depth - 1)
        if node.target is aten.gather.default and index:
            return integer_at(source(node), along(node, index, position), ranges, depth - 1)
        if node.target is aten.mul.Tensor and by_number:
            return operand(0) * fake(node.args[1])
        if is_noop(node) or (is_cast(node) and fake(node).dtype == torch.int64):
            return operand(0)
        if by_number and node.target in DIVISIONS and (found := _division(node, operand(0), ranges)) is not None:
            return found
    return Index.of(Value("load", node, *index))


def _takes_integers(node: Node) -> bool:
    """Return whether it takes only integers, on its own device."""
    tensors = [fake(given) for given in node.all_input_nodes if is_tensor(given)]
    whole = all(map(is_whole, node.all_input_nodes)) and not any(isinstance(given, float) for given in node.args)
    return whole and all(tensor.device == fake(node).device for tensor in tensors)


def _with_remainders(index: Index) -> Index:
    """`x - x // n * n` has bounds once it is written as a remainder."""
    for term, factor in index.terms.items():
        if isinstance(term, Value) and term.op == "quotient" and same(factor, -term.args[1].constant):
            rest = index.without(term) - term.args[0]
            if rest.terms.keys().isdisjoint(term.args[0].terms):
                return rest + Value("remainder", *term.args)
    return index


def _division(node: Node, given: Index, ranges: Ranges) -> Index | None:
    number, bounds = fake(node.args[1]), given.bounds()
    if not bounds and any(size_key(factor) != 1 for factor in given.terms.values()):  # a hash counts on its overflow
        return None
    if node.target in SHIFTS and isinstance(number, int) and 0 <= number < 62:
        return by_data(given, 2**number)[0]
    if node.target in LOW_BITS and isinstance(number, int) and number >= 0 and not number & (number + 1):
        return by_data(given, number + 1)[1]
    floors = node.target is aten.div.Tensor_mode and node.kwargs["rounding_mode"] == "floor"
    remains = node.target in REMAINDERS or (node.target is aten.fmod.Scalar and bounds and ranges.ordered(0, bounds[0]))
    if not ((floors or remains) and ranges.ordered(1, number)):
        return None
    counts = remains and all(isinstance(term, Var) for term in given.terms)  # as in a roll
    return (ranges.divided(given, number) if counts else by_data(given, number))[bool(remains)]


def _coarse_and_fine(index: Index, size: Size) -> tuple[Index, int, Index]:
    """Return `index` as `coarse * step + fine`, where `step` divides `size` and `fine`, below `step`, is
    free of data.
    """
    data = {term: factor for term, factor in index.terms.items() if isinstance(term, Value)}
    step = math.gcd(*(factor if isinstance(factor, int) else 1 for factor in data.values()))
    if isinstance(size, int):
        step = math.gcd(size, step) or 1
    else:
        step = next((part for part in (step, step & -step) if part and same(size % part, 0)), 1)
    shift = index.constant // step
    fine = index.without(*data) - shift * step
    low, high = map(size_key, fine.bounds() or (-1, -1))
    if not (isinstance(low, int) and isinstance(high, int) and 0 <= low <= high < step):
        return index, 1, Index()
    return Index({term: factor // step for term, factor in data.items()}, shift), step, fine


def by_data(index: Index, size: Size) -> tuple[Index, Index]:
    """Return a quotient and a remainder that the kernel takes.

    The lanes stay outside where they can, so stores stay wide.
    """
    coarse, step, fine = _coarse_and_fine(index, size)
    if same(size, step):
        return coarse, fine
    quotient, remainder = (Index.of(Value(op, coarse, Index.of(size // step))) for op in ("quotient", "remainder"))
    return quotient, remainder * step + fine


def in_range(index: Index, size: Size, ranges: Ranges) -> Index:
    """Return the index as PyTorch takes it for an axis of that size: from the end if it is negative, and checked."""
    bounds = index.bounds()
    if bounds and ranges.ordered(0, bounds[0]) and ranges.ordered(bounds[1] + 1, size):
        return index
    coarse, step, fine = _coarse_and_fine(index, size)
    return Index.of(Value("wrap", coarse, Index.of(size // step))) * step + fine


class PagedRanges(Ranges):
    """Follows an index from data through a reshape too."""

    def divided(self, index: Index, size: Size) -> tuple[Index, Index]:
        try:
            return super().divided(index, size)
        except Unsupported:
            if all(isinstance(term, Var) for term in index.terms):
                raise
            return by_data(index, size)
