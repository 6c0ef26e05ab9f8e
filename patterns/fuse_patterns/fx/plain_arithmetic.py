"""Which nodes have one possible result, whoever computes them: those that move values, or round once by IEEE 754."""

import math
import struct
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.ir.primitives import COMPARISONS

from .nodes import arguments, aten, fake, is_number, is_tensor, is_view, prims

IEEE_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DIGITS = {torch.float16: 11, torch.bfloat16: 8}
MOVING = {
    *(aten.clone, aten.cat, aten.repeat, aten.copy, aten.copy_, aten.lift_fresh_copy, aten.flip, prims.rev),
    *(aten.index, aten._unsafe_index, aten.gather, aten.embedding, aten.index_put, aten._unsafe_index_put),
    *(aten.slice_scatter, aten.select_scatter, aten.as_strided_scatter, aten.diagonal_scatter, aten.scatter),
    *(aten.full, aten.scalar_tensor, aten.empty, aten.empty_strided, aten.empty_permuted, aten.constant_pad_nd),
    *(prims.convert_element_type, prims.device_put, aten._to_copy, aten._assert_tensor_metadata, aten.sym_size),
    *(aten.sym_stride, aten.sym_numel, aten.sym_storage_offset, aten._local_scalar_dense),
}
ROUNDING_ONCE = {
    *(aten.add, aten.sub, aten.mul, aten.neg, aten.abs, aten.where),
    *(getattr(aten, name) for name in COMPARISONS),
}


def single(number: float) -> float:
    """Return the nearest fp32."""
    return struct.unpack("f", struct.pack("f", number))[0] if abs(number) < 2**127 else math.copysign(math.inf, number)


def is_plain(node: Node) -> bool:
    """Return whether an ATen call has one possible result, whoever computes it."""
    packet = getattr(node.target, "overloadpacket", None)
    if is_view(node) or packet in MOVING:
        given = arguments(node) if packet in (aten.index_put, aten._unsafe_index_put, aten.scatter) else {}
        return not (given.get("accumulate") or given.get("reduce"))
    dtype = next((fake(each).dtype for each in (node, *node.all_input_nodes) if _is_float(each)), None)
    if dtype is None or any(is_tensor(each) and fake(each).is_complex() for each in (node, *node.all_input_nodes)):
        return False
    if node.target is aten.pow.Tensor_Scalar:
        return bool(node.args[1] == 2) and _is_float(node.args[0])
    if node.target is aten.div.Tensor:
        return is_power_of_two(node.args[1]) and _is_float(node.args[0])
    operands = node.args[node.target is aten.where.self :]
    unscaled = bool(node.kwargs.get("alpha", 1) == 1)
    return packet in ROUNDING_ONCE and unscaled and all(_fits(operand, dtype) for operand in operands)


def is_power_of_two(number: Any) -> bool:
    """Return whether it is a power of two whose reciprocal is a normal number in every dtype."""
    return is_number(number) and 2**-14 <= abs(number) <= 2**14 and math.frexp(abs(number))[0] == 0.5


def _is_float(node: Any) -> bool:
    return is_tensor(node) and fake(node).dtype in IEEE_FLOATS


def _fits(operand: Any, dtype: torch.dtype) -> bool:
    """Return whether it is the same in `dtype` as in fp32. Devices differ in which of the two they make of a scalar."""
    if is_number(operand):
        fraction = math.frexp(operand)[0] * 2 ** DIGITS.get(dtype, 0)
        return dtype not in DIGITS or operand == 0 or (2**-14 <= abs(operand) <= 2**15 and fraction.is_integer())
    if not is_tensor(operand):
        return False
    own = fake(operand).dtype
    return dtype not in DIGITS or own in (dtype, torch.bool)
