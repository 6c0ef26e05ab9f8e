"""Plain questions about the nodes of a functional ATen graph."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.sizes import hint, same, same_shape

aten, prims = torch.ops.aten, torch.ops.prims

CASTS = {prims.convert_element_type.default, aten._to_copy.default}
PAD_MODES = {
    aten.constant_pad_nd.default: "z",
    **{getattr(aten, f"replication_pad{axes}d").default: "e" for axes in (1, 2, 3)},
    **{getattr(aten, f"reflection_pad{axes}d").default: "r" for axes in (1, 2, 3)},
}
COPIES = {aten.cat.default, aten.repeat.default, aten._unsafe_index.Tensor, aten.index.Tensor, *PAD_MODES}
GENERATED = {
    *(aten.embedding, aten.gather, aten.index_put, aten.scatter, aten.slice_scatter, aten.select_scatter, aten.copy),
    *(aten.copy_, aten.sum, aten.mean, aten.var, aten.var_mean, aten.amax, aten.amin, aten.max, aten.min, aten.argmax),
    *(aten.native_layer_norm, aten._fused_rms_norm, aten.native_group_norm, aten.cumsum, prims.rev),
}
SIZE_QUERIES = {aten.sym_size.int, aten.sym_numel.default}
TAKE_ANY_STRIDES = ("_unsafe_", "_to_copy", "_fused_rms_norm", "_adaptive_avg_pool", "_addmm_")  # though private
WHOLE_COPIES = (aten.copy.default, aten.slice_scatter.default)  # if their source fills the result
NEUTRAL = {aten.add.Tensor: 0, aten.sub.Tensor: 0, aten.mul.Tensor: 1, aten.div.Tensor: 1}


def fake(node: Any) -> Any:
    """Return a node's fake tensor or symbol. Any other argument stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(fake(node), torch.Tensor)


def is_number(argument: Any) -> bool:
    return isinstance(argument, int | float)


def arguments(node: Node) -> dict[str, Any]:
    """Return an ATen call's arguments by name, defaults included."""
    return named(node.target, node.args, node.kwargs)


