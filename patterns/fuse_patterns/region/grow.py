"""How far a row op reaches around its core: where its results are, and which nodes it takes in."""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator

from torch.fx import Node

from fuse_kernels.sizes import is_dense_in_any_order
from fuse_patterns.fx.nodes import (
    aten,
    escapes,
    fake,
    is_cast,
    is_fusible,
    is_generated,
    is_noop,
    is_tensor,
    is_view,
    is_widening,
    numel,
    readers,
    source,
    users,
)

from .cache_writes import Write, write_at
from .index_maps import SCATTERS, is_move
from .quantisers import largest_magnitudes_of, maximum_of_magnitudes
from .supported_ops import COMPLEX, CONSTANTS, GATHERS, MOMENTS, NORMS, can_follow, is_bytes, is_int8, reduced_axes

FARTHEST = 64  # nodes after a core
MOST_NODES = 1024
LONGEST_OPERAND = 10  # nodes
BROADCASTS = (aten.expand.default, aten.repeat.default)


def data_inputs(node: Node) -> list[Node]:
    """Return the inputs whose elements a node passes on or computes with."""
    inputs = [node.args[1]] if node.target is aten.copy.default else node.all_input_nodes
    inputs = [source(node)] if node.target in GATHERS else inputs
    return [given for given in inputs if is_tensor(given) or isinstance(fake(given), tuple | list)]  # type: ignore[misc]


def is_free(node: Node) -> bool:
    """Return whether it has its input's values, and Inductor would spend no kernel on it."""
    copies = node.target is aten.clone.default and "memory_format" in node.kwargs
    return is_widening(node) or (is_noop(node) and not copies) or (is_view(node) and is_move(node))


def holds_values(node: Node) -> bool:
    """Return whether it is a real tensor with memory of its own, which a result of an op can stand in for."""
    own = not is_view(node) or node.target is aten.view_as_real.default
    return is_tensor(node) and own and (fake(node).is_floating_point() or is_int8(node))


def can_be_result(node: Node) -> bool:
    return holds_values(node) and fake(node).ndim > 0 and _fills_its_memory(node)


def origins(node: Node) -> set[Node]:
    """Return the node, and what it is a view or a copy of."""
    found = {node}
    while can_follow(node) and len(inputs := data_inputs(node)) == 1:
        found.add(node := inputs[0])
    return found


def ends_after(core: Node, assignable: Collection[Node] = (), stop: Collection[Node] = ()) -> list[Node]:
    """Return the nodes through which alone the values of `core` go on, from `core` itself to the farthest.

    An assignment is passed only if it fills a new tensor or one of `assignable`, since an op would copy all of it.
    """
    ends, reached, pending = [], {core}, [core]
    while pending and len(reached) < FARTHEST:
        node = heapq.heappop(pending)
        if node is not core and (node in stop or not _continues(node, reached, assignable)):
            break
        if not pending and numel(node) >= numel(core) and holds_values(node):
            ends.append(node)
        for user in set(users(node)) - reached:
            reached.add(user)
            heapq.heappush(pending, user)
    return ends


def branches_after(
    start: Collection[Node], stop: Collection[Node], passes: Callable[[Node], bool], assignable: Collection[Node] = ()
) -> list[Node]:
    """Return the results that others need, out of `start` and all that one kernel can compute from it.

    Work that only feeds other pointwise work is left to that. `passes` says which nodes may join. An assignment joins
    if it goes into the group's own values, or into one of `assignable`.
    """
    group = set(start)
    waiting: set[Node] = set()  # these need something from outside the group first
    pending = sorted({user for node in start for user in users(node)} - group)
    while pending and max(len(group) - len(start), len(waiting)) < FARTHEST:
        node = pending.pop(0)
        if node.is_impure():  # it cannot wait for the op
            break
        joins = node not in stop and waiting.isdisjoint(node.all_input_nodes) and passes(node)
        (group if joins and _continues(node, group, {*group, *assignable}) else waiting).add(node)
        pending = sorted({*pending, *users(node)} - group)
    joined = frozenset(group)

    def is_result(node: Node) -> bool:
        return not group.issuperset(users(node))

    def is_better_outside(node: Node) -> bool:
        following = [reader for reader in readers(node) if reader not in group]
        if not can_be_result(node) or (is_free(node) and not escapes(node) and not is_widening(node)):
            return True
        if not is_free(node) and largest_magnitudes_of(node):  # Its other readers wait for that, in a later kernel.
            return False
        # A reduction that has left the group takes what feeds it along, so that no norm is cut in two.
        taken = all((is_fusible(reader) or reader in joined) and not is_bytes(reader) for reader in following)
        return taken and (is_free(node) or (node not in start and group.isdisjoint(node.users)))

    for node in sorted(group, reverse=True):
        if is_result(node) and is_better_outside(node):
            group.remove(node)
    return sorted(filter(is_result, group))


