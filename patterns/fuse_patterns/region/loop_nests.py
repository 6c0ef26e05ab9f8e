"""The elements of a region's results are grouped into loop nests, whose variables are rows and lanes."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from fuse_kernels.codegen.memory import SPLITS, address
from fuse_kernels.ir import vectors
from fuse_kernels.ir.nodes import (
    HEAD,
    LANE,
    REDUCTIONS,
    VECTOR,
    Index,
    LoopNest,
    Store,
    Value,
    Var,
    lanes_of,
    substitute,
    walk,
)
from fuse_kernels.sizes import Size, hint, same, size_key
from fuse_patterns.fx.nodes import fake

from .index_maps import At
from .index_ranges import Unsupported, pieces, renamed, unrolled, whole

MOST_COPIES = 8  # of one value, stored by one program


@dataclass(frozen=True)
class Piece:
    rows: tuple[Var, ...]
    store: Store
    main: Value | None  # its largest load


def elements(access: Value) -> int:
    """Return how many elements a load touches, at the first call's sizes."""
    return math.prod(hint(var.extent) for var in access.free)


def stride(access: Value, var: Var) -> int:
    """Return the variable's stride in eager's memory. An index from data counts as if it were the variable."""
    tensor = fake(access.args[0])
    at = address(tensor, access.args[1 : 1 + tensor.ndim])
    at = at * 2 + access.args[-1] if tensor.is_complex() and len(access.args) > 1 + tensor.ndim else at
    return sum(abs(hint(factor)) for term, factor in at.terms.items() if var in term.free)


def against_memory(nest: LoopNest) -> list[Value]:
    """Return the loads and stores whose neighbouring lanes lie far apart in eager's memory."""
    accesses = [*nest.loads, *(store.place for store in nest.stores)]
    return [access for access in accesses if any(stride(access, lane) > max(SPLITS) for lane in lanes_of(access))]


def pieces_of(shape: Sequence[Size], store_at: Callable[[At], Store]) -> list[Piece]:
    """`store_at` gives the store for each element of a tensor of that shape."""
    return [piece for _, piece in pieces(whole(shape, "v"), lambda index: _piece(index, store_at(index)))]


def _piece(index: At, store: Store) -> Piece:
    variables = frozenset().union(*(at.free for at in index))
    values = list(walk([store.value], lambda found: found.op not in REDUCTIONS))
    loads = [load for load in values if load.op == "load" and fake(load.args[0]).ndim]
    main = max(loads, key=lambda load: (elements(load), load.args[0]), default=None)
    guide = main if main and not main.free.isdisjoint(variables) else store.place
    order = sorted(variables, key=lambda var: (stride(guide, var) or math.inf, stride(store.place, var), var.name))
    in_sums = frozenset().union(*(found.free for found in values if found.op in REDUCTIONS))
    for var in order:
        pair = same(var.extent, 2) and var not in in_sums and len(order) > 1 and _is_within_a_row(var, order, loads)
        repeats = var not in store.value.free and isinstance(var.extent, int) and var.extent <= MOST_COPIES
        if pair or (repeats and main is not None and var not in in_sums):
            raise unrolled(var)
    lane = next((var for var in order if var not in in_sums), None)
    rows = [var for var in reversed(order) if var != lane]
    names = [f"i{place}" for place in range(len(rows) - 1)] + [HEAD]
    new = {var: Var(name, var.extent) for var, name in zip(rows, names, strict=False)}
    known = new | ({lane: Var(LANE, lane.extent)} if lane else {})
    store = Store(store.tensor, tuple(renamed(at, known) for at in store.index), renamed(store.value, known))
    return Piece(tuple(new.values()) or (Var(HEAD, 1),), store, main and renamed(main, known))


def _is_within_a_row(var: Var, order: Sequence[Var], loads: Sequence[Value]) -> bool:
    """Return whether the two values of `var` are the two sides of a pair, whose work overlaps, and not two rows."""
    by_tensor: dict[Hashable, set[tuple[Hashable, ...]]] = {}
    for load in loads:
        by_tensor.setdefault(load.args[0], set()).add(tuple(size_key(at.terms.get(var, 0)) for at in load.args[1:]))
    both_sides = [load for load in loads if var not in load.free and set(order) - {var} <= load.free]
    return var == order[0] or any(len(factors) > 1 for factors in by_tensor.values()) or _has_twins(both_sides)


def _has_twins(loads: Sequence[Value]) -> bool:
    return len({load.args[0] for load in loads}) < len(loads)


