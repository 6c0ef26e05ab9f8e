"""Elementwise nodes as expression trees: one spelling for each operation, with the rounding points in view."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch.fx import Node

from fuse_kernels.ir.primitives import INFIX, ROUNDINGS, UNARY
from fuse_kernels.sizes import Size

from .nodes import arguments, aten, fake, is_cast, is_noop, is_number, is_tensor, is_widening, source
from .views import Views, carry


@dataclass(frozen=True)
class Operand:
    """A tensor that the op reads, after `views`. With `unbiased`, it is that convolution without its bias."""

    node: Node
    views: Views = ()
    unbiased: bool = False
    repeats: tuple[int, ...] = ()  # An op on images reads each position so many times along each axis,
    skipped: int = 0  # and the first frame so many times less.
    edges: tuple[int, ...] = ()  # It reads it as padded by replication, before and after each position axis.

    @property
    def shape(self) -> Sequence[Size]:
        shape = self.views[-1].shape if self.views else fake(self.node).shape
        widths = [0, 0, *map(operator.add, self.edges[::2], self.edges[1::2])]
        return tuple(map(operator.add, shape, widths)) if self.edges else shape


@dataclass(frozen=True)
class Call:
    function: str  # a primitive or a rounding
    args: tuple["Expression", ...]


Expression: TypeAlias = Call | Operand | Node | float | str  # a str is a variable, a Node is yet to be resolved
X, SUM, COUNT = "x", "s", "n"


def call(function: str, *args: Any) -> Call:
    return Call(function, tuple(float(arg) if is_number(arg) else arg for arg in args))


def _scaled(factor: Any, term: Any) -> Any:
    return term if is_number(factor) and factor == 1 else call("mul", factor, term)


def _power(input: Node, exponent: float) -> Call | None:
    known = {
        2: call("mul", input, input),
        0.5: call("sqrt", input),
        -0.5: call("rsqrt", input),
        -1: call("div", 1, input),
    }
    return known.get(exponent)


SPELLINGS: dict[Any, Callable[..., Call | None]] = {
    aten.add.Tensor: lambda input, other, alpha: call("add", input, _scaled(alpha, other)),
    aten.sub.Tensor: lambda input, other, alpha: call("sub", input, _scaled(alpha, other)),
    aten.mul.Tensor: lambda input, other: call("mul", input, other),
    aten.div.Tensor: lambda input, other: call("div", input, other),
    aten.addcmul.default: lambda input, tensor1, tensor2, value: call(
        "add", input, _scaled(value, call("mul", tensor1, tensor2))
    ),
    aten.reciprocal.default: lambda input: call("div", 1, input),
    aten.pow.Tensor_Scalar: _power,
    aten.pow.Scalar: lambda input, exponent: call("exp2", exponent) if input == 2 else None,
    aten.clamp_min.default: lambda input, min: call("max", input, min),
    aten.clamp_max.default: lambda input, max: call("min", input, max),
    aten.relu.default: lambda input: call("max", input, 0),
    aten.minimum.default: lambda input, other: call("min", input, other),
    aten.maximum.default: lambda input, other: call("max", input, other),
    **{getattr(aten, name).default: lambda input, name=name: call(name, input) for name in UNARY},
}
SPELLINGS |= {getattr(aten, name).Scalar: SPELLINGS[getattr(aten, name).Tensor] for name in INFIX}


def rounded(expression: Expression, like: Node) -> Expression:
    rounding = ROUNDINGS.get(fake(like).dtype)
    already = isinstance(expression, Call) and expression.function == rounding
    return call(rounding, expression) if rounding and not already else expression


def arithmetic(node: Node) -> Expression | None:
    """Return what one node computes from its argument nodes, or None if no primitives can say that."""
    if not (is_tensor(node) and fake(node).is_floating_point() and fake(node).itemsize > 1):
        return None
    if is_noop(node) or is_widening(node):
        return source(node)
    if is_cast(node):
        return rounded(source(node), node)
    spelled = SPELLINGS[node.target](**arguments(node)) if node.target in SPELLINGS else None
    if spelled is None or not all(
        is_tensor(leaf) or (is_number(leaf) and math.isfinite(leaf)) for leaf in leaves(spelled)
    ):
        return None
    return rounded(spelled, node)


def leaves(expression: Expression) -> Iterator[Any]:
    if isinstance(expression, Call):
        for arg in expression.args:
            yield from leaves(arg)
    else:
        yield expression


def substitute(expression: Expression, replace: Callable[[Any], Expression]) -> Expression:
    if not isinstance(expression, Call):
        return replace(expression)
    args = tuple(substitute(arg, replace) for arg in expression.args)
    repeated = expression.function in ROUNDINGS.values() and getattr(args[0], "function", "") == expression.function
    return args[0] if repeated else Call(expression.function, args)


def bind(expression: Expression, known: Mapping[Any, Expression]) -> Expression:
    return substitute(expression, lambda leaf: known.get(leaf, leaf))


def function_of(expression: Expression | None) -> str | None:
    """Return the outermost function, roundings aside."""
    return getattr(unrounded(expression), "function", None)


def unrounded(expression: Any) -> Any:
    """Return the expression without its roundings."""
    if not isinstance(expression, Call):
        return expression
    if expression.function in ROUNDINGS.values():
        return unrounded(expression.args[0])
    return Call(expression.function, tuple(map(unrounded, expression.args)))


def alike(expression: Any, pattern: Any) -> bool:
    """Return whether they are equal up to the operand order of sums and products."""
    if not (isinstance(expression, Call) and isinstance(pattern, Call)):
        return bool(expression == pattern)
    orders = [expression.args] + [expression.args[::-1]] * (pattern.function in ("add", "mul"))
    return expression.function == pattern.function and any(all(map(alike, args, pattern.args)) for args in orders)


def lift(node: Node, known: Mapping[Node, Expression], inner: set[Node], depth: int = 8) -> Expression:
    """Return `node` in terms of the `known` nodes.

    What does not come from them stays a node; the rest joins `inner`.
    """
    if node in known:
        return known[node]
    step = arithmetic(node) if depth else None
    if step is None:
        return node
    lifted = {leaf: lift(leaf, known, inner, depth - 1) for leaf in leaves(step) if isinstance(leaf, Node)}
    if all(result is leaf for leaf, result in lifted.items()):
        return node
    inner.add(node)
    return bind(step, lifted)


def operand(node: Node, full: Sequence[Size], views: Views) -> Operand:
    """Return `node`, which broadcasts to `full`, as the op sees it when `views` lead from `full` to the op's axes."""
    return Operand(node, carry(fake(node).shape, full, views))
