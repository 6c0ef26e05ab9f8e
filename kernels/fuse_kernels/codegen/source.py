"""Lines of Triton source under construction, and the parameters that they need."""

import contextlib
from collections.abc import Hashable, Iterator

import torch

from fuse_kernels.sizes import Size, plain, same, size_key

TYPES = {
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
    torch.float8_e4m3fn: "tl.float8e4nv",
    torch.bfloat16: "tl.bfloat16",
    torch.float16: "tl.float16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.int64: "tl.int64",
}
WAIT = "tl.extra.cuda.gdc_wait()"  # for the end of the kernel ahead, under an early launch


class Source:
    """No name is given twice, since Triton joins the variables of different branches by name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.parameters: dict[str, Size] = {}
        self._depth, self._count = 1, 0
        self._names: dict[Hashable, str] = {}

    def line(self, text: str, at: int | None = None) -> None:
        self.lines.insert(len(self.lines) if at is None else at, "    " * self._depth + text)

    def name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def let(self, text: str, at: int | None = None) -> str:
        name = self.name()
        self.line(f"{name} = {text}", at)
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def fixed(self, size: Size, wide: bool = False) -> str:
        """Return the source of a size that is written in, unless it is symbolic."""
        return str(size) if isinstance(size := plain(size), int) else self.varying(size, wide)

    def varying(self, size: Size, wide: bool = False) -> str:
        """Return the source of a size that is passed, so that eager calls with other lengths share a kernel.

        Its alignment is written in.
        """
        size = plain(size)
        factor = next(factor for factor in (8, 4, 2, 1) if same(size % factor, 0))
        name = self._names.setdefault(size_key(size), f"n{len(self._names)}")
        self.parameters[name] = size // factor
        name = f"tl.cast({name}, tl.int64)" if wide else name
        return name if factor == 1 else f"({name} * {factor})"
