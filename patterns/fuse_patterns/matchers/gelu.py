"""A product with a tanh-GELU behind it, however that is written, and a `cat` that leads on to a second product."""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.sizes import is_dense, same
from fuse_patterns.fx.nodes import ancestors, arguments, aten, fake, is_noop, is_tensor, numel, source, users
from fuse_patterns.fx.pointwise import Call, arithmetic, call, function_of, unrounded
from fuse_patterns.fx.views import RESHAPES

LINEAR = (aten.mm.default, aten.addmm.default)
LONGEST = 32  # nodes that depend on the pre-activation alone, casts included
POINTS: tuple[float, ...] = (-300.0, -9.0, -3.5, -2.7, -1.9, -1.1, -0.4, 0.0, 0.3, 0.8, 1.5, 2.2, 3.1, 7.0, 300.0)
TOLERANCE = 2e-5  # This lets constants of five digits pass. The GELU with erf is twenty times as far off.


def _tanh_gelu(x: float) -> float:
    return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


# None of these has a kink or a pole, so a short formula of them cannot leave the GELU between the points.
SMOOTH: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "cube": lambda x: x * x * x,
    "tanh": math.tanh,
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "gelu": _tanh_gelu,
}


@dataclass(frozen=True)
class GeluProduct:
    product: Node
    bias: Node | None
    result: Node
    nodes: frozenset[Node]


@dataclass(frozen=True)
class Joined:
    """`product` alone reads a `cat` of a GELU's result and `other` along their rows."""

    product: Node
    other: Node
    other_is_first: bool
    nodes: frozenset[Node]


def gelu_after(product: Node, claimed: Collection[Node]) -> GeluProduct | None:
    """A formula counts as the GELU if it has the GELU's values at all the points."""
    start, bias = (product, source(product)) if product.target is aten.addmm.default else _with_bias(product)
    values, pending = {start: POINTS}, set(users(start))
    while pending and len(values) < LONGEST:
        pending.remove(node := min(pending))
        if node in claimed or numel(node) != numel(product) or (found := _values(node, values)) is None:
            continue
        if torch.promote_types(fake(node).dtype, fake(product).dtype) != fake(node).dtype:  # It loses range or digits.
            continue
        values[node] = found
        pending.update(users(node))
        if fake(node).dtype == fake(product).dtype and all(map(_is_gelu_of, POINTS, found)):
            nodes = ancestors([node], {*values, *_sole_way(product)}.__contains__)
            in_order = is_dense(fake(node), range(fake(node).ndim))
            return GeluProduct(product, bias, node, frozenset(nodes)) if in_order else None
    return None


def _is_gelu_of(x: float, y: float) -> bool:
    return math.isclose(y, _tanh_gelu(x), rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def _values(node: Node, known: Mapping[Node, tuple[float, ...]]) -> tuple[float, ...] | None:
    """Return what the node gives at the points, if it is a smooth function of the `known` nodes."""

    def value(step: Any, point: int) -> float:
        if isinstance(step, Call) and step.function == "div" and isinstance(step.args[1], float) and step.args[1]:
            return value(step.args[0], point) / step.args[1]
        if isinstance(step, Call):
            return SMOOTH[step.function](*(value(arg, point) for arg in step.args))
        return step if isinstance(step, float) else known[step][point]

    try:
        step = _step(node)
        return tuple(value(step, point) for point in range(len(POINTS)))
    except (KeyError, OverflowError):
        return None


def _step(node: Node) -> Any:
    if node.target in RESHAPES:
        return source(node)
    if node.target is aten.pow.Tensor_Scalar and node.args[1] == 3:
        return call("cube", source(node))
    if node.target is aten.gelu.default and arguments(node)["approximate"] == "tanh":
        return call("gelu", source(node))
    return unrounded(arithmetic(node))


def _sole_way(node: Node) -> list[Node]:
    """Return it with the reshapes and no-ops that follow it while there is one user, and that user of the last."""
    way = [node]
    while len(following := users(way[-1])) == 1:
        way += following
        if not (way[-1].target in RESHAPES or is_noop(way[-1])):
            break
    return way


def _with_bias(product: Node) -> tuple[Node, Node | None]:
    """Return the sum of an `mm` and another tensor, with that tensor; or else the `mm`."""
    *way, total = _sole_way(product)
    if way and function_of(step := unrounded(arithmetic(total))) == "add" and all(map(is_tensor, step.args)):
        others = [term for term in step.args if term is not way[-1]]
        if others and fake(total).ndim and same(fake(total).shape[-1], fake(product).shape[-1]):
            return total, others[0]
    return product, None


def is_plain(product: Node) -> bool:
    """Return whether it is an `mm`, or an `addmm` that scales neither term."""
    return product.target in LINEAR and all(arguments(product).get(name, 1) == 1 for name in ("alpha", "beta"))


def joined_after(result: Node) -> Joined | None:
    *way, cat = _sole_way(result)
    if not way or cat.target is not aten.cat.default:
        return None
    parts, whole = arguments(cat)["tensors"], fake(cat)
    others = [part for part in parts if part is not way[-1]]
    if (len(parts), len(others)) != (2, 1) or arguments(cat)["dim"] % whole.ndim != whole.ndim - 1:
        return None
    *onwards, product = _sole_way(cat)
    if not (onwards and is_plain(product) and product.args[-2] is onwards[-1]):
        return None
    fits = same(fake(onwards[-1]).shape[-1], whole.shape[-1]) and product.args.count(onwards[-1]) == 1
    if not (fits and numel(others[0]) and all(fake(part).dtype == whole.dtype for part in parts)):
        return None
    return Joined(product, others[0], others[0] is parts[0], frozenset({*way, *onwards, product}))
