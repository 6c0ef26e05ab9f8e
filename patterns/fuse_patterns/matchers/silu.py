"""SiLU, however it is written."""

from dataclasses import dataclass

from torch.fx import Node

from fuse_patterns.fx.nodes import users
from fuse_patterns.fx.pointwise import Expression, X, alike, arithmetic, call, lift, unrounded

_DENOMINATORS = [call("add", 1, call("exp", minus)) for minus in (call("neg", X), call("mul", -1, X))]
SILU = [
    call("silu", X),
    call("mul", X, call("sigmoid", X)),
    *(call("div", X, denominator) for denominator in _DENOMINATORS),
    *(call("mul", X, call("div", 1, denominator)) for denominator in _DENOMINATORS),
]
LONGEST = 8  # nodes from the argument to the result, casts included


@dataclass(frozen=True)
class Activation:
    result: Node
    expression: Expression  # of X
    nodes: set[Node]


def silu_of(argument: Node) -> Activation | None:
    reached = [argument]
    for _ in range(LONGEST):
        reached = [user for user in dict.fromkeys(u for node in reached for u in users(node)) if arithmetic(user)]
        for node in reached:
            inner: set[Node] = set()
            expression = lift(node, {argument: X}, inner, LONGEST)
            if any(alike(unrounded(expression), form) for form in SILU):
                return Activation(node, expression, inner)
        reached = [node for node in reached if len(node.all_input_nodes) == 1]  # only the last step joins two values
    return None
