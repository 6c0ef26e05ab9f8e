"""How a loop nest is cut into programs. A tile is some rows by some lanes; a program holds a few of them."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fuse_kernels.ir.nodes import BUTTERFLY, ELEMENT, LoopNest, Var, lanes_of
from fuse_kernels.sizes import Size, cdiv, hint, power_of_two, size_key

from .aten_exact.orders import ORDERS

WIDEST_RESIDENT = 32768  # elements of a row that a program keeps in registers
SMALLEST_TILE = 1024  # elements; a card cannot start smaller programs as fast as memory serves them
NARROW = 256  # lanes; rows up to this width share a warp
MATRIX_ROWS = 16  # A warp takes this many rows through the tensor cores at once.
MANY_BUTTERFLIES = 2**22  # elements, which fill a card with tiles four times the usual size
Chunks: TypeAlias = Literal["held", "looped", "spread"]


@dataclass(frozen=True)
class Tiling:
    """`rows` numbers heads of one outer row or, if `flat`, consecutive rows of the whole loop nest.

    The chunks of `lanes` that make a row are `held` by one program, `looped` over by one program once for each sum,
    or `spread` over programs.
    """

    rows: int
    lanes: int
    warps: int
    flat: bool = False
    chunks: Chunks = "held"
    early_loads: bool = True  # issue every load before any arithmetic, which costs registers
    few: bool = False  # whether the launch is so small that only its latency counts
    vector: int | None = None  # the lanes of one thread, where they do not follow from the accesses

    def outer(self, nest: LoopNest) -> tuple[Var, ...]:
        """Return the row variables that are constant within a program."""
        return () if self.flat else nest.rows[:-1]

    def columns(self, nest: LoopNest) -> Size:
        return cdiv(stored_lanes(nest)[0].extent, self.lanes) if self.chunks == "spread" else 1

    def slots(self, nest: LoopNest) -> Size:
        """Return the number of programs for each value of the outer variables."""
        rows = math.prod(var.extent for var in nest.rows[len(self.outer(nest)) :])
        return 1 if nest.across_heads else cdiv(rows, self.rows) * self.columns(nest)


def stored_lanes(nest: LoopNest) -> list[Var]:
    """Return the lane variable of each distinct value that is stored."""
    return [lane for store in {store.value: store for store in nest.stores}.values() for lane in lanes_of(store.place)]


def row_extents(nest: LoopNest) -> list[Size]:
    return [lane.extent for lane in (*stored_lanes(nest), *(reduction.args[1] for reduction in nest.reductions))]


def resident(nest: LoopNest) -> bool:
    """Return whether a row is known to fit in registers, so that it is read once."""
    heads = nest.rows[-1].extent if nest.across_heads else 1
    return all(isinstance(extent, int) and extent * heads <= WIDEST_RESIDENT for extent in row_extents(nest))


def tilings(nests: Sequence[LoopNest], multiprocessors: int) -> list[Tiling]:
    """Tile the loop nests that share a launch, and so a number of warps. The rules come from sweeps on an H200."""
    few = sum(_programs_at_most(nest) for nest in nests) <= 4 * multiprocessors and not any(
        nest.invariant for nest in nests
    )
    warps = _warps(max(nests, key=lambda nest: (bool(nest.reductions), _held(nest), _programs_at_most(nest))), few)
    warps = 4 if any(nest.matrices for nest in nests) else warps
    return [tiling_for(nest, warps, few) for nest in nests]


def row_width(nest: LoopNest) -> int:
    """Return the lanes in a row. Two results of one row, such as a sum and its norm, count once."""
    written: Counter[Hashable] = Counter()
    for store in {store.value: store for store in nest.stores}.values():
        if lanes_of(store.value.args[0] if store.value.op == "byte" else store.place):  # not the bytes of a scale
            written[store.tensor] += sum(hint(lane.extent) for lane in lanes_of(store.place))
    return max([*written.values(), *map(hint, row_extents(nest)), 1])


def _held(nest: LoopNest) -> int:
    return row_width(nest) * (nest.rows[-1].extent if nest.across_heads else 1)


def _programs_at_most(nest: LoopNest) -> int:
    elements = math.prod(hint(var.extent) for var in nest.rows) * row_width(nest)
    return cdiv(elements, max(_held(nest) if nest.reductions else 0, SMALLEST_TILE))


def _pairs_neighbours(nest: LoopNest) -> bool:
    indices = [at for store in nest.stores for at in store.index]
    return any(size_key(at.terms.get(lane, 0)) == 2 for at in indices for lane in lanes_of(at))


def _gathers_its_own(nest: LoopNest) -> bool:
    """Return whether each row has a table's row to itself, and so waits for memory twice."""
    return any(nest.rows[-1] in at.free for load in nest.gathers for at in load.args[1:] if not lanes_of(at))


