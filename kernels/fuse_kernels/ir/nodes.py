"""What a row program is made of: variables, indices that are affine in them, values and loop nests.

A loop nest runs over its `rows`. Within a row, a *lane* variable numbers the elements that one statement handles. Lane
variables of one extent are one variable, so equal work in two statements is one value, and is done once.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch

from fuse_kernels.codegen.aten_exact.orders import ORDERS
from fuse_kernels.sizes import Size, hint, plain, size_key

LANE, HEAD = "j", "h"
TERM, COLUMN = "k", "c"  # They number the rows and the columns of a matrix.
FP8 = torch.float8_e4m3fn
CONVERSIONS = {"e4m3": FP8, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
CONVERSIONS["int8"] = torch.int8  # As in eager, it cuts the fraction off, keeps the lowest byte, and makes NaN 0.
# Of (value, variable, ...): over a lane variable and perhaps the head too. Each has the function that joins two.
# The MOMENTS run over a lane variable alone, in the order of ATen's LayerNorm where they can; the ORDERS always do.
MOMENTS = ("mean", "var")
VECTOR, BUTTERFLY, MATMUL, ELEMENT, JOINS = "vector", "butterfly", "matmul", "element", ("cat", "interleave")
REDUCTIONS = {"sum": "add", "amax": "max"} | dict.fromkeys([*MOMENTS, *ORDERS, VECTOR], "")
CORE = "core"  # of (value): what the hand-written kernel of the op makes of it, as a GroupNorm does
DIVISIONS = ("quotient", "remainder")  # of (index, size), as `//` and `%`
CLAMPED = "clamped"  # of (index, size): the nearest index in range, as padding by replication reads
BOUNDED = ("wrap", "within")  # of (index, size): an index from data. `wrap` is PyTorch's; `within` skips bad ones.


class _Keyed:
    """Equality by `key`, since a symbolic size can be neither hashed nor compared without a guard."""

    key: Any

    @cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        if type(self) is not type(other) or self._hash != other._hash or self.key != other.key:
            return False
        other.key = self.key  # parts that were found equal are not searched again, so a DAG is not walked as a tree
        return True


class Var(_Keyed):
    """Runs from 0 up to `extent`."""

    def __init__(self, name: str, extent: Size) -> None:
        self.name, self.extent = name, plain(extent)
        self.key = (name, size_key(self.extent))
        self.free = frozenset({self})


class Index(_Keyed):
    """A constant plus multiples of variables and of integer values."""

    def __init__(self, terms: "Mapping[Var | Value, Size] | None" = None, constant: Size = 0) -> None:
        self.terms = {term: plain(factor) for term, factor in (terms or {}).items() if size_key(factor) != 0}
        self.constant = plain(constant)
        self.key = (frozenset((term, size_key(factor)) for term, factor in self.terms.items()), size_key(self.constant))
        self.free: frozenset[Var] = frozenset().union(*(term.free for term in self.terms))

    @staticmethod
    def of(item: "Index | Var | Value | Size") -> "Index":
        if isinstance(item, Var) and item.key[1] == 1:
            return Index()
        return item if isinstance(item, Index) else Index({item: 1}) if isinstance(item, _Keyed) else Index({}, item)  # type: ignore[dict-item]

    def __add__(self, other: "Index | Var | Value | Size") -> "Index":
        other = Index.of(other)
        terms = self.terms | {term: self.terms.get(term, 0) + factor for term, factor in other.terms.items()}
        return Index(terms, self.constant + other.constant)

    def __sub__(self, other: "Index | Size") -> "Index":
        return self + Index.of(other) * -1

    def __mul__(self, size: Size) -> "Index":
        return Index({term: factor * size for term, factor in self.terms.items()}, self.constant * size)

    def without(self, *terms: Any) -> "Index":
        return Index({term: factor for term, factor in self.terms.items() if term not in terms}, self.constant)

    def bounds(self) -> tuple[Size, Size] | None:
        """Return the least and the greatest value, or None if data could make it anything."""
        low = high = self.constant
        for term, factor in self.terms.items():
            if (greatest := _greatest(term)) is None:
                return None
            reach = factor * greatest
            low, high = (low, high + reach) if hint(factor) > 0 else (low + reach, high)
        return low, high


class Value(_Keyed):
    """A `number`, a `size`, a `load` of (tensor, index, ...), a conversion, a reduction, a primitive, the
    `core`, a step on `vectors`, or a `byte` of (conversion, index), which is one byte of that float's bits."""

    def __init__(self, op: str, *args: Any) -> None:
        self.op, self.args, self.key = op, args, (op, repr(args) if op == "number" else args)
        free: frozenset[Var] = frozenset().union(*(arg.free for arg in args if isinstance(arg, _Keyed)))  # type: ignore[attr-defined]
        free = args[0].free if op == MATMUL else free
        self.free: frozenset[Var] = free - set(args[1:]) if op in REDUCTIONS else free


