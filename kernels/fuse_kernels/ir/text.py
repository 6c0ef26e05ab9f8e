"""Row programs as text, which is how an op is given one:

    y0 = empty(bf16, [n0, 8, 128], [0, 1, 2])
    for i0, h in rows(n0, 8):
        t0 = x0[i0, h, j128]
        y0[i0, h, j128] = bf16(t0 * rsqrt(sum(t0 * t0, j128) / 128.0 + 1e-06))

`x0`, ... are the op's inputs, `y0`, ... its outputs and `n0`, ... its sizes. `j128` is the lane variable of that
extent, and `jn0` one whose extent is `n0`. The functions are those of `primitives`, in fp32 unless an operand is
fp64. A loop nest over `invariant_rows` gives each row the same bits, however many there are.
"""

import ast
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from fuse_kernels.codegen.aten_exact.orders import ORDERS
from fuse_kernels.sizes import Size, plain, size_key

from .nodes import (
    BOUNDED,
    BUTTERFLY,
    CLAMPED,
    COLUMN,
    CONVERSIONS,
    CORE,
    DIVISIONS,
    ELEMENT,
    JOINS,
    LANE,
    MATMUL,
    REDUCTIONS,
    TERM,
    Index,
    LoopNest,
    Program,
    Result,
    Store,
    Value,
    Var,
    children,
    lanes_of,
    number,
    walk,
)
from .primitives import BINARY, INFIX, PRIMITIVES

LINE_BREAK = "|"  # in a graph, since Inductor copies the arguments of nodes into one-line comments
LOOPS = ("rows", "invariant_rows")  # by `LoopNest.invariant`
ARITIES = {name: primitive.arity for name, primitive in PRIMITIVES.items()} | dict.fromkeys([*CONVERSIONS, CORE], 1)
ARITIES |= dict.fromkeys([*JOINS, MATMUL], 2)
INDEX_STEPS = (*BOUNDED, *DIVISIONS, CLAMPED)
DTYPE_NAMES = {dtype: name for name, dtype in CONVERSIONS.items()}


class _Writer:
    def __init__(self, names: Mapping[Hashable, str]) -> None:
        self.names = names
        self.sizes: dict[Hashable, Size] = {}
        self.named: dict[Value, str] = {}

    def program(self, program: Program) -> str:
        lines = [
            f"{self.names.get(tensor, tensor)} = empty({DTYPE_NAMES[result.dtype]}, "
            f"[{', '.join(map(self._size, result.shape))}], {list(result.order)})"
            for tensor, result in program.results.items()
        ]
        for nest in program.nests:
            extents = ", ".join(self._size(var.extent) for var in nest.rows)
            lines.append(f"for {', '.join(var.name for var in nest.rows)} in {LOOPS[nest.invariant]}({extents}):")
            lines += [f"    {line}" for line in self._statements(nest)]
        return "\n".join(lines)

    def _statements(self, nest: LoopNest) -> list[str]:
        uses = Counter(child for value in nest.values for child in children(value))
        uses.update(store.value for store in nest.stores)
        lines: list[str] = []
        self.named = {}
        for value in nest.values:
            if uses[value] > 1 and value.op != "number":
                lines.append(f"t{len(lines)} = {self._value(value)}")
                self.named[value] = f"t{len(lines) - 1}"
        return lines + [f"{self._load(store.place)} = {self._value(store.value)}" for store in nest.stores]

    def _size(self, size: Size) -> str:
        if isinstance(size := plain(size), int):
            return str(size)
        self.sizes.setdefault(size_key(size), size)
        return f"n{list(self.sizes).index(size_key(size))}"

    def _index(self, index: Index) -> str:
        parts = [
            self._value(term) if size_key(factor) == 1 else f"{self._size(factor)} * {self._value(term)}"
            for term, factor in index.terms.items()
        ]
        return " + ".join(parts + [self._size(index.constant)] * (size_key(index.constant) != 0 or not parts))

    def _load(self, load: Value) -> str:
        return f"{self.names.get(load.args[0], load.args[0])}[{', '.join(map(self._index, load.args[1:])) or '()'}]"

    def _value(self, value: Any, binding: int = 0) -> str:
        if isinstance(value, Var):
            return value.name + self._size(value.extent) if value.name in (LANE, TERM, COLUMN) else value.name
        if isinstance(value, Index):
            return self._index(value)
        if value in self.named:
            return self.named[value]
        if value.op == "number":
            return repr(value.args[0])
        if value.op == "load":
            return self._load(value)
        if value.op not in INFIX:
            return f"{value.op}({', '.join(map(self._value, value.args))})"
        sign, own = INFIX[value.op]
        joined = f"{self._value(value.args[0], own)} {sign} {self._value(value.args[1], own + 1)}"
        return f"({joined})" if own < binding else joined


def text_of(program: Program, names: Mapping[Hashable, str] | None = None) -> tuple[str, list[Size]]:
    """Return the text and its symbolic sizes. Tensors that are no names already are called by their `names`."""
    writer = _Writer(names or {})
    return writer.program(program), list(writer.sizes.values())


