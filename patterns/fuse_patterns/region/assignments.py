"""Updates of parts of a tensor in place. Each arrives as a new tensor, which every later read goes through."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from fuse_kernels.codegen.memory import address
from fuse_kernels.ir.nodes import Index, Var
from fuse_kernels.sizes import Size, hint, same, surely
from fuse_patterns.attention.found import MASK_NAMES
from fuse_patterns.fx.nodes import aten, fake, is_tensor, is_view, numel, sees_memory, source, users

from .index_maps import SCATTERS, At, is_move, is_window, origin
from .index_ranges import Ranges, Split, Unsupported, whole


@dataclass(frozen=True)
class Part:
    """`read` is `holder` in its own dtype, viewed as `shape`, cut to `ranges`, and permuted to `order`."""

    read: Node
    holder: Node
    shape: tuple[Size, ...]
    ranges: tuple[tuple[Size, Size], ...]  # Each is a start and a length.
    order: tuple[int, ...]


def _views(node: Node) -> Iterator[Node]:
    yield node
    for user in users(node):
        yield from _views(user) if is_window(user) else ()


def states_from(scatter: Node) -> list[Node]:
    """Return it with the later assignments to the same tensor, each of which gives the whole tensor anew."""
    states = [scatter]
    for state in states:
        whole_views = [view for view in _views(state) if is_tensor(view) and numel(view) == numel(state)]
        states += [u for view in whole_views for u in users(view) if u.target in SCATTERS and source(u) is view]
    return list(dict.fromkeys(states))


def is_mostly_assigned(scatter: Node) -> bool:
    """Return whether it and the later assignments to the same tensor fill at least half of that."""
    parts = {str(state.args[2:]): numel(state.args[1]) for state in states_from(scatter)}  # type: ignore[arg-type]
    return 2 * sum(parts.values()) >= numel(scatter)


def parts_read(scatter: Node) -> list[Part] | None:
    """Return where each later read of the tensor has its values from, so that none needs the assignments.

    Return None if one spans several of them, or if the tensor's memory can be seen.
    """
    states = states_from(scatter)

    def needs(view: Node) -> list[Node]:
        return [
            user for user in users(view) if not is_window(user) and not (user in states and user.args[1] is not view)
        ]

    found, pending = [], list(states)
    while pending:
        node = pending.pop()
        seen_by = [user for view in _views(node) for user in needs(view)]
        if any(is_view(user) or (sees_memory(user) and user.target not in MASK_NAMES) for user in seen_by):
            return None
        if seen_by and is_tensor(node) and (part := _part(node, states)):
            found.append(part)
        elif needs(node):
            return None
        else:
            pending += filter(is_window, users(node))
    return found or None


def _part(read: Node, states: list[Node]) -> Part | None:
    variables = tuple(whole(fake(read).shape, "v"))
    node, index, ranges, last = read, variables, Ranges([read, *states]), None
    try:
        while True:
            if not is_view(node) and node.target is not aten.copy.default:
                last = node, index
            assigns = node.target in (*SCATTERS, aten.copy.default) and fake(node).dtype == fake(read).dtype
            if not (is_window(node) or (assigns and is_move(node))):
                break
            node, index = origin(node, index, ranges)
    except (Split, Unsupported):
        pass
    if last is None or last[0] in states or not _keeps_its_order(read, variables, *last):
        return None
    return _cut(read, variables, *last)


def _keeps_its_order(read: Node, variables: At, holder: Node, index: At) -> bool:
    """Return whether its axes lie in the holder's memory as in its own, since results are laid out by that."""
    old, new = (address(fake(node), at).terms for node, at in ((read, variables), (holder, index)))
    orders = [sorted(strides, key=lambda var: hint(strides[var])) for strides in (old, new)]
    return orders[0] == orders[1] and all(same(new[var], 1) for var in old if same(old[var], 1))


def _cut(read: Node, variables: At, holder: Node, index: At) -> Part | None:
    """Each axis of the holder is split at the steps that the variables take along it."""
    axes: list[tuple[Size, Size, Var | None]] = []  # Each has a size, a start, and the variable that runs along it.
    for size, at in zip(fake(holder).shape, index, strict=True):
        start = at.constant
        for var in sorted(at.free, key=lambda var: -hint(at.terms[var])):
            step = at.terms[var]
            if not (hint(step) > 0 and same(size % step, 0) and surely(start // step + var.extent <= size // step)):
                return None
            axes.append((size // step, start // step, var))
            size, start = step, start % step
        axes += [(size, start, None)] * (not same(size, 1))
    along = [Index() if var is None else Index.of(var) for *_, var in axes]
    moving = [at for at in variables if at.terms]
    if any(along.count(at) != 1 for at in moving):
        return None
    order = [*(axis for axis, at in enumerate(along) if not at.terms), *map(along.index, moving)]
    ranges = tuple((start, var.extent if var else 1) for _, start, var in axes)
    return Part(read, holder, tuple(size for size, *_ in axes), ranges, tuple(order))