Part: TypeAlias = Var | Index | Value


def _greatest(term: Var | Value) -> Size | None:
    """Return the greatest value of a term that is never negative."""
    if isinstance(term, Var):
        return term.extent - 1
    if term.op in (*BOUNDED, CLAMPED, "remainder"):
        return term.args[1].constant - 1
    bounds = term.args[0].bounds() if term.op == "quotient" else None
    return bounds[1] // term.args[1].constant if bounds and hint(bounds[0]) >= 0 else None


def number(value: float) -> Value:
    return Value("number", float(value))


def lanes_of(*parts: Part) -> list[Var]:
    return [var for var in frozenset().union(*(part.free for part in parts)) if var.name == LANE]


def children(part: Part) -> list[Part]:
    if isinstance(part, Index):
        return list(part.terms)
    return [arg for arg in part.args if isinstance(arg, Var | Index | Value)] if isinstance(part, Value) else []


def walk(roots: Iterable[Part], enter: Callable[[Value], bool] = lambda _: True) -> Iterator[Value]:
    """Yield each value once, after those that it is made of."""
    seen: set[Part] = set()

    def visit(part: Part) -> Iterator[Value]:
        if part not in seen:
            seen.add(part)
            for child in children(part) if not isinstance(part, Value) or enter(part) else ():
                yield from visit(child)
            if isinstance(part, Value):
                yield part

    for root in roots:
        yield from visit(root)


def substitute(part: Any, known: Mapping[Var, Index]) -> Any:
    """Return an index or a value, with indices in place of some of its free variables."""
    done: dict[Any, Any] = {}

    def visit(item: Any, replaced: frozenset[Var]) -> Any:
        """A variable that a reduction runs over is not free in it, and so is not `replaced` inside it."""
        if not isinstance(item, Var | Index | Value) or not (replaced := replaced & item.free):
            return item
        if (item, replaced) not in done:
            if isinstance(item, Var):
                found: Index | Value = known[item]
            elif isinstance(item, Index):
                found = sum((Index.of(visit(t, replaced)) * f for t, f in item.terms.items()), Index.of(item.constant))
            else:
                found = Value(item.op, *(visit(arg, replaced) for arg in item.args))
            done[item, replaced] = found
        return done[item, replaced]

    return visit(part, frozenset(known))


def replaced(value: Value, known: Mapping[Value, Value]) -> Value:
    """Return the value with others in place of some that it is computed from. Indices stay as they are."""
    done = dict(known)
    for each in walk([value], lambda part: part not in known):
        if each not in done:
            done[each] = Value(each.op, *(done[arg] if isinstance(arg, Value) else arg for arg in each.args))
    return done[value]


@dataclass(frozen=True)
class Store:
    tensor: Hashable
    index: tuple[Index, ...]
    value: Value

    @property
    def parts(self) -> list[Part]:
        return [self.value, *self.index]

    @property
    def place(self) -> Value:
        """Return the load that would read what this writes."""
        return Value("load", self.tensor, *self.index)


@dataclass(frozen=True)
class LoopNest:
    """For each row, all values are computed and then stored. The last of the `rows` is called the head."""

    rows: tuple[Var, ...]
    stores: tuple[Store, ...]
    invariant: bool = False  # whether the order of its sums must be the same for any number of rows

    @cached_property
    def values(self) -> list[Value]:
        return list(walk(part for store in self.stores for part in store.parts))

    @property
    def loads(self) -> list[Value]:
        return [value for value in self.values if value.op == "load"]

    @property
    def gathers(self) -> list[Value]:
        """Return the loads at an index from data."""
        return [load for load in self.loads if any(part.op in BOUNDED for part in walk([load]))]

    @property
    def reductions(self) -> list[Value]:
        return [value for value in self.values if value.op in REDUCTIONS]

    @property
    def matrices(self) -> list[Value]:
        """Return the loads of those that its vectors are multiplied by."""
        return [value.args[1] for value in self.values if value.op == MATMUL]

    @property
    def cores(self) -> list[Value]:
        return [value for value in self.values if value.op == CORE]

    @property
    def tensors(self) -> list[Any]:
        """Return those that it reads, and then those that it writes."""
        return list(dict.fromkeys([*(load.args[0] for load in self.loads), *(store.tensor for store in self.stores)]))

    @property
    def across_heads(self) -> bool:
        return any(len(reduction.args) > 2 for reduction in self.reductions)


@dataclass(frozen=True)
class Result:
    """A tensor that a program allocates, dense in that order of dimensions."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    order: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    results: dict[Any, Result]
    nests: tuple[LoopNest, ...]
