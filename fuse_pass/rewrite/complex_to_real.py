"""Complex tables as real pairs. Inductor leaves every complex op to eager, so those that build a table are redone."""

import operator
from typing import Any

from torch.fx import Node

from fuse_kernels.sizes import same_shape
from fuse_patterns.fx.nodes import arguments, aten, fake, is_cast, is_tensor, prims, source
from fuse_patterns.fx.views import View, view_of
from fuse_patterns.region.index_maps import SPLITS
from fuse_patterns.region.supported_ops import CONJUGATES

from .builder import GraphBuilder

ALONG_A_DIM = {aten.slice.Tensor, aten.select.int, aten.cat.default, *SPLITS}
ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor}
COMPUTED = {aten.polar.default, aten.exp.default, *ARITHMETIC}  # whose last bits would change


class ComplexToReal:
    def __init__(self, builder: GraphBuilder, only_moves: bool = False) -> None:
        self.builder, self.only_moves = builder, only_moves
        self.known: dict[Node, Node] = {}

    def real(self, node: Node) -> Node:
        """Return `view_as_real(node)`, which stands right behind `node`."""
        if node not in self.known or self.known[node] in self.builder.erased:
            place = node.next
            while place.op == "placeholder":
                place = place.next
            self.known[node] = self._redone(node, place) or self._viewed(node, place)
        return self.known[node]

    def _viewed(self, node: Node, place: Node) -> Node:
        resolved = self.builder.call(place, aten.clone.default, node) if fake(node).is_conj() else node
        return self.builder.call(place, aten.view_as_real.default, resolved)

    def _redone(self, node: Node, place: Node) -> Node | None:
        def call(target: Any, *args: Any, **kwargs: Any) -> Node:
            return self.builder.call(place, target, *args, **kwargs)

        def pairs(*parts: Node) -> Node:
            shape = fake(node).shape
            views = ([View("expand", (), shape)] * (not same_shape(fake(part).shape, shape)) for part in parts)
            whole = (self.builder.moved(place, *each) for each in zip(parts, views, strict=True))
            return call(aten.cat.default, [call(aten.unsqueeze.default, part, -1) for part in whole], -1)

        def polar(length: Node, angle: Node) -> Node:
            return pairs(*(call(aten.mul.Tensor, length, call(f, angle)) for f in (aten.cos.default, aten.sin.default)))

        def parts(given: Any) -> list[Node]:
            if is_tensor(given) and fake(given).is_complex():
                return [call(aten.select.int, self.real(given), -1, side) for side in (0, 1)]
            options = {"dtype": fake(node).dtype.to_real(), "device": fake(node).device}
            real, imaginary = (0, 0) if is_tensor(given) else (given.real, given.imag)
            real = given if is_tensor(given) else call(aten.full.default, [], real, **options)
            return [real, call(aten.full.default, [], imaginary, **options)]

        if node.op != "call_function" or (self.only_moves and node.target in COMPUTED):
            return None
        if node.target is aten.view_as_complex.default:
            return source(node)
        if node.target is aten.polar.default:
            return polar(*node.args)  # type: ignore[arg-type]
        if node.target is aten.complex.default:
            return pairs(*node.args)  # type: ignore[arg-type]
        if node.target is aten.exp.default:
            real, imaginary = parts(source(node))
            return polar(call(aten.exp.default, real), imaginary)
        if node.target in ARITHMETIC and not node.kwargs and _has_one_precision(node):
            (a, b), (c, d) = map(parts, node.args)
            if node.target is not aten.mul.Tensor:
                return pairs(call(node.target, a, c), call(node.target, b, d))
            ac, bd, ad, bc = (call(node.target, *factors) for factors in ((a, c), (b, d), (a, d), (b, c)))
            return pairs(call(aten.sub.Tensor, ac, bd), call(aten.add.Tensor, ad, bc))
        if node.target is operator.getitem:
            return (
                call(operator.getitem, self.real(source(node)), node.args[1]) if source(node).target in SPLITS else None
            )
        data = node.all_input_nodes[:1] if node.target is not aten.cat.default else node.all_input_nodes
        if not data or not all(is_tensor(given) and fake(given).is_complex() for given in data):
            return None
        rank, shape = fake(data[0]).ndim, fake(data[0]).shape
        if view := view_of(node) or (node.target is aten.expand.default and View("expand", shape, fake(node).shape)):
            last = rank if view.kind == "permute" else 2
            return self.builder.moved(place, self.real(data[0]), [View(view.kind, (*shape, 2), (*view.argument, last))])
        if node.target in ALONG_A_DIM and all(fake(given).ndim == rank for given in data):
            first, *others = (arguments(node) | {"dim": arguments(node)["dim"] % rank}).values()
            return call(
                node.target, list(map(self.real, first)) if isinstance(first, list) else self.real(first), *others
            )
        if node.target in (aten.clone.default, aten.alias.default):
            return self.real(data[0])
        if node.target is aten.index.Tensor:
            return call(node.target, self.real(data[0]), *node.args[1:])
        if node.target is aten.repeat.default:
            return call(node.target, self.real(data[0]), [*node.args[1], 1])  # type: ignore[misc]
        if is_cast(node):
            return call(prims.convert_element_type.default, self.real(data[0]), fake(node).dtype.to_real())
        if node.target in CONJUGATES:
            real, imaginary = parts(data[0])
            return pairs(real, call(aten.neg.default, imaginary))
        return None


def _has_one_precision(node: Node) -> bool:
    """Return whether all operands are tensors of the result's precision, or plain numbers."""
    dtypes = (fake(node).dtype, fake(node).dtype.to_real())
    nodes = [given for given in node.args if isinstance(given, Node)]
    return all(is_tensor(given) and fake(given).dtype in dtypes for given in nodes)
