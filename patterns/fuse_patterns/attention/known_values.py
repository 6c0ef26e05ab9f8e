"""What the graph alone says of an element of a tensor that is built from `arange` and constants, as masks are."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from fuse_kernels._torch.state import number_in
from fuse_kernels.ir.nodes import Index, Var, substitute
from fuse_kernels.sizes import Size, hint, size_key, surely
from fuse_patterns.fx.nodes import arguments, aten, depends_on_data, fake, is_cast, is_tensor, prims, source
from fuse_patterns.region.index_maps import At, broadcast, gathered, is_move, origin
from fuse_patterns.region.index_ranges import Ranges, Split, Unsupported, pieces, whole
from fuse_patterns.region.supported_ops import FILLED, filling, indexes_by_position

Known: TypeAlias = Index | float | None  # An integer or a truth value is an index. None is a value that is not known.
FALSE, TRUE = Index(), Index.of(1)
DEEPEST = 64  # nodes
UNITS = (0.0, 1.0, -1.0)
ORDERINGS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}  # Each means sign * (a - b) >= least.
SAME_VALUES = (aten.lift_fresh_copy.default, prims.device_put.default)


class KnownValues:
    """`assumed` narrows the ranges of the variables: each key is known to equal its index, for some of the others."""

    def __init__(self, assumed: Mapping[Var, Index] | None = None) -> None:
        self.assumed, self.ranges = assumed or {}, Ranges(())
        self.found: dict[tuple[Node, At], Known] = {}
        self.depth = 0

    def throughout(self, node: Any, index: At | None = None) -> Known:
        """Return the one constant that the node has at every such index, or else in all its elements."""
        if index is None:
            index = tuple(whole(fake(node).shape, f"{node.name}_")) if is_tensor(node) else ()
        try:
            values = {value for _, value in pieces(index, lambda part: self.at(node, part))}
        except (Split, Unsupported):
            return None
        value = values.pop() if len(values) == 1 else None
        return None if isinstance(value, Index) and value.terms else value

    def number(self, node: Any) -> float | None:
        return _float(self.throughout(node))

    def at(self, node: Any, index: At) -> Known:
        """Raise Split or Unsupported if the index runs over several parts of a `cat` or the like."""
        if not is_tensor(node):
            given = fake(node)
            return given if isinstance(given, float) else Index.of(given + 0) if _is_integer(given) else None
        if (node, index) not in self.found and self.depth < DEEPEST and not depends_on_data(node):
            self.depth += 1
            try:
                self.found[node, index] = _in_dtype(self._computed(node, index), fake(node).dtype)
            finally:
                self.depth -= 1
        return self.found.get((node, index))

    def behind(self, node: Node, index: At) -> tuple[Node, At] | None:
        """Return where the element comes from, if the node only moves it, pads it or gathers it by known indices."""
        if node.target is aten.constant_pad_nd.default:
            places = zip(index, fake(source(node)).shape, strict=True)
            at_the_end = all(size_key(fake(width)) == 0 for width in arguments(node)["pad"][::2])
            inside = at_the_end and all(self.ranges.inside(at, 0, size) for at, size in places)
            return (source(node), index) if inside else None
        if node.target is aten.index.Tensor and indexes_by_position(indices := arguments(node)["indices"]):
            try:
                return source(node), gathered(source(node), indices, index, self._position)
            except Unsupported:
                return None
        return origin(node, index, self.ranges) if node.op == "call_function" and is_move(node) else None

    def _position(self, node: Node, index: At, size: Size) -> Index:
        found = self.at(node, index)
        if not (isinstance(found, Index) and self.ranges.inside(found, 0, size)):
            raise Unsupported("an index from data")
        return found

    def _computed(self, node: Node, index: At) -> Known:
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(node.graph.owning_module)
            is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)  # and no weight
            readable = is_literal and type(held) is torch.Tensor and not held.ndim
            return self.at(number_in(held.dtype, held), ()) if readable else None
        if node.op != "call_function":
            return None
        if node.target is aten.index.Tensor and (constant := self.throughout(source(node))) is not None:
            return constant
        if moved := self.behind(node, index):
            return self.at(*moved)
        if node.target is prims.iota.default:
            return index[0] * fake(node.kwargs["step"]) + fake(node.kwargs["start"])
        if node.target in FILLED:
            return self.at(filling(node), ())
        if node.target is aten.cumsum.default:
            return FALSE if self.throughout(source(node)) == FALSE else None
        if is_cast(node) or node.target in SAME_VALUES:
            return self.at(source(node), index)
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()) or node.kwargs.get("alpha", 1) != 1:
            return None

        def operand(place: int) -> Known:
            given = node.args[place]
            return self.at(given, broadcast(index, given) if is_tensor(given) else ())  # type: ignore[arg-type]

        return self._pointwise(node, node.target.overloadpacket.__name__, operand)  # type: ignore[union-attr]

    def _pointwise(self, node: Node, name: str, operand: Callable[[int], Known]) -> Known:
        if name == "where":
            chosen = operand(0)
            return operand(1 + (chosen == FALSE)) if chosen in (FALSE, TRUE) else None
        if name.startswith(("logical_", "bitwise_")) and fake(node).dtype == torch.bool:
            truths = [_in_dtype(operand(place), torch.bool) for place in range(len(node.args))]
            if name.endswith("_not"):
                return {FALSE: TRUE, TRUE: FALSE}.get(truths[0])  # type: ignore[arg-type]
            decisive, other = (FALSE, TRUE) if name.endswith("_and") else (TRUE, FALSE)
            known = name.endswith(("_and", "_or")) and (decisive in truths or None not in truths)
            return (decisive if decisive in truths else other) if known else None
        if name not in (*ORDERINGS, "eq", "ne", "add", "sub", "mul", "div") or len(node.args) != 2:
            return None
        a = operand(0)
        b = None if a is None else operand(1)
        compares = name in (*ORDERINGS, "eq", "ne")
        if isinstance(a, Index) and isinstance(b, Index) and not fake(node).is_floating_point():
            return self._compared(name, a - b) if compares else self._of_integers(node, name, a, b)
        return _of_floats(name, _float(a), _float(b))

    def _of_integers(self, node: Node, name: str, a: Index, b: Index) -> Known:
        if name in ("add", "sub"):
            return a + b if name == "add" else a - b
        if name == "mul":
            return None if a.terms and b.terms else b * a.constant if b.terms else a * b.constant
        floors = node.kwargs.get("rounding_mode") == "floor" and not b.terms and self.ranges.ordered(1, b.constant)
        return self.ranges.divided(a, b.constant)[0] if floors else None

    def _compared(self, name: str, gap: Index) -> Known:
        if name in ORDERINGS:
            sign, least = ORDERINGS[name]
            holds, fails = self._at_least(gap * sign, least), self._at_least(gap * -sign, 1 - least)
        else:
            equal = self._at_least(gap, 0) and self._at_least(gap * -1, 0)
            apart = self._at_least(gap, 1) or self._at_least(gap * -1, 1)
            holds, fails = (equal, apart) if name == "eq" else (apart, equal)
        return TRUE if holds else FALSE if fails else None

    def _at_least(self, index: Index, least: int) -> bool:
        spellings = (index, substitute(index, self.assumed))
        return any((bounds := each.bounds()) and self.ranges.ordered(least, bounds[0]) for each in spellings)


def _is_integer(given: Any) -> bool:
    return isinstance(given, int | torch.SymInt)


def _float(value: Known) -> float | None:
    if isinstance(value, Index):
        return float(value.constant) if not value.terms and isinstance(value.constant, int) else None
    return value


def _in_dtype(value: Known, dtype: torch.dtype) -> Known:
    """Round a float, and forget an integer that may overflow. Sizes are taken to stay far below 2^63."""
    number = _float(value)
    if dtype == torch.bool:
        return None if number is None else TRUE if number else FALSE
    if not dtype.is_floating_point:
        if dtype in (torch.int32, torch.int64) and isinstance(value, Index):
            ends = [hint(end) if dtype == torch.int64 else end for end in value.bounds() or ()]
            most = 2**48 if dtype == torch.int64 else 2**30
            return value if all(surely(-most < end) and surely(end < most) for end in ends) else None
        return {0.0: FALSE, 1.0: TRUE}.get(number) if not dtype.is_complex else None  # type: ignore[arg-type]
    if number is None or math.isnan(number) or dtype.itemsize < 2:
        return None
    return number_in(dtype, number)


def _of_floats(name: str, a: float | None, b: float | None) -> Known:
    """Answer only where the precision of the arithmetic cannot matter."""
    if a is None or b is None or name == "div":
        return None
    if name in ("add", "sub", "mul"):
        exact = (a in UNITS and b in UNITS) or 0.0 in (a, b) or (name == "mul" and 1.0 in (abs(a), abs(b)))
        return getattr(operator, name)(a, b) if exact else None
    return Index.of(int(getattr(operator, name)(a, b))) if a in UNITS and b in UNITS else None
