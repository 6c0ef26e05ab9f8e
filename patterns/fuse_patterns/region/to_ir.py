"""Following lanes: an element of a node, as a value over elements of the tensors in front of a region.

No spelling is listed here. A rotation is whatever the moves and products of the graph make of its input.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.ir.nodes import HEAD, LANE, REDUCTIONS, Index, Value, Var, number, walk
from fuse_kernels.ir.text import DTYPE_NAMES
from fuse_kernels.sizes import Size, hint, same, size_key
from fuse_patterns.fx.nodes import arguments, aten, fake, is_cast, is_noop, is_tensor, source
from fuse_patterns.fx.pointwise import Call, arithmetic, call, unrounded

from .index_maps import At, along, broadcast, gathered, is_move, origin, viewed_origin
from .index_ranges import Ranges, Unsupported, pieces, renamed, unrolled, whole
from .index_tensors import in_range, integer_at
from .quantisers import quantiser_at
from .supported_ops import (
    COMPARED,
    CONJUGATES,
    CONSTANTS,
    GATHERS,
    LENGTH,
    MAXIMA,
    MOMENTS,
    NORMS,
    filling,
    index_tensors,
    real,
    reduced_axes,
    special_values,
)

HEAD_WIDTHS = (32, 64, 128)


def converted(given: Value, old: torch.dtype, new: torch.dtype) -> Value:
    """A value is held in fp32 or fp64, so to widen a 16-bit one takes no step."""
    old, new = real(old), real(new)
    exact = old == new or (new == torch.float32 and old != torch.float64)
    return given if exact else Value(DTYPE_NAMES[new], given)


def byte_of(given: Value, dtype: torch.dtype, place: Index) -> Value:
    name = DTYPE_NAMES[dtype]
    return Value("byte", given if given.op == name else Value(name, given), place)


def _accumulated(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if real(dtype) == torch.float64 else torch.float32


def _is_special(kind: str, x: Value) -> Value:
    """A program has only finite numbers, so an infinity is what lies beyond the largest of them."""
    if kind == "nan":
        return Value("ne", x, x)
    magnitude = x if kind == "+inf" else Value("neg" if kind == "-inf" else "abs", x)
    return Value("gt", magnitude, number(torch.finfo(torch.float32).max))


def _total(op: str, terms: list[Value]) -> Value:
    return functools.reduce(functools.partial(Value, REDUCTIONS[op]), terms)


class RegionToIR:
    """Looks inside the nodes of `inside`, and through views. A complex element has one more index: its part.

    A scalar on the CPU goes into a kernel on `device`, but no tensor there does.
    """

    short_sum = 4  # terms; up to here a sum is written out

    def __init__(self, inside: Collection[Node], device: torch.device) -> None:
        self.inside, self.device = inside, device
        self.ranges = Ranges(inside)
        self.known: dict[tuple[Node, At, int | None], Value] = {}

    def at(self, node: Node, index: At, part: int | None = None) -> Value:
        if (node, index, part) not in self.known:
            self.known[node, index, part] = self._at(node, index, part)
        return self.known[node, index, part]

    def _at(self, node: Node, index: At, part: int | None) -> Value:
        if part is not None and not fake(node).is_complex():
            return number(0) if part else self.at(node, index)
        if fake(node).device != self.device and not all(map(_is_scalar, node.all_input_nodes)):  # as of a CPU's table
            return Value("load", node, *([] if part is None else [Index.of(part)]))
        if node not in self.inside:
            if viewed := viewed_origin(node, index, self.ranges):
                return self.at(*viewed, part)
            return Value("load", node, *index, *([] if part is None else [Index.of(part)]))
        if is_move(node):
            given, index = origin(node, index, self.ranges)
            return self._operand(given, index, fake(node).dtype, part)
        if node.target is aten.view.dtype:
            whole_at, place = self.ranges.divided(index[-1], fake(source(node)).itemsize)
            return byte_of(self.at(source(node), (*index[:-1], whole_at)), fake(source(node)).dtype, place)
        if node.target is aten.gather.default:
            return self.at(source(node), along(node, index, self.position), part)
        if node.target in GATHERS:
            return self.at(source(node), gathered(source(node), index_tensors(node), index, self.position), part)
        if kind := special_values(node):
            return _is_special(kind, self.at(source(node), index))
        if node.target in COMPARED:
            return Value(COMPARED[node.target], self.at(source(node), index), number(node.args[1]))  # type: ignore[arg-type]
        if node.target in CONSTANTS:
            return converted(number(0 if part else filling(node)), torch.float32, fake(node).dtype)
        if node.target is aten.view_as_real.default:
            if index[-1].terms:
                raise unrolled(_variable(index[-1]))
            return self.at(source(node), index[:-1], index[-1].constant)
        if part is not None:
            return self._complex(node, index, part)
        whole_op = source(node) if node.target is operator.getitem else node
        steps = self._norm if whole_op.target in NORMS else self._moment if whole_op.target in MOMENTS else None
        steps = self._product if node.target is aten.bmm.default else steps
        dtype = fake(node).dtype
        if is_cast(node):
            return self._operand(source(node), index, dtype)
        if node.target is aten.where.self:
            mask, *sides = (self._arithmetic(given, node, index) for given in node.args)
            return converted(Value("where", mask, *sides), _accumulated(dtype), dtype)
        computed = steps(node, whole_op, index) if steps else self._arithmetic(unrounded(arithmetic(node)), node, index)
        exact = computed.op in ("neg", "abs") or is_noop(node)
        return computed if exact else converted(computed, _accumulated(dtype), dtype)

    def _operand(self, node: Node, index: At, dtype: torch.dtype, part: int | None = None) -> Value:
        return converted(self.at(node, index, part), fake(node).dtype, dtype)

    def _arithmetic(self, step: Any, node: Node, index: At) -> Value:
        divisor = step.args[1] if isinstance(step, Call) and step.function == "div" else None
        if isinstance(divisor, int | float) and divisor and fake(node).is_cuda:
            step = call("mul", step.args[0], 1 / divisor)  # as eager does there
        if isinstance(step, Call):
            return self._function(step.function, *(self._arithmetic(arg, node, index) for arg in step.args))
        if not isinstance(step, Node):
            return number(step)
        given, dtype = fake(step), fake(node).dtype
        scalar = given.is_cpu and not given.ndim  # PyTorch does not round it to the other operand's dtype
        return self._operand(step, broadcast(index, step), _accumulated(dtype) if scalar else dtype)

    def _function(self, name: str, *args: Value) -> Value:
        return Value(name, *args)

    def _complex(self, node: Node, index: At, part: int) -> Value:
        def operand(place: int, part: int | None) -> Value:
            given: Any = node.args[place]
            return self._operand(given, broadcast(index, given), fake(node).dtype, part)

        if node.target is aten.view_as_complex.default:
            return self.at(source(node), (*index, Index.of(part)))
        if node.target is aten.complex.default:
            return operand(part, None)
        if node.target is not aten.mul.Tensor:
            return Value("neg", operand(0, part)) if part and node.target in CONJUGATES else operand(0, part)
        first, second = ((operand(0, own), operand(1, own ^ part)) for own in (0, 1))
        total = self._of_products(first, second, subtracts=not part)
        return converted(total, _accumulated(fake(node).dtype), fake(node).dtype)

    def _of_products(self, first: tuple[Value, Value], second: tuple[Value, Value], subtracts: bool) -> Value:
        return Value("sub" if subtracts else "add", Value("mul", *first), Value("mul", *second))

    # Reductions

    def _sum(self, node: Node, index: At, axes: list[int], term: Callable[[Value], Value], op: str = "sum") -> Value:
        """Return the sum of a function of the node's elements along `axes`. `op` may name another reduction."""
        shape, dtype = fake(node).shape, _accumulated(fake(node).dtype)

        def at(along: At) -> Value:
            full = [along[axes.index(dim)] if dim in axes else given for dim, given in enumerate(index)]
            return term(self._operand(node, tuple(full), dtype))

        return self._sum_over([shape[axis] for axis in axes], node.name, at, op)

    def _sum_over(self, sizes: Sequence[Size], name: str, at: Callable[[At], Value], op: str = "sum") -> Value:
        """`at` gives the term for an index into `sizes`. `name` keeps its variables apart from those of other sums."""
        if isinstance(count := math.prod(sizes), int) and 0 < count <= self.short_sum:
            return _total(op, [at(tuple(map(Index.of, each))) for each in itertools.product(*map(range, sizes))])

        def closed(along: At) -> Value:
            body = at(along)
            own = sorted(frozenset().union(*(i.free for i in along)), key=lambda var: _significance(var, along))
            if pairs := [var for var in own if same(var.extent, 2)][: len(own) - 1]:
                raise unrolled(pairs[0])
            if len(own) > 2 or (len(own) == 2 and not isinstance(own[1].extent, int)):
                raise Unsupported("its statistics span too many separate axes")
            if own and any(inner.op in REDUCTIONS and own[0] in inner.free for inner in walk([body])):
                raise Unsupported("one of its sums lies across another")
            bound = [Var(name, var.extent) for name, var in zip((LANE, HEAD), own, strict=False)]
            body = renamed(body, dict(zip(own, bound, strict=True)))
            return Value(op, body, *bound) if bound else body

        return _total(op, [found for _, found in pieces(whole(sizes, f"{name}_"), closed)])

    def _mean(self, node: Node, index: At, axes: list[int], term: Callable[[Value], Value], less: float = 0) -> Value:
        count = math.prod(fake(node).shape[axis] for axis in axes)
        divisor = number(max(count - less, 0)) if isinstance(count, int) else Value("size", Index.of(count))
        if less and not isinstance(count, int):
            divisor = Value("max", Value("sub", divisor, number(less)), number(0))
        return Value("div", self._sum(node, index, axes, term), divisor)

    def _variance(self, node: Node, index: At, axes: list[int], mean: Value | None, correction: float = 0) -> Value:
        def square(x: Value) -> Value:
            x = Value("sub", x, mean) if mean else x
            return Value("mul", x, x)

        return self._mean(node, index, axes, square, correction)

    def _moments(self, node: Node, index: At, axes: list[int]) -> tuple[Value, Value]:
        """Return a LayerNorm's moments.

        One as narrow as a head is taken in ATen's order, unless a quantiser hides the last bits anyway.
        """
        mean = self._mean(node, index, axes, lambda x: x)
        total = mean.args[0]
        if total.op == "sum" and len(total.args) == 2 and size_key(total.args[1].extent) in HEAD_WIDTHS and self._fine:
            return Value("mean", *total.args), Value("var", *total.args)
        return mean, self._variance(node, index, axes, mean)

    def _mean_square(self, node: Node, index: At, axes: list[int]) -> Value:
        return self._variance(node, index, axes, None)

    @functools.cached_property
    def _fine(self) -> bool:
        return not any(map(quantiser_at, self.inside))

    def _moment(self, node: Node, whole_op: Node, index: At) -> Value:
        given, x = arguments(whole_op), source(whole_op)
        rank = fake(x).ndim
        axes = reduced_axes(whole_op)
        if not given["keepdim"]:
            kept = iter(index)
            index = tuple(Index() if dim in axes else next(kept) for dim in range(rank))

        def cast(term: Value) -> Value:
            """With a `dtype` argument, the terms are converted first."""
            return converted(term, fake(x).dtype, fake(node).dtype)

        if whole_op.target is aten.amin.default:
            return Value("neg", self._sum(x, index, axes, lambda term: Value("neg", term), "amax"))
        if whole_op.target is aten.sum.dim_IntList or whole_op.target in MAXIMA:
            return self._sum(x, index, axes, cast, "amax" if whole_op.target in MAXIMA else "sum")
        if whole_op.target is LENGTH:
            return Value("sqrt", self._sum(x, index, axes, lambda x: Value("mul", cast(x), cast(x))))
        mean = self._mean(x, index, axes, cast)
        if whole_op.target is aten.mean.dim or (node is not whole_op and node.args[1] == 1):
            return mean
        return self._variance(x, index, axes, mean, 1 if given["correction"] is None else given["correction"])

    def _product(self, node: Node, whole_op: Node, index: At) -> Value:
        (batch, row, column), dtype = index, _accumulated(fake(node).dtype)
        factors: Any = node.args

        def term(at: Index) -> Value:
            left = self._operand(factors[0], (batch, row, at), dtype)
            return Value("mul", left, self._operand(factors[1], (batch, at, column), dtype))

        return Value("add", term(Index.of(0)), term(Index.of(1)))

    def _norm(self, node: Node, whole_op: Node, index: At) -> Value:
        given, x, dtype = arguments(whole_op), source(whole_op), _accumulated(fake(node).dtype)
        axes = list(range(len(index)))[-len(given["normalized_shape"]) :]
        centred = whole_op.target is aten.native_layer_norm.default
        mean, variance = self._moments(x, index, axes) if centred else (None, self._mean_square(x, index, axes))
        eps = number(torch.finfo(dtype).eps if given["eps"] is None else given["eps"])
        scale = self._function("rsqrt", Value("add", variance, eps))
        result = self._operand(x, index, dtype)
        result = Value("mul", Value("sub", result, mean) if mean else result, scale)
        parameters = {name: given[name] for name in ("weight", "bias") if given.get(name) is not None}
        operands = [self._operand(each, broadcast(index, each), dtype) for each in parameters.values()]
        function = "fma" if len(operands) == 2 else "mul" if "weight" in parameters else "add"  # as in ATen's kernel
        return Value(function, result, *operands) if operands else result

    def largest_in_row(self, node: Node, row: At) -> Value:
        """Return the largest magnitude along the node's last axis."""
        return self._sum(node, (*row, Index()), [len(row)], lambda term: Value("abs", term), "amax")

    def position(self, node: Node, index: At, size: Size) -> Index:
        """Return an element of an index tensor, for an axis of that size."""
        return in_range(integer_at(node, index, self.ranges), size, self.ranges)


def _is_scalar(node: Node) -> bool:
    return is_tensor(node) and not fake(node).ndim


def _variable(index: Index) -> Var:
    term = next(iter(index.terms))
    if not (isinstance(term, Var) and isinstance(term.extent, int)):
        raise Unsupported("an index from data reaches into its parts")
    return term


def _significance(var: Var, index: At) -> tuple[int, int]:
    return next((-dim, abs(hint(at.terms[var]))) for dim, at in enumerate(index) if var in at.terms)
