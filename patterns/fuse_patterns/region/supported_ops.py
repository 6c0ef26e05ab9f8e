"""Which nodes lanes can be followed through, by kind."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.ir.nodes import CONVERSIONS, FP8
from fuse_kernels.ir.primitives import COMPARISONS
from fuse_kernels.sizes import same
from fuse_patterns.fx.nodes import (
    arguments,
    aten,
    depends_on_data,
    fake,
    is_cast,
    is_noop,
    is_number,
    is_tensor,
    source,
)
from fuse_patterns.fx.pointwise import arithmetic
from fuse_patterns.fx.views import view_of

from .index_maps import MOVES, is_move
from .index_tensors import is_whole

CONVERSION_TO = {dtype: name for name, dtype in CONVERSIONS.items() if dtype.is_floating_point}
NORMS = {aten.native_layer_norm.default, aten._fused_rms_norm.default}
SUMS = {aten.sum.dim_IntList, aten.mean.dim}
VARIANCES = {aten.var.correction, aten.var_mean.correction}
GATHERS = {aten.index.Tensor, aten._unsafe_index.Tensor, aten.embedding.default, aten.gather.default}
FILLED = {aten.full.default: 1, aten.scalar_tensor.default: 0}  # with the place of the argument that is the value
CONSTANTS = {aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default, *FILLED}
CONJUGATES = {aten._conj.default, aten.conj_physical.default, aten._conj_physical.default}
COMPLEX = {aten.view_as_complex.default, aten.view_as_real.default, aten.complex.default, *CONJUGATES}
MAXIMA = {aten.amax.default, aten.max.dim, aten.amin.default}  # A minimum is the maximum of the negated values.
COMPARED = {getattr(aten, name).Scalar: name for name in COMPARISONS}
SPECIAL_VALUES: dict[Any, str] = {
    aten.isnan.default: "nan",
    aten.isinf.default: "inf",
    aten.isposinf.default: "+inf",
    aten.isneginf.default: "-inf",
}
LENGTH = aten.linalg_vector_norm.default  # whole only in exact mode
MOMENTS = SUMS | VARIANCES | MAXIMA | {LENGTH}


def can_follow(node: Node) -> bool:
    """Return whether a `RegionToIR` can look inside the node."""
    if node.op != "call_function":
        return False
    if node.target is operator.getitem and not is_move(node):
        whole_op = source(node).target
        return bool(
            (whole_op in NORMS and node.args[1] == 0)
            or whole_op is aten.var_mean.correction
            or (whole_op is aten.max.dim and node.args[1] == 0 and can_follow(source(node)))
        )
    tensors = [fake(given) for given in (node, *node.all_input_nodes) if is_tensor(given)]
    if depends_on_data(node):
        return False
    if is_bytes(node) or is_int8(node):
        return True
    if special_values(node):
        return fake(source(node)).dtype in (torch.float16, torch.bfloat16, torch.float32)
    if node.target in COMPARED:  # a scale with a number
        return fake(source(node)).dtype == torch.float32 and is_number(node.args[1]) and math.isfinite(node.args[1])  # type: ignore[arg-type]
    if is_tensor(node) and real(fake(node).dtype) not in CONVERSION_TO:
        return False
    if node.target in MAXIMA:  # a quantiser's; a softmax is Inductor's
        return fake(source(node)).dtype in CONVERSION_TO and (_is_magnitude(source(node)) or _takes_both_ends(node))
    if is_cast(node) and fake(node).dtype == FP8:
        return fake(source(node)).dtype in CONVERSION_TO
    if node.target is LENGTH and arguments(node)["ord"] != 2:
        return False
    if node.target in NORMS or node.target in MOMENTS:
        constants = [given for name, given in arguments(node).items() if name in ("eps", "correction")]
        fits = fake(source(node)).dtype in CONVERSION_TO and not same(fake(source(node)).numel(), 0)
        return fits and not any(isinstance(constant, Node) for constant in constants)
    if node.target in GATHERS:
        fits = all(t.device == fake(node).device for t in tensors)
        fits &= node.target is not aten.gather.default or all(t.ndim for t in tensors)
        return fits and indexes_by_position(index_tensors(node))
    if node.target is aten.bmm.default:  # of 2 x 2 matrices and pairs
        pairs = same(tensors[1].shape[2], 2) and any(same(size, 2) for size in tensors[0].shape[1:])
        return pairs and all(t.dtype == tensors[0].dtype for t in tensors)
    if node.target in CONSTANTS:
        return is_number(filling(node)) and math.isfinite(filling(node))
    if is_move(node) or node.target in COMPLEX:
        return True
    if any(tensor.is_complex() for tensor in tensors):
        multiplies = node.target is aten.mul.Tensor and all(map(is_tensor, node.args))
        return multiplies or (is_cast(node) and fake(node).is_complex())
    known = node.target is aten.where.self or arithmetic(node) is not None
    return known and all(t.dtype in CONVERSION_TO or not t.is_floating_point() for t in tensors)


def special_values(node: Node) -> str | None:
    """Return what it looks for, if it is a test for NaN or for an infinity, as in `nan_to_num`."""
    if node.target is aten.eq.Scalar and is_number(node.args[1]):
        return {math.inf: "+inf", -math.inf: "-inf"}.get(node.args[1])  # type: ignore[arg-type]
    return SPECIAL_VALUES.get(node.target)


def real(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def is_bytes(node: Node) -> bool:
    """Return whether it views floats as bytes, or only moves such bytes."""
    if not is_tensor(node) or fake(node).dtype != torch.uint8:
        return False
    if node.target is aten.view.dtype:
        return fake(source(node)).dtype in CONVERSION_TO and fake(node).ndim > 0
    moved = [node.args[1]] if node.target is aten.copy.default else node.all_input_nodes
    moved = [given for given in moved if is_tensor(given)]
    return node.target in MOVES and all(map(is_bytes, moved))  # type: ignore[arg-type]


def is_int8(node: Node) -> bool:
    """Return whether it converts floats to int8, or only moves the results of that."""
    if not is_tensor(node) or fake(node).dtype != torch.int8:
        return False
    if is_cast(node):
        return fake(source(node)).dtype in CONVERSION_TO
    moved = [node.args[1]] if node.target is aten.copy.default else node.all_input_nodes
    return node.target in MOVES and all(map(is_int8, filter(is_tensor, moved)))  # type: ignore[arg-type]


def _takes_both_ends(extreme: Node) -> bool:
    """Return whether the graph takes both the least and the greatest of those values, as for their range."""
    return {aten.amin.default, aten.amax.default} <= {user.target for user in source(extreme).users}


def _is_magnitude(node: Node) -> bool:
    while is_cast(node) or is_noop(node) or view_of(node):
        node = source(node)
    return node.target is aten.abs.default


def filling(constant: Node) -> Any:
    return constant.args[FILLED[constant.target]] if constant.target in FILLED else 0


def why_not_followed(nodes: Collection[Node]) -> str:
    tensors = [fake(given) for node in nodes for given in (node, *node.all_input_nodes) if is_tensor(given)]
    if any(map(depends_on_data, nodes)):
        return "its size depends on the data"
    if any(same(tensor.numel(), 0) for tensor in tensors):
        return "the tensor is empty"
    odd = [tensor.dtype for tensor in tensors if tensor.dtype not in CONVERSION_TO]
    return f"the kernels take e4m3, fp16, bf16, fp32 and fp64, not {odd[0]}" if odd else "it is part of another site"


def indexes_by_position(indices: Collection[Node | None]) -> bool:
    """Return whether the index tensors hold positions, and none is a mask."""
    return any(indices) and all(map(is_whole, filter(None, indices)))


def reduced_axes(node: Node) -> list[int]:
    dims, rank = arguments(node)["dim"], fake(source(node)).ndim
    return sorted({dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(rank))})[:rank]


def index_tensors(gather: Node) -> list[Any]:
    """Return an index tensor, or None, for each of the first axes."""
    if gather.target is aten.gather.default:
        return [None] * (arguments(gather)["dim"] % max(fake(gather).ndim, 1)) + [gather.args[2]]
    return [gather.args[1]] if gather.target is aten.embedding.default else list(gather.args[1])  # type: ignore[arg-type]
