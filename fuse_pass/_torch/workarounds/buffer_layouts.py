"""What Inductor stores on the way to a channels-last convolution is channels-last too. Needed up to torch 2.16.

Inductor lays a buffer out by the strides of its loads. It sees none in a `cat` or a gather, and then takes the
contiguous order, so that the values are transposed there and back. Unlike a `restride`, a mark forces no store.
"""

from typing import Any

from torch.fx import Node

from fuse_pass._torch import imports

with imports.optional():
    from torch._inductor.ir import ComputedBuffer

MARK = "fuse_pass_fill_order"  # It lists the dimensions from the innermost in memory to the outermost.


def mark(node: Node, innermost: int) -> None:
    node.meta[MARK] = [innermost, *(dim for dim in reversed(range(node.meta["val"].ndim)) if dim != innermost)]


def follow_marks() -> None:
    stock = ComputedBuffer.get_fill_order

    def get_fill_order(buffer: Any) -> Any:
        order = getattr(buffer.get_origin_node(), "meta", {}).get(MARK)
        return order if order and len(order) == len(buffer.get_size()) else stock(buffer)

    ComputedBuffer.get_fill_order = get_fill_order  # type: ignore[method-assign, assignment]