def named(overload: Any, args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _defaults(overload)
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


@functools.cache
def _defaults(overload: Any) -> dict[str, Any]:
    (signature,) = torch.fx.operator_schemas.get_signature_for_torch_op(overload)
    return {name: parameter.default for name, parameter in signature.parameters.items()}


def numel(node: Node) -> int:
    """Return its elements at the first call, or 0 if they depend on the data.

    An op with several results has its first argument's.
    """
    if not is_tensor(node):
        return numel(source(node)) if node.args and isinstance(node.args[0], Node) else 0
    return math.prod(hint(size) or 0 for size in fake(node).shape)


def source(node: Node) -> Node:
    """Return the first argument, for the many ops that have one tensor to work on."""
    first = node.args[0]
    assert isinstance(first, Node), node
    return first


def users(node: Node) -> list[Node]:
    """Return the nodes that read its data."""
    return [user for user in node.users if user.target not in SIZE_QUERIES]


def used_outside(nodes: Iterable[Node], inside: Collection[Node]) -> bool:
    return any(user not in inside for node in nodes for user in users(node))


def output(node: Node, index: int) -> Node | None:
    return next((user for user in node.users if user.target is operator.getitem and user.args[1] == index), None)


def is_cast(node: Node) -> bool:
    return node.target in CASTS and fake(node).device == fake(source(node)).device


def is_noop(node: Node) -> bool:
    """Return whether the node has the values, shape and dtype of its first argument: `clone`, `/ 1.0`, an empty pad."""
    if not (node.op == "call_function" and node.args and is_tensor(node) and is_tensor(node.args[0])):
        return False
    result, given = fake(node), fake(node.args[0])
    if result.dtype != given.dtype or not same_shape(result.shape, given.shape):
        return False
    if node.target in NEUTRAL:
        return is_number(node.args[1]) and bool(node.args[1] == NEUTRAL[node.target])
    if node.target in PAD_MODES:
        return all(
            same(fake(width), 0) for width in arguments(node)["pad" if PAD_MODES[node.target] == "z" else "padding"]
        )
    return is_cast(node) or node.target in (
        aten.clone.default,
        aten.alias.default,
        aten.expand.default,
        aten.slice.Tensor,
    )


def memory_of(node: Node) -> Node:
    """Return the node whose memory it views, or itself."""
    while is_view(node):
        node = source(node)
    return node


def may_share_memory_with(node: Node) -> Node:
    """Return the node whose memory it may be in once Inductor has dropped the copies that change nothing."""
    while True:
        if node.target in WHOLE_COPIES and same_shape(fake(node.args[1]).shape, fake(node).shape):
            node = node.args[1]  # type: ignore[assignment]
        elif is_view(node) or is_noop(node):
            node = source(node)
        else:
            return node


def depends_on_data(node: Node) -> bool:
    """Return whether a size, a stride or an argument of the call comes from `item()` or the like, and so
    has no hint.
    """
    values = [fake(given) for given in (node, *node.all_input_nodes)]
    sizes = [size for given in values if isinstance(given, torch.Tensor) for size in (*given.shape, *given.stride())]
    return any(hint(size) is None for size in (*sizes, *(given for given in values if isinstance(given, torch.SymInt))))


def is_widening(node: Node) -> bool:
    """Return whether it casts a 16-bit float to fp32, which changes no value."""
    narrow = (torch.float16, torch.bfloat16)
    return is_cast(node) and fake(node).dtype == torch.float32 and fake(source(node)).dtype in narrow


def without_noops(node: Node) -> Node:
    while is_noop(node):
        node = source(node)
    return node


def same_values(node: Node) -> Node:
    """Return the earliest node with these values, in any dtype."""
    while is_noop(node) or is_widening(node):
        node = source(node)
    return node


def is_view(node: Node) -> bool:
    """Return whether the result shares its first argument's memory."""
    if node.target is operator.getitem:
        return is_view(source(node))
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def is_fusible(node: Node) -> bool:
    """Return whether Inductor would generate code for it that can share a kernel with a norm."""
    return node.target in CASTS or node.target in COPIES or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_generated(node: Node) -> bool:
    """Return whether Inductor writes its kernel, as it does for reductions too, and so could join other work to it."""
    node = source(node) if node.target is operator.getitem else node
    return is_fusible(node) or getattr(node.target, "overloadpacket", None) in GENERATED


def is_foreign(node: Node) -> bool:
    """Return whether it calls an op of another library, which may write memory that the graph does not know of."""
    called = node.args[0] if node.target is torch.ops.higher_order.auto_functionalized_v2 else node.target
    return getattr(called, "namespace", "aten") not in ("aten", "prims", "fuse_pass")


def readers(node: Node, counts: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """Yield the users that do something with the values, looking through views, and no-ops unless one `counts`."""
    for user in users(node):
        if is_view(user) or (is_noop(user) and not counts(user)):
            yield from readers(user, counts)
        else:
            yield user


def escapes(node: Node) -> bool:
    """Return whether its memory, and so its strides and aliasing, can be seen: by the caller, or by a foreign op."""
    return any(sees_memory(user) or (is_view(user) and escapes(user)) for user in node.users)


def sees_memory(node: Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return node.op == "output"
    packet = getattr(node.target, "overloadpacket", None)
    if packet is None or node.target.namespace not in ("aten", "prims", "fuse_pass"):  # type: ignore[union-attr]
        return True
    # Ops such as flash attention were chosen for their inputs' strides, and are wrong on others.
    specialised = packet.__name__.startswith(("_", "cudnn_", "mkldnn_", "miopen_"))
    if specialised and node.target.namespace == "aten":  # type: ignore[union-attr]
        return not packet.__name__.startswith(TAKE_ANY_STRIDES)
    return node.target is aten.view.dtype or packet in (
        *(aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter),
        *(aten.view_as_complex, aten.sym_stride, aten.sym_storage_offset, aten.resize, aten.resize_as, aten.set_),
    )


def dependents(nodes: Iterable[Node], before: Node, limit: int = 96, gone: Collection[Node] = ()) -> set[Node] | None:
    """Return the nodes ahead of `before`, and not `gone`, that depend on `nodes`; or None if there are over `limit`."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        for user in pending.pop().users:
            if user < before and user not in found and user not in gone:
                found.add(user)
                pending.append(user)
        if len(found) > limit:
            return None
    return found


def ancestors(nodes: Iterable[Node], within: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """Return `nodes`, and those that they are computed from by a way that stays `within`."""
    found = set(nodes)
    pending = list(found)
    while pending:
        inputs = set(filter(within, pending.pop().all_input_nodes)) - found
        found |= inputs
        pending += inputs
    return found


def comes_from(node: Node, others: Collection[Node]) -> bool:
    """Return whether it is one of `others`, or computed from one."""
    first = min(others, default=node)
    return not ancestors([node], lambda given: given >= first).isdisjoint(others)


def can_wait(results: Collection[Node], inputs: Iterable[Node], until: Node, gone: Collection[Node] = ()) -> bool:
    """Return whether an op at `until` that reads `inputs` can supply `results`, whose users then move behind it."""
    moved = dependents(results, until, gone=gone)
    if moved is None or any(node.is_impure() for node in moved):
        return False
    return not any(node in moved or node in results for node in inputs)


def has_bias(node: Node) -> bool:
    return node.target is aten.convolution.default and node.args[2] is not None
