"""Linear maps that mix all the lanes of a row: a product with a small square matrix, or butterflies.

No spelling of a butterfly is listed. A stage is whatever makes the sum and the difference of each two lanes.
"""

import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from fuse_kernels.ir.nodes import (
    BUTTERFLY,
    COLUMN,
    ELEMENT,
    JOINS,
    LANE,
    MATMUL,
    TERM,
    VECTOR,
    Index,
    Value,
    Var,
    replaced,
    walk,
)
from fuse_kernels.ir.vectors import MATRIX_WIDTHS, WIDTHS, takes_matrix
from fuse_kernels.op import FLOATS
from fuse_kernels.sizes import dense_strides, hint, same, size_key
from fuse_patterns.fx.nodes import (
    ancestors,
    aten,
    dependents,
    depends_on_data,
    fake,
    is_widening,
    numel,
    readers,
    source,
    users,
)
from fuse_patterns.fx.pointwise import arithmetic
from fuse_patterns.fx.views import RESHAPES

from .grow import data_inputs
from .index_maps import SCATTERS, At, is_move, is_window
from .index_ranges import Split, Unsupported, pieces, renamed, whole
from .supported_ops import can_follow
from .to_ir import RegionToIR, converted

LONGEST_STAGE = 24  # nodes that are no views
SHORTEST_RUN = 4  # lanes that are computed alike, in front of a transform
FEWEST_STAGES = 3
PAIR = Value("load", "pair")  # In a stage's function, this stands for the sum or the difference.


@dataclass(frozen=True)
class Stage:
    distance: int  # between the two lanes of a pair, or 0 for a step that mixes none
    function: Value  # This follows, such as a scale and a rounding.


@dataclass(frozen=True)
class Transform:
    """Each row of the `results` is the same row of `input` times `matrix`, or else after the `stages`."""

    input: Node
    results: frozenset[Node]
    nodes: frozenset[Node]
    width: int
    matrix: Node | None = None
    casts: frozenset[Node] = frozenset()  # They widen the matrix as the rows were, so the product can skip them.
    stages: tuple[Stage, ...] = ()


def transform_after(start: Node, stop: Collection[Node]) -> Transform | None:
    """Return the transform that reads the values of `start`."""
    found = (_product(start) or _butterflies(start)) if numel(start) else None
    return found if found and found.nodes.isdisjoint(stop) else None


def _product(start: Node) -> Transform | None:
    for node in readers(start):
        if node.target in (aten.mm.default, aten.bmm.default) and not depends_on_data(node):
            rows, matrix = data_inputs(node)[0], data_inputs(node)[-1]
            *batch, height, width = map(size_key, fake(matrix).shape)
            shared = not batch or batch == [1] or same(fake(matrix).stride(0), 0)
            way = (dependents([start], node) or set()) & ancestors([rows, matrix], lambda given: given > start)
            dtype = _narrowest(rows) if _narrowest(rows) == _narrowest(matrix) else fake(node).dtype
            fits = (
                height == width in MATRIX_WIDTHS
                and takes_matrix(fake(node).shape[-1], dtype)
                and numel(rows) == numel(start)
            )
            if fits and shared and matrix not in (start, *way):
                casts = frozenset(_widenings(matrix) if dtype != fake(node).dtype else ())
                return Transform(rows, frozenset({node}), frozenset({node, *way}), fake(node).shape[-1], matrix, casts)
    return None


def _widenings(node: Node) -> list[Node]:
    """Return the cast from 16 bits of which the node is a view, if there is one."""
    return _widenings(source(node)) if is_window(node) else [node] * is_widening(node)


def _narrowest(node: Node) -> torch.dtype:
    return fake(next(map(source, _widenings(node)), node)).dtype


def _butterflies(start: Node) -> Transform | None:
    """A stage may also move the bits of a lane's number about, if all are back in their places at the end."""
    if fake(start).dtype not in FLOATS or not any(reader.target is aten.sub.Tensor for reader in readers(start)):
        return None
    node, found = start, None
    stages: list[Stage] = []
    steps = {1 << bit: 1 << bit for bit in range(len(WIDTHS))}  # from those in `node` to those in `start`
    while (following := _stage_after(node) or _step_after(node)) and following[1].distance in (0, *steps):
        node, stage, moves = following
        stages.append(Stage(steps.get(stage.distance, 0), stage.function))
        if not {*moves, *moves.values()} <= steps.keys():
            break
        steps = {step: steps[moves.get(step, step)] for step in steps}
        width = 2 * max(stage.distance for stage in stages)
        results = frozenset(view for view in _reshapes(node) if same(fake(view).shape[-1], width))
        enough = stage.distance or not found or found.width < width
        in_order = all(new == old for new, old in steps.items())
        if results and enough and in_order and sum(bool(stage.distance) for stage in stages) >= FEWEST_STAGES:
            nodes = ancestors(results, lambda given: given > start)
            found = Transform(start, results, frozenset(nodes), width, stages=tuple(stages))
    return found


def _reshapes(node: Node) -> Iterator[Node]:
    yield node
    for user in users(node):
        yield from _reshapes(user) if user.target in RESHAPES else ()


def _flat(tensor: Node, index: At) -> Index:
    strides = dense_strides(fake(tensor).shape, range(len(index)))
    return sum((at * stride for at, stride in zip(index, strides, strict=True)), Index())


