"""What the report says of the nodes of a site: their text, and the memory traffic between them."""

import operator
import textwrap
from collections.abc import Collection
from typing import Any

from torch.fx import Node

from fuse_kernels.ir.text import LINE_BREAK
from fuse_patterns.fx.nodes import fake, is_generated, is_tensor, is_view, numel, users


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
    return f": {str(fake(node).dtype).removeprefix('torch.')}{list(fake(node).shape)}" if is_tensor(node) else ""


def bytes_kept_inside(nodes: Collection[Node]) -> int:
    """Return the tensors that only the site needs. One operator at a time would write each and read it back."""

    def is_inside(node: Node) -> bool:
        return all(user in nodes and (not is_view(user) or is_inside(user)) for user in users(node))

    inner = [node for node in nodes if is_tensor(node) and is_generated(node) and not is_view(node) and is_inside(node)]
    return 2 * sum(numel(node) * fake(node).itemsize for node in inner)
