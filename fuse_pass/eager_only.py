"""Graphs whose bits only eager itself has, so that exact mode does not compile them."""

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from fuse_patterns.nodes import arguments, aten

from .captured import argument, calls

# Tracing replaces these with other algorithms before any backend has a say.
RETRACED = {
    *("batch_norm", "instance_norm", "lstm", "gru", "rnn_relu", "rnn_tanh", "stft", "istft", "flex_attention"),
    "multilabel_margin_loss",
}
RESAMPLED = ("linear", "bilinear", "bicubic", "trilinear")


class EagerOnly(BaseException):
    """Carries a reason out of Inductor, past the handlers that count an Exception as a failed compilation."""


def retraced(module: GraphModule) -> str | None:
    """A call in Dynamo's graph that AOTAutograd would change."""
    for node, name in calls(module):
        if name in RETRACED or name.startswith(tuple(f"upsample_{mode}" for mode in RESAMPLED)):
            return name
        if node.target in (F.interpolate, F.upsample) and argument(node, 3, "mode") in RESAMPLED:
            return f"{argument(node, 3, 'mode')} interpolation"
    return None


def split_by_dynamo(module: GraphModule) -> bool:
    """Whether Dynamo may have made a product and a sum of one call, as of an `add_` with a factor of its own."""
    for node, name in calls(module):
        trace = node.meta.get("stack_trace") or ""
        sums = [user for user in node.users if user.target in ("add_", torch.add)]
        in_one_call = node.target is torch.mul and any((user.meta.get("stack_trace") or "") == trace for user in sums)
        if in_one_call or name.startswith(("fma.", "_foreach_")) or (sums and "addcmul_" in trace):
            return True
    return False


def check(graph: Graph) -> None:
    """Of the traced graph. Inductor keeps neither the order of two draws nor one that nothing uses."""
    if any(node.target in (aten._linalg_svd.default, aten._linalg_eigh.default) for node in graph.nodes):
        raise EagerOnly("tracing can change the algorithm for singular values and eigenvalues")
    draws = list(filter(_draws, graph.nodes))
    if len(draws) > 1 or (draws and not draws[0].users):
        raise EagerOnly("Inductor could change the order in which it draws random numbers")


def _draws(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node)
    return bool(given.get("dropout_p", 1) != 0 and given.get("train", given.get("training")) is not False)