def _step_after(start: Node) -> tuple[Node, Stage, dict[int, int]] | None:
    """Match a function of each element alone, such as a scale between two stages."""
    following = {user for view in _reshapes(start) for user in users(view) if user.target not in RESHAPES}
    node = following.pop() if len(following) == 1 else None
    if node is None or arithmetic(node) is None or len(node.all_input_nodes) > 1 or fake(node).dtype not in FLOATS:
        return None
    value = RegionToIR({node}, fake(node).device).at(node, tuple(whole(fake(node).shape, "v")))
    return node, Stage(0, replaced(value, {part: PAIR for part in walk([value]) if part.op == "load"})), {}


def _stage_after(start: Node) -> tuple[Node, Stage, dict[int, int]] | None:
    """Return the first tensor that joins the sums and differences of `start`, and how it has moved their steps."""
    inside, pending, steps = set(), sorted(users(start)), 0
    while pending and steps < LONGEST_STAGE:
        node = heapq.heappop(pending)
        if node not in inside and can_follow(node) and (is_move(node) or arithmetic(node) is not None):
            inside.add(node)
            steps += not is_window(node)
            joins = node.target in (aten.cat.default, *SCATTERS) and same(fake(node).numel(), fake(start).numel())
            if joins and fake(node).dtype in FLOATS and (found := _as_stage(start, node, inside)):
                return node, *found
            for user in users(node):
                heapq.heappush(pending, user)
    return None


def _as_stage(start: Node, end: Node, inside: Collection[Node]) -> tuple[Stage, dict[int, int]] | None:
    to_ir = RegionToIR(inside, fake(end).device)
    try:
        found = pieces(whole(fake(end).shape, "v"), lambda index: to_ir.at(end, index))
    except Unsupported:
        return None
    sides = {}
    for index, value in found:
        loads = [part for part in walk([value]) if part.op == "load"]
        pairs = [part for part in walk([value]) if part.op in ("add", "sub") and set(part.args) == set(loads)]
        if len(loads) != 2 or len(pairs) != 1 or any(load.args[0] is not start for load in loads):
            return None
        first, second = (_flat(start, load.args[1:]) for load in pairs[0].args)
        if pairs[0].op == "add" and hint(first.constant) > hint(second.constant):
            first, second = second, first
        sides[pairs[0].op] = (_flat(end, index), first, second - first, replaced(value, {pairs[0]: PAIR}))
    if len(found) != 2 or len(sides) != 2 or sides["add"][1:] != sides["sub"][1:]:
        return None
    (place, first, distance, function), gap = sides["add"], sides["sub"][0] - sides["add"][0]
    if function.free or any(part.op == "load" and part != PAIR for part in walk([function])):
        return None
    if distance.terms or gap.terms or place != Index(place.terms) or first != Index(first.terms):
        return None
    moves = _moves(place + Index({Var("side", 2): gap.constant}), first + Index({Var("side", 2): distance.constant}))
    fits = moves is not None and isinstance(distance.constant, int) and distance.constant > 0
    return (Stage(distance.constant, function), moves or {}) if fits else None


def _moves(new: Index, old: Index) -> dict[int, int] | None:
    """Return the steps in `old` for those that differ in `new`, or None unless that is a permutation of bits."""
    moves: dict[int, int] = {}
    for var in {*new.terms, *old.terms}:
        sizes = (new.terms.get(var, 0), old.terms.get(var, 0), getattr(var, "extent", 0))
        if not same(sizes[0], sizes[1]):
            if not all(isinstance(size, int) and size in (1, *WIDTHS) for size in sizes):
                return None
            moves |= {sizes[0] << bit: sizes[1] << bit for bit in range(sizes[2].bit_length() - 1)}
    return moves if set(moves) == set(moves.values()) else None


class TransformToIR(RegionToIR):
    """Follows lanes through one transform too, by way of a vector."""

    def __init__(self, inside: Collection[Node], device: torch.device, transform: Transform) -> None:
        super().__init__(inside, device)
        self.transform = transform

    def _at(self, node: Node, index: At, part: int | None) -> Value:
        transform = self.transform
        if node not in transform.results:
            return super()._at(node, index, part)
        vector = self._vector(node, index[:-1], 0, 1, transform.width)
        if transform.matrix:
            axes = (Index.of(Var(name, transform.width)) for name in (TERM, COLUMN))
            stored = RegionToIR(transform.casts, self.device)
            matrix = stored.at(transform.matrix, (*[Index()] * (len(index) - 2), *axes))
            vector = converted(Value(MATMUL, vector, matrix), torch.float32, fake(node).dtype)
        for stage in transform.stages:
            mixed = Value(BUTTERFLY, vector, Index.of(stage.distance)) if stage.distance else vector
            vector = replaced(stage.function, {PAIR: mixed})
        return Value(ELEMENT, vector, index[-1])

    def _vector(self, result: Node, row: At, start: int, step: int, count: int) -> Value:
        """Return `count` lanes of the input's row. Where they are not computed alike, two halves of them are joined."""
        given, lane = self.transform.input, Var(f"{result.name}_lane", count)
        try:
            index = (*row, Index.of(lane) * step + start)
            value = self.at(given, self.ranges.reshaped(index, fake(result).shape, fake(given).shape))
            return Value(VECTOR, renamed(value, {lane: Var(LANE, count)}), Var(LANE, count))
        except Split as split:
            if split.var != lane:
                raise
            alternate = any(size_key(factor) == 2 for part in split.parts for factor in part.terms.values())
        if (half := count // 2) < SHORTEST_RUN:
            raise Unsupported("the lanes in front of its transform fall into runs that are too short")
        second, step = (start + step, 2 * step) if alternate else (start + half * step, step)
        return Value(JOINS[alternate], *(self._vector(result, row, first, step, half) for first in (start, second)))
