"""Triton kernels from source text."""

import hashlib
import linecache
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl


def define(name: str, source: str, steps: Mapping[str, Any]) -> Any:
    """The function `name` of `source`, which may call `steps`."""
    filename = f"<fuse_pass kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # Triton reads it
    namespace = {"__name__": __name__, "tl": tl, **steps}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])
