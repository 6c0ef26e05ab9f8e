"""What is added up in front of an op: a convolution's bias, a time embedding, a residual."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Node

from fuse_kernels.op import FLOATS
from fuse_kernels.sizes import spans

from .expressions import Expression, Operand, X, arithmetic, bind, call, function_of, operand, rounded, unrounded
from .nodes import aten, is_cast, is_fusible, is_identity, is_widening, readers, source, users, value
from .views import Move, Moves, carry, keeps_channels, move_of, simplified

MOST_STEPS = 4  # additions, not counting biases


@dataclass(frozen=True)
class Sum:
    x: Operand
    expression: Expression = X
    nodes: frozenset[Node] = frozenset()
    kept: Node | None = None  # the sum, if others need it in memory
    moves: Moves = ()  # from the axes of `kept` to the op's


def has_bias(node: Node) -> bool:
    return node.target is aten.convolution.default and node.args[2] is not None


def _adds_a_bias(node: Node) -> bool:
    """Such a sum costs no reading, so each user that can may as well repeat it."""
    if has_bias(node):
        return True
    whole = [n for n in node.all_input_nodes if spans(value(n).shape, value(node).shape)] if _is_step(node) else []
    return len(whole) == 1 and whole[0].target is aten.convolution.default and function_of(arithmetic(node)) == "add"


def _is_step(node: Node) -> bool:
    step = arithmetic(node)
    if step is None or any(value(n).dtype not in FLOATS for n in node.all_input_nodes):
        return False
    numbers = [isinstance(arg, float) for arg in getattr(unrounded(step), "args", ())]
    by_number = (function_of(step), numbers) in [("mul", [False, True]), ("mul", [True, False]), ("div", [False, True])]
    return is_cast(node) or function_of(step) in ("add", "sub") or by_number


def _looked_through(node: Node, moves: Moves) -> tuple[Node, Moves, list[Node]]:
    """Go back over views, identities and widening casts: the node behind them, its moves, and the nodes passed."""
    passed: list[Node] = []
    while True:
        move = move_of(node)
        if move and keeps_channels(longer := simplified((move, *moves))):
            moves = longer
        elif not (is_identity(node) or is_widening(node)):
            return node, moves, passed
        passed.append(node)
        node = source(node)


@dataclass
class _Walk:
    nodes: set[Node] = field(default_factory=set)
    whole: list[Operand] = field(default_factory=list)  # the terms as large as the sum
    steps: int = 0

    def term(self, node: Node, moves: Moves) -> Expression:
        node, moves, passed = _looked_through(node, moves)
        self.nodes.update(passed)
        alone = all(len(users(n)) == 1 for n in (node, *passed))
        repeatable = _adds_a_bias(node) and all(map(is_fusible, readers(node)))
        if repeatable or (alone and (has_bias(node) or (_is_step(node) and self.steps < MOST_STEPS))):
            return self.opened(node, moves)
        self.whole.append(Operand(node, moves))
        return self.whole[-1]

    def opened(self, node: Node, moves: Moves) -> Expression:
        self.nodes.add(node)
        shape = value(node).shape
        if has_bias(node):
            bias, per_channel = node.args[2], (shape[1],) + (1,) * (len(shape) - 2)
            assert isinstance(bias, Node)
            viewed = simplified((Move("reshape", (shape[1],), per_channel), *carry(per_channel, shape, moves)))
            self.whole.append(Operand(node, moves, unbiased=True))
            return rounded(call("add", self.whole[-1], Operand(bias, viewed)), node)
        self.steps += 1
        step = arithmetic(node)
        assert step is not None
        return bind(
            step,
            {
                n: self.term(n, moves) if spans(value(n).shape, shape) else operand(n, shape, moves)
                for n in node.all_input_nodes
            },
        )


def plain_input(node: Node, moves: Moves) -> Sum:
    """No sum: only the views, identities and widening casts in front are taken in."""
    node, moves, passed = _looked_through(node, moves)
    return Sum(Operand(node, moves), nodes=frozenset(passed))


def sum_before(node: Node, moves: Moves, site: Collection[Node]) -> Sum | None:
    """The sum that `node` holds, which the nodes of `site` read. `moves` lead from its axes to the op's."""
    top, moves, _ = _looked_through(node, moves)
    if not (has_bias(top) or _is_step(top)) or value(top).dtype not in FLOATS:
        return None
    walk = _Walk()
    expression = walk.opened(top, moves)
    if not walk.whole:
        return None  # all terms are broadcast
    others = [reader for reader in _readers_of_values(top) if reader not in site]
    kept = bool(others) and not (_adds_a_bias(top) and all(map(is_fusible, others)))
    x = walk.whole[0]
    return Sum(x, bind(expression, {x: X}), frozenset(walk.nodes), top if kept else None, moves)


def _readers_of_values(node: Node) -> list[Node]:
    return [
        last for reader in readers(node) for last in (_readers_of_values(reader) if is_widening(reader) else [reader])
    ]
