"""The loads and stores of one program: variables as ranges, indices as addresses, and their masks."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fuse_kernels.ir.nodes import (
    BOUNDED,
    CLAMPED,
    COLUMN,
    DIVISIONS,
    LANE,
    TERM,
    Index,
    LoopNest,
    Part,
    Store,
    Value,
    Var,
    lanes_of,
    walk,
)
from fuse_kernels.sizes import Size, last_offset, same, size_key, surely

from .source import TYPES, Source
from .tiling import Tiling

SPLITS = (2, 4)  # Lanes of these strides are read as one dense run and taken apart in registers.


def address(tensor: Tensor, index: Sequence[Index]) -> Index:
    """A quotient and its remainder that only undo a reshape are joined again."""
    total = sum((at * stride for at, stride in zip(index, tensor.stride(), strict=True)), Index())
    for term in list(total.terms):
        if isinstance(term, Value) and term.op == "remainder" and term in total.terms:
            quotient, factor = Value("quotient", *term.args), total.terms[term]
            if quotient in total.terms and same(total.terms[quotient], factor * term.args[1].constant):
                total = total.without(term, quotient) + term.args[0] * factor
    return total


def lane_stride(at: Index) -> Size:
    return next((at.terms.get(lane, 0) for lane in lanes_of(at)), 0)


class Memory:
    """`start` holds the first head and the first lane of the chunk that is being written."""

    splits: tuple[int, ...] = SPLITS

    def __init__(
        self, source: Source, nest: LoopNest, tiling: Tiling, tensors: Mapping[Any, Tensor], row: str, slot: str
    ):
        self.source, self.nest, self.tiling, self.tensors = source, nest, tiling, tensors
        self.head = nest.rows[-1]
        self.start: dict[str, int | str] = {self.head.name: 0, LANE: 0}
        self.known: dict[tuple[Any, ...], Any] = {}
        self.checks: list[str] = []  # of indices from data, yet to be written; accesses are masked meanwhile
        self.row_mask: str | None = None
        self.rows = self._rows(row, slot)
        self.top = len(source.lines) if tiling.early_loads and tiling.chunks != "looped" else None
        self.vector = tiling.vector or self._vector()

    def _vector(self) -> int:
        """Return the lanes of one thread. With as many in every access, no value has to move between threads."""

        def spacing(access: Value) -> int:
            stride = size_key(lane_stride(address(self.tensors[access.args[0]], access.args[1:])))
            return stride if stride in self.splits else 1

        def size(access: Value) -> int:
            return self.tensors[access.args[0]].itemsize * spacing(access)

        split = min((size(load) for load in self.nest.loads if spacing(load) > 1), default=1)
        return max(16 // max(2, split, *(size(store.place) for store in self.nest.stores)), 1)

    def _rows(self, row: str, slot: str) -> dict[Var, str]:
        let, tiling, nest = self.source.let, self.tiling, self.nest
        if tiling.chunks == "spread":
            columns = self.source.fixed(tiling.columns(nest))
            self.start[LANE], slot = let(f"{slot} % {columns} * {tiling.lanes}"), let(f"{slot} // {columns}")
        found = self._unravel(row, tiling.outer(nest))
        if not nest.across_heads:
            inner = nest.rows[len(found) :]
            count, rows = math.prod(var.extent for var in inner), let(f"{slot} * {tiling.rows} + {self._column()}")
            if not same(count % tiling.rows, 0):
                self.row_mask = let(f"{rows} < {self.source.varying(count)}")
            found |= self._inner_rows(rows, inner)
        return found

    def _inner_rows(self, flat: str, variables: Sequence[Var]) -> dict[Var, str]:
        return self._unravel(flat, variables)

    def _unravel(self, flat: str, variables: Sequence[Var]) -> dict[Var, str]:
        found = {}
        for var in variables[:0:-1]:
            extent = (self.source.fixed if var == self.head else self.source.varying)(var.extent)
            found[var] = self.source.let(f"({flat} % {extent}).to(tl.int64)")
            flat = self.source.let(f"{flat} // {extent}")
        return found | {var: self.source.let(f"{flat}.to(tl.int64)") for var in variables[:1]}

    def rows_of(self, part: Part) -> int:
        """Return the rows of the tile that holds it."""
        return self.tiling.rows

    def _column(self) -> str:
        return f"tl.arange(0, {self.tiling.rows})[:, None]"

    # Each thing is computed once for each chunk that it depends on.

    def once(self, key: Hashable, part: Part, make: Callable[[], Any]) -> Any:
        whole = (key, part, *(self.start[name] for name in self.start if any(var.name == name for var in part.free)))
        if whole not in self.known:
            self.known[whole] = make()
        return self.known[whole]

    @contextlib.contextmanager
    def keeping_place(self) -> Iterator[None]:
        before = dict(self.start)
        yield
        self.start = before

    @contextlib.contextmanager
    def in_chunks_of(self, lanes: int) -> Iterator[None]:
        """Hold chunks of another width than the tiling's, with loads of their own."""
        tiling, known = self.tiling, self.known
        self.tiling = dataclasses.replace(tiling, lanes=lanes, chunks="held")
        self.known = {key: text for key, text in known.items() if not lanes_of(key[1])}
        yield
        self.tiling, self.known = tiling, known

    def head_chunks(self, part: Part) -> Iterator[None]:
        with self.keeping_place():
            chunked = self.nest.across_heads and self.head in part.free
            for first in range(0, self.head.extent if chunked else 1, self.tiling.rows):
                self.start[self.head.name] = first
                yield None

    def lane_chunks(self, lane: Var | None) -> Iterator[None]:
        with self.keeping_place():
            if lane is None or self.tiling.chunks == "spread":
                yield None
            elif self.tiling.chunks == "held":
                for first in range(0, lane.extent, self.tiling.lanes):
                    self.start[LANE] = first
                    yield None
            else:
                outside, earlier, self.start[LANE] = dict(self.known), len(self.checks), self.source.name()
                steps = f"range(0, {self.source.fixed(lane.extent)}, {self.tiling.lanes})"
                with self.source.block(f"for {self.start[LANE]} in {steps}"):
                    yield None
                    self.write_checks(earlier)
                self.known = outside

    def write_checks(self, first: int = 0) -> None:
        """Write the checks right behind early loads, where the branch keeps the assembler from putting off the load of
        an index.
        """
        if self.checks[first:]:
            self.source.line(f'tl.device_assert({" & ".join(self.checks[first:])}, "index out of bounds")', self.top)
            del self.checks[first:]

    def _let(self, text: str) -> str:
        name = self.source.let(text, self.top)
        self.top = self.top and self.top + 1
        return name

    # Indices and masks

    def _lanes(self, spacing: int = 1, in_vectors: bool = False) -> str:
        lanes = f"tl.arange(0, {self.tiling.lanes * spacing})"
        if in_vectors and self.vector < self.tiling.lanes:  # a hint on the sum would be folded away with a start of 0
            lanes = f"tl.max_contiguous({lanes}, {self.vector * spacing})"
        return f"({self.start[LANE]} * {spacing} + {lanes}[None, :])"

    def _term(self, term: Var | Value) -> str:
        if isinstance(term, Value) and term.op in DIVISIONS:
            return self.once("term", term, lambda: self._let(self._division(term.op, *term.args)))
        if isinstance(term, Value) and term.op == CLAMPED:
            return self.once("term", term, lambda: self._let(self._clamped(*term.args)))
        if isinstance(term, Value):
            return self._bounded(term)[0] if term.op in BOUNDED else f"{self.load(term)}.to(tl.int64)"
        if term.name == LANE:
            return f"{self._lanes()}.to(tl.int64)"
        if term.name in (TERM, COLUMN):
            return f"tl.arange(0, {term.extent})[{':, None' if term.name == TERM else 'None, :'}]"
        return self.rows.get(term) or f"({self.start[term.name]} + {self._column()}).to(tl.int64)"

    def _division(self, op: str, index: Index, size: Index) -> str:
        if isinstance(divisor := size.constant, int) and not divisor & (divisor - 1):
            step = f">> {divisor.bit_length() - 1}" if op == "quotient" else f"& {divisor - 1}"
            return f"({self.index(index)}) {step}"
        return f"{op}({self.index(index)}, {self.source.fixed(divisor, wide=True)})"

    def _clamped(self, index: Index, size: Index) -> str:
        """It is computed in 32 bits where that is known to do, since a filter has one for each tap."""
        wide = not all(surely(abs(bound) < 2**30) for bound in (*(index.bounds() or [2**30]), size.constant))
        start = f"({self.index(Index(index.terms))}){'' if wide else '.to(tl.int32)'}"
        given, last = (
            f"{start} + {self.source.fixed(index.constant, wide)}",
            self.source.varying(size.constant - 1, wide),
        )
        return f"tl.minimum(tl.maximum({given}, 0), {last}).to(tl.int64)"

    def index(self, index: Index) -> str:
        """Return the source of an index, in 64 bits."""
        terms = []
        for term, factor in index.terms.items():
            size = self.source.varying if term in self.nest.rows[:-1] else self.source.fixed
            terms.append(f"{self._term(term)} * {size(factor, wide=True)}")
        return " + ".join([*(terms or ["tl.zeros((1, 1), tl.int64)"]), self.source.fixed(index.constant, wide=True)])

    def _bounded(self, value: Value) -> tuple[str, str]:
        """Return an index from data, and whether it is in range."""

        def make() -> tuple[str, str]:
            index, size = self._let(self.index(value.args[0])), self.source.varying(value.args[1].constant, wide=True)
            if value.op == "wrap":
                index = self._let(f"tl.where({index} < 0, {index} + {size}, {index})")
            valid = self._let(f"({index} >= 0) & ({index} < {size})")
            if value.op == "wrap":
                unused = f" | ~({mask})" if (mask := self.mask(value.args[0])) else ""
                self.checks.append(f"({valid}{unused})")
            return index, valid

        return self.once("bounded", value, make)

    def mask(self, part: Part, spacing: int = 1, rows: bool = True) -> str:
        """Return where the variables of `part`, and its indices from data, are in range.

        Empty if that is everywhere.
        """
        masks = [self._bounded(value)[1] for value in walk([part] * rows) if value.op in BOUNDED]
        if rows and self.row_mask and not part.free.isdisjoint(self.nest.rows[len(self.tiling.outer(self.nest)) :]):
            masks.append(self.row_mask)
        for var in sorted(part.free, key=lambda var: var.name):
            if var.name == LANE and not self._fills(var, self.tiling.lanes):
                masks.append(self._lane_mask(var, spacing))
            elif var == self.head and self.nest.across_heads and not self._fills(var, self.tiling.rows):
                masks.append(f"({self._term(var)} < {var.extent})")
        return " & ".join(masks)

    def _lane_mask(self, lane: Var, spacing: int) -> str:
        return f"({self._lanes(spacing)} < {self.source.fixed(lane.extent * spacing)})"

    def _fills(self, var: Var, block: int) -> bool:
        start = self.start[var.name]
        return surely(start + block <= var.extent) if isinstance(start, int) else same(var.extent % block, 0)

    def _pointers(self, tensor: Any, at: Index, spacing: int) -> str:
        lanes = lanes_of(at)
        if size_key(lane_stride(at)) != spacing or lanes_of(at.without(*lanes)):
            return f"{tensor} + ({self.index(at)})"
        run, whole = self._lanes(spacing, in_vectors=True), f"tl.zeros(({self.rows_of(at)}, 1), tl.int32)"
        return f"{tensor} + ({self.index(at.without(*lanes))}) + {whole} + {run}"

    def _access(self, tensor: Any, at: Index, place: Value, spacing: int = 1) -> tuple[str, str]:
        """Return the pointers and their mask. With `spacing`, they cover the elements between the lanes too."""
        pointers, mask = self._pointers(tensor, at, spacing), self.mask(place, spacing)
        if mask and place.free - at.free:  # a variable along which the tensor is broadcast
            pointers += f" + ({mask}).to(tl.int32) * 0"
        return pointers, mask

    # Loads and stores

    def load(self, load: Value) -> str:
        """Load in the tensor's own dtype. An index from data that is out of range gives NaN."""
        name, tensor = load.args[0], self.tensors[load.args[0]]
        if not tensor.ndim:
            dtype = TYPES.get(tensor.dtype, "tl.int64")
            return self.once("load", load, lambda: self._let(f"scalar({name}, {dtype})[None, None]"))
        at = address(tensor, load.args[1:])
        spacing = size_key(lane_stride(at))
        if spacing in self.splits and isinstance(at.constant, int) and not lanes_of(at.without(*lanes_of(at))):
            phase = at.constant % spacing
            if (bounds := at.bounds()) and surely(bounds[1] - phase + spacing - 1 <= last_offset(tensor)):
                return self.once((name, load.free), at - phase, lambda: self._split(load, at - phase, spacing))[phase]
        return self.once("load", load, lambda: self._load(load, at, 1))

    def _load(self, load: Value, at: Index, spacing: int) -> str:
        pointers, mask = self._access(load.args[0], at, load, spacing)
        skips = self.tensors[load.args[0]].is_floating_point() and any(part.op == "within" for part in walk([load]))
        other = 'float("nan")' if skips else "0.0" if self.dtype(load.args[0]).is_floating_point else "0"
        return self._let(f"tl.load({pointers}{f', {mask}, {other}' * bool(mask)}{self._load_options(load)})")

    def _load_options(self, load: Value) -> str:
        return ""

    def _split(self, load: Value, at: Index, spacing: int) -> list[str]:
        shape = (self.tiling.rows, self.tiling.lanes, *[2] * (spacing // 2))
        parts = [f"tl.reshape({self._load(load, at, spacing)}, {shape})"]
        while len(parts) < spacing:
            halves = [self.source.let(f"tl.split({part})") for part in parts]
            parts = [f"{half}[{side}]" for side in (0, 1) for half in halves]
        return parts

    def groups(self) -> Iterator[list[Store]]:
        """Return the stores, with each two that fill the even and the odd lanes of one run together."""
        places = {(store.tensor, address(self.tensors[store.tensor], store.index)): store for store in self.nest.stores}
        while places:
            tensor, at = next(iter(places))
            paired = bool(self.splits) and size_key(lane_stride(at)) == 2 and not lanes_of(at.without(*lanes_of(at)))
            shifts = next((pair for pair in ((0, 1), (-1, 0)) if paired and (tensor, at + sum(pair)) in places), (0,))
            yield [places.pop((tensor, at + shift)) for shift in shifts]

    def pointers_of(self, store: Store, spacing: int = 1) -> tuple[str, str]:
        return self._access(store.tensor, address(self.tensors[store.tensor], store.index), store.place, spacing)

    def store(self, group: list[Store], values: list[str]) -> str:
        """Return the line that stores one chunk of values, which are in the tensor's dtype."""
        first, rows, lanes = group[0], self.tiling.rows, self.tiling.lanes if lanes_of(group[0].place) else 1
        values = [f"tl.broadcast_to({value}, ({rows}, {lanes}))" for value in values]
        value = f"tl.reshape(tl.join({', '.join(values)}), ({rows}, {2 * lanes}))" if len(group) > 1 else values[0]
        pointers, mask = self.pointers_of(first, len(group))
        if self.row_mask and first.place.free <= set(
            lanes_of(first.place)
        ):  # The tile has more rows than the only one.
            pointers += f" + ({self.row_mask}).to(tl.int32) * 0"
        masks = " & ".join(dict.fromkeys(filter(None, [*mask.split(" & "), self.row_mask])))
        return f"tl.store(tl.broadcast_to({pointers}, ({rows}, {lanes * len(group)})), {value}, {masks or None})"

    def dtype(self, tensor: Any) -> torch.dtype:
        return self.tensors[tensor].dtype
