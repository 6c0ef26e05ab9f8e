"""Any pointwise activation: the steps that depend on one value and on parameters, and on nothing else of its size."""

import itertools

import torch
from torch.fx import Node

from fuse_kernels.ir.primitives import COMPARISONS
from fuse_kernels.op import FLOATS
from fuse_kernels.sizes import spans
from fuse_patterns.fx.nodes import arguments, aten, comes_from, fake, is_number, is_tensor, used_outside, users
from fuse_patterns.fx.pointwise import Expression, X, arithmetic, bind, call, leaves, rounded
from fuse_patterns.matchers.silu import Activation

MOST_NODES, MOST_LEAVES = 24, 64
FUNCTIONS = {aten.log1p.default: "log1p", aten.expm1.default: "expm1"}
TESTS = {getattr(aten, name).Scalar: name for name in COMPARISONS}


def _step(node: Node, known: dict[Node, Expression]) -> Expression | None:
    if not is_tensor(node) or fake(node).dtype not in (*FLOATS, torch.bool):
        return None
    if node.target in TESTS:
        x, limit = arguments(node).values()
        fits = is_number(limit) and torch.tensor(limit, dtype=fake(x).dtype, device="cpu").item() == limit
        return call(TESTS[node.target], x, limit) if fits and abs(limit) < 2**31 else None
    if node.target is aten.where.self:
        return rounded(call("where", *node.args), node) if node.args[0] in known else None
    return rounded(call(FUNCTIONS[node.target], *node.args), node) if node.target in FUNCTIONS else arithmetic(node)


def activation_of(argument: Node) -> Activation | None:
    """Return the longest run of such steps that only its last one leads out of. Parameters stay nodes in it."""
    known: dict[Node, Expression] = {argument: X}
    shape, found = fake(argument).shape, None

    def is_parameter(node: Node) -> bool:
        small = fake(node).dtype in FLOATS and not spans(fake(node).shape, shape)
        return small and not comes_from(node, [argument])

    while len(known) <= MOST_NODES:
        node = min({user for each in known for user in users(each)} - known.keys(), default=None)
        if node is None or (step := _step(node, known)) is None or not spans(fake(node).shape, shape):
            break
        if not all(leaf in known or is_parameter(leaf) for leaf in leaves(step) if isinstance(leaf, Node)):
            break
        expression = bind(step, known)
        if any(itertools.islice((True for _ in leaves(expression)), MOST_LEAVES, None)):
            break
        if not used_outside(known, {*known, node}) and fake(node).dtype in FLOATS:
            found = Activation(node, expression, {*known, node} - {argument})
        known[node] = expression
    return found
