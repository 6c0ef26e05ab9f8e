"""The lines of a reduction that keeps one of ATen's `orders`."""

import contextlib
from collections.abc import Callable

from fuse_kernels.codegen.memory import Memory
from fuse_kernels.ir.nodes import LANE, Value, Var
from fuse_kernels.sizes import power_of_two

from .orders import MEAN, MEAN_SQUARE, ORDERS, VARIANCE, Order


def write(memory: Memory, op: str, lane: Var, term: Callable[[], str]) -> dict[str, str]:
    """`term` writes the current chunk's terms. Returns the result of `op`, and of any reduction that comes with it."""
    order, tiling = ORDERS[op], memory.tiling
    shares_loads = tiling.chunks == "held" and order.vector <= tiling.lanes <= order.period
    lanes = tiling.lanes if shares_loads else min(max(power_of_two(lane.extent), order.vector), order.period)
    steps = _Moments if op in (MEAN, VARIANCE) else _Squares if op == MEAN_SQUARE else _Sum
    own = steps(memory.source.let, order, tiling.rows, lanes, lane.extent)
    parts: dict[int, str] = {}  # by the first of their threads
    with contextlib.nullcontext() if shares_loads else memory.in_chunks_of(lanes):
        for _ in memory.lane_chunks(lane):
            first, mask = int(memory.start[LANE]), memory.mask(Value("over", lane), rows=False)
            terms = f"tl.broadcast_to({term()}, ({tiling.rows}, {lanes}))"
            terms, thread = f"tl.where({mask}, {terms}, 0.0)" if mask else terms, first % order.period // order.vector
            parts[thread] = own.let(own.taking(parts.get(thread, own.empty()), terms, first))
    parts = {thread: own.of_threads(part) for thread, part in parts.items()}
    for distance in order.distances:
        if distance < own.columns:
            axis = (own.columns // distance).bit_length() - 1
            parts = {thread: own.let(own.within(part, axis)) for thread, part in parts.items()}
        else:
            lower = {thread: part for thread, part in parts.items() if not thread & distance}
            parts = {thread: own.let(own.between(part, parts.get(thread + distance))) for thread, part in lower.items()}
    return own.results(op, parts[0])


class _Sum:
    """The text of each step. A part is what `columns` threads hold; to merge them, each bit of a column is an axis."""

    def __init__(self, let: Callable[[str], str], order: Order, rows: int, lanes: int, width: int) -> None:
        self.let, self.order, self.rows, self.lanes, self.width = let, order, rows, lanes, width
        self.columns = lanes // order.vector
        self.bits = (rows, *[2] * (self.columns.bit_length() - 1))

    def empty(self) -> str:
        return "0.0"

    def taking(self, part: str, terms: str, first: int) -> str:
        return f"{part} + {terms}"

    def of_threads(self, part: str) -> str:
        return self.let(f"tl.reshape(vector_sums({part}, {self.order.vector}), {self.bits})")

    def within(self, part: str, axis: int) -> str:
        return f"tl.sum({part}, {axis}, keep_dims=True)"

    def between(self, lower: str, upper: str | None) -> str:
        return f"{lower} + {upper}" if upper else lower

    def results(self, op: str, part: str) -> dict[str, str]:
        return {op: self.column(part)}

    def column(self, part: str) -> str:
        return self.let(f"as_column({part}, {self.bits}, {self.rows}, {self.lanes})")


class _Squares(_Sum):
    def empty(self) -> str:
        return f"tl.zeros(({self.rows}, {self.columns}), tl.float32)"

    def taking(self, part: str, terms: str, first: int) -> str:
        return f"with_squares({part}, {terms})"

    def of_threads(self, part: str) -> str:
        return self.let(f"tl.reshape({part}, {self.bits})")

    def results(self, op: str, part: str) -> dict[str, str]:
        return {op: self.let(f"aten_div({self.column(part)}, tl.full((1, 1), {self.width}, tl.float32))")}


class _Moments(_Squares):
    def empty(self) -> str:
        return f"({', '.join([super().empty()] * 3)})"

    def taking(self, part: str, terms: str, first: int) -> str:
        return f"with_moments({part}, {terms}, {first // self.order.period * 4}, {(self.width - first) // 4})"

    def of_threads(self, part: str) -> str:
        return self.let(f"({', '.join(f'tl.reshape({part}[{place}], {self.bits})' for place in range(3))})")

    def within(self, part: str, axis: int) -> str:
        side = f"tl.arange(0, 2)[{', '.join(':' if each == axis else 'None' for each in range(len(self.bits)))}]"
        return f"joined_moments(one_side({part}, {side} == 0, {axis}), one_side({part}, {side} == 1, {axis}))"

    def between(self, lower: str, upper: str | None) -> str:
        """Threads without elements are merged too, since a count times its reciprocal is not always 1."""
        nothing = f"({', '.join([f'tl.zeros_like({lower}[0])'] * 3)})"
        return f"joined_moments({lower}, {upper or nothing})"

    def results(self, op: str, part: str) -> dict[str, str]:
        return {MEAN: self.column(f"{part}[0]")} | super().results(VARIANCE, f"{part}[1]")
