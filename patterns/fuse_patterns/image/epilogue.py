"""The steps from a norm's result to its activation: scales, shifts, casts and views, in any order."""

from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fuse_kernels.op import FLOATS
from fuse_kernels.sizes import same_shape, spans
from fuse_patterns.fx.nodes import fake, has_bias, is_cast, is_noop, same_values, users
from fuse_patterns.fx.pointwise import (
    Expression,
    Operand,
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

from .activation import activation_of
from .prologue import with_bias
from .upsampling import enlarged, roundings

LONGEST = 24  # nodes
AFFINE = ("add", "sub", "mul", "div")


@dataclass(frozen=True)
class Chain:
    end: Node
    views: Views  # from the axes of `end` to the op's
    statements: tuple[Expression, ...]
    nodes: frozenset[Node]
    activation: str = ""  # It has come through this, by the name that the report gives it.
    length: int = 0

    def then(self, user: Node) -> "Chain | None":
        """Return the chain with one more node, if that is a view, a cast, a scale or a shift."""
        longer = replace(self, end=user, nodes=self.nodes | {user}, length=self.length + 1)
        if view := view_of(user):
            return replace(longer, views=simplified((view.plainest().inverse(), *self.views)))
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
        node = same_values(node)
        step = arithmetic(node)
        if step is not None and len(node.all_input_nodes) == 1:
            inner = node.all_input_nodes[0]
            if alike(unrounded(step), call("add", 1, inner)) and fake(inner).is_floating_point():
                return bind(step, {inner: self._stored(same_values(inner))})
        return self._stored(node)

    def _stored(self, node: Node) -> Expression:
        """A convolution is read without its bias, and an enlarged tensor from the small one."""
        shape = fake(self.end).shape
        read = operand(node, shape, self.views)
        large = None if self.views or not same_shape(fake(node).shape, shape) else enlarged(node)
        if large and not large.small.views and fake(large.small.node).dtype in FLOATS:
            given = fake(large.small.node).dtype
            if roundings(given, (*large.dtypes, torch.float32)) in ((), (torch.float32,)):
                node = large.small.node
                read = Operand(node, repeats=large.factors, skipped=large.skipped)
        if not (has_bias(node) and len(users(node)) == 1 and fake(node).ndim == len(shape)):
            return read
        return with_bias(read, shape, self.views)


def to_silu(chain: Chain) -> Chain | None:
    """Return the chain continued to a SiLU. Values on the way may have other users."""
    pending, seen = [chain], set()
    while pending:
        chain = pending.pop(0)
        if silu := silu_of(chain.end):
            statements = (*chain.statements, silu.expression)
            return Chain(silu.result, chain.views, statements, chain.nodes | silu.nodes, "SiLU")
        for user in users(chain.end) if chain.length < LONGEST else ():
            if user not in seen and (longer := chain.then(user)):
                seen.add(user)
                pending.append(longer)
    return None


def to_activation(chain: Chain) -> Chain | None:
    """Return the chain continued through any other activation."""
    found = activation_of(chain.end)
    if found is None:
        return None
    known = {node: chain._operand(node) for node in leaves(found.expression) if isinstance(node, Node)}
    statements = (*chain.statements, bind(found.expression, known))
    return Chain(found.result, chain.views, statements, chain.nodes | found.nodes, "activation")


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
