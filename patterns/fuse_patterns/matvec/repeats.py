"""Every program of a product repeats the work on its rows. That must hide behind the reading of the weight."""

from collections.abc import Sequence

from fuse_kernels.codegen.matvec_tiling import SIDE_BY_SIDE
from fuse_kernels.ir.nodes import LoopNest, Value, lanes_of, walk
from fuse_kernels.sizes import hint
from fuse_patterns.fx.nodes import fake
from fuse_patterns.region.index_ranges import Unsupported
from fuse_patterns.region.loop_nests import stride

from .products import Product

# Work is counted in additions, and a weight of one byte counts as two.
SLOW = dict.fromkeys(("div", "erf", "exp", "exp2", "log2", "rsqrt", "sigmoid", "silu", "sqrt", "tanh"), 16)
SECTOR = 32  # A load is as much work as its bytes, with those between its elements up to this many.
PROGRAM_BYTES = 2**14  # A program reads at least this much of the weights.
HIDDEN = 6  # The card has time for this much work with each byte,
LAUNCH = 6e7  # and does this much in the time of a launch.


def check_repeats(nest: LoopNest, products: Sequence[Product]) -> None:
    head, stored = nest.rows[-1], {product.stored for product in products}
    weights = [load for load in nest.loads if load.args[0] in stored and lanes_of(load)]
    row_bytes = sum(_terms(load) * max(fake(load.args[0]).itemsize, 2) for load in weights)
    repeated = sum(_terms(value) * _work(value) for value in walk(nest.values) if head not in value.free)
    for_each_byte = repeated * min(hint(products[0].rows), SIDE_BY_SIDE) / max(row_bytes, PROGRAM_BYTES)
    if (for_each_byte - HIDDEN) * row_bytes * hint(head.extent) > LAUNCH:
        raise Unsupported("its rows are so slow to read that each program would wait for them, not for the weight")


def _terms(value: Value) -> int:
    return sum(hint(lane.extent) for lane in lanes_of(value))


def _work(value: Value) -> int:
    if value.op != "load":
        return SLOW.get(value.op, 1)
    return sum(min(max(stride(value, lane), 1) * fake(value.args[0]).itemsize, SECTOR) for lane in lanes_of(value))
