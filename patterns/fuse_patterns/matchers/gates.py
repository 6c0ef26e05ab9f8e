"""The pointwise cores: a residual with a gated branch, and a clamped SwiGLU."""

from collections.abc import Callable, Iterator

from torch.fx import Node

from fuse_kernels.sizes import hint, spans
from fuse_patterns.fx.nodes import aten, fake, is_cast, is_noop, is_tensor, numel, same_values, source, users
from fuse_patterns.fx.pointwise import arithmetic, function_of, leaves, unrounded
from fuse_patterns.fx.views import view_of
from fuse_patterns.region.grow import cone, data_inputs, ends_after, origins
from fuse_patterns.region.index_maps import is_move
from fuse_patterns.region.supported_ops import can_follow

NARROWEST = 8  # channels; below that it is arithmetic on coordinates, not a residual stream
REACH = 8  # nodes


def computed(node: Node) -> Node:
    """Return the node whose arithmetic gave these values."""
    while is_cast(node) or is_noop(node) or view_of(node):
        node = source(node)
    return node


def _pointwise_inputs(node: Node, depth: int = REACH) -> set[Node]:
    if not (depth and arithmetic(node) is not None):
        return {node}
    return {node}.union(*(_pointwise_inputs(given, depth - 1) for given in data_inputs(node)))


def is_residual_sum(node: Node) -> bool:
    """Return whether it adds or subtracts two tensors as large as itself."""
    if not (can_follow(node) and function_of(arithmetic(node)) in ("add", "sub") and fake(node).ndim > 1):
        return False
    whole = [given for given in data_inputs(node) if spans(fake(given).shape, fake(node).shape)]
    return len(whole) > 1 and hint(fake(node).shape[-1]) >= NARROWEST


def is_residual_stream(node: Node) -> bool:
    """Return whether it has the values of a residual sum, perhaps clamped or made finite."""
    node = computed(node)
    while node.target is aten.where.self or _is_bound(node, "min") or _is_bound(node, "max"):
        node = computed(max(reversed(data_inputs(node)), key=numel))
    return is_residual_sum(node)


def is_gated_sum(node: Node) -> bool:
    """Match `r + g * x`, where one side is a product and the other is not, nor is the product a function
    of the other.
    """
    if node.target not in (aten.add.Tensor, aten.sub.Tensor, aten.addcmul.default) or not is_residual_sum(node):
        return False
    sides = unrounded(arithmetic(node)).args
    products = [side for side in sides if not isinstance(side, Node) or _is_product(computed(side))]
    if len(products) != 1:
        return False
    (residual,) = (side for side in sides if side is not products[0])
    if not spans(fake(residual).shape, fake(node).shape):
        return False
    factors = [leaf for leaf in leaves(products[0]) if isinstance(leaf, Node)]
    return all(same_values(residual) not in _pointwise_inputs(factor) for factor in factors)


def _is_product(node: Node) -> bool:
    """Return whether it is a product that only this sum needs.

    A residual that happens to be a product has other users.
    """
    return function_of(arithmetic(node)) == "mul" and len(users(node)) == 1


def _onwards(node: Node, passes: Callable[[Node], bool], depth: int = REACH) -> Iterator[Node]:
    for user in users(node) if depth else ():
        yield user
        if passes(user):
            yield from _onwards(user, passes, depth - 1)


def is_activation(node: Node) -> bool:
    """Return whether it is the step of a ReLU, a SiLU or a GELU that is not linear."""
    function = function_of(arithmetic(node))
    if function == "exp":  # A softmax has one too.
        return all(user.target is not aten.sum.dim_IntList for user in users(node))
    return node.target is aten.relu.default or function in ("silu", "sigmoid", "tanh", "erf")


def _is_bound(node: Node, function: str) -> bool:
    """Return whether it is a `min` or a `max` with a number or a 0-d tensor."""
    bounded = function_of(arithmetic(node)) == function and node.target is not aten.relu.default
    return bounded and sum(is_tensor(given) and fake(given).ndim > 0 for given in node.all_input_nodes) == 1


def _multiplies(node: Node) -> bool:
    return node.target is aten.addcmul.default or function_of(arithmetic(node)) == "mul"


def swiglu_result(node: Node) -> Node | None:
    """Match `silu(node) * clamp(u)`, where `node` is `min(g, limit)`, and return that product.

    The limit may be on the activation's result instead: `node * clamp(u)`, where `node` is `min(silu(g), limit)`.
    """
    if not (_is_bound(node, "min") and can_follow(node)):
        return None

    def scales(step: Node) -> bool:
        return is_cast(step) or is_noop(step) or is_move(step) or function_of(arithmetic(step)) in ("mul", "neg")

    near = [*_onwards(node, scales), *sorted(_pointwise_inputs(node))]
    activations = [step for step in near if function_of(arithmetic(step)) in ("silu", "sigmoid", "exp")]
    for end in ends_after(node, origins(source(node))) if activations else ():
        owned = cone([end])
        clamps = [
            n for n in owned if _is_bound(n, "max") and numel(n) == numel(end) and n not in _pointwise_inputs(node)
        ]
        if activations[0] in owned and clamps and _multiplies(end):
            return end
    return None
