"""What is added up in front of an op: a convolution's bias, a time embedding, a residual."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from torch.fx import Node

from fuse_kernels.op import FLOATS
from fuse_kernels.sizes import Size, same, spans
from fuse_patterns.fx.nodes import (
    aten,
    fake,
    has_bias,
    is_cast,
    is_fusible,
    is_noop,
    is_widening,
    memory_of,
    readers,
    source,
    used_outside,
    users,
)
from fuse_patterns.fx.pointwise import (
    Expression,
    Operand,
    X,
    arithmetic,
    bind,
    call,
    function_of,
    operand,
    rounded,
    unrounded,
)
from fuse_patterns.fx.views import View, Views, carry, keeps_channels, simplified, view_of

from .padding import behind_replication

MOST_STEPS = 4  # additions, not counting biases


@dataclass(frozen=True)
class Sum:
    x: Operand
    expression: Expression = X
    nodes: frozenset[Node] = frozenset()
    kept: Node | None = None  # the sum, if others need it in memory
    views: Views = ()  # from the axes of `kept` to the op's


def with_bias(convolution: Operand, shape: Sequence[Size], views: Views) -> Expression:
    """Return the sum of a convolution and its bias, which broadcast to `shape`. `views` lead from that to the op's."""
    node = convolution.node
    bias, channels = node.args[2], fake(node).shape[1]
    assert isinstance(bias, Node)
    per_channel = (channels,) + (1,) * (len(shape) - 2)
    viewed = simplified((View("reshape", (channels,), per_channel), *carry(per_channel, shape, views)))
    return rounded(call("add", replace(convolution, unbiased=True), Operand(bias, viewed)), node)


def _adds_a_bias(node: Node) -> bool:
    """Such a sum costs no reading, so each user that can may as well repeat it."""
    if has_bias(node):
        return True
    whole = [n for n in node.all_input_nodes if spans(fake(n).shape, fake(node).shape)] if _is_step(node) else []
    convolved = len(whole) == 1 and memory_of(whole[0]).target is aten.convolution.default
    return convolved and function_of(arithmetic(node)) == "add"


def _is_one_number(argument: Expression) -> bool:
    """It may be learnt, as the weight of a blend is."""
    return isinstance(argument, float) or (isinstance(argument, Node) and same(fake(argument).numel(), 1))


def _is_step(node: Node) -> bool:
    step = arithmetic(node)
    if step is None or any(fake(n).dtype not in FLOATS for n in node.all_input_nodes):
        return False
    numbers = list(map(_is_one_number, getattr(unrounded(step), "args", ())))
    by_number = (function_of(step), numbers) in [("mul", [False, True]), ("mul", [True, False]), ("div", [False, True])]
    return is_cast(node) or function_of(step) in ("add", "sub") or by_number


def _looked_through(node: Node, views: Views) -> tuple[Node, Views, list[Node]]:
    """Go back over views, identities and widening casts: the node behind them, its views, and the nodes passed."""
    passed: list[Node] = []
    while True:
        view = view_of(node)
        if view and keeps_channels(longer := simplified((view, *views))):
            views = longer
        elif not (is_noop(node) or is_widening(node)):
            return node, views, passed
        passed.append(node)
        node = source(node)


@dataclass
class _Walk:
    nodes: set[Node] = field(default_factory=set)
    whole: list[Operand] = field(default_factory=list)  # the terms as large as the sum
    steps: int = 0

    def term(self, node: Node, views: Views) -> Expression:
        node, views, passed = _looked_through(node, views)
        self.nodes.update(passed)
        alone = all(len(users(n)) == 1 for n in (node, *passed))
        repeatable = _adds_a_bias(node) and all(map(is_fusible, readers(node)))
        if repeatable or (alone and (has_bias(node) or (_is_step(node) and self.steps < MOST_STEPS))):
            return self.opened(node, views)
        self.whole.append(Operand(node, views))
        return self.whole[-1]

    def opened(self, node: Node, views: Views) -> Expression:
        self.nodes.add(node)
        shape = fake(node).shape
        if has_bias(node):
            self.whole.append(Operand(node, views, unbiased=True))
            return with_bias(self.whole[-1], shape, views)
        self.steps += 1
        step = arithmetic(node)
        assert step is not None
        return bind(
            step,
            {
                n: self.term(n, views) if spans(fake(n).shape, shape) else operand(n, shape, views)
                for n in node.all_input_nodes
            },
        )


def plain_input(node: Node, views: Views) -> Sum:
    """Return an input with no sum. It takes in views, no-ops, widening casts and repeats of the end frames."""
    node, views, passed = _looked_through(node, views)
    x, repeating = behind_replication(node)
    if views or len(x.edges) < 4 or any(x.edges[2:]):
        return Sum(Operand(node, views), nodes=frozenset(passed))
    nodes = frozenset({*passed, *repeating})
    if not has_bias(x.node) or used_outside([x.node], nodes):
        return Sum(x, nodes=nodes)
    x = replace(x, unbiased=True)
    return Sum(x, bind(with_bias(x, x.shape, ()), {x: X}), nodes | {x.node})


def sum_before(node: Node, views: Views, site: Collection[Node]) -> Sum | None:
    """Return the sum that `node` holds, which the nodes of `site` read. `views` lead from its axes to the op's."""
    top, views, _ = _looked_through(node, views)
    if not (has_bias(top) or _is_step(top)) or fake(top).dtype not in FLOATS:
        return None
    walk = _Walk()
    expression = walk.opened(top, views)
    if not walk.whole:
        return None  # all terms are broadcast
    others = [reader for reader in _readers_of_values(top) if reader not in site]
    kept = bool(others) and not (_adds_a_bias(top) and all(map(is_fusible, others)))
    x = walk.whole[0]
    return Sum(x, bind(expression, {x: X}), frozenset(walk.nodes), top if kept else None, views)


def _readers_of_values(node: Node) -> list[Node]:
    return [
        last for reader in readers(node) for last in (_readers_of_values(reader) if is_widening(reader) else [reader])
    ]
