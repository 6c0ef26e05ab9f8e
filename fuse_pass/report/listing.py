"""The nodes of a site as text."""

import operator
import textwrap
from collections.abc import Collection
from typing import Any

from torch.fx import Node

from fuse_kernels.ir.text import LINE_BREAK
from fuse_patterns.fx.nodes import fake, is_tensor

from .tables import tensor_type


def text(nodes: Collection[Node]) -> str:
    """Return one line a call, with a row program under its own. Inputs are in0, in1, ... as they are met."""
    names: dict[Node, str] = {}
    inputs: dict[Node, str] = {}
    lines: list[str] = []
    programs: list[str] = []

    def show(argument: Any) -> str:
        if isinstance(argument, Node):
            return names.get(argument) or inputs.setdefault(argument, f"in{len(inputs)}")
        if isinstance(argument, str) and LINE_BREAK in argument:
            programs.append(textwrap.indent(argument.replace(LINE_BREAK, "\n"), "    "))
            return "..."
        return f"[{', '.join(map(show, argument))}]" if isinstance(argument, list | tuple) else repr(argument)

    for node in sorted(nodes):
        if node.target is operator.getitem:
            names[node] = f"{show(node.args[0])}[{node.args[1]}]"
        elif node.op == "call_function":
            given = [*map(show, node.args), *(f"{key}={show(item)}" for key, item in node.kwargs.items())]
            names[node] = f"t{len(lines)}"
            call = f"{names[node]}{_type(node)} = {str(node.target).removesuffix('.default')}({', '.join(given)})"
            lines.append("\n".join([call, *programs]))
            programs.clear()
    return "\n".join([*(f"{name}{_type(node)}" for node, name in inputs.items()), *lines])


def _type(node: Node) -> str:
    return f": {tensor_type(fake(node))}" if is_tensor(node) else ""
