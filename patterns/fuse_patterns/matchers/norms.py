"""What a norm is, and the norms that arrive as one operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fuse_patterns.fx.nodes import arguments, aten, fake, is_number, output, source
from fuse_patterns.fx.pointwise import COUNT, SUM, Expression, Operand, X, call, operand, rounded
from fuse_patterns.fx.views import View, Views, channels_second, simplified

LAST_AXES_NORMS = (aten.native_layer_norm.default, aten._fused_rms_norm.default)
SQUARE, MEAN = call("mul", X, X), call("div", SUM, COUNT)
CENTRED = call("sub", X, MEAN)


@dataclass(frozen=True)
class Norm:
    """`result` is `normalise` of `input`, with the statistics of `groups` or else of a position's channels."""

    input: Node
    result: Node
    nodes: set[Node]
    views: Views  # from the axes of `input` and `result` to (sample, channel, ...)
    normalise: Expression
    groups: int | None = None
    eps: float = 0.0  # with `groups`; otherwise it is part of `normalise`
    centre: Expression = X
    square: tuple[Expression, ...] = (SQUARE,)  # statements from the input to the terms of the second sum
    chunks: tuple[int, ...] = ()  # with `groups`: runs of frames, each with statistics of its own
    per_frame: bool = False  # with `groups`: each frame has statistics of its own


def _affine(expression: Expression, weight: Any, bias: Any, view: Callable[[Node], Operand]) -> Expression:
    for function, parameter in (("mul", weight), ("add", bias)):
        expression = expression if parameter is None else call(function, expression, view(parameter))
    return expression


def _group_norm(node: Node) -> Norm | None:
    given, result = arguments(node), output(node, 0)
    if result is None or not is_number(given["eps"]) or not isinstance(given["group"], int):
        return None
    shape = (fake(result).shape[1],) + (1,) * (fake(result).ndim - 2)

    def per_channel(parameter: Node) -> Operand:
        return Operand(parameter, simplified([View("reshape", tuple(fake(parameter).shape), shape)]))

    normalise = rounded(_affine(X, given["weight"], given["bias"], per_channel), result)
    return Norm(source(node), result, {node, result}, (), normalise, given["group"], given["eps"])


def _last_axes_norm(node: Node) -> Norm | None:
    """Match a LayerNorm or an RMSNorm that is one operator."""
    given, result = arguments(node), output(node, 0)
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    if result is None or not is_number(eps):
        return None
    shape = fake(result).shape
    views = channels_second(shape, range(len(shape))[-len(given["normalized_shape"]) :])
    unit = call("mul", X, call("rsqrt", call("add", MEAN, eps)))
    normalise = _affine(unit, given["weight"], given.get("bias"), lambda parameter: operand(parameter, shape, views))
    centre = CENTRED if node.target is aten.native_layer_norm.default else X
    return Norm(
        source(node), result, {node, result}, views, rounded(normalise, result), centre=centre, square=(centre, SQUARE)
    )


def operator_norm(node: Node) -> Norm | None:
    if node.target is aten.native_group_norm.default:
        return _group_norm(node)
    if node.target in LAST_AXES_NORMS:
        return _last_axes_norm(node)
    return None
