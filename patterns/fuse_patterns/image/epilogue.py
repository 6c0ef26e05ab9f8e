"""The steps from a norm's result to its activation: scales, shifts, casts and views, in any order."""

from dataclasses import dataclass, replace

from torch.fx import Node

from fuse_kernels.sizes import spans
from fuse_patterns.fx.nodes import fake, is_cast, is_noop, same_values, users
from fuse_patterns.fx.pointwise import (
    Expression,
    X,
    alike,
    arithmetic,
    bind,
    call,
    function_of,
    leaves,
    operand,
    unrounded,
)
from fuse_patterns.fx.views import Views, simplified, view_of
from fuse_patterns.matchers.silu import silu_of

LONGEST = 24  # nodes
AFFINE = ("add", "sub", "mul", "div")


@dataclass(frozen=True)
class Chain:
    end: Node
    views: Views  # from the axes of `end` to the op's
    statements: tuple[Expression, ...]
    nodes: frozenset[Node]
    activated: bool = False
    length: int = 0

    def then(self, user: Node) -> "Chain | None":
        """Return the chain with one more node, if that is a view, a cast, a scale or a shift."""
        longer = replace(self, end=user, nodes=self.nodes | {user}, length=self.length + 1)
        if view := view_of(user):
            return replace(longer, views=simplified((view.inverse(), *self.views)))
        step = arithmetic(user)
        if step is None or list(leaves(step)).count(self.end) != 1:
            return None
        shape = fake(self.end).shape
        if not spans(fake(user).shape, shape):
            return None
        if not (is_noop(user) or is_cast(user) or (function_of(step) in AFFINE and self._is_linear_in(step))):
            return None
        known = {node: self._operand(node) for node in leaves(step) if isinstance(node, Node)} | {self.end: X}
        return replace(longer, statements=(*self.statements, bind(step, known)))

    def _is_linear_in(self, step: Expression) -> bool:
        return function_of(step) != "div" or unrounded(step).args[0] is self.end

    def _operand(self, node: Node) -> Expression:
        """`1 + s` is taken in as well, which saves its launch."""
        node, shape = same_values(node), fake(self.end).shape
        step = arithmetic(node)
        if step is not None and len(node.all_input_nodes) == 1:
            inner = node.all_input_nodes[0]
            if alike(unrounded(step), call("add", 1, inner)) and fake(inner).is_floating_point():
                return bind(step, {inner: operand(same_values(inner), shape, self.views)})
        return operand(node, shape, self.views)


def to_silu(chain: Chain) -> Chain | None:
    """Return the chain continued to a SiLU. Values on the way may have other users."""
    pending, seen = [chain], set()
    while pending:
        chain = pending.pop(0)
        if silu := silu_of(chain.end):
            statements = (*chain.statements, silu.expression)
            return Chain(silu.result, chain.views, statements, chain.nodes | silu.nodes, activated=True)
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
        is_view = view_of(user) or (is_noop(user) and getattr(user.target, "is_view", False))
        longer = chain.then(user) if affine or is_view or is_noop(user) or is_cast(user) else None
        if longer is None:
            break
        chain = longer
        last_value = last_value if is_view else chain
    return last_value, chain
