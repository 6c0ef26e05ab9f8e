"""A pointwise function in the row language becomes a device function, for a hand-written kernel to call."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fuse_kernels.ir.nodes import Part, Value

from .arithmetic import Arithmetic
from .kernel import compiled
from .source import Source


class _Registers:
    """Stands in for the memory of a loop nest. What is loaded are the function's parameters, which are in fp32."""

    def __init__(self) -> None:
        self.source = Source()
        self.known: dict[tuple[Hashable, Part], Any] = {}

    def once(self, key: Hashable, part: Part, make: Callable[[], Any]) -> Any:
        if (key, part) not in self.known:
            self.known[key, part] = make()
        return self.known[key, part]

    def dtype(self, _: str) -> torch.dtype:
        return torch.float32

    def load(self, parameter: Value) -> str:
        return parameter.args[0]


def device_function(value: Value, parameters: Sequence[Value], scalars: Sequence[Value]) -> Any:
    """The function takes two-dimensional tiles in fp32, and then a tuple of pointers to the `scalars`.

    Its name has a hash of its text.
    """
    registers: Any = _Registers()
    for place, scalar in enumerate(scalars):
        registers.source.line(
            f"{registers.load(scalar)} = tl.load(scalars[{place}]).to(tl.float32) + tl.zeros((1, 1), tl.float32)"
        )
    registers.source.line(f"return {Arithmetic(registers).typed(value, torch.float32)}")
    text = "\n".join([f"({', '.join(map(registers.load, parameters))}, scalars):", *registers.source.lines, ""])
    name = f"pointwise_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return compiled(name, f"def {name}{text}")
