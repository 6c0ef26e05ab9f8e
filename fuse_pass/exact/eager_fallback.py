"""Graphs whose bits only eager itself has, so that exact mode does not compile them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from fuse_kernels.sizes import channels_last, hint, is_dense, same, same_shape
from fuse_pass._torch import inductor_compile, tensor_meta
from fuse_pass.dynamo_graph import argument, calls, tensors_of
from fuse_patterns.fx.nodes import arguments, aten, fake, is_tensor, is_view

# Tracing replaces these with other algorithms before any backend has a say.
RETRACED = {
    *("batch_norm", "instance_norm", "lstm", "gru", "rnn_relu", "rnn_tanh", "stft", "istft", "flex_attention"),
    "multilabel_margin_loss",
}
RESAMPLED = ("linear", "bilinear", "bicubic", "trilinear")


class EagerOnly(BaseException):
    """Carries a reason out of Inductor, past the handlers that count an Exception as a failed compilation."""


def check_captured(module: GraphModule, inductor: inductor_compile.Inductor, training: bool) -> None:
    """Raise EagerOnly if Dynamo's graph must not be compiled."""
    if training:
        raise EagerOnly("gradients are wanted")
    if reason := inductor.why_no_passes():
        raise EagerOnly(reason)
    if call := _retraced(module):
        raise EagerOnly(f"tracing changes the bits of {call}")


def unless_misaligned(module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A call runs in eager if an input starts between two vectors of 16 bytes, or elsewhere than when it was traced.

    ATen's order of summation depends on that. Inductor has no guard on it, and copies such an input.
    """
    traced = [
        (place, hint(x.storage_offset()) * x.itemsize % 16)
        for place, node in enumerate(module.graph.find_nodes(op="placeholder"))
        for x in tensors_of([node])
        if (x.is_floating_point() or x.is_complex()) and not same(x.numel(), 1)
    ]

    def run(*args: Any) -> Any:
        fits = all(tensor_meta.address(args[place]) % 16 == offset for place, offset in traced)
        return (compiled if fits else module.forward)(*args)

    return run


def _retraced(module: GraphModule) -> str | None:
    """Return the name of a call in Dynamo's graph that AOTAutograd would change."""
    for node, name in calls(module):
        if name in RETRACED or name.startswith(tuple(f"upsample_{mode}" for mode in RESAMPLED)):
            return name
        if node.target in (F.interpolate, F.upsample) and argument(node, 3, "mode") in RESAMPLED:
            return f"{argument(node, 3, 'mode')} interpolation"
    return None


def split_by_dynamo(module: GraphModule) -> bool:
    """Return whether Dynamo may have made a product and a sum of one call, as of an `add_` with a factor of its own."""
    for node, name in calls(module):
        trace = node.meta.get("stack_trace") or ""
        sums = [user for user in node.users if user.target in ("add_", torch.add)]
        in_one_call = node.target is torch.mul and any((user.meta.get("stack_trace") or "") == trace for user in sums)
        if in_one_call or name.startswith(("fma.", "_foreach_")) or (sums and "addcmul_" in trace):
            return True
    return False


def check(graph: Graph) -> None:
    """Raise EagerOnly if the ATen graph must not be compiled.

    Inductor keeps neither the order of two draws nor an unused one.
    """
    if any(node.target in (aten._linalg_svd.default, aten._linalg_eigh.default) for node in graph.nodes):
        raise EagerOnly("tracing can change the algorithm for singular values and eigenvalues")
    if any(_may_have_another_format(node) or _reads_both_formats(node) for node in graph.nodes):
        raise EagerOnly("tracing cannot tell whether a tensor with an axis of size 1 counts as channels-last")
    draws = list(filter(_draws, graph.nodes))
    if len(draws) > 1 or (draws and not draws[0].users):
        raise EagerOnly("Inductor could change the order in which it draws random numbers")


def _may_have_another_format(node: Node) -> bool:
    """Tracing makes the result channels-last if an input lies so in memory. Eager may also ask whether it counts so."""
    if node.op != "call_function" or not is_tensor(node) or is_view(node) or not _lies_channels_last(fake(node)):
        return False
    inputs = [x for x in tensor_meta.tensors_in(list(map(fake, node.all_input_nodes))) if _lies_channels_last(x)]
    counts = tensor_meta.counts_as_channels_last
    return not all(map(counts, inputs)) and counts(fake(node))


def _reads_both_formats(node: Node) -> bool:
    """Of a contiguous input that counts as channels-last, eager and tracing each keep one format, by other rules."""
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and node.target is not aten.clone.default
    inputs = tensor_meta.tensors_in(list(map(fake, node.all_input_nodes))) if pointwise and is_tensor(node) else []
    both = [x for x in inputs if tensor_meta.counts_as_channels_last(x) and is_dense(x, range(x.ndim))]
    return any(same_shape(x.shape, fake(node).shape) for x in both)


def _lies_channels_last(x: torch.Tensor) -> bool:
    known = x.ndim in (4, 5) and all(hint(size) is not None for size in (*x.shape, *x.stride()))
    return known and is_dense(x, channels_last(x.ndim)) and not is_dense(x, range(x.ndim))


def _draws(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node)
    return bool(given.get("dropout_p", 1) != 0 and given.get("train", given.get("training")) is not False)
