"""Stock Inductor decomposes the ops that fusions match whole. This pass puts them together again.

Each node names the op that it came from, but not that op's arguments. Those are guessed from the nodes, and a guess
stands only if its decomposition gives exactly these nodes.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fuse_kernels.sizes import plain, size_key
from fuse_pass._torch import decompositions, fx_graph, tensor_meta
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.fx.nodes import PAD_MODES, aten, fake, is_tensor, prims, users
from fuse_patterns.region.supported_ops import reduced_axes

Guesses = Iterator[tuple[Any, ...]]


def recompose(graph: Graph, ops: Collection[Any]) -> None:
    wanted = {str(op): op for op in GUESSES.keys() & ops if decompositions.has_decomposition(op)}
    calls: dict[tuple[Any, Hashable], list[Node]] = {}
    for node in graph.nodes:
        op = wanted.get(str(node.meta.get("original_aten")))  # The node holds an unequal copy of the op.
        if op and node.target is not op and tensor_meta.tensors_in(fake(node)):
            calls.setdefault((op, fx_graph.call_of(node)), []).append(node)
    builder = GraphBuilder(graph)
    for (op, _), nodes in calls.items():
        _recompose_call(builder, op, nodes)


def _recompose_call(builder: GraphBuilder, op: Any, nodes: Sequence[Node]) -> None:
    """A call is left as it is if more than its first result is used, as a norm's statistics are by a backward pass."""
    results = [node for node in nodes if any(user not in nodes for user in users(node))]
    given = [each for node in nodes for each in node.all_input_nodes if each not in nodes and is_tensor(each)]
    if len(results) != 1 or not given:
        return
    result = results[0]

    def sizes(argument: Any) -> Any:
        return torch.fx.node.map_aggregate(argument, lambda size: builder.size(result, size))

    for args in map(sizes, GUESSES[op](nodes, list(dict.fromkeys(given)))):
        traced, inputs = fx_graph.traced_call(op, args, {})
        known = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        if _is_same(tensor_meta.tree_leaves(traced.output_node().args)[0], result, known):
            whole = builder.call(result, op, *args)
            whole = whole if is_tensor(whole) else builder.call(result, operator.getitem, whole, 0)
            whole.meta["val"] = fake(result)
            result.replace_all_uses_with(whole)
            builder.erase_unused(result)
            return


def _is_same(traced: Any, own: Any, known: dict[Node, Node]) -> bool:
    """Return whether two arguments are computed alike. `known` pairs the nodes that are."""
    if isinstance(traced, list | tuple):
        alike = isinstance(own, list | tuple) and len(traced) == len(own)
        return alike and all(_is_same(a, b, known) for a, b in zip(traced, own, strict=True))
    if isinstance(fake(traced), torch.SymInt) or isinstance(fake(own), torch.SymInt):
        return isinstance(fake(own), torch.SymInt | int) and size_key(fake(traced)) == size_key(fake(own))
    if not (isinstance(traced, Node) and isinstance(own, Node)):
        return bool(traced == own)
    if traced not in known and traced.target == own.target:
        first, second = ([*node.args, *sorted(node.kwargs.items())] for node in (traced, own))
        if _is_same(first, second, known):
            known[traced] = own
    return known.get(traced) is own


def _norms(nodes: Sequence[Node], inputs: Sequence[Node], parameters: int) -> Iterator[tuple[Any, ...]]:
    """Yield a norm's input, its reduction and its eps, with each way in which the other inputs may be parameters."""
    reductions = [node for node in nodes if node.target in (aten.var_mean.correction, aten.mean.dim)]
    sums = [node.args[1] for node in nodes if node.target in (aten.add.Tensor, aten.add.Scalar)]
    numbers = [each for each in sums if isinstance(each, int | float)]
    x = max(inputs, key=lambda node: fake(node).ndim)
    others = [node for node in inputs if node is not x]
    if len(reductions) == 1 and numbers and len(others) <= parameters:
        for affine in dict.fromkeys(itertools.permutations([*others, *[None] * (parameters - len(others))])):
            yield x, reductions[0], numbers[0], *affine


def _group_norm(nodes: Sequence[Node], inputs: Sequence[Node]) -> Guesses:
    for x, reduction, eps, weight, bias in _norms(nodes, inputs, 2):
        samples, groups, _, positions = fake(reduction.args[0]).shape
        yield x, weight, bias, samples, fake(x).shape[1], positions, groups, eps


def _last_axes_norm(parameters: int) -> Callable[[Sequence[Node], Sequence[Node]], Guesses]:
    def guesses(nodes: Sequence[Node], inputs: Sequence[Node]) -> Guesses:
        for x, reduction, eps, *affine in _norms(nodes, inputs, parameters):
            yield x, list(fake(x).shape[-len(reduced_axes(reduction)) :]), *affine, eps

    return guesses


def _pad(nodes: Sequence[Node], inputs: Sequence[Node]) -> Guesses:
    """Each padded axis is indexed by `arange(-front, size + back)`."""
    ranges = [(-fake(node.kwargs["start"]), fake(node).shape[0]) for node in nodes if node.target is prims.iota.default]
    sizes = fake(inputs[0]).shape[-len(ranges) :]
    widths = [(front, padded - size - front) for (front, padded), size in zip(ranges, sizes, strict=False)]
    if len(widths) == int(nodes[0].meta["original_aten"].__name__.partition("pad")[2][0]):
        yield inputs[0], [plain(width) for pair in reversed(widths) for width in pair]


GUESSES: dict[Any, Callable[[Sequence[Node], Sequence[Node]], Guesses]] = {
    aten.native_group_norm.default: _group_norm,
    aten.native_layer_norm.default: _last_axes_norm(2),
    aten._fused_rms_norm.default: _last_axes_norm(1),
    aten.silu.default: lambda nodes, inputs: iter([(inputs[0],)]),
    **{op: _pad for op, mode in PAD_MODES.items() if mode != "z"},
}
