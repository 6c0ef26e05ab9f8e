"""Under `verify`, an op's results pass through a check, which runs the nodes that the op replaced in eager."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from fuse_kernels.sizes import dimension_order
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.attention.found import MASK_NAMES
from fuse_patterns.fx.nodes import ancestors, aten, fake, is_tensor, is_view, named

from . import agreement


class VerificationError(RuntimeError):
    pass


@dataclass(frozen=True)
class _Site:
    name: str
    original: GraphModule  # of the tensors, then the sizes
    orders: list[list[int]]  # of those tensors in eager's memory, which the layout step may change
    quantises: bool
    exact: bool
    rounds_again: bool


_SITES: list[_Site] = []  # a graph names its sites by their places, so it cannot be cached


def checked(
    builder: GraphBuilder, name: str, exact: bool, olds: Sequence[Node], news: Sequence[Node], rounds_again: bool
) -> list[Node]:
    """Return stand-ins for `news` that raise at run time unless those have the values of `olds`."""
    kept = ancestors(news) - set(olds)
    inputs = {node for node in kept if is_tensor(node) or isinstance(fake(node), torch.SymInt)}
    inputs.update(part for node in kept - inputs if not is_view(node) for part in node.users if _is_part(part))
    replaced = ancestors(olds, lambda node: node not in inputs)
    reached = replaced.union(*(node.all_input_nodes for node in replaced))
    inner = sorted(node for node in reached - inputs if node.op == "call_function")
    given = sorted(reached.difference(inner))
    tensors, sizes = [node for node in given if is_tensor(node)], [node for node in given if not is_tensor(node)]
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in tensors + sizes}
    for node in inner:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output([copies[node] for node in olds])
    quantises = any(is_tensor(node) and fake(node).is_floating_point() and fake(node).itemsize == 1 for node in inner)
    quantises |= any(fake(node).dtype == torch.int8 for node in olds)
    orders = [dimension_order(fake(node)) for node in tensors]
    _SITES.append(_Site(name, GraphModule({}, graph), orders, quantises, exact, rounds_again))
    place = max(*news, *given).next
    call = builder.call(place, torch.ops.fuse_pass.verify.default, list(news), tensors, sizes, len(_SITES) - 1)
    return [builder.call(place, operator.getitem, call, index) for index in range(len(news))]


def _is_part(node: Node) -> bool:
    return node.target is operator.getitem and is_tensor(node)


class _Eager(Interpreter):
    """With `wide`, in fp64 throughout, and so with none of the graph's roundings."""

    def __init__(self, module: GraphModule, wide: bool) -> None:
        super().__init__(module)
        self.wide = wide

    def _widened(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.to(self._widened(item.dtype))
        inexact = isinstance(item, torch.dtype) and (item.is_floating_point or item.is_complex)
        return torch.promote_types(item, torch.float64) if inexact and self.wide else item

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.fuse_pass.verify.default:  # of an earlier site, whose values this one overwrites
            return args[0]
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), self._widened)
        if self.wide and target in MASK_NAMES:  # No library has attention in fp64.
            return [_attention(target, *args, **kwargs)]
        if target in (aten.view_as_complex.default, aten.view.dtype) and not args[0].is_contiguous():
            args = (args[0].contiguous(), *args[1:])
        return (aten.reshape.default if target is aten.view.default else target)(*args, **kwargs)


def _attention(target: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Take one head at a time, so that few scores are held."""
    given = named(target, args, kwargs)
    q, k, v, bias = given["query"], given["key"], given["value"], given.get(MASK_NAMES[target])
    group, options = q.shape[1] // k.shape[1], {name: given[name] for name in ("is_causal", "scale")}
    biases = [None] * q.shape[1] if bias is None else bias.expand(*q.shape[:3], k.shape[2]).unbind(1)
    heads = [(q[:, n], k[:, n // group], v[:, n // group], own) for n, own in enumerate(biases)]
    return torch.stack([F.scaled_dot_product_attention(*head, **options) for head in heads], 1)


@torch.library.custom_op("fuse_pass::verify", mutates_args=())
def _verify(results: list[Tensor], inputs: list[Tensor], sizes: list[int], site: int) -> list[Tensor]:
    known = _SITES[site]
    inputs = [_in_order(given, order) for given, order in zip(inputs, known.orders, strict=True)]
    eager = _Eager(known.original, wide=False).run(*inputs, *sizes)
    unrounded = not (known.quantises or known.exact)
    wide = list(map(_before_rounding, inputs)) if known.rounds_again else inputs
    ideals = _Eager(known.original, wide=True).run(*wide, *sizes) if unrounded else [None] * len(eager)
    for got, want, ideal in zip(results, eager, ideals, strict=True):
        before = next((given for given in inputs if (given.shape, given.dtype) == (want.shape, want.dtype)), None)
        difference = agreement.other_bits(got, want) if known.exact else agreement.difference(got, want, ideal, before)
        if difference:
            raise VerificationError(f"fuse_pass.verify: {known.name} differs from eager: {difference}")
    return [result.clone() for result in results]


@_verify.register_fake
def _(results: list[Tensor], inputs: list[Tensor], sizes: list[int], site: int) -> list[Tensor]:
    return [torch.empty_like(result) for result in results]


def _before_rounding(tensor: Tensor) -> Tensor:
    """Return values that it could have been rounded from. Where terms cancel, that moves a sum by many of its steps."""
    if not tensor.is_floating_point():
        return tensor
    seeded = torch.Generator(tensor.device).manual_seed(0)
    noise = torch.rand(tensor.shape, generator=seeded, device=tensor.device, dtype=torch.float64) - 0.5
    return tensor * (1 + noise * torch.finfo(tensor.dtype).eps / 2)


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """One that has the order keeps its strides too, such as a mask whose rows are padded for a library."""
    if dimension_order(tensor) == order:
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.ndim)])
