"""Norms written out around a reduction: `x * f(sum(x * x))` or `x / f(...)`, with x centred or not.

f is any scalar function and is kept as written, so RMS and L2 norms, and each place of eps, need no case of their own.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from fuse_kernels.sizes import broadcasts_to, same_shape
from fuse_patterns.fx.nodes import arguments, aten, fake, is_tensor, output, same_values, source, users
from fuse_patterns.fx.pointwise import (
    COUNT,
    SUM,
    Expression,
    Operand,
    X,
    alike,
    arithmetic,
    bind,
    call,
    function_of,
    leaves,
    lift,
    operand,
    rounded,
    substitute,
    unrounded,
)
from fuse_patterns.fx.views import RESHAPES, channels_second
from fuse_patterns.region.supported_ops import LENGTH, VARIANCES

from .norms import CENTRED, MEAN, SQUARE, Norm, operator_norm

SUMS: dict[object, Expression] = {aten.sum.dim_IntList: SUM, aten.mean.dim: MEAN}


@dataclass(frozen=True)
class Derived:
    """`node` is `expression`, by way of `nodes`."""

    node: Node
    expression: Expression
    nodes: frozenset[Node] = frozenset()


@dataclass(frozen=True)
class Moment:
    x: Node
    total: Derived  # of SUM, the sum of the squares
    centre: Expression
    square: Expression = SQUARE


def _reduced_axes(node: Node) -> list[int]:
    """Return the axes that a reduction runs over, or none unless they are adjacent."""
    rank = fake(source(node)).ndim
    axes = sorted(dim % rank for dim in arguments(node)["dim"] or ()) if rank else []
    return axes if axes and axes == list(range(axes[0], axes[-1] + 1)) else []


def _functions_of(start: Derived, x: Node, axes: list[int]) -> Iterator[Derived]:
    """Yield the scalar functions of a statistic that broadcast back over the axes that it was taken along."""
    full = fake(x).shape
    kept = [1 if axis in axes else size for axis, size in enumerate(full)]
    squeezed = [size for axis, size in enumerate(full) if axis not in axes]
    pending = [start]
    while pending:
        now = pending.pop()
        shape = (1,) * (len(full) - fake(now.node).ndim) + tuple(fake(now.node).shape)
        aligned = same_shape(shape, kept) or same_shape(shape, full)
        if aligned:
            yield now
        for user in users(now.node) if len(now.nodes) < 24 else ():
            scalars = [node for node in user.all_input_nodes if node is not now.node]
            reshaped = user.target in RESHAPES and any(same_shape(fake(user).shape, s) for s in (kept, squeezed))
            if reshaped or (user.target is aten.expand.default and aligned and same_shape(fake(user).shape, full)):
                pending.append(Derived(user, now.expression, now.nodes | {user}))
            elif (step := arithmetic(user)) and all(is_tensor(node) and not fake(node).ndim for node in scalars):
                known = {now.node: now.expression} | {node: Operand(node) for node in scalars}
                pending.append(Derived(user, bind(step, known), now.nodes | {user}))


def _mean(node: Node, x: Node, axes: list[int]) -> Derived | None:
    """Return `node` in terms of SUM, if it is the mean of `x` over `axes`."""
    start = node
    while start.target in RESHAPES or start.target is aten.expand.default or same_values(start) is not start:
        start = source(start)
    paired = start.target is operator.getitem and start.args[1] == 1
    reduction = source(start) if paired else start
    if reduction.target is not (aten.var_mean.correction if paired else aten.mean.dim):
        return None
    if _reduced_axes(reduction) != axes or same_values(source(reduction)) is not x:
        return None
    if fake(start).itemsize < 4 and fake(start).dtype != fake(x).dtype:  # its `dtype` rounds each term
        return None
    mean = Derived(start, rounded(MEAN, start), frozenset({reduction, start}))
    return next((found for found in _functions_of(mean, x, axes) if found.node is node), None)


def _origin(node: Node, axes: list[int]) -> Derived:
    """If `node` has the values of `x - mean(x)`, return x and that formula.

    Otherwise return the earliest node with its values.
    """
    difference = same_values(node)
    left, right, *_ = *difference.args, None, None
    if isinstance(left, Node) and isinstance(right, Node):
        x, subtracts = same_values(left), unrounded(arithmetic(difference)) == call("sub", left, right)
        if subtracts and (mean := _mean(right, x, axes)):
            nodes = {difference, *mean.nodes}
            lift(node, {difference: X}, nodes)
            return Derived(x, rounded(call("sub", X, mean.expression), difference), frozenset(nodes))
    return Derived(difference, X)


def _degrees_of_freedom(correction: float) -> Expression:
    return call("max", call("sub", COUNT, correction), 0) if correction > 1 else call("sub", COUNT, correction)


def _moment(node: Node, axes: list[int]) -> Moment | None:
    if node.target in VARIANCES:
        result = node if node.target is aten.var.correction else output(node, 0)
        correction = arguments(node)["correction"]
        if result is None or isinstance(correction, Node):
            return None
        count = COUNT if correction == 0 else _degrees_of_freedom(1 if correction is None else correction)
        variance = Derived(result, rounded(call("div", SUM, count), result), frozenset({node, result}))
        return Moment(same_values(source(node)), variance, CENTRED)
    if node.target is LENGTH:
        origin, length = _origin(source(node), axes), rounded(call("sqrt", SUM), node)
        total = Derived(node, length, origin.nodes | {node})
        return Moment(origin.node, total, origin.expression) if arguments(node)["ord"] == 2 else None
    product = same_values(source(node))
    if not (factors := product.all_input_nodes) or len(set(map(same_values, factors))) != 1:
        return None
    nodes = {node}
    square = lift(source(node), dict.fromkeys(factors, X), nodes)
    if not alike(unrounded(square), SQUARE) or not same_shape(fake(factors[0]).shape, fake(product).shape):
        return None
    origins = [_origin(factor, axes) for factor in factors]
    total = Derived(node, rounded(SUMS[node.target], node), frozenset(nodes).union(*(o.nodes for o in origins)))
    cast = rounded(square, node) if fake(node).dtype != fake(source(node)).dtype else square  # by its `dtype`
    return Moment(origins[0].node, total, origins[0].expression, cast)


def _numerators(node: Node, axes: list[int]) -> Iterator[tuple[Derived, Expression]]:
    """Yield the ways to read `node` as some origin X, perhaps times a weight: `w * x / rms` multiplies first."""
    yield _origin(node, axes), X
    nodes: set[Node] = set()
    product = same_values(node)
    for factor in product.all_input_nodes if function_of(arithmetic(product)) == "mul" else ():
        weighted = lift(node, {factor: X}, nodes, depth=1 + (node is not product))
        if list(leaves(weighted)).count(X) == 1 and is_tensor(factor):
            origin = _origin(factor, axes)
            yield Derived(origin.node, origin.expression, origin.nodes | nodes), weighted


def _scaling(moment: Moment, statistic: Derived, result: Node, axes: list[int]) -> Norm | None:
    """Return the norm, if `result` multiplies or divides the moment's x by `statistic`."""
    step, shape = arithmetic(result), fake(moment.x).shape
    others = [node for node in result.all_input_nodes if node is not statistic.node]
    if step is None or len(others) != 1 or not same_shape(fake(result).shape, shape):
        return None
    if not any(alike(unrounded(step), call(name, others[0], statistic.node)) for name in ("mul", "div")):
        return None
    views = channels_second(shape, axes)
    for origin, weighted in _numerators(others[0], axes):
        if origin.node is moment.x and (origin.expression == X) == (moment.centre == X):  # both centred, or neither
            scaled = substitute(weighted, lambda leaf: operand(leaf, shape, views) if isinstance(leaf, Node) else leaf)
            normalise = bind(step, {statistic.node: statistic.expression, others[0]: scaled})
            nodes = {result, *statistic.nodes, *origin.nodes}
            return Norm(
                moment.x,
                result,
                nodes,
                views,
                normalise,
                centre=origin.expression,
                square=(moment.centre, moment.square),
            )
    return None


