"""Attention that is written out as two batched products around a softmax."""

import itertools
import math
import operator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fuse_kernels.ir.nodes import Index, Value, Var, number
from fuse_kernels.ir.primitives import ROUNDINGS
from fuse_kernels.ir.text import text_of_function
from fuse_kernels.ops.attention.op import BIAS, S, parameters
from fuse_kernels.sizes import Size, same, same_shape, surely
from fuse_patterns.fx.nodes import (
    arguments,
    aten,
    fake,
    is_cast,
    is_noop,
    is_tensor,
    is_view,
    source,
    used_outside,
    users,
)
from fuse_patterns.fx.pointwise import Call, Expression, arithmetic
from fuse_patterns.fx.views import view_of
from fuse_patterns.region.index_maps import At, broadcast

from .found import Found, axes_of
from .known_values import KnownValues
from .masks import Mask
from .operands import Operand, operand_of

LONGEST = 16  # steps from the first product to the softmax


class _Differs(Exception):
    """The graph is not attention."""


def written_out(product: Node) -> Found | None:
    """Match the second product, with any of these steps:

    scores = tanh(q @ k.mT * scale / cap) * cap + mask
    scores = cat([scores, sinks], -1)
    product = softmax(scores - scores.amax(-1, True), -1)[..., :-1].to(v.dtype) @ v
    """
    try:
        return _Matcher(product).found()
    except _Differs:
        return None


