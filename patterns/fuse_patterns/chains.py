"""The steps from a norm's result to its activation: scales, shifts, casts and views, in any order."""

from dataclasses import dataclass, replace

from torch.fx import Node

from fuse_kernels.sizes import spans

from .activations import silu_of
from .expressions import Expression, X, alike, arithmetic, bind, call, function_of, leaves, operand, unrounded
from .nodes import is_cast, is_identity, same_values, users, value
from .views import Moves, move_of, simplified

LONGEST = 24  # nodes
AFFINE = ("add", "sub", "mul", "div")


@dataclass(frozen=True)
class Chain:
    end: Node
    moves: Moves  # from the axes of `end` to the op's
    statements: tuple[Expression, ...]
    nodes: frozenset[Node]
    activated: bool = False
    length: int = 0

    def then(self, user: Node) -> "Chain | None":
        """The chain with one more node, if that is a view, a cast, a scale or a shift."""
        longer = replace(self, end=user, nodes=self.nodes | {user}, length=self.length + 1)
        if move := move_of(user):
            return replace(longer, moves=simplified((move.inverse(), *self.moves)))
        step = arithmetic(user)
        if step is None or list(leaves(step)).count(self.end) != 1:
            return None
        shape = value(self.end).shape
        if not spans(value(user).shape, shape):
            return None
        if not (is_identity(user) or is_cast(user) or (function_of(step) in AFFINE and self._is_linear_in(step))):
            return None
        known = {node: self._operand(node) for node in leaves(step) if isinstance(node, Node)} | {self.end: X}
        return replace(longer, statements=(*self.statements, bind(step, known)))

    def _is_linear_in(self, step: Expression) -> bool:
        return function_of(step) != "div" or unrounded(step).args[0] is self.end

    def _operand(self, node: Node) -> Expression:
        """`1 + s` is taken in as well, which saves its launch."""
        node, shape = same_values(node), value(self.end).shape
        step = arithmetic(node)
        if step is not None and len(node.all_input_nodes) == 1:
            inner = node.all_input_nodes[0]
            if alike(unrounded(step), call("add", 1, inner)) and value(inner).is_floating_point():
                return bind(step, {inner: operand(same_values(inner), shape, self.moves)})
        return operand(node, shape, self.moves)


def to_silu(chain: Chain) -> Chain | None:
    """The chain continued to a SiLU. Values on the way may have other users."""
    pending, seen = [chain], set()
    while pending:
        chain = pending.pop(0)
        if silu := silu_of(chain.end):
            statements = (*chain.statements, silu.expression)
            return Chain(silu.result, chain.moves, statements, chain.nodes | silu.nodes, activated=True)
        for user in users(chain.end) if chain.length < LONGEST else ():
            if user not in seen and (longer := chain.then(user)):
                seen.add(user)
                pending.append(longer)
    return None


def extended(chain: Chain, affine: bool) -> tuple[Chain, Chain]:
    """Follow sole users through views, casts and perhaps affine steps: the last value, and the last view of it."""
    last_value = chain
    while len(following := users(chain.end)) == 1 and chain.length < LONGEST:
        user = following[0]
        is_view = move_of(user) or (is_identity(user) and getattr(user.target, "is_view", False))
        longer = chain.then(user) if affine or is_view or is_identity(user) or is_cast(user) else None
        if longer is None:
            break
        chain = longer
        last_value = last_value if is_view else chain
    return last_value, chain
