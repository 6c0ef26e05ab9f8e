"""Triton, which every module imports from here. It comes with torch, on the platforms that have one.

Where it cannot serve, stand-ins let the kernels be defined, and `UNUSABLE` keeps them from being launched.
"""

import sys
from dataclasses import dataclass
from typing import Any

__all__ = ["UNUSABLE", "libdevice", "tl", "triton"]

OLDEST = (3, 6)


class _StandIn:
    """Takes the place of any name of Triton's in a decorator, an annotation, a constant or a check of type."""

    @dataclass(frozen=True)
    class constexpr:
        value: Any  # The pass reads some of the kernels' constants.

    def __getattr__(self, name: str) -> "_StandIn":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_StandIn":
        return self

    def __or__(self, other: object) -> "_StandIn":
        return self

    __ror__ = __or__

    def __instancecheck__(self, value: object) -> bool:
        return value is self

    def __getitem__(self, grid: object) -> Any:
        raise RuntimeError(f"fuse_kernels cannot launch a kernel: {UNUSABLE}")


UNUSABLE: str | None = None if sys.platform == "linux" else "the kernels are built only for Linux"
try:
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST:
        raise ImportError(f"{triton.__version__} is installed")
    import triton.language as tl
    from triton.language.extra import libdevice
except Exception as error:  # A broken or half-removed installation fails in other ways than a missing one.
    UNUSABLE = UNUSABLE or "the kernels need Triton {}.{} or later ({})".format(*OLDEST, error)
    triton = tl = libdevice = _StandIn()
