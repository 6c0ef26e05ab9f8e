"""Nearest-neighbour upsampling by whole factors, as `interpolate` and `repeat_interleave` arrive."""

import math
import operator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch.fx import Node

from fuse_kernels.ir.images import FRAMES
from fuse_kernels.sizes import Size, hint, plain, same, same_shape
from fuse_patterns.fx.nodes import (
    CASTS,
    arguments,
    aten,
    depends_on_data,
    fake,
    is_cast,
    is_noop,
    is_number,
    prims,
    source,
    without_noops,
)
from fuse_patterns.fx.plain_arithmetic import single
from fuse_patterns.fx.pointwise import Operand
from fuse_patterns.fx.views import RESHAPES, View, blocks, simplified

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
    return Fraction(single(1 / factor)) >= Fraction(1, factor) and hint(count) < 2**20


def interpolated(node: Node) -> tuple[int, ...] | None:
    """If it indexes each position axis with `floor((i + offset) * scale)`, return the factors."""
    given, result, indices = fake(source(node)), fake(node), list(arguments(node)["indices"])
    if not 2 < len(indices) == given.ndim == result.ndim or indices[:2] != [None, None] or None in indices[2:]:
        return None
    found = [_factor(indices[d], given.shape[d], result.shape[d], given.ndim - 1 - d) for d in range(2, given.ndim)]
    return None if None in found else tuple(filter(None, found))


@dataclass(frozen=True)
class Enlarged:
    """A tensor is `small`, cast to each of `dtypes` in turn, with every position repeated."""

    small: Operand
    factors: tuple[int, ...]  # There is one for each position axis.
    nodes: frozenset[Node]
    dtypes: tuple[torch.dtype, ...] = ()
    first_apart: bool = False  # The first frame has one copy only.

    @property
    def skipped(self) -> int:
        """So many copies of the first frame are missing."""
        return (self.factors[0] - 1) * self.first_apart


def behind_casts(node: Node) -> tuple[Node, tuple[torch.dtype, ...], frozenset[Node]]:
    """Go back over no-ops and casts between floats. Return the node behind them, their dtypes, and the nodes passed."""
    dtypes: tuple[torch.dtype, ...] = ()
    passed = set()
    while is_noop(node) or (is_cast(node) and all(map(_is_wide_float, (node, source(node))))):
        dtypes = dtypes if is_noop(node) else (fake(node).dtype, *dtypes)
        passed.add(node)
        node = source(node)
    return node, dtypes, frozenset(passed)


def _is_wide_float(node: Node) -> bool:
    return bool(fake(node).is_floating_point() and fake(node).itemsize > 1)


def roundings(given: torch.dtype, dtypes: tuple[torch.dtype, ...]) -> tuple[torch.dtype, ...]:
    """Return those of a run of casts that change a value, or give the last dtype."""
    kept = [given]
    for dtype in dtypes:
        if torch.promote_types(kept[-1], dtype) != dtype:
            kept.append(dtype)
    return (*kept[1:], *(dtype for dtype in dtypes[-1:] if dtype != kept[-1]))


def enlarged(node: Node) -> Enlarged | None:
    """Match an upsampling of a (sample, channel, ...) tensor, or several in a row, with the casts around them."""
    node, outer, passed = behind_casts(node)
    if depends_on_data(node):
        return None
    found = _interpolation(node) or _expansion(node) or _one_frame(node) or _first_frame_apart(node) or _cut_off(node)
    if found is None:
        return None
    found = replace(found, dtypes=found.dtypes + outer, nodes=found.nodes | passed)
    inner = None if found.small.views or found.first_apart else enlarged(found.small.node)
    if inner and not (inner.first_apart and found.factors[0] > 1):
        factors = tuple(map(operator.mul, inner.factors, found.factors))
        return replace(inner, factors=factors, nodes=inner.nodes | found.nodes, dtypes=inner.dtypes + found.dtypes)
    small, dtypes, passed = behind_casts(found.small.node)
    return replace(
        found, small=replace(found.small, node=small), dtypes=dtypes + found.dtypes, nodes=found.nodes | passed
    )


def _interpolation(node: Node) -> Enlarged | None:
    factors = node.target is aten._unsafe_index.Tensor and interpolated(node)
    return Enlarged(Operand(source(node)), factors, frozenset({node})) if factors else None


