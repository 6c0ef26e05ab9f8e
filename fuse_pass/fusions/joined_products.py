"""Inductor has a product write straight into a `cat`, but only if no reshape stands between them."""

from collections.abc import Sequence

from torch.fx import Node

from fuse_kernels import hardware
from fuse_kernels.sizes import is_dense, same
from fuse_pass.cost.epilogue import VECTOR
from fuse_pass.cost.model import BARRIER, Cost, Estimate
from fuse_pass.fusion import Context, Fusion, Site
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.fx.nodes import (
    ancestors,
    arguments,
    aten,
    depends_on_data,
    fake,
    is_generated,
    is_tensor,
    is_view,
    numel,
    readers,
    source,
    users,
)
from fuse_patterns.fx.views import RESHAPES, View
from fuse_patterns.matchers.gelu import LINEAR

from .epilogue import EPILOGUES


def match(node: Node, context: Context) -> Site | None:
    """Match a `cat` that lays products end to end in memory, as the values of a joint attention at a batch of one:

    cat([linear(text, w0).unflatten(-1, heads), linear(image, w1).unflatten(-1, heads)], 1)
    """
    whole, given = fake(node), arguments(node)
    parts, leading = given["tensors"], whole.shape[: given["dim"]]
    if context.training or depends_on_data(node) or not is_dense(whole, range(whole.ndim)):
        return None
    if len(set(parts)) < max(len(parts), 2) or not all(same(size, 1) for size in leading):
        return None
    products = list(map(_product_behind, parts))
    if products == list(parts) or not all(_fits(product, products[0], node) for product in products):
        return None
    if not _are_ready_together(products):
        return None
    is_stored = not all(map(is_generated, readers(node)))  # Otherwise Inductor never makes it.
    return _Joined(node, products) if is_stored else None


def _product_behind(part: Node) -> Node:
    while part.target in RESHAPES and len(users(part)) == 1:
        part = source(part)
    return part


def _fits(product: Node, first: Node, cat: Node) -> bool:
    """The library's fast kernels need each part to start at a multiple of 16 bytes."""
    if product.target not in LINEAR or len(users(product)) != 1 or fake(product).dtype != fake(cat).dtype:
        return False
    width = fake(product).shape[1]
    return numel(product) > 0 and same(width, fake(first).shape[1]) and same(width % VECTOR, 0)


def _are_ready_together(products: list[Node]) -> bool:
    """The whole `cat` is allocated at the first product, and would add to the peak of a layer between two."""
    first = min(products)
    between = ancestors(products, lambda node: node > first and node.op == "call_function").difference(products)
    return all(is_view(node) or is_generated(node) for node in between if is_tensor(node))


class _Joined(Site):
    is_final = True

    def __init__(self, cat: Node, products: list[Node]) -> None:
        self.cat, self.products, self.nodes = cat, products, [cat]

    def estimate(self) -> Estimate:
        floor = numel(self.cat) * fake(self.cat).itemsize
        return Estimate(floor, Cost(BARRIER * floor, launches=1), no_kernel=hardware.unsupported(fake(self.cat).device))

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        rows = builder.call(self.cat, aten.cat.default, self.products)
        view = View("reshape", tuple(fake(rows).shape), tuple(fake(self.cat).shape))
        return [(self.cat, builder.moved(self.cat, rows, [view]))]


JOINED_PRODUCTS = Fusion(EPILOGUES.name, match, [aten.cat.default], note="cats that products write straight into: {}")