def _continues(node: Node, reached: Collection[Node], assignable: Collection[Node]) -> bool:
    if not can_follow(node) or node.target in GATHERS or maximum_of_magnitudes(node):
        return False
    if node.target in SCATTERS:
        base = node
        while is_move(base) and base.target is not aten.cat.default and base not in assignable:
            base = source(base)
        return base in assignable or base.target in CONSTANTS
    if node.target is aten.copy.default and not _fills_its_memory(node):  # It is the first step of an assignment.
        return all(user.target in SCATTERS and _continues(user, reached, assignable) for user in users(node))
    if node.target in MOMENTS:
        return reduced_axes(node) == [fake(source(node)).ndim - 1]
    only_moves = is_move(node) or is_bytes(node) or node.target in COMPLEX
    return only_moves or numel(node) <= max(numel(given) for given in node.all_input_nodes if given in reached)


def _fills_its_memory(node: Node) -> bool:
    return is_dense_in_any_order(fake(node))


def _passes_on(node: Node) -> bool:
    return can_follow(node) and (is_cast(node) or is_move(node) or is_bytes(node))


def writes_of(end: Node) -> Iterator[tuple[Write, set[Node]]]:
    """Yield the writes of these values into other tensors, each with the nodes on the way."""
    for user in users(end):
        if (write := write_at(user)) and write.written is end:
            yield write, set()
        elif _passes_on(user) and len(users(user)) == 1 and (data_inputs(user) == [end] or is_bytes(user)):
            yield from ((write, way | {user}) for write, way in writes_of(user))


def cone(
    roots: Iterable[Node],
    replaced: Collection[Node] = (),
    stop: Collection[Node] = (),
    takes: Callable[[Node], bool] = can_follow,
    limit: int = MOST_NODES,
) -> set[Node]:
    """Return `roots`, and the nodes that nothing would need once those and `replaced` were gone."""
    owned = set(roots)
    pending = sorted({given for node in (*owned, *replaced) for given in node.all_input_nodes} - owned)
    while pending and len(owned) < limit:
        node = pending.pop()
        if node not in stop and all(user in owned or user in replaced for user in users(node)) and takes(node):
            owned.add(node)
            pending = sorted({*pending, *node.all_input_nodes} - owned)
    return owned


def main_part(owned: Collection[Node], cores: Iterable[Node]) -> set[Node]:
    """Return the owned nodes that carry the data of `cores`, or are computed from it: not those that build a table."""
    main = set(cores)
    for node in sorted(owned, reverse=True):
        if node in main:
            moved = (is_move(node) and node.target not in BROADCASTS) or is_bytes(node)
            inputs = [source(node)] if node.target in NORMS else data_inputs(node)
            main.update(given for given in inputs if moved or 2 * numel(given) >= numel(node))
    for node in sorted(owned):
        if node.target in CONSTANTS or any(given in main for given in data_inputs(node)):
            main.add(node)
    return {node for node in main if node in owned}


def with_operands(inside: Collection[Node], read: Iterable[Node] = ()) -> set[Node]:
    """Add the steps, such as a cast, `1 + w` or a gather, that would otherwise take a launch to prepare an operand."""
    operands = {given for node in inside for given in data_inputs(node)}.union(read).difference(inside)
    return set(inside).union(*(prepared(operand) or () for operand in operands))


def prepared(node: Node, depth: int = LONGEST_OPERAND) -> set[Node] | None:
    """Return the nodes between tensors that are in memory anyway and this one, or None if there is no
    such short way.
    """
    if not can_follow(node):
        return set() if not is_fusible(node) or _has_many_readers(node) else None
    inputs = data_inputs(node)
    if node.target is aten.clone.default and not is_free(node) and inputs[0].target not in BROADCASTS:
        return set()  # a transposition
    viewed = is_view(node) and is_move(node)
    free = node.target in COMPLEX or (is_free(node) and not viewed)
    if not (viewed or free or (is_fusible(node) and all(map(is_generated, readers(node)))) or node.target in GATHERS):
        return set()
    if node.target is aten.complex.default:
        return {node}.union(*(prepared(given, depth - 1) or () for given in inputs if depth))
    earlier = prepared(inputs[0], depth - 1) if depth and len(inputs) == 1 else None
    if earlier is not None:
        return earlier | {node} if earlier or not viewed else earlier
    if len(inputs) == 1 and (free or viewed):
        return {node} if free else None
    return set() if _has_many_readers(node) else None


def _has_many_readers(node: Node) -> bool:
    return len(set(readers(node))) > 1