def loop_nests_of(found: Iterable[Piece]) -> list[LoopNest]:
    """Pieces over the same rows share a loop nest if they share a sum or, having none, their main tensor."""
    groups: list[tuple[tuple[Var, ...], set[Hashable], list[Store]]] = []
    for given in sorted(found, key=lambda piece: not _sums(piece.store)):
        piece = next(filter(None, (_in_heads(given, rows, stores) for rows, _, stores in groups)), given)
        loads = {load.args[0] for load in walk([piece.store.value]) if load.op == "load"}
        wanted: set[Hashable] = set(_sums(piece.store)) or {piece.main and piece.main.args[0]}
        group = next((group for group in groups if group[0] == piece.rows and group[1] & wanted), None)
        if group is None:
            groups.append(group := (piece.rows, set(), []))
        group[1].update(wanted, loads)
        group[2].append(piece.store)
    nests = [_sharing_loads(LoopNest(rows, tuple(stores))) for rows, _, stores in groups]
    if any(head != nest.rows[-1] for nest in nests for total in nest.reductions for head in total.args[2:]):
        raise Unsupported("its statistics span other axes than its results do")
    if fault := next(filter(None, map(vectors.fault, nests)), None):
        raise Unsupported(fault)
    return nests


def _in_heads(piece: Piece, rows: tuple[Var, ...], stores: Sequence[Store]) -> Piece | None:
    """Return a piece with no sum in the rows of `stores`, if those cut its row into heads and compute its value.

    So a residual sum is stored by the program that normalises it and quantises it in blocks.
    """
    lanes, head = lanes_of(piece.store.place), rows[-1]
    if piece.main is None or len(lanes) != 1 or len(rows) != len(piece.rows) + 1 or _sums(piece.store):
        return None
    outer, width = list(zip(piece.rows, rows, strict=False)), lanes[0].extent
    if not (isinstance(head.extent, int) and isinstance(width, int) and width % head.extent == 0):
        return None
    known = {old: Index.of(new) for old, new in outer}
    known[lanes[0]] = Index.of(head) * (width // head.extent) + Var(LANE, width // head.extent)
    value = substitute(piece.store.value, known)
    computed = walk((store.value for store in stores), lambda found: found.op not in REDUCTIONS)
    if not all(same(old.extent, new.extent) for old, new in outer) or value.op == "load" or value not in computed:
        return None
    index = tuple(substitute(at, known) for at in piece.store.index)
    return Piece(rows, Store(piece.store.tensor, index, value), substitute(piece.main, known))


def _sums(store: Store) -> list[Value]:
    return [found for found in walk([store.value]) if found.op in REDUCTIONS]


def _sharing_loads(nest: LoopNest) -> LoopNest:
    """Each sum runs over the same runs of lanes as the stores do, if those cover it, so that a row is loaded once."""
    stored = [*(store.value for store in nest.stores), *(each.args[0] for each in nest.values if each.op == VECTOR)]
    outside = walk(stored, lambda found: found.op not in REDUCTIONS)
    loads, done = [load for load in outside if load.op == "load"], {}

    def rebuilt(part: Value) -> Value:
        if part not in done and part.op != "load":
            again = Value(part.op, *(rebuilt(arg) if isinstance(arg, Value) else arg for arg in part.args))
            done[part] = _resummed(again, loads, nest.rows[-1]) if REDUCTIONS.get(part.op) else again
        return done.get(part, part)

    return LoopNest(nest.rows, tuple(Store(store.tensor, store.index, rebuilt(store.value)) for store in nest.stores))


def _resummed(total: Value, loads: Sequence[Value], head: Var) -> Value:
    body, lane, *heads = total.args
    inner = walk([body], lambda found: found.op not in REDUCTIONS)
    own = max((load for load in inner if load.op == "load" and lane in load.free), key=elements, default=None)
    if own is None or not isinstance(lane.extent, int):
        return total
    runs = [run for load in loads if (run := _run_of(own, lane, load)) is not None]
    free = set() if head in total.free or heads else {head}
    runs = [run for run in runs if len(lanes_of(run)) == 1 and run.free <= {*lanes_of(run), *free}]
    if not all(isinstance(size, int) for run in runs for size in _sizes(run)) or not _cover(runs, lane.extent):
        return total
    sums = [Value(total.op, substitute(body, {lane: run}), *lanes_of(run), *heads, *run.free & free) for run in runs]
    while len(sums) > 1:
        sums[:2] = [Value(REDUCTIONS[total.op], *sums[:2])]
    return sums[0]


def _run_of(own: Value, lane: Var, other: Value) -> Index | None:
    """Return what `lane` must be for one load to be the other."""
    dims = [dim for dim, at in enumerate(own.args) if dim and lane in at.free]
    if other.args[0] is not own.args[0] or len(dims) != 1 or size_key(own.args[dims[0]].terms.get(lane, 0)) != 1:
        return None
    run = other.args[dims[0]] - own.args[dims[0]].without(lane)
    affine = all(isinstance(term, Var) for term in run.terms)
    return run if affine and substitute(own, {lane: run}) == other else None


def _sizes(run: Index) -> list[Size]:
    return [run.constant, *run.terms.values(), *(var.extent for var in run.free)]


def _cover(runs: Sequence[Index], extent: int) -> bool:
    """Return whether they take each value below `extent` once."""
    if sum(math.prod(var.extent for var in run.free) for run in runs) != extent:
        return False
    taken: set[int] = set()
    for run in runs:
        reached = [run.constant]
        for var, factor in run.terms.items():
            reached = [at + factor * step for at in reached for step in range(var.extent)]  # type: ignore[union-attr]
        taken.update(reached)
    return taken == set(range(extent))
