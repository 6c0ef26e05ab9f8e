"""The orders in which ATen's CUDA kernels reduce a contiguous row.

Threads take turns at a few neighbouring elements each. Then the upper half of each group of threads is merged into the
lower, until one thread is left; and then the groups are merged likewise.
"""

import itertools
from dataclasses import dataclass

from fuse_kernels.sizes import Size, cdiv

BLOCK, WARP = 512, 32  # threads
NARROWEST_IN_VECTORS, WIDEST = 128, 32768  # elements
ENOUGH_ROWS = BLOCK // WARP  # from here on, the number of rows has no say in the order


@dataclass(frozen=True)
class Order:
    vector: int  # neighbours that a thread takes at a turn
    threads: int  # in a group
    groups: int

    @property
    def period(self) -> int:
        """Return the elements that one turn of all threads covers."""
        return self.vector * self.threads * self.groups

    @property
    def distances(self) -> list[int]:
        """Return the distances between the threads that are merged, step by step."""
        return [*_halves(self.threads), *(self.threads * half for half in _halves(self.groups))]

    def covers(self, width: Size) -> bool:
        """Return whether a row is whole vectors, and short enough to write each turn out and for ATen to
        use one block.
        """
        return isinstance(width, int) and 0 < width <= WIDEST and width % self.vector == 0


def _halves(count: int) -> list[int]:
    return [count >> shift for shift in range(1, count.bit_length())]


def _sum_name(order: Order) -> str:
    return f"aten_sum_{order.vector}x{order.threads}x{order.groups}"


# `layer_norm` and `rms_norm`: a thread takes its elements one after another.
MEAN, VARIANCE, MEAN_SQUARE = NORMS = "aten_mean", "aten_var", "aten_mean_square"
# `sum` and `mean`: a thread has a sum for each place in its vector, and adds those up at the end.
_SUMS = itertools.starmap(Order, itertools.product((1, 4, 8), _halves(2 * BLOCK), _halves(2 * ENOUGH_ROWS)))
ORDERS = dict.fromkeys(NORMS, Order(4, WARP, 4)) | {_sum_name(order): order for order in _SUMS}


def sum_of(width: int, rows: int, itemsize: int) -> str:
    """Return the name of the reduction that is ATen's `sum` of so many aligned rows, each short enough
    for one block.
    """
    vector = 1 if width < NARROWEST_IN_VECTORS else 16 // itemsize
    wanted_threads, wanted_groups = (min(1 << (count.bit_length() - 1), BLOCK) for count in (width // vector, rows))
    groups = min(wanted_groups, BLOCK // min(wanted_threads, WARP))
    threads = min(wanted_threads, BLOCK // groups)
    shared_by_groups = cdiv(width, threads) >= min(16 * groups, 256)
    return _sum_name(Order(vector, threads, groups if shared_by_groups else 1))
