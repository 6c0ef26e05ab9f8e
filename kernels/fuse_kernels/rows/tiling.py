"""How a job is cut into programs. A tile is some rows by some lanes; a program holds a few of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..sizes import Size, cdiv, hint, power_of_two
from .values import Job, Var, lanes_of

WIDEST_RESIDENT = 32768  # elements of a row that a program keeps in registers


@dataclass(frozen=True)
class Tiling:
    """`rows` numbers heads of one outer row or, if `flat`, consecutive rows of the whole job.

    The chunks of `lanes` that make a row are `held` by one program, `looped` over by one program once for each sum,
    or `spread` over programs.
    """

    rows: int
    lanes: int
    warps: int
    flat: bool = False
    chunks: Literal["held", "looped", "spread"] = "held"
    early_loads: bool = True  # issue every load before any arithmetic, which costs registers

    def outer(self, job: Job) -> tuple[Var, ...]:
        """The row variables that are constant within a program."""
        return () if self.flat else job.rows[:-1]

    def columns(self, job: Job) -> Size:
        return cdiv(stored_lanes(job)[0].extent, self.lanes) if self.chunks == "spread" else 1

    def slots(self, job: Job) -> Size:
        """Programs for each value of the outer variables."""
        rows = math.prod(var.extent for var in job.rows[len(self.outer(job)) :])
        return 1 if job.across_heads else cdiv(rows, self.rows) * self.columns(job)


def stored_lanes(job: Job) -> list[Var]:
    """The lane variable of each distinct value that is stored."""
    return [lane for store in {store.value: store for store in job.stores}.values() for lane in lanes_of(store.place)]


def row_extents(job: Job) -> list[Size]:
    return [lane.extent for lane in (*stored_lanes(job), *(reduction.args[1] for reduction in job.reductions))]


def resident(job: Job) -> bool:
    """Whether a row is known to fit in registers, so that it is read once."""
    heads = job.rows[-1].extent if job.across_heads else 1
    return all(isinstance(extent, int) and extent * heads <= WIDEST_RESIDENT for extent in row_extents(job))


def tilings(jobs: Sequence[Job], multiprocessors: int) -> list[Tiling]:
    """For jobs that share a launch, and so a number of warps."""
    warps = max(_warps(job) for job in jobs)
    return [_tiling(job, warps, multiprocessors) for job in jobs]


def _width(job: Job) -> int:
    extents = [hint(lane.extent) for lane in stored_lanes(job)]
    return max(sum(extents), *map(hint, row_extents(job)), 1)


def _warps(job: Job) -> int:
    if not (job.reductions and resident(job)):
        return 4
    return min(max(power_of_two(_width(job) * (job.rows[-1].extent if job.across_heads else 1)) // 2048, 4), 16)


def _block(extents: Sequence[int], least: int, most: int) -> int:
    """The largest power of two in that range that pads the extents by little more than the best one does."""
    most = min(power_of_two(max(extents, default=1)), most)
    blocks = [most >> shift for shift in range(most.bit_length()) if most >> shift >= min(least, most)]
    padded = {block: sum(cdiv(extent, block) * block for extent in extents) for block in blocks}
    return next(block for block in blocks if padded[block] <= 1.15 * min(padded.values()))


def _tiling(job: Job, warps: int, multiprocessors: int) -> Tiling:
    vectors = 256 * warps  # elements, at 8 a thread
    extents, heads = [hint(extent) for extent in row_extents(job)], job.rows[-1].extent
    if job.across_heads:
        lanes = _block(extents, 32, vectors)
        rows = _block([heads], max(vectors // lanes // 4, 1), max(vectors // lanes, 1))
        return Tiling(rows, lanes, warps, chunks="held" if resident(job) else "looped", early_loads=False)
    width = _width(job)
    if not job.reductions and len(set(stored_lanes(job))) == 1 and (width > vectors or not resident(job)):
        chunks, lanes = "spread", _block(extents, 128, vectors)
        width = lanes * len(stored_lanes(job))
    elif resident(job):
        chunks, lanes = "held", _block(extents, max(32, power_of_two(width) // 16), vectors)
    else:
        chunks, lanes = "looped", _block(extents, vectors, vectors)
    count = math.prod(hint(var.extent) for var in job.rows)
    rows = min(max(power_of_two(2 * vectors // width + 1) // 2, vectors // lanes, 1), power_of_two(count))
    while rows * lanes > vectors and count < 2 * rows * multiprocessors:  # too few programs
        rows //= 2
    fitting = _block([hint(heads)], max(rows // 2, 1), rows)
    flat = len(job.rows) > 1 and (2 * fitting < rows or cdiv(hint(heads), fitting) * fitting > 1.25 * hint(heads))
    return Tiling(rows if flat else fitting, lanes, warps, flat, chunks, early_loads=width <= vectors)  # type: ignore[arg-type]
