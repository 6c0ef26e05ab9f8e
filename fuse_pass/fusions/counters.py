"""Each layer's cache counts its tokens in a tensor of one element. Inductor would take a launch to advance each."""

import operator
from collections.abc import Sequence

from torch.fx import Node

from fuse_kernels import hardware
from fuse_kernels.sizes import same
from fuse_pass.cost.model import Cost, Estimate
from fuse_pass.fusion import Context, Fusion, Site
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.fx.nodes import aten, fake, is_generated, is_tensor, is_view, source, users

from .matvec import MATVEC


def match(node: Node, context: Context) -> Site | None:
    """Match all counters of the graph that advance alike, and whose new value it does not read:

    length0.add_(1)
    length1.add_(1)
    """
    if context.training or not _advances_a_counter(node):
        return None
    sums = node.graph.find_nodes(op="call_function", target=aten.add.Tensor)
    alike = [
        each
        for each in sums
        if each not in context.claimed and _advances_a_counter(each) and _kind(each) == _kind(node)
    ]
    return _Counters(alike) if len(alike) > 1 else None


def _advances_a_counter(node: Node) -> bool:
    counter, step = node.args
    if not (is_tensor(counter) and type(step) is int and not node.kwargs and source(node).op == "placeholder"):
        return False
    stored = [(user.target, *user.args) for user in users(node)] == [(aten.copy_.default, counter, node)]
    fits = stored and same(fake(node).numel(), 1) and fake(node).dtype == fake(counter).dtype
    return fits and not _is_read_last(source(node), {node, *users(node)})


def _is_read_last(counter: Node, seen: set[Node]) -> bool:
    """Inductor puts off pointwise work that ends in a result or in another input, and would give it the new value."""
    pending = [counter]
    while pending:
        for user in pending.pop().users.keys() - seen:
            if user.op == "output" or user.target is aten.copy_.default:
                return True
            seen.add(user)
            if (is_generated(user) or is_view(user)) and user.target is not aten.index_put.default:
                pending.append(user)
    return False


def _kind(node: Node) -> tuple[object, ...]:
    return node.args[1], fake(node).dtype, fake(node).device


class _Counters(Site):
    def __init__(self, sums: Sequence[Node]) -> None:
        self.nodes = sums

    def estimate(self) -> Estimate:
        first, count = fake(min(self.nodes)), len(self.nodes)
        return Estimate(count * first.itemsize, Cost(launches=count - 1), no_kernel=hardware.unsupported(first.device))

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        """Behind every reader of the old values, Inductor adds in place."""
        last, step = min(users(node)[0] for node in self.nodes), min(self.nodes).args[1]
        news = builder.call(last, aten._foreach_add.Scalar, list(map(source, self.nodes)), step)
        return [(old, builder.call(last, operator.getitem, news, place)) for place, old in enumerate(self.nodes)]


COUNTERS = Fusion(MATVEC, match, [aten.add.Tensor], note="groups of counters that advance in one launch: {}")
