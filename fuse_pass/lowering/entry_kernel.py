"""Entry kernels. Inductor passes a kernel only tensors and scalars, where ours take nested tuples.

An entry takes the tensors and symbolic sizes of one launch and calls the real kernel with all else written in.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from fuse_kernels.codegen.jit import define, remember
from fuse_kernels.plan import Launch
from fuse_kernels.toolchain import tl, triton


@dataclass(frozen=True)
class Entry:
    kernel: Any
    declaration: Any  # the same signature, and one store to each tensor that the kernel writes
    arguments: dict[str, Any]


def entry_for(launch: Launch) -> Entry:
    names: dict[object, str] = {}
    arguments: dict[str, Any] = {}
    functions: dict[str, Any] = {}

    def text(value: Any) -> str:
        if isinstance(value, triton.KernelInterface):
            functions[value.__name__] = value
            return value.__name__
        if isinstance(value, tuple):
            return f"({''.join(text(item) + ', ' for item in value)})"
        if isinstance(value, torch.SymInt) and value.node.expr.is_number:
            value = int(value)
        if not isinstance(value, torch.Tensor | torch.SymInt):
            value = value.value if isinstance(value, tl.constexpr) else value
            return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)
        is_tensor = isinstance(value, torch.Tensor)
        name = names.setdefault(
            id(value) if is_tensor else str(value), f"{'tensor' if is_tensor else 'size'}{len(names)}"
        )
        arguments[name] = value
        return name

    callee = text(launch.kernel)
    body = f"{callee}({', '.join(map(text, launch.args))})"
    header = f"def fuse_pass{callee}({', '.join(arguments)}):\n"
    # Two stores each: Inductor may fuse an epilogue into a kernel that seems to have only one.
    stores = "".join(f"    tl.store({text(tensor)}, 0.0)\n" for tensor in launch.writes * 2)

    def configured(source: str) -> Any:
        remember(source)  # Inductor reads it again at each compilation
        return _define(tuple(functions.values()), launch.warps, source)

    return Entry(configured(f"{header}    {body}\n"), configured(header + stores), arguments)


@functools.lru_cache(maxsize=4096)
def _define(functions: tuple[Any, ...], warps: int, source: str) -> Any:
    kernel = define(f"fuse_pass{functions[0].__name__}", source, {each.__name__: each for each in functions})
    return triton.autotune([triton.Config({}, num_warps=warps, num_stages=1)], key=[])(kernel)  # one config: no tuning
