"""Where a tensor's lanes are mixed in pairs. Which lanes, and with what signs, is for `tracing` to find."""

from dataclasses import dataclass

from torch.fx import Node

from fuse_kernels.sizes import hint, same
from fuse_patterns.fx.nodes import arguments, aten, fake, is_cast, is_tensor, numel, prims, source
from fuse_patterns.fx.pointwise import arithmetic, function_of
from fuse_patterns.fx.views import RESHAPES
from fuse_patterns.region.grow import data_inputs
from fuse_patterns.region.index_maps import SPLITS, is_move
from fuse_patterns.region.supported_ops import COMPLEX, GATHERS, can_follow, index_tensors

REACH = 14  # nodes between a rotation's input and its sum


@dataclass(frozen=True)
class Rotation:
    input: Node
    sum: Node  # gives both of a pair's results, or one of them
    way: frozenset[Node]  # the moves and products in front of `sum`


def rotation_at(node: Node) -> Rotation | None:
    if not (is_tensor(node) and node.op == "call_function" and fake(node).ndim):
        return None
    if node.target is aten.mul.Tensor and fake(node).is_complex():
        return _complex_product(node)
    if node.target is aten.sum.dim_IntList:
        return _matrix_product(node)
    if node.target is aten.bmm.default:
        return _batched_product(node)
    if node.target not in (aten.add.Tensor, aten.sub.Tensor, aten.addcmul.default) or not can_follow(node):
        return None
    terms: list[Node] = list(filter(is_tensor, node.args))  # type: ignore[arg-type]
    way: set[Node] = set()
    left, right = _factors(terms[:1], False, way), _factors(terms[1:], node.target is aten.addcmul.default, way)
    shared = [x for x in left.keys() & right.keys() if is_tensor(x) and (left[x] or right[x])]
    if not (shared := [x for x in shared if 2 * numel(x) >= numel(node)]):
        return None
    nearest = [x for x in shared if not any(user in shared for user in _through_splits(x))]
    return Rotation(max(nearest, key=lambda x: (numel(x) == numel(node), numel(x), x)), node, frozenset(way))


def _through_splits(node: Node) -> list[Node]:
    return [found for user in node.users for found in (user.users if user.target in SPLITS else [user])]


def _factors(terms: list[Node], multiplied: bool, way: set[Node]) -> dict[Node, bool]:
    """Return the tensors of which some elements are factors of a term, and whether that is by a choice among their
    lanes.
    """
    found: dict[Node, bool] = {}
    pending, seen = [(term, multiplied, False, 0) for term in terms], set()
    while pending:
        node, multiplied, chosen, depth = pending.pop()
        if (node, multiplied, chosen) in seen:
            continue
        seen.add((node, multiplied, chosen))
        way.add(node)
        if multiplied:
            found[node] = found.get(node, False) or chosen
        if depth < REACH and can_follow(node):
            step = None if is_move(node) or is_cast(node) else function_of(arithmetic(node))
            if is_move(node) or is_cast(node) or node.target in GATHERS or step in ("neg", "mul"):
                after = (multiplied or step == "mul", chosen or _chooses_lanes(node), depth + 1)
                pending += [(given, *after) for given in data_inputs(node)]
    return found


def _chooses_lanes(node: Node) -> bool:
    """Return whether it selects or reorders along the last axis, or along an axis of 2 just before that."""
    if node.target in (aten.slice.Tensor, aten.select.int, *SPLITS):
        dims = [arguments(node)["dim"]]
    elif node.target in (prims.rev.default, aten.flip.default):
        dims = list(node.args[1])  # type: ignore[arg-type]
    elif node.target in GATHERS:
        dims = [dim for dim, given in enumerate(index_tensors(node)) if given is not None]
    else:
        return False
    shape = fake(source(node)).shape
    if node.target is aten.slice.Tensor and same(fake(node).shape[dims[0]], shape[dims[0]]):
        return False
    return any(
        same(shape[dim], 2) or dim % len(shape) == len(shape) - 1 for dim in dims if dim % len(shape) >= len(shape) - 2
    )


def _viewed_input(product: Node, factor: Node) -> Rotation:
    way = {product}
    while (is_move(factor) or is_cast(factor) or factor.target in COMPLEX) and len(data_inputs(factor)) == 1:
        if not fake(factor).is_complex() and is_tensor(factor) and numel(data_inputs(factor)[0]) > numel(factor):
            break
        way.add(factor)
        factor = data_inputs(factor)[0]
    return Rotation(factor, product, frozenset(way))


def _complex_product(node: Node) -> Rotation | None:
    """Match `view_as_complex(x) * table`. One factor must be made of real numbers in the graph."""
    if not can_follow(node) or not all(fake(given).is_complex() for given in node.args):
        return None
    made = [given for given in data_inputs(node) if numel(given) == numel(node) and _is_made_of_pairs(given)]
    return _viewed_input(node, made[0]) if made else None


def _is_made_of_pairs(node: Node) -> bool:
    while is_tensor(node) and (is_move(node) or is_cast(node)):
        node = data_inputs(node)[0]
    return node.target in (aten.view_as_complex.default, aten.complex.default)


def _batched_product(node: Node) -> Rotation | None:
    """Match 2 x 2 matrices times pairs, by `@` or `einsum`."""
    factors = [factor for factor in data_inputs(node) if numel(factor) == numel(node)] if can_follow(node) else []
    found = [_viewed_input(node, factor) for factor in factors]
    rows = [each for each in found if is_tensor(each.input) and numel(each.input) == numel(node)]
    return next((each for each in rows if any(map(_pairs_lanes, each.way))), None)


def _pairs_lanes(node: Node) -> bool:
    """Return whether it is a reshape that takes an axis of 2 out of the last one."""
    if node.target not in RESHAPES or not fake(source(node)).ndim:
        return False
    sizes, width = [size for size in fake(node).shape if not same(size, 1)], fake(source(node)).shape[-1]
    return len(sizes) > 1 and same(sizes[-1] * sizes[-2], width) and any(same(size, 2) for size in sizes[-2:])


def _matrix_product(node: Node) -> Rotation | None:
    """Match `sum(M * x)` over an axis of 2, where x is broadcast along another."""
    product, dims = source(node), list(arguments(node)["dim"] or ())
    while is_cast(product):
        product = source(product)
    if len(dims) != 1 or product.target is not aten.mul.Tensor or not (can_follow(node) and can_follow(product)):
        return None
    shape = fake(product).shape
    pairs = [dim for dim in range(len(shape))[-3:] if same(shape[dim], 2)]
    if dims[0] % len(shape) not in pairs or len(pairs) < 2:
        return None
    for factor in data_inputs(product):
        own = fake(factor).shape
        if 2 * numel(factor) == numel(product) and len(own) == len(shape) and same(own[dims[0]], 2):
            found = _viewed_input(product, factor)
            is_row = is_tensor(found.input) and hint(fake(found.input).shape[-1]) > 2
            return Rotation(found.input, node, found.way) if is_row else None
    return None
