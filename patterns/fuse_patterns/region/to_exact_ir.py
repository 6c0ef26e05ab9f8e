"""Following lanes into the very steps that eager's CUDA kernels take. Raises Unsupported where those are not known."""

import math
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels import hardware
from fuse_kernels.codegen.aten_exact import orders
from fuse_kernels.ir.nodes import Index, Value, number
from fuse_kernels.ir.primitives import EXACT_FUNCTIONS
from fuse_kernels.sizes import (
    Size,
    is_dense,
    is_dense_in_any_order,
    plain,
    same,
    starts_at_a_vector,
    surely,
)
from fuse_patterns.fx.nodes import arguments, aten, fake, is_noop, is_number, is_tensor, source
from fuse_patterns.fx.plain_arithmetic import MOVING, is_plain, is_power_of_two, single

from .index_maps import At, is_move
from .index_ranges import Unsupported
from .supported_ops import COMPLEX, MAXIMA, SUMS, reduced_axes
from .to_ir import RegionToIR

AS_THEY_ARE = ("add", "sub", "mul", "neg", "abs", "round", "max", "min")
EXACT_NAMES = {name: exact for exact, name in EXACT_FUNCTIONS.items()}


def _unknown(what: str) -> Unsupported:
    return Unsupported(f"eager's bits are not established for {what}")


class RegionToExactIR(RegionToIR):
    def _at(self, node: Node, index: At, part: int | None) -> Value:
        if node in self.inside and not (is_move(node) or node.target in COMPLEX):
            _check(node)
        return super()._at(node, index, part)

    def _arithmetic(self, step: Any, node: Node, index: At) -> Value:
        computed = super()._arithmetic(step, node, index)
        if node.target is aten.addcmul.default and getattr(step, "function", None) == "add":
            return Value("fma", *computed.args[1].args, computed.args[0])
        return computed

    def _function(self, name: str, *args: Value) -> Value:
        if name in ("sigmoid", "silu"):
            divisor = Value("add", number(1), self._function("exp", Value("neg", *args)))
            return self._function("div", args[0] if name == "silu" else number(1), divisor)
        if name == "div" and args[0] == number(1):
            name, args = "reciprocal", args[1:]
        elif name == "div" and args[1].op == "number" and is_power_of_two(args[1].args[0]):
            name, args = "mul", (args[0], number(1 / args[1].args[0]))
        if name not in AS_THEY_ARE and name not in EXACT_NAMES:
            raise _unknown(name)
        return Value(EXACT_NAMES.get(name, name), *args)

    def _of_products(self, first: tuple[Value, Value], second: tuple[Value, Value], subtracts: bool) -> Value:
        product = Value("mul", *second)
        return Value("fma", *first, Value("neg", product) if subtracts else product)

    def _product(self, node: Node, whole_op: Node, index: At) -> Value:
        raise _unknown("a matrix product")

    def _ordered(self, op: str, node: Node, index: At, axes: list[int]) -> Value:
        total = self._sum(node, index, axes, lambda x: x)
        if total.op != "sum" or len(total.args) > 2 or not orders.ORDERS[op].covers(total.args[1].extent):
            raise _unknown(f"a sum over {list(map(plain, (fake(node).shape[axis] for axis in axes)))} like this one")
        return Value(op, *total.args)

    def _moments(self, node: Node, index: At, axes: list[int]) -> tuple[Value, Value]:
        mean = self._ordered(orders.MEAN, node, index, axes)
        return mean, Value(orders.VARIANCE, *mean.args)

    def _mean_square(self, node: Node, index: At, axes: list[int]) -> Value:
        return self._ordered(orders.MEAN_SQUARE, node, index, axes)

    def _norm(self, node: Node, whole_op: Node, index: At) -> Value:
        tensors = map(fake, filter(is_tensor, whole_op.all_input_nodes))
        if any(is_dense(given, range(given.ndim)) and not same(given.storage_offset() % 4, 0) for given in tensors):
            raise _unknown("a norm of a tensor that starts between two vectors")
        given = arguments(whole_op)
        if given.get("bias") is not None and given["weight"] is None:
            raise _unknown("a LayerNorm with a bias and no weight")
        return super()._norm(node, whole_op, index)

    def _moment(self, node: Node, whole_op: Node, index: At) -> Value:
        if whole_op.target in MAXIMA:
            return super()._moment(node, whole_op, index)
        x, axes = source(whole_op), reduced_axes(whole_op)
        if whole_op.target not in SUMS or len(axes) != 1 or fake(node).dtype != fake(x).dtype:
            raise _unknown(f"this {whole_op.target.overloadpacket.__name__}")  # type: ignore[union-attr]
        if not arguments(whole_op)["keepdim"]:
            index = (*index[: axes[0]], Index(), *index[axes[0] :])
        width, rows = plain(fake(x).shape[axes[0]]), plain(fake(node).numel())
        total = self._ordered(_order_of_sum(fake(x), axes[0], width, rows), x, index, axes)
        return Value("mul", total, number(_mean_factor(width, rows))) if whole_op.target is aten.mean.dim else total


def _check(node: Node) -> None:
    """Check what can be told of one node without following it."""
    if not is_tensor(node) or is_noop(node):
        return
    if fake(node).dtype in (torch.float64, torch.complex128, torch.complex32) and not _moves(node):
        raise _unknown(f"arithmetic in {fake(node).dtype}")
    if is_plain(node):
        return
    if reason := hardware.inexact(fake(node).device):
        raise Unsupported(reason)
    if node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("value", 1) != 1:
        raise _unknown("a sum with a factor of its own")
    if node.target in (aten.div.Tensor, aten.div.Scalar):
        divisor: Any = node.args[1]
        as_doubles = is_number(divisor) and single(divisor) and single(1 / divisor) == single(1 / single(divisor))
        if not (as_doubles or (is_tensor(divisor) and fake(divisor).device == fake(node).device)):
            raise _unknown("a division by that number")


def _moves(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in MOVING


def _order_of_sum(x: torch.Tensor, axis: int, width: Size, rows: Size) -> str:
    aligned = starts_at_a_vector(x) and is_dense_in_any_order(x)
    if not (isinstance(width, int) and width > 1 and aligned and same(x.stride(axis), 1)):
        raise _unknown("a sum of a symbolic width, or one that does not lie along memory")
    counts = [2**power for power in range(orders.ENOUGH_ROWS.bit_length()) if not surely(rows >= 2 ** (power + 1))]
    counts = [rows] if isinstance(rows, int) else [*counts, orders.ENOUGH_ROWS]
    names = {orders.sum_of(width, max(count, 1), x.itemsize) for count in counts}
    if len(names) > 1:
        raise _unknown("a sum over a symbolic number of rows, on which eager's order depends")
    return names.pop()


def _mean_factor(width: int, rows: Size) -> float:
    """ATen divides the number of results by the number of elements, each rounded to fp32."""
    if isinstance(rows, int) and rows:
        return single(single(rows) / single(rows * width))
    if math.frexp(width)[0] != 0.5:
        raise _unknown("a mean over a symbolic number of rows, on which eager's factor depends")
    return 1 / width