def _expansion(node: Node) -> Enlarged | None:
    """Match `x.unsqueeze(axis + 1).expand(...).flatten(axis, axis + 1)`, along any number of position axes."""
    if node.target not in RESHAPES or (expanded := without_noops(source(node))).target is not aten.expand.default:
        return None
    given, shape, wide = source(expanded), fake(node).shape, fake(expanded).shape
    narrow = (1,) * (len(wide) - fake(given).ndim) + tuple(fake(given).shape)
    factors = [1] * len(shape)
    for old, new in blocks(wide, shape):
        copies = [dim for dim in range(len(wide))[old] if not same(narrow[dim], wide[dim])]
        if copies:
            factor = plain(math.prod(wide[dim] for dim in copies))
            innermost = all(same(size, 1) for size in narrow[old][copies[0] - old.start :])
            if not (innermost and isinstance(factor, int) and factor and new.stop - 1 == new.start >= FRAMES):
                return None
            factors[new.start] = factor
    if max(factors, default=1) == 1:
        return None
    small, nodes = tuple(map(operator.floordiv, shape, factors)), {node, source(node), expanded}
    if given.target in RESHAPES and same_shape(fake(source(given)).shape, small):
        given, nodes = source(given), nodes | {given}
    views = simplified([View("reshape", tuple(fake(given).shape), small)])
    return Enlarged(Operand(given, views), tuple(factors[FRAMES:]), frozenset(nodes))


def _one_frame(node: Node) -> Enlarged | None:
    """Match a picture that is enlarged and then given an axis of frames."""
    picture = _picture_of(node, source(node)) if node.target in RESHAPES else False
    if not (picture and (found := enlarged(source(node)))) or found.first_apart:
        return None
    shape = tuple(found.small.shape)
    views = simplified([*found.small.views, View("reshape", shape, (*shape[:FRAMES], 1, *shape[FRAMES:]))])
    small = Operand(found.small.node, views)
    return replace(found, small=small, factors=(1, *found.factors), nodes=found.nodes | {node})


def _picture_of(video: Node, picture: Node) -> bool:
    shape = fake(picture).shape
    return len(shape) > FRAMES and same_shape(fake(video).shape, (*shape[:FRAMES], 1, *shape[FRAMES:]))


def _first_frame_apart(node: Node) -> Enlarged | None:
    """Match `cat([enlarge(x[:, :, :1]), enlarge(x[:, :, 1:])], 2)`, in which only the second part gains frames."""
    if node.target is not aten.cat.default:
        return None
    pieces, axis = arguments(node)["tensors"], arguments(node)["dim"] % fake(node).ndim
    first, rest = map(enlarged, pieces) if len(pieces) == 2 and axis == FRAMES else (None, None)
    if not (first and rest) or first.first_apart or rest.first_apart or first.factors != (1, *rest.factors[1:]):
        return None
    (video, start), (other, next_start) = _frames_of(first.small), _frames_of(rest.small)
    counts = first.small.shape[FRAMES], rest.small.shape[FRAMES]
    if video is not other or fake(video).ndim != fake(node).ndim:
        return None
    whole = same_shape((start, next_start, *counts), (0, 1, 1, fake(video).shape[FRAMES] - 1))
    casts = {roundings(fake(video).dtype, (*part.dtypes, fake(node).dtype)) for part in (first, rest)}
    if not whole or len(casts) > 1:
        return None
    return Enlarged(Operand(video), rest.factors, first.nodes | rest.nodes | {node}, casts.pop(), rest.factors[0] > 1)


def _cut_off(node: Node) -> Enlarged | None:
    """Match `enlarge(x)[:, :, factor - 1 :]`, which says the same."""
    if node.target is not aten.slice.Tensor or not (found := _expansion(source(node))):
        return None
    (video, start), frames = _frames_of(Operand(node)), fake(node).shape[FRAMES]
    fits = video is source(node) and same_shape(
        (start, start + frames), (found.factors[0] - 1, fake(video).shape[FRAMES])
    )
    return replace(found, nodes=found.nodes | {node}, first_apart=True) if fits else None


def _frames_of(part: Operand) -> tuple[Node, Size]:
    """Return the video of which it is a run of frames, and the number of the first."""
    node, whole = part.node, (part.node, 0)
    if node.target in RESHAPES and _picture_of(source(node), node):
        node = without_noops(source(node))
    split = node.target is operator.getitem and source(node).target is aten.split_with_sizes.default
    if not (split or node.target in (aten.slice.Tensor, aten.select.int)):
        return whole
    given = arguments(source(node) if split else node)
    video = without_noops(given["input"])
    others = [(*shape[:FRAMES], *shape[FRAMES + 1 :]) for shape in (fake(video).shape, part.shape)]
    if given["dim"] % fake(video).ndim != FRAMES or given.get("step", 1) != 1 or not same_shape(*others):
        return whole
    if any(view.kind != "reshape" for view in part.views):
        return whole
    if split:
        return video, sum(map(fake, given["split_sizes"][: node.args[1]]))
    return video, fake(given.get("index", given.get("start")) or 0)
