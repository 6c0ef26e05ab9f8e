"""How products with a weight are cut into programs. Each holds a few whole rows of the weight, and no sum is split."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fuse_kernels.ir.nodes import Index, LoopNest, Store, Value, Var, lanes_of, substitute
from fuse_kernels.sizes import cdiv, hint, power_of_two

from .memory import address, lane_stride
from .tiling import Tiling, resident, row_extents, stored_lanes, tiling_for

SIDE_BY_SIDE = 4  # One program multiplies its weights with up to this many rows.
WEIGHT_BYTES = 128  # A thread asks for about this much of the weights at once,
EARLY_BYTES = 640  # and for all its operands if they are no more than this.
LARGEST_TILE = 8192  # elements
COLUMNS = 32  # A program takes this many outputs of a weight that is stored by columns.


def is_product(nest: LoopNest) -> bool:
    return bool(nest.reductions) and not stored_lanes(nest)


def weights_of(nest: LoopNest) -> list[Value]:
    return [load for load in nest.loads if lanes_of(load) and nest.rows[-1] in load.free] if is_product(nest) else []


def side_by_side(nest: LoopNest) -> LoopNest:
    """Unroll the rows that share their weights, so that those are loaded once."""
    weights = weights_of(nest)
    sharing = [var for var in nest.rows[:-1] if weights and all(var not in load.free for load in weights)]
    var = next((var for var in reversed(sharing) if isinstance(var.extent, int)), None)
    if var is None:
        return nest
    count = max(count for count in range(1, SIDE_BY_SIDE + 1) if var.extent % count == 0)
    outer = Var(var.name, var.extent // count)
    stores = [
        Store(store.tensor, tuple(substitute(at, known) for at in store.index), substitute(store.value, known))
        for known in ({var: Index.of(outer) * count + place} for place in range(count))
        for store in nest.stores
    ]
    return LoopNest(tuple(outer if each == var else each for each in nest.rows), tuple(stores))


def matvec_tilings(nests: Sequence[LoopNest], tensors: Mapping[Any, Tensor], multiprocessors: int) -> list[Tiling]:
    """All warps lie along the lanes, so a thread prepares its own part of a row once for all the program's heads."""
    products = list(filter(is_product, nests))
    terms = max((hint(extent) for nest in products for extent in row_extents(nest)), default=1)
    lanes = min(power_of_two(terms), 2048 if terms >= 8192 else 1024)
    warps, outputs = max(lanes // 256, 1), sum(math.prod(hint(var.extent) for var in nest.rows) for nest in products)

    def bytes_of_a_thread(loads: Sequence[Value]) -> int:
        runs = [(hint(lane.extent), tensors[load.args[0]].itemsize) for load in loads for lane in lanes_of(load)]
        return cdiv(sum(cdiv(extent, lanes) * lanes * max(size, 2) for extent, size in runs), 32 * warps)

    def tiling(nest: LoopNest) -> Tiling:
        weights, heads = weights_of(nest), power_of_two(nest.rows[-1].extent)
        if any(abs(hint(lane_stride(address(tensors[load.args[0]], load.args[1:])))) > 2 for load in weights):
            return Tiling(min(COLUMNS, heads), 32 * warps, warps, chunks="looped")
        if not resident(nest):
            return Tiling(min(4, heads), lanes, warps, chunks="looped")
        each = max(bytes_of_a_thread(weights), 1)
        shares_norms = len(nest.stores) > 1 and any(nest.rows[-1] not in total.free for total in nest.reductions)
        wanted = max(WEIGHT_BYTES // each, 1 + shares_norms)  # The norms of several rows cost as much as a head.
        most = max(min(wanted, outputs // (2 * multiprocessors), LARGEST_TILE // lanes, heads), 1)
        rows = 1 << (most.bit_length() - 1)
        return Tiling(rows, lanes, warps, early_loads=bytes_of_a_thread(nest.loads) + (rows - 1) * each <= EARLY_BYTES)

    return [replace(tiling(nest), few=True) if is_product(nest) else tiling_for(nest, warps, True) for nest in nests]
