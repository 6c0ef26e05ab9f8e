"""Triton kernels from source text."""

import hashlib
import linecache
from collections.abc import Mapping
from typing import Any

from fuse_kernels.toolchain import tl, triton


def remember(source: str) -> str:
    """Put the source where `inspect` finds it, until someone clears `linecache`. Return its file name."""
    filename = f"<fuse_pass kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return filename


def define(name: str, source: str, functions: Mapping[str, Any]) -> Any:
    """Return the function `name` of `source`, which may call `functions`."""
    namespace = {"__name__": __name__, "tl": tl, **functions}
    exec(compile(source, remember(source), "exec"), namespace)
    return triton.jit(namespace[name])
