"""Products and their neighbours as loop nests, whose heads are the weight's outputs and whose lanes are its inputs."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.fx import Node

from fuse_kernels.ir.nodes import HEAD, REDUCTIONS, Index, LoopNest, Store, Value, Var, lanes_of, walk
from fuse_kernels.sizes import hint
from fuse_patterns.fx.nodes import aten, fake, is_foreign, is_view, numel, users
from fuse_patterns.region.grow import can_be_result, with_operands
from fuse_patterns.region.index_maps import At, broadcast
from fuse_patterns.region.index_ranges import Unsupported, pieces, renamed, whole
from fuse_patterns.region.loop_nests import elements, stride
from fuse_patterns.region.region import Region, loop_nests_for
from fuse_patterns.region.to_ir import RegionToIR, converted

from .grow import MOST_EXPERTS, behind, fronts
from .products import Product, factors
from .repeats import check_repeats

MOST_WORK = 32  # values for each term of a product. Every program repeats those on the rows.


@dataclass(frozen=True)
class ProductRegion(Region):
    products: tuple[Product, ...] = ()
    front: frozenset[Node] = frozenset()
    behind: frozenset[Node] = frozenset()

    @property
    def place(self) -> Node:
        """The op runs as early as it can, so that a product of a later layer can join it."""
        return min(end for end in self.ends if end > max(self.needs))

    @cached_property
    def orders(self) -> dict[Node, list[int]]:
        return {}

    @property
    def weights(self) -> list[Value]:
        """Return the loads of the weights."""
        stored = {product.stored for product in self.products}
        return [load for nest in self.nests for load in nest.loads if load.args[0] in stored and lanes_of(load)]


class ProductToIR(RegionToIR):
    short_sum = MOST_EXPERTS
    _fine = False  # A norm's order of summation is as free as the product's.

    def __init__(self, inside: Collection[Node], products: Collection[Node], device: torch.device) -> None:
        super().__init__(inside, device)
        self.products = products

    def _at(self, node: Node, index: At, part: int | None) -> Value:
        if node not in self.products:
            return super()._at(node, index, part)
        (*batch, row, column), (left, right) = index, factors(node)

        def term(along: At) -> Value:
            return Value("mul", self.at(left, (*batch, row, *along)), self.at(right, (*batch, *along, column)))

        total = self._sum_over(fake(left).shape[-1:], node.name, term)
        if node.target is aten.addmm.default:
            bias: Node = node.args[0]  # type: ignore[assignment]
            total = Value("add", total, self.at(bias, broadcast(index, bias)))
        return converted(total, torch.float32, fake(node).dtype)

    def _operand(self, node: Node, index: At, dtype: torch.dtype, part: int | None = None) -> Value:
        """Every float of 16 bits holds a byte's value."""
        fits = fake(node).itemsize == 1 and dtype.itemsize == 2
        return self.at(node, index, part) if fits else super()._operand(node, index, dtype, part)


def widest(products: Sequence[Product], stop: Collection[Node]) -> ProductRegion:
    """Return the site that takes in the most. Raise Unsupported if not even the products alone can be one."""
    choices, reason = fronts(products, stop), ""
    for after in dict.fromkeys([behind({product.node for product in products}, stop), frozenset()]):
        for front in choices:
            try:
                return _traced(products, front, after)
            except Unsupported as unsupported:
                reason = str(unsupported)
    raise Unsupported(reason)


