"""Several writes into one tensor, as of keys and then their scales, which one op can do if they never overlap."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch.fx import Node

from fuse_kernels.codegen.memory import address
from fuse_kernels.ir.nodes import Index, Value
from fuse_kernels.sizes import Size, hint, same
from fuse_patterns.fx.nodes import fake, is_view, users

from .cache_writes import Write
from .index_maps import At
from .index_ranges import pieces, whole
from .to_ir import RegionToIR


def chained(writes: Sequence[Write], to_ir: RegionToIR) -> list[Write]:
    """Return the writes that one op can do.

    Nothing may read a tensor between two writes to it, and they may not overlap.
    """
    kept: list[Write] = []
    for write in sorted(writes, key=lambda write: write.node):
        earlier = [other for other in kept if other.result is write.base]
        between = _views_of(write.base)
        unread = all(user in between or user in write.nodes for node in (write.base, *between) for user in users(node))
        if not earlier:
            kept += [write] * (not is_view(write.base))  # Inductor would copy the tensor that it is a view of
        elif unread and all(_apart(other, write, to_ir) for other in earlier):
            kept = [replace(other, result=write.result) if other in earlier else other for other in kept]
            kept.append(replace(write, base=earlier[0].base, nodes=write.nodes | between))
    return kept


def _views_of(node: Node) -> set[Node]:
    return {found for user in users(node) if is_view(user) for found in (user, *_views_of(user))}


def _apart(first: Write, second: Write, to_ir: RegionToIR) -> bool:
    """Return whether they touch different parts of a page of some size, whichever pages the data names."""
    ordered = to_ir.ranges.ordered

    def places(write: Write) -> list[At]:
        found = pieces(whole([*write.shape, write.bytes], "v"), lambda index: write.store(to_ir, index))
        return [store.index for _, store in found]

    def disjoint(x: tuple[Size, Size] | None, y: tuple[Size, Size] | None) -> bool:
        return bool(x and y and (ordered(x[1] + 1, y[0]) or ordered(y[1] + 1, x[0])))

    def span(at: Index, page: Size) -> tuple[Size, Size] | None:
        for term, factor in at.terms.items():  # a wrapped index is the index plus some multiple of its size
            if not (isinstance(term, Value) and term.op == "wrap") or same(factor % page, 0):
                continue
            whole_pages = same(factor * term.args[1].constant % page, 0)
            if whole_pages and (found := span(at.without(term) + term.args[0] * factor, page)):
                return found
        bounds = Index({t: f for t, f in at.terms.items() if not same(f % page, 0)}, at.constant % page).bounds()
        return bounds if bounds and ordered(0, bounds[0]) and ordered(bounds[1] + 1, page) else None

    def apart(one: At, other: At) -> bool:
        if any(disjoint(*(_unwrapped(at, ordered).bounds() for at in pair)) for pair in zip(one, other, strict=True)):
            return True
        a, b = (address(fake(first.base), index) for index in (one, other))
        pages = [page for page in (fake(first.base).numel(), *_steps(a), *_steps(b)) if hint(page) > 1]
        return any(disjoint(span(a, page), span(b, page)) for page in pages)

    return all(apart(one, other) for one in places(first) for other in places(second))


def _unwrapped(at: Index, ordered: Callable[[Size, Size], bool]) -> Index:
    """An index that is never negative is only checked, not changed."""
    for term, factor in at.terms.items():
        bounds = term.args[0].bounds() if isinstance(term, Value) and term.op == "wrap" else None
        if bounds and ordered(0, bounds[0]):
            at = at.without(term) + term.args[0] * factor  # type: ignore[union-attr]
    return at


def _steps(at: Index) -> list[Size]:
    """Return the factors of its terms, and of those inside its wrapped ones."""
    wrapped = [term.args[0] * f for term, f in at.terms.items() if isinstance(term, Value) and term.op == "wrap"]
    return [*at.terms.values(), *(factor for inner in wrapped for factor in _steps(inner))]
