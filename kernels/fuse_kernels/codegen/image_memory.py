"""The addresses of a loop nest over images, in a form that shows Triton which positions lie next to each other."""

from collections.abc import Sequence
from typing import Any

from fuse_kernels.ir.nodes import Index, Value, Var
from fuse_kernels.sizes import Size, same

from .memory import Memory


class ImageMemory(Memory):
    """The rows of a tile are consecutive positions. Each tensor takes their number apart only as far as it must."""

    splits = ()
    position: str

    def _inner_rows(self, flat: str, variables: Sequence[Var]) -> dict[Var, str]:
        self.position = flat
        return {}

    def _size(self, size: Size, wide: bool = False) -> str:
        return "1" if same(size, 1) else self.source.varying(size, wide)

    def index(self, index: Index) -> str:
        inner = self.nest.rows[len(self.tiling.outer(self.nest)) :]
        runs: list[list[Size]] = []  # Each run of axes that act as one has a size and a stride. The innermost is first.
        for var in reversed(inner):
            stride = index.terms.get(var, 0)
            if runs and same(stride, runs[-1][0] * runs[-1][1]):
                runs[-1][0] *= var.extent
            elif not same(var.extent, 1):
                runs.append([var.extent, stride])
        terms, below = ["tl.zeros((1, 1), tl.int64)"], 1
        for run in runs:
            size, stride = run
            if not same(stride, 0):
                at = f"{self.position} // {self._size(below)}" + ("" if run is runs[-1] else f" % {self._size(size)}")
                terms.append(f"({at}).to(tl.int64) * {self._size(stride, True)}")
            below *= size
        terms += [
            f"{self._term(term)} * {self._size(factor, True)}" for term, factor in index.without(*inner).terms.items()
        ]
        return " + ".join(terms if same(index.constant, 0) else [*terms, self._size(index.constant, True)])

    def _pointers(self, tensor: Any, at: Index, spacing: int) -> str:
        """An index that skips what is out of range is left to the mask, so that its axis can join a run."""
        for term, factor in at.terms.items():
            if isinstance(term, Value) and term.op == "within":
                at = at.without(term) + term.args[0] * factor
        return f"{tensor} + ({self.index(at)})"