def _traced(products: Sequence[Product], front: frozenset[Node], after: frozenset[Node]) -> ProductRegion:
    cores = {product.node for product in products}
    inside = front.union(after, cores)
    if _has_foreign_op(min(inside), max(cores)):
        raise Unsupported("an op of another library, which may be what fetches the weight, stands in its way")
    nodes = set(inside)
    for node in sorted(inside, reverse=True):  # A view that others need stays, on a result of the op.
        if is_view(node) and not nodes.issuperset(users(node)):
            nodes.remove(node)
    ends = sorted(node for node in nodes if not nodes.issuperset(users(node)))
    if not all(map(can_be_result, ends)):
        raise Unsupported("its result has strides that the op cannot give it")
    steps = {step for product in products for step in product.steps}
    to_ir = ProductToIR(with_operands(inside | steps), cores, fake(products[0].node).device)
    nests = _product_nests(to_ir, [end for end in ends if end not in front], products)
    if not nests:
        raise Unsupported("nothing uses its result")
    for nest in nests:
        check_repeats(nest, products)
    if front or after:
        _check_work(nests, products)
    nests += loop_nests_for(to_ir, [end for end in ends if end in front], ())
    for step in sorted(steps, reverse=True):
        nodes.update([step] * nodes.issuperset(users(step)))
    preparing = frozenset(to_ir.inside) - nodes
    region = ProductRegion(
        (), frozenset(nodes), tuple(ends), (), nests, preparing, products=tuple(products), front=front, behind=after
    )
    if max(region.needs) >= max(ends) or not region.is_one_step():
        raise Unsupported("one of its results is needed before one of its operands is known")
    return region


def _has_foreign_op(node: Node, end: Node) -> bool:
    while (node := node.next) < end:
        if is_foreign(node):
            return True
    return False


def _product_nests(to_ir: RegionToIR, ends: Iterable[Node], products: Sequence[Product]) -> tuple[LoopNest, ...]:
    """Stores share a loop nest if they have the same rows and a product in common."""
    groups: list[tuple[tuple[Var, ...], set[Value], list[Store]]] = []
    for end in ends:
        for index, value in pieces(whole(fake(end).shape, "v"), lambda index, end=end: to_ir.at(end, index)):  # type: ignore[misc]
            rows, store = _in_rows(Store(end, index, value), products)
            own = set(_dots([store.value], products))
            group = next((group for group in groups if group[0] == rows and group[1] & own), None)
            if group is None:
                groups.append(group := (rows, set(), []))
            group[1].update(own)
            group[2].append(store)
    return tuple(LoopNest(rows, tuple(stores)) for rows, _, stores in groups)


def _in_rows(store: Store, products: Sequence[Product]) -> tuple[tuple[Var, ...], Store]:
    """The head is the variable that takes the shortest steps through the weight."""
    values, stored = list(walk([store.value])), {product.stored for product in products}
    if any(value.op in REDUCTIONS and len(value.args) > 2 for value in values):
        raise Unsupported("the terms of its sum lie in several runs, as with a scale for each group of them")
    weights = [value for value in values if value.op == "load" and value.args[0] in stored and lanes_of(value)]
    if not weights:
        raise Unsupported("its weight is the same for all terms")
    weight = max(weights, key=elements)
    order = sorted(store.place.free, key=lambda var: (-(stride(weight, var) or math.inf), var.name))
    if not order or order[-1] not in weight.free:
        order.append(Var(HEAD, 1))
    names = {var: Var(f"i{place}", var.extent) for place, var in enumerate(order[:-1])}
    names[order[-1]] = Var(HEAD, order[-1].extent)
    index = tuple(renamed(at, names) for at in store.index)
    return tuple(names.values()), Store(store.tensor, index, renamed(store.value, names))


def _dots(values: Iterable[Value | Index], products: Sequence[Product]) -> list[Value]:
    """Return the sums that read a weight."""
    stored = {product.stored for product in products}
    sums = [value for value in walk(values) if value.op == "sum"]
    return [total for total in sums if any(part.op == "load" and part.args[0] in stored for part in walk([total]))]


def _check_work(nests: Sequence[LoopNest], products: Sequence[Product]) -> None:
    terms = 0
    for nest in nests:
        for total in _dots(nest.values, products):
            terms += math.prod(hint(var.extent) for var in (*nest.rows, total.args[1]))
            if sum(bool(lanes_of(part)) for part in walk([total])) > MOST_WORK:
                raise Unsupported("each program would repeat too much work on its rows")
    if terms > sum(numel(product.node) * hint(product.terms) for product in products):
        raise Unsupported("it would read a part of its weight twice")
