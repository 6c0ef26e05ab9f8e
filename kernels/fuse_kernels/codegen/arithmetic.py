"""The values of a loop nest become Triton source: a straight run of loads, arithmetic and stores."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fuse_kernels.ir.nodes import (
    BUTTERFLY,
    CONVERSIONS,
    CORE,
    ELEMENT,
    FP8,
    JOINS,
    LANE,
    MATMUL,
    MOMENTS,
    REDUCTIONS,
    VECTOR,
    Index,
    Value,
    Var,
    lanes_of,
    number,
    walk,
)
from fuse_kernels.ir.primitives import COMPARISONS, PRIMITIVES
from fuse_kernels.op import FLOATS

from .aten_exact import reductions
from .aten_exact.orders import MEAN, ORDERS, VARIANCE
from .device_functions import PACKED
from .memory import Memory
from .source import TYPES

F32, F64 = torch.float32, torch.float64


class Arithmetic:
    """Writes one loop nest. A value stays 16 bits wide for as long as the arithmetic on it does."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.source, self.let = memory, memory.source, memory.source.let

    def write_nest(self, over: Mapping[Any, str]) -> None:
        memory, stores = self.memory, []
        for group in memory.groups():
            place, dtype = group[0].place, memory.dtype(group[0].tensor)
            for _ in memory.head_chunks(place):
                self._reduce_first([store.value for store in group])
                for _ in memory.lane_chunks(next(iter(lanes_of(place)), None)):
                    stores.append(memory.store(group, [self.typed(store.value, dtype) for store in group]))
                    if memory.tiling.chunks == "looped":
                        self.source.line(stores.pop())
        written = {over.get(store.tensor, store.tensor) for store in memory.nest.stores}
        if any(load.args[0] in written for load in memory.nest.loads):  # several threads may read one element
            self.source.line("tl.debug_barrier()")
        for line in stores:  # a load cannot be moved in front of a store, so these come last
            self.source.line(line)
        memory.write_checks()

    def _reduce_first(self, values: Sequence[Value]) -> None:
        """Write the reductions first, so that no loop over a row stands inside another."""
        for value in walk(values, lambda value: not _reductions(value)):
            if _reductions(value):
                self.held(value)

    def typed(self, value: Value, dtype: torch.dtype) -> str:
        if value.op == "number":
            full = f"tl.full((1, 1), {value.args[0]!r}, {TYPES[F64 if dtype == F64 else F32]})"
            return full if dtype.itemsize > 2 else f"e4m3({full})" if dtype == FP8 else f"{full}.to({TYPES[dtype]})"
        if self._dtype(value) == dtype:
            return self.held(value)
        return self.memory.once(dtype, value, lambda: self.let(self._converted(value, dtype)))

    def _converted(self, value: Value, dtype: torch.dtype) -> str:
        own = self._dtype(value)
        if dtype == FP8 and value.op == "byte":
            return f"{self.held(value)}.to(tl.float8e4nv, bitcast=True)"
        if dtype == FP8 and (unclamped := _saturated(value)):  # as the card's own conversion does
            return f"{self.typed(unclamped, F32)}.to(tl.float8e4nv)"
        if dtype == FP8:
            return f"e4m3({self.typed(value, F32)})"
        if dtype == torch.int8:
            return f"int8({self.typed(value, F64 if own == F64 else F32)})"
        if dtype == F32 and value.op == "neg":
            return f"{self.typed(value.args[0], F32)} * -1.0"
        if dtype == F32 and value.op in CONVERSIONS and own.itemsize == 2 and not self._is_packed(value):
            return f"rounded({self.typed(value.args[0], F32)}, {TYPES[own]})"  # one instruction where casts take two
        return f"{self.held(value) if F32 in (own, dtype) else self.typed(value, F32)}.to({TYPES[dtype]})"

    def held(self, value: Value) -> str:
        """Return the value in its own dtype."""
        return self.memory.once("held", value, lambda: self._compute(value))

    def _dtype(self, value: Value) -> torch.dtype:
        if value.op == "load":
            return self.memory.dtype(value.args[0])
        if value.op in CONVERSIONS:
            return CONVERSIONS[value.op]
        if value.op == "byte":
            return torch.uint8
        if value.op in (BUTTERFLY, MATMUL):
            return F32
        if value.op in (VECTOR, ELEMENT, *JOINS):  # These only move values.
            dtypes = {self._dtype(arg) for arg in value.args if isinstance(arg, Value)}
            return dtypes.pop() if len(dtypes) == 1 else F64 if F64 in dtypes else F32
        if value.op == "neg" and self._dtype(value.args[0]) in (*FLOATS, F64):
            return self._dtype(value.args[0])
        wide = functools.partial(any, (self._dtype(arg) == F64 for arg in value.args if isinstance(arg, Value)))
        return F64 if self.memory.once("wide", value, wide) else F32

    def _fits(self, value: Value, dtype: torch.dtype) -> bool:
        if value.op == "number":
            return torch.tensor(value.args[0], dtype=dtype, device="cpu").item() == value.args[0]
        return self._dtype(value) == dtype

    def _is_packed(self, rounding: Value) -> bool:
        (step,), dtype = rounding.args, CONVERSIONS[rounding.op]
        return dtype.itemsize == 2 and step.op in PACKED and all(self._fits(arg, dtype) for arg in step.args)

    def _compute(self, value: Value) -> str:
        op, args, dtype = value.op, value.args, self._dtype(value)
        if op == "load":
            return self.memory.load(value)
        if op == CORE:  # A template hands it in.
            return CORE
        if op == "byte":
            return self.let(f"byte({self.held(args[0])}, {self.memory.index(args[1])})")
        if op == "size":
            return self.let(f"tl.zeros((1, 1), tl.float32) + {self.source.varying(args[0].constant)}")
        if op in (VECTOR, *JOINS, BUTTERFLY, MATMUL, ELEMENT):
            return self._on_vectors(op, *args, dtype)  # type: ignore[call-arg]
        if op in MOMENTS:
            return self.memory.once("moments", Value("mean", *args), lambda: self._moments(*args))[MOMENTS.index(op)]
        if op in ORDERS:
            together = Value(MEAN if op == VARIANCE else op, *args)
            return self.memory.once("ordered", together, lambda: self._ordered(op, *args))[op]
        if parts := _reductions(value):
            return self._reduce(parts, dtype)
        if op == "neg" and dtype.itemsize == 2:
            op, args = "mul", (args[0], number(-1))
        elif op == "div" and dtype == F32 and _multiplies_instead(*args):
            op, args = "mul", (args[0], number(1 / args[1].args[0]))
        elif op == "add" and dtype == F32 and number(1) in args and (tanh := _one_of(args, "tanh")):
            return self.let(f"one_plus_tanh({self.typed(tanh.args[0], F32)})")
        elif op in CONVERSIONS:
            if not self._is_packed(value):
                return self.typed(args[0], dtype)
            op, args = args[0].op, args[0].args
        texts = [self.typed(arg, dtype) for arg in args]
        if dtype.itemsize == 2:
            return self.let(f"packed({PACKED.index(op)}, {', '.join(texts)})")
        if op == "div" and args[1].op == "exp2" and args[1].args[0].op == "ceil":
            return self.let(f"divided({', '.join(texts)}, True)")
        return self.let(PRIMITIVES[op].triton.format(*texts) + f".to({TYPES[dtype]})" * (op in COMPARISONS))

    def _on_vectors(self, op: str, first: Value, second: Any, dtype: torch.dtype) -> str:
        if op == VECTOR:
            return self._vector(first, second, dtype)
        if op == ELEMENT:
            chunks = self.memory.once("chunks", first, lambda: self._chunks(first, lanes_of(second)[0].extent))
            return chunks[int(self.memory.start[LANE]) // self.memory.tiling.lanes]
        if op == BUTTERFLY:
            return self.let(f"{op}({self.typed(first, F32)}, {second.constant})")
        dtype = self._dtype(second) if op == MATMUL else dtype
        return self.let(f"{op}({self.typed(first, dtype)}, {self.typed(second, dtype)})")

    def _vector(self, body: Value, lane: Var, dtype: torch.dtype) -> str:
        memory = self.memory
        self._reduce_first([body])
        with memory.in_chunks_of(lane.extent) if lane.extent < memory.tiling.lanes else contextlib.nullcontext():
            shape = (memory.tiling.rows, memory.tiling.lanes)
            chunks = [f"tl.broadcast_to({self.typed(body, dtype)}, {shape})" for _ in memory.lane_chunks(lane)]
        while len(chunks) > 1:
            chunks = [f"cat({low}, {high})" for low, high in zip(chunks[::2], chunks[1::2], strict=True)]
        return self.let(chunks[0])

    def _chunks(self, vector: Value, width: int) -> list[str]:
        chunks = [self.held(vector)]
        while len(chunks) * self.memory.tiling.lanes < width:
            pairs = [self.let(f"halves({chunk})") for chunk in chunks]
            chunks = [f"{pair}[{side}]" for pair in pairs for side in (0, 1)]
        return chunks

    def _ordered(self, op: str, body: Value, lane: Var) -> dict[str, str]:
        self._reduce_first([body])
        return reductions.write(self.memory, op, lane, lambda: self.typed(body, F32))

    def _moments(self, body: Value, lane: Var) -> list[str]:
        """Take the moments in ATen's order if no value has to change threads for that, and otherwise by two sums."""
        tiling, count = self.memory.tiling, lane.extent
        halves_evenly = isinstance(count, int) and count >= tiling.lanes >= 4 and not count & (count - 1)
        in_one_thread = min(self.memory.vector, tiling.rows * tiling.lanes // (32 * tiling.warps)) >= 4
        if not (halves_evenly and in_one_thread and tiling.chunks == "held" and self._dtype(body) != F64):
            mean = Value("div", Value("sum", body, lane), size := Value("size", Index.of(count)))
            centred = Value("sub", body, mean)
            return [self.held(mean), self.held(Value("div", Value("sum", Value("mul", centred, centred), lane), size))]
        self._reduce_first([body])
        pairs = [
            self.let(f"of_fours(tl.broadcast_to({self.typed(body, F32)}, ({tiling.rows}, {tiling.lanes})))")
            for _ in self.memory.lane_chunks(lane)
        ]
        while half := len(pairs) // 2:
            partners = zip(pairs[:half], pairs[half:], strict=True)
            pairs = [self.let(f"merged({a}[0], {a}[1], {b}[0], {b}[1])") for a, b in partners]
        (pair,) = pairs
        for _ in range((tiling.lanes // 8).bit_length()):
            pair = self.let(f"halved({pair}[0], {pair}[1])")
        return [f"{pair}[0]", f"{pair}[1]"]

    def _reduce(self, parts: list[Value], dtype: torch.dtype) -> str:
        memory, adds = self.memory, parts[0].op == "sum"
        nothing = "0.0" if adds else 'float("-inf")'
        rows = max(map(memory.rows_of, parts))
        total = self.let(f"tl.full(({rows}, {memory.tiling.lanes}), {nothing}, {TYPES[dtype]})")
        for body, lane, *heads in (part.args for part in parts):
            over = Value("over", lane, *heads)
            for _ in memory.head_chunks(over) if heads else [None]:
                self._reduce_first([body])
                for _ in memory.lane_chunks(lane):
                    factors = body.args if body.op == "mul" else [body]  # the order of a sum is free, so FMAs may do
                    term = " * ".join(self.typed(factor, dtype) for factor in factors)
                    term = f"tl.where({mask}, {term}, {nothing})" if (mask := memory.mask(over, rows=False)) else term
                    self.source.line(f"{total} += {term}" if adds else f"{total} = larger({total}, {term})")
        for axis in (1, 0) if heads else (1,):
            total = f"tl.sum({total}, {axis}, keep_dims=True)" if adds else f"amax({total}, {axis})"
        return self.let(total)


def _one_of(values: Sequence[Value], op: str) -> Value | None:
    return next((value for value in values if value.op == op), None)


def _multiplies_instead(dividend: Value, divisor: Value) -> bool:
    """A division multiplies by the reciprocal where that is exact, and for a mean, which eager takes so."""
    if divisor.op != "number" or not 2**-64 < divisor.args[0] < 2**64:
        return False
    return math.frexp(divisor.args[0])[0] == 0.5 or {part.op for part in _reductions(dividend)} == {"sum"}


def _saturated(value: Value) -> Value | None:
    """Return what it clamps to the range of fp8, if that is all it does."""
    limits = {"min": number(torch.finfo(FP8).max), "max": number(torch.finfo(FP8).min)}
    while value.op in limits and value.args[1] == limits.pop(value.op):
        value = value.args[0]
        if not limits:
            return value
    return None


def _reductions(value: Value) -> list[Value]:
    """Return the reduction that it is, or those of one kind that it joins. They cross the threads as one."""
    if value.op not in REDUCTIONS.values():
        return [value] * (value.op in REDUCTIONS)
    left = _reductions(value.args[0])
    right = left and _reductions(value.args[1])
    kinds = {(REDUCTIONS[part.op], part.args[2:]) for part in left + right}
    return left + right if right and kinds == {(value.op, left[0].args[2:])} else []
