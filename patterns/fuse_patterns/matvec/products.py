"""Which matrix products have a few rows and a weight, and which of them share their rows."""

from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Node

from fuse_kernels.op import FLOATS
from fuse_kernels.sizes import Size, hint, same
from fuse_patterns.fx.nodes import arguments, aten, depends_on_data, fake, is_view, numel, users
from fuse_patterns.fx.pointwise import arithmetic, function_of
from fuse_patterns.region.grow import data_inputs
from fuse_patterns.region.index_maps import is_window
from fuse_patterns.region.supported_ops import GATHERS, can_follow

PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
MOST_ROWS = 16
SHORTEST = 32  # terms of the sum
MOST_STEPS = 12  # from an input of the graph to the weight, or from a shared tensor to the rows
MOST_PRODUCTS = 8  # in one launch


@dataclass(frozen=True, eq=False)
class Product:
    node: Node
    x: Node
    rows: Size  # of x, for each matrix of the weight
    terms: Size
    stored: Node  # The weight is made of this input of the graph,
    steps: frozenset[Node]  # by these nodes.

    @property
    def is_gathered(self) -> bool:
        return any(step.target in GATHERS for step in self.steps)

    @property
    def is_converted(self) -> bool:
        """Return whether the weight is computed from what is stored, as by a cast or a scale."""
        return not all(is_view(step) or step.target in GATHERS for step in self.steps)


def product_at(node: Node) -> Product | None:
    """A batched product counts only with gathered weights, as in a mixture of experts."""
    if node.target not in PRODUCTS or depends_on_data(node) or fake(node).dtype not in FLOATS or not numel(node):
        return None
    if node.target is aten.addmm.default and any(arguments(node)[name] != 1 for name in ("alpha", "beta")):
        return None
    left, right = factors(node)
    *_, height, width = fake(node).shape
    terms = fake(left).shape[-1]
    for x, weight, rows in sorted([(left, right, height), (right, left, width)], key=lambda way: hint(way[2])):
        if hint(rows) <= MOST_ROWS and hint(terms) >= SHORTEST and (way := _from_an_input(weight)):
            product = Product(node, x, rows, terms, way[-1], frozenset(way[:-1]))
            return product if product.is_gathered or node.target is not aten.bmm.default else None
    return None


def factors(product: Node) -> tuple[Node, Node]:
    return product.args[-2:]  # type: ignore[return-value]


def _from_an_input(weight: Node) -> list[Node] | None:
    """Return the way back through views, a gather, and arithmetic with small operands such as a scale."""
    way = [weight]
    while (node := way[-1]).op == "call_function":
        follows = is_window(node) or (can_follow(node) and (node.target in GATHERS or _scales(node)))
        if not follows or len(way) > MOST_STEPS:
            return None
        *others, largest = sorted(data_inputs(node), key=numel)
        if any(8 * numel(other) > numel(largest) for other in others):
            return None
        way.append(largest)
    return way


def _scales(node: Node) -> bool:
    """A cast counts too."""
    return (step := arithmetic(node)) is not None and function_of(step) in (None, "add", "sub", "mul", "div")


def with_siblings(product: Product, claimed: Collection[Node]) -> list[Product]:
    """Return it with the later products whose rows are views or pointwise functions of the same tensor."""
    shared = product.x
    for _ in range(MOST_STEPS):
        shared = data_inputs(shared)[0] if _is_unary(shared) else shared
    level, reached = [shared], set()
    for _ in range(MOST_STEPS + 1):
        reached.update(level)
        level = [user for node in level for user in users(node) if _is_unary(user)]
    found = [product]
    for node in sorted({user for given in reached for user in users(given) if user > product.node}):
        other = product_at(node) if node not in claimed and len(found) < MOST_PRODUCTS else None
        if other and other.x in reached and _are_alike(product, other):
            found.append(other)
    return found


def _is_unary(node: Node) -> bool:
    passes = is_window(node) or (node.op == "call_function" and arithmetic(node) is not None)
    return passes and len(data_inputs(node)) == 1


def _are_alike(first: Product, second: Product) -> bool:
    return same(first.rows, second.rows) and same(first.terms, second.terms) and first.is_gathered == second.is_gathered
