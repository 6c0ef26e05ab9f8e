"""Inductor as a compiler that the backend calls, with or without our pass."""

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.fx import Graph, GraphModule

from . import imports
from .decompositions import Table
from .settings import why_no_passes, why_no_sums

with imports.optional():
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo import convert_frame
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.compile_fx import FxCompileMode
    from torch._inductor.decomposition import select_decomp_table


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


class _Traced(BaseException):
    """Carries a graph out of AOTAutograd, past the handlers that count an Exception as a failed compilation."""


class Inductor(torch._TorchCompileInductorWrapper):
    """What `backend="inductor"` stands for, made of the same arguments. A call compiles with stock Inductor."""

    def __init__(self, mode: str | None = None, options: dict[str, Any] | None = None, **naming: Any) -> None:
        super().__init__(mode, options, None, **naming)
        self.naming = {f"compile_region_{key}": name for key, name in naming.items()}

    def patched(self, settings: Mapping[str, Any]) -> "Inductor":
        other = copy.copy(self)
        other.config = self.config | dict(settings)
        return other

    def why_no_passes(self) -> str | None:
        with config.patch(self.config):
            return why_no_passes()

    def why_no_sites(self) -> str | None:
        with config.patch(self.config):
            return why_no_passes() or why_no_sums()

    def table(self, whole: Collection[Any], only: Collection[str] | None) -> Table:
        with config.patch(self.config):
            return Table(whole, only)

    def with_table(self, module: GraphModule, inputs: Sequence[Any], table: Table) -> Any:
        """Compile with those decompositions, and in this process."""
        return compile_fx(module, inputs, _compile_traced, self.config, table, **self.naming)

    def trace_only(
        self, module: GraphModule, inputs: Sequence[Any], table: Table | None, visit: Callable[[Graph], None]
    ) -> None:
        """Call `visit` on the graphs that Inductor's first hook would get. With no table, trace as Inductor does."""

        def compiler(traced: GraphModule, *_: Any, **__: Any) -> Any:
            for part in reversed(list(traced.modules())):
                if isinstance(part, GraphModule):
                    visit(part.graph)
            raise _Traced

        with config.patch(self.config), enable_python_dispatcher(), contextlib.suppress(_Traced):
            options = {"decompositions": table or select_decomp_table(), "keep_inference_input_mutations": True}
            aot_autograd(fw_compiler=compiler, partition_fn=compiler, **options)(module, inputs)

    def refusal(self, module: GraphModule, inputs: Sequence[Any]) -> Exception | None:
        """Return the error with which torch fails to trace the graph, with nothing of ours in the way."""
        try:
            return None if imports.missing else self.trace_only(module, inputs, None, lambda _: None)  # type: ignore[func-returns-value]
        except Exception as error:
            return error


def _compile_traced(*args: Any, **kwargs: Any) -> Any:
    """Compile one ATen graph in this process, which alone has our hooks and lowerings."""
    modes: Any = {"fx_compile_mode": FxCompileMode.NORMAL, "fx_compile_async": False, "fx_compile_progressive": False}
    with convert_frame.compile_lock, mock.patch.multiple(compile_fx.__module__, **modes):
        return compile_fx_inner(*args, **kwargs)
