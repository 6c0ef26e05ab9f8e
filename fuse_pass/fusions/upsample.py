"""Nearest-neighbour upsampling by whole factors. It arrives as an indexing with `floor((i + offset) * scale)`."""

import operator
import struct
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch.fx import Node

from fuse_kernels.sizes import hint, same
from fuse_pass.fusion import Context, Fusion, Site
from fuse_pass.passes.channels_last import LAYOUT
from fuse_pass.rewrite.images import ImageOpSite
from fuse_patterns.fx.nodes import CASTS, arguments, aten, fake, is_number, prims, source
from fuse_patterns.image.epilogue import Chain, extended
from fuse_patterns.image.site import ImageSite, with_neighbours

INDEX = sympy.Symbol("i")
OPERATIONS: dict[Any, Any] = {
    **dict.fromkeys([aten.add.Tensor, operator.add], operator.add),
    **dict.fromkeys([aten.mul.Tensor, operator.mul], operator.mul),
    **dict.fromkeys([aten.div.Tensor, aten.true_divide.Tensor, operator.truediv], operator.truediv),
    **dict.fromkeys([aten.sub.Tensor, operator.sub], operator.sub),
    torch.sym_float: lambda size: size,
}


def _exact(argument: Any) -> Any:
    """Return the value in exact arithmetic, as a function of INDEX and the graph's sizes.

    NaN where that is not known.
    """
    if is_number(argument):
        simple = Fraction(argument).limit_denominator(64) if abs(argument) < 2**31 else None
        return sympy.Rational(simple) if simple is not None and float(simple) == argument else sympy.nan
    if isinstance(fake(argument), torch.SymInt):
        return fake(argument).node.expr
    if argument.target is prims.iota.default:
        return _exact(argument.kwargs["start"]) + INDEX * _exact(argument.kwargs["step"])
    if argument.target in CASTS or argument.target is aten.scalar_tensor.default:
        given = _exact(argument.args[0])
        lossless = (torch.float32, torch.float64, *([torch.int64] if given.is_integer else []))
        return given if fake(argument).dtype in lossless else sympy.nan
    if argument.target in OPERATIONS and not argument.kwargs:
        return OPERATIONS[argument.target](*map(_exact, argument.args))
    return sympy.nan


def _factor(index: Node, size: Any, new_size: Any, later_axes: int) -> int | None:
    """Return f if `index` is `arange(size * f) // f` along its own axis."""
    factor = hint(new_size) // max(hint(size), 1)
    if not factor or not same(new_size, size * factor) or fake(index).ndim != later_axes + 1:
        return None
    while index.target is aten.unsqueeze.default and index.args[1] in (-1, fake(index).ndim - 1):
        index = source(index)
    if fake(index).ndim != 1 or index.target not in CASTS or fake(index).dtype != torch.int64:
        return None
    position = sympy.cancel(_exact(source(index)) * factor)
    return factor if position in (INDEX, INDEX + sympy.Rational(1, 2)) and _floats_agree(factor, new_size) else None


def _floats_agree(factor: int, count: Any) -> bool:
    """The graph works in fp32, where `i * (1 / factor)` can land just under a whole number if the scale rounds down."""
    (scale,) = struct.unpack("f", struct.pack("f", 1 / factor))
    return Fraction(scale) >= Fraction(1, factor) and hint(count) < 2**20


def match(node: Node, context: Context) -> Site | None:
    """Match an upsampling in front of a convolution that the layout step makes channels-last:

    convolution(pad(interpolate(x + bias, scale_factor=2, mode="nearest")))
    """
    if not context.layout.is_worth_applying():
        return None
    given, result, indices = fake(source(node)), fake(node), list(arguments(node)["indices"])
    if not 2 < len(indices) == given.ndim == result.ndim or indices[:2] != [None, None] or None in indices[2:]:
        return None
    repeats = [_factor(indices[d], given.shape[d], result.shape[d], given.ndim - 1 - d) for d in range(2, given.ndim)]
    if None in repeats:
        return None
    ends = extended(Chain(node, (), (), frozenset({node})), affine=False)
    neighbours = with_neighbours(source(node), (), *ends, tails=False)
    site = ImageSite((node,), *neighbours, repeats=tuple(filter(None, repeats)))
    return ImageOpSite(site, context.layout) if context.layout.feeds_convolution(site.end) else None


UPSAMPLE = Fusion(LAYOUT, match, [aten._unsafe_index.Tensor], note="layout: upsamplings made channels-last: {}")