def _weighted(statistic: Derived, x: Node, axes: list[int]) -> Iterator[Derived]:
    """Yield the products of a statistic and a weight: `x * (w * rsqrt(...))` multiplies those first."""
    shape = fake(x).shape
    for user in users(statistic.node):
        step, weights = arithmetic(user), [node for node in user.all_input_nodes if node is not statistic.node]
        if step and function_of(step) == "mul" and len(weights) == 1 and broadcasts_to(fake(user).shape, shape):
            known = {
                statistic.node: statistic.expression,
                weights[0]: operand(weights[0], shape, channels_second(shape, axes)),
            }
            yield Derived(user, bind(step, known), statistic.nodes | {user})


def written_norm(node: Node) -> Norm | None:
    """Return the norm whose second moment `node` takes."""
    axes = _reduced_axes(node) if node.target in (*SUMS, *VARIANCES, LENGTH) else []
    moment = _moment(node, axes) if axes else None
    if moment is None:
        return None
    for statistic in _functions_of(moment.total, moment.x, axes):
        for factor in (statistic, *_weighted(statistic, moment.x, axes)):
            for result in users(factor.node):
                if norm := _scaling(moment, factor, result, axes):
                    return norm
    return None


def row_norm(node: Node) -> Norm | None:
    """Return the RMSNorm, LayerNorm or L2 norm whose statistics `node` computes, written out or not."""
    norm = operator_norm(node) or written_norm(node)
    return norm if norm and not norm.groups else None
