"""One attention mask for all layers.

Each layer of a model turns the same boolean mask into the same bias. Inductor writes several of those in one kernel,
the more the fewer kernels lie between them, so with our ops in the graph it would hold more of them at once.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from fuse_kernels.sizes import identity
from fuse_patterns.nodes import arguments, aten, is_fusible, is_tensor, is_view, value

from .editor import Editor

LONGEST = 8  # nodes from the mask to the attention
CONSTANTS = (aten.scalar_tensor.default, aten.full.default)


def share(editor: Editor) -> int:
    """Return the number of layers that now read an earlier one's bias."""
    first: dict[Hashable, Node] = {}
    shared = 0
    for node in list(editor.graph.nodes):
        if str(node.target).startswith("aten._scaled_dot_product"):
            bias: Any = arguments(node).get("attn_bias")
            if is_tensor(bias) and (earlier := first.setdefault(_recipe(bias, LONGEST), bias)) is not bias:
                node.replace_input_with(bias, earlier)
                editor.erase_unused(bias)
                shared += 1
    return shared


def _recipe(given: Any, depth: int) -> Hashable:
    """Equal for two nodes only if they have the same values and strides."""
    if isinstance(given, list | tuple):
        return tuple(_recipe(item, depth) for item in given)
    if not isinstance(given, Node):
        return repr(given)
    if isinstance(value(given), torch.SymInt):
        return identity(value(given))
    repeatable = is_fusible(given) or is_view(given) or given.target in CONSTANTS
    if not (depth and repeatable) or given.is_impure():
        return given
    return given.target, _recipe([*given.args, *given.kwargs.items()], depth - 1)