def parse(text: str, sizes: Sequence[Size]) -> Program:
    """Raise ValueError on anything but a row program. Its tensors are their names."""
    try:
        statements = ast.parse(text.replace(LINE_BREAK, "\n")).body
    except SyntaxError as error:
        raise ValueError(f"{text!r} is not a row program") from error
    reader = _Reader(sizes)
    results, nests = {}, []
    for statement in statements:
        match statement:
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Call(func=ast.Name(id="empty"), args=[ast.Name(id=dtype), ast.List(shape), ast.List(order)]),
            ) if dtype in CONVERSIONS:
                results[name] = Result(CONVERSIONS[dtype], *(tuple(map(reader.size, part)) for part in (shape, order)))
            case ast.For(target=target, iter=ast.Call(func=ast.Name(id=loop), args=extents), body=body) if (
                loop in LOOPS
            ):
                nests.append(reader.nest(_items(target), extents, body, bool(LOOPS.index(loop))))
            case _:
                raise _refusal(statement)
    return Program(results, tuple(nests))


def text_of_function(value: Value, parameters: Sequence[Value]) -> str:
    """Return the text of a pointwise function. Each parameter is a load, with no index, of its name."""
    writer = _Writer({})
    writer.named = {parameter: parameter.args[0] for parameter in parameters}
    return writer._value(value)


def parse_function(text: str, parameters: Sequence[Value]) -> Value:
    """Raise ValueError on anything but a pointwise function of the parameters."""
    reader = _Reader(())
    reader.named = {parameter.args[0]: parameter for parameter in parameters}
    try:
        value = reader.value(ast.parse(text, mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"{text!r} is not a pointwise function") from error
    if any(part not in parameters and part.op not in (*PRIMITIVES, *CONVERSIONS, "number") for part in walk([value])):
        raise ValueError(f"{text!r} is not a pointwise function")
    return value


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _refusal(node: ast.AST) -> ValueError:
    return ValueError(f"cannot use {ast.unparse(node)!r} in a row program")


class _Reader:
    def __init__(self, sizes: Sequence[Size]) -> None:
        self.sizes = {f"n{place}": size for place, size in enumerate(sizes)}
        self.rows: dict[str, Var] = {}
        self.named: dict[str, Value] = {}

    def nest(self, names: list[ast.expr], extents: list[ast.expr], body: list[ast.stmt], invariant: bool) -> LoopNest:
        self.rows = {name: Var(name, self.size(e)) for name, e in zip(map(ast.unparse, names), extents, strict=True)}
        self.named, stores = {}, []
        for statement in body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self.named[name] = self.value(value)
                case ast.Assign(targets=[ast.Subscript() as target], value=value):
                    place, stored = self.value(target), self.value(value)
                    if len(lanes_of(place)) > 1 or not set(lanes_of(stored)) <= place.free:
                        raise _refusal(statement)
                    stores.append(Store(place.args[0], place.args[1:], stored))
                case _:
                    raise _refusal(statement)
        return LoopNest(tuple(self.rows.values()), tuple(stores), invariant)

    def size(self, node: ast.expr) -> Size:
        if (index := self.index(node)).terms:
            raise _refusal(node)
        return index.constant

    def variable(self, node: ast.expr) -> Var:
        name = ast.unparse(node)
        if name in self.rows:
            return self.rows[name]
        if re.fullmatch(rf"[{TERM}{COLUMN}]\d+", name):
            return Var(name[0], int(name[1:]))
        if re.fullmatch(rf"{LANE}\d+", name) or (name[0] == LANE and name[1:] in self.sizes):
            return Var(LANE, self.sizes[name[1:]] if name[1:] in self.sizes else int(name[1:]))
        raise _refusal(node)

    def index(self, node: ast.expr) -> Index:
        match node:
            case ast.Constant(value=int() as constant):
                return Index.of(constant)
            case ast.Name(id=name) if name in self.sizes:
                return Index.of(self.sizes[name])
            case ast.Name(id=name) if name not in self.named:
                return Index.of(self.variable(node))
            case ast.UnaryOp(op=ast.USub(), operand=inner):
                return self.index(inner) * -1
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self.index(left) + self.index(right)
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                return self.index(right) * self.size(left)
            case ast.Call(func=ast.Name(id=name), args=[inner, size], keywords=[]) if name in INDEX_STEPS:
                return Index.of(Value(name, self.index(inner), Index.of(self.size(size))))
            case ast.Subscript() | ast.Name():
                return Index.of(self.value(node))
        raise _refusal(node)

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(id=name) if name in self.named:
                return self.named[name]
            case ast.Constant(value=int() | float() as constant):
                return number(constant)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as constant)):
                return number(-constant)
            case ast.Subscript(value=ast.Name(id=name), slice=index):
                return Value("load", name, *map(self.index, _items(index)))
            case ast.Call(func=ast.Name(id="size"), args=[size], keywords=[]):
                return Value("size", Index.of(self.size(size)))
            case ast.Call(func=ast.Name(id="byte"), args=[inner, place], keywords=[]):
                if (converted := self.value(inner)).op in CONVERSIONS:
                    return Value("byte", converted, self.index(place))
            case ast.Call(func=ast.Name(id=name), args=[vector, index], keywords=[]) if name in (BUTTERFLY, ELEMENT):
                return Value(name, self.value(vector), self.index(index))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in BINARY:
                return Value(BINARY[type(op)], self.value(left), self.value(right))
            case ast.Call(func=ast.Name(id=name), args=[body, *over], keywords=[]) if name in REDUCTIONS and over:
                lane, *heads = map(self.variable, over)
                reduction = Value(name, self.value(body), lane, *heads)
                allowed = [[], list(self.rows.values())[-1:]] if REDUCTIONS[name] else [[]]
                in_vectors = name not in ORDERS or ORDERS[name].covers(lane.extent)
                if lane.name == LANE and heads in allowed and in_vectors and not lanes_of(reduction):
                    return reduction
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if ARITIES.get(name) == len(args):
                return Value(name, *map(self.value, args))
        raise _refusal(node)