def _period(nest: LoopNest) -> int | None:
    """If it keeps one of ATen's orders, return the most lanes with which the sum and the stores share their loads."""
    return min((ORDERS[total.op].period for total in nest.reductions if total.op in ORDERS), default=None)


def _warps(nest: LoopNest, few: bool) -> int:
    held = _held(nest)
    if held <= NARROW and few and _programs_at_most(nest) == 1:
        return max(power_of_two(held * math.prod(hint(var.extent) for var in nest.rows)) // 256, 1)
    if held <= NARROW:  # with one warp, a thread reads the tables once for four heads
        return 1 if (_pairs_neighbours(nest) or _gathers_its_own(nest)) and not few else 4
    if not (nest.reductions and resident(nest)):
        return 4
    if period := _period(nest):
        return 2 if period == 512 and 512 < held <= 3072 and not few else max(period // 256, 4)
    if few:
        return min(max(power_of_two(held + 1) // 512, 2), 16)
    if nest.across_heads:
        return 2 if held <= 2048 else 4 if held <= 16384 else 16
    return 1 if held < 1024 else 2 if held < 1536 else min(max(power_of_two(held) // 2048, 4), 16)


def _block(extents: Sequence[int], least: int, most: int) -> int:
    """Return the largest power of two in that range that pads the extents by little more than the best one does."""
    most = min(power_of_two(max(extents, default=1)), most)
    blocks = [most >> shift for shift in range(most.bit_length()) if most >> shift >= min(least, most)]
    padded = {block: sum(cdiv(extent, block) * block for extent in extents) for block in blocks}
    return next(block for block in blocks if padded[block] <= 1.15 * min(padded.values()))


def tiling_for(nest: LoopNest, warps: int, few: bool) -> Tiling:
    vectors = 256 * warps  # elements, at 8 a thread
    extents, heads, width = [hint(extent) for extent in row_extents(nest)], hint(nest.rows[-1].extent), row_width(nest)
    chunks: Chunks = "held" if resident(nest) else "looped"
    if nest.across_heads:
        most = max(vectors // power_of_two(width), 1)
        rows = _block([heads], max(most // 2, power_of_two(heads) // 32, 1), max(most, power_of_two(heads) // 32))
        return Tiling(rows, _block(extents, 32, vectors), warps, False, chunks, few or _held(nest) <= 6144, few)
    if not nest.reductions and len(set(stored_lanes(nest))) == 1 and (width > SMALLEST_TILE or not resident(nest)):
        chunks, lanes = "spread", _block(extents, 256, SMALLEST_TILE)
        rows = max(vectors, SMALLEST_TILE) // lanes
    elif (period := _period(nest)) and width > NARROW:
        rows = max(vectors // 2 // period, 1)
        chunks, lanes = ("held", _block(extents, 128, period)) if width <= 16 * period else ("looped", 4 * period)
    elif chunks == "looped":
        lanes = _block(extents, vectors, vectors)
        rows = vectors // lanes
    elif width <= NARROW:
        lanes = _block(extents, 32, min(NARROW, max(_period(nest) or NARROW, 32)))
        small = few or warps == 1 or (any(extent % lanes for extent in extents) and width <= 64)
        rows = max(SMALLEST_TILE * (1 if small else 2), vectors) // power_of_two(width)
        rows = max(rows // 2, 1) if few and _gathers_its_own(nest) else rows
    else:
        rows = 1 if few or width >= SMALLEST_TILE else 2
        lanes = _block(
            extents,
            max(vectors // rows // 4, power_of_two(width) // 16, 32),
            max(vectors // rows, power_of_two(width) // 16),
        )
        rows = max(rows, vectors // 4 // lanes)
    lanes = min([lanes, *(lanes_of(value)[0].extent for value in nest.values if value.op == ELEMENT)])
    early = width < 1536 or chunks == "spread" or (few and width <= 16384)
    if nest.invariant:
        return Tiling(rows, lanes, warps, len(nest.rows) > 1, chunks, early)
    rows = min(rows, power_of_two(math.prod(hint(var.extent) for var in nest.rows)))
    if nest.matrices:  # Each program reads the whole matrix, so it takes many rows.
        return Tiling(MATRIX_ROWS * (1 if few else warps), lanes, warps, len(nest.rows) > 1, chunks, few, few)
    mixes = width <= NARROW and any(value.op == BUTTERFLY for value in nest.values)
    if mixes and math.prod(hint(var.extent) for var in nest.rows) * width >= MANY_BUTTERFLIES:
        # Arithmetic bounds it, and with fewer threads to a row, fewer values cross between them.
        return Tiling(8 * vectors // power_of_two(width), lanes, warps, len(nest.rows) > 1, chunks, False, vector=8)
    fitting = _block([heads], max(rows // 2, 1), rows)
    flat = len(nest.rows) > 1 and (2 * fitting < rows or cdiv(heads, fitting) * fitting > 1.25 * heads)
    return Tiling(rows if flat else fitting, lanes, warps, flat, chunks, early, few)