class _Matcher:
    def __init__(self, product: Node) -> None:
        self.product, self.nodes, self.values = product, {product}, KnownValues()
        self.masks: list[tuple[Node, Node, float | None, bool]] = []  # Each is a step, its mask, fill and inversion.
        self.scalars: list[Node] = []
        self.obstacle: str | None = None

    def found(self) -> Found:
        weights, v = self.product.args[:2]
        node, sinks = self._skipped(weights), None
        if has_sinks := node.target is aten.slice.Tensor and _drops_last_column(node):
            node = self._skipped(self._taken(node, aten.slice.Tensor))
        node, guarded = self._without_guard(node)
        node = self._less_maximum(self._softmax_input(node))
        if has_sinks:
            parts = self._taken(node, aten.cat.default)
            if len(parts) != 2 or not _is_last(arguments(node)["dim"], node) or not same(fake(parts[1]).shape[-1], 1):
                raise _Differs
            node, sinks = parts
        steps = self._steps_to(node)
        q, k = steps[0].args[:2]
        score = self._score(steps)

        batch, queries, keys = fake(steps[0]).shape
        shapes = [fake(each).shape for each in sorted(self.nodes) if is_tensor(each) and not _keeps_order(each)]
        frames = [shape[:-2] for shape in shapes if len(shape) != 3]
        samples, heads = frames[0] if frames and len(frames[0]) == 2 else (batch, 1)
        in_rows = all(
            len(each) > 2 and same_shape((math.prod(each[:-2]), each[-2]), (batch, queries)) for each in shapes
        )
        if not (in_rows and all(same_shape(frame, (samples, heads)) for frame in frames)):
            raise _Differs
        sample, head, query, key = axes = axes_of((samples, heads, queries, keys), "query", "key")

        def operand(node: Any, rank: int, *last: Var, transposed: bool = False) -> Operand:
            def index(*at: Index) -> At:
                inner = at[:1:-1] if transposed else at[2:]
                return broadcast((at[0] * heads + at[1], *inner) if rank == 3 else (*at[:2], *inner), node)

            return operand_of(node, (sample, head, *last), index)

        mask = None
        for step, given, fill, inverted in self.masks[:1]:
            sign = (-1,) * (step.target is aten.sub.Tensor)
            mask = Mask(replace(operand(given, fake(step).ndim, *axes[2:]), steps=sign))
            mask = mask if fill is None else replace(mask, fill=fill, inverted=inverted)
        if used_outside(self.nodes - {self.product}, self.nodes):
            self.obstacle = "its scores or weights have another user, so they must be written"
        lane, value_lane = Var("lane", fake(q).shape[2]), Var("lane", fake(v).shape[2])
        return Found(
            self._result((samples, heads, queries, value_lane.extent)),
            frozenset(self.nodes),
            operand(q, 3, query, lane),
            operand(k, 3, key, lane, transposed=True),
            operand(v, 3, key, value_lane),
            mask,
            obstacle=self.obstacle,
            score=text_of_function(score, parameters(len(self.scalars))),
            scalars=tuple(self.scalars),
            sinks=sinks and operand(sinks, fake(sinks).ndim, query, Var("sink", 1)),
            nan_if_empty=not guarded,
        )

    def _result(self, shape: tuple[Size, ...]) -> Node:
        """Return the product's view with an axis of heads, if nothing else reads the product."""
        views = [self.product]
        while len(readers := users(views[-1])) == 1 and is_view(readers[0]) and _keeps_order(readers[0]):
            views += readers
            if same_shape(fake(views[-1]).shape, shape):
                self.nodes.update(views)
                return views[-1]
        return self.product

    def _taken(self, node: Any, *targets: Any) -> Any:
        """Take in a call of one of those ops, and return its first argument."""
        if not isinstance(node, Node) or node.target not in targets:
            raise _Differs
        self.nodes.add(node)
        return node.args[0]

    def _skipped(self, node: Any) -> Node:
        """Look behind casts, and the nodes that keep the elements in their order."""
        while is_tensor(node) and (_keeps_order(node) or (is_cast(node) and _is_float(source(node)))):
            node = self._taken(node, node.target)
        if not is_tensor(node):
            raise _Differs
        return node

    def _reduced(self, node: Any, *targets: Any) -> Node:
        """Return the input of a reduction along the keys."""
        outer, node = node, self._skipped(node)
        if node.target is operator.getitem and node.args[1] == 0:
            node = self._taken(node, operator.getitem)
        given = self._taken(node, *targets)
        if not (
            _is_last(arguments(node)["dim"], given) and same_shape(fake(outer).shape, (*fake(given).shape[:-1], 1))
        ):
            raise _Differs
        return given

    def _without_guard(self, node: Node) -> tuple[Node, bool]:
        """PyTorch's own written-out attention puts zeros where `not any(not scores == -inf)`."""
        if node.target is not aten.where.self or self.values.number(node.args[1]) != 0:
            return node, False
        seen = self._reduced(self._taken(self._taken(node, aten.where.self), aten.logical_not.default), aten.any.dim)
        test, weights = self._taken(seen, aten.logical_not.default), self._skipped(node.args[2])
        tested = self._skipped(self._taken(test, aten.eq.Scalar))
        if test.args[1] != float("-inf") or tested is not self._skipped(
            self._less_maximum(self._softmax_input(weights))
        ):
            raise _Differs
        return weights, True

    def _softmax_input(self, node: Node) -> Node:
        if node.target is aten._softmax.default and _is_last(node.args[1], node):
            return self._taken(node, node.target)
        powers = self._taken(node, aten.div.Tensor)
        if self._reduced(node.args[1], aten.sum.dim_IntList) is not powers:
            raise _Differs
        return self._taken(powers, aten.exp.default)

    def _less_maximum(self, node: Node) -> Node:
        """Return the scores, from which their row's maximum may have been subtracted, as in any softmax."""
        shifted = self._skipped(node)
        maximum = shifted.args[1] if shifted.target is aten.sub.Tensor and not shifted.kwargs else None
        if not is_tensor(maximum) or not fake(maximum).ndim or not same(fake(maximum).shape[-1], 1):
            return shifted if shifted.target is aten.cat.default else node
        scores = self._taken(shifted, aten.sub.Tensor)
        if self._reduced(maximum, aten.amax.default, aten.max.dim) is not scores:
            raise _Differs
        return self._less_maximum(scores)

    def _steps_to(self, end: Node, depth: int = LONGEST) -> list[Node]:
        """Return the first product, and the pointwise steps from there to `end`."""
        if end.target is aten.bmm.default:
            return [end]
        if depth and (_keeps_order(end) or end.target is aten.where.self or arithmetic(end) is not None):
            for given in filter(_is_float, end.all_input_nodes):
                if _keeps_order(end) or same_shape(fake(given).shape, fake(end).shape):
                    try:
                        return [*self._steps_to(given, depth - 1), end]
                    except _Differs:
                        continue
        raise _Differs

    def _score(self, steps: list[Node]) -> Value:
        self.nodes.update(steps)
        known = {steps[0]: _rounded(S, steps[0])}
        for before, step in itertools.pairwise(steps):
            if _keeps_order(step):
                known[step] = known[before]
                continue
            if self.masks and not is_cast(step):
                self.obstacle = "its scores are changed again behind the mask"
            known[step] = self._masked(step, before, known[before]) or self._value(arithmetic(step), known, step)
        return known[steps[-1]]

    def _masked(self, step: Node, before: Node, scores: Value) -> Value | None:
        others: Any = [given for given in step.args if given is not before]
        if step.target is aten.where.self:
            fill = self.values.number(others[-1]) if len(others) == 2 else None
            if fill is None or not fill < 0:
                self.obstacle = "its mask fills in something other than a negative number"
            self.masks.append((step, others[0], fill, step.args[2] is before))
            return _rounded(Value("where", BIAS, BIAS, scores), step)
        adds = step.target is aten.add.Tensor and not step.kwargs and len(others) == 1
        adds |= step.target is aten.sub.Tensor and not step.kwargs and len(others) == 1 and step.args[0] is before
        if not (adds and _is_float(others[0]) and fake(others[0]).ndim):
            return None
        self.masks.append((step, others[0], None, False))
        return _rounded(Value("add", scores, BIAS), step)

    def _value(self, expression: Expression | None, known: dict[Node, Value], like: Node) -> Value:
        if isinstance(expression, Call):
            args = [self._value(arg, known, like) for arg in expression.args]
            repeated = expression.function in ROUNDINGS.values() and args[0].op == expression.function
            return args[0] if repeated else Value(expression.function, *args)
        if expression in known:
            return known[expression]
        constant = self.values.number(expression)
        if constant is None and _is_float(expression) and not fake(expression).ndim:  # A dynamic Python float is one.
            return self._scalar(expression, like)  # type: ignore[arg-type]
        if constant is None or not abs(constant) < float("inf"):
            self.obstacle = "its scores depend on another tensor than a mask"
            return number(1)
        return number(constant)

    def _scalar(self, node: Node, like: Node) -> Value:
        """PyTorch rounds it to the dtype of the step, unless it is on the CPU."""
        self.scalars += [node] * (node not in self.scalars)
        value = parameters(len(self.scalars))[2 + self.scalars.index(node)]
        return value if fake(node).is_cpu else _rounded(value, like)


def _rounded(value: Value, like: Node) -> Value:
    return Value(ROUNDINGS[fake(like).dtype], value) if fake(like).dtype in ROUNDINGS else value


def _is_float(node: Any) -> bool:
    return is_tensor(node) and fake(node).is_floating_point() and fake(node).itemsize > 1


def _keeps_order(node: Node) -> bool:
    """Return whether it has its argument's elements in their order, as the views around an `einsum` do."""
    view = view_of(node)
    moved = [dim for dim in view.argument if not same(view.given[dim], 1)] if view and view.kind == "permute" else []
    return is_noop(node) or (view is not None and moved == sorted(moved))


def _is_last(dims: Any, of: Node) -> bool:
    return dims in (-1, [-1], fake(of).ndim - 1, [fake(of).ndim - 1])


def _drops_last_column(node: Node) -> bool:
    given, keys = arguments(node), fake(node).shape[-1]
    from_start = given["start"] in (None, 0) and given["step"] == 1
    return _is_last(given["dim"], node) and from_start and surely(keys + 1 == fake(source(node)).shape[-1])
