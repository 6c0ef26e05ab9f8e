"""What a backend tells Dynamo, and what it learns of Dynamo's compilations and graph breaks."""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch.fx import GraphModule

from . import imports
from .tensor_meta import modules_of

with imports.optional():
    from torch._C._dynamo import eval_frame
    from torch._dynamo import convert_frame, pgo, symbolic_convert
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
    from torch._dynamo.utils import get_compilation_metrics, graph_break_reasons


def is_control_flow(error: Exception) -> bool:
    """Return whether Dynamo raised it to start again or to give up, and must see it."""
    return isinstance(error, RestartAnalysis | SkipFrame)


def for_aot_compile(compiled: Any) -> Any:
    """Under `aot_compile`, torch 2.11 wraps the result in this way for its own backends alone."""
    wanted = (
        not imports.missing and torch._functorch.config.force_autograd_cache and getattr(compiled, "serialize", None)
    )
    return BundledAOTAutogradSerializableCallable(compiled) if wanted else compiled


_REPLACING_STATE = threading.RLock()


@contextlib.contextmanager
def leaving_no_trace(model: Any, keep_compiled: bool) -> Iterator[None]:
    """Compilations inside neither meet the recompile limit nor make later ones' shapes dynamic.

    Afterwards Dynamo forgets the functions that they met, so that its limit is not used up. It can only forget all
    that it has of a function; with `keep_compiled` it keeps those that had been compiled before.
    The parts of `model` that were compiled in place are as if they were not.
    """
    with _REPLACING_STATE:
        parts = {part: part._compiled_call_impl for part in modules_of(model) if part._compiled_call_impl}
        known, met = convert_frame.input_codes, convert_frame.Tracker()
        kept = {id(code) for code in _alive(known) if keep_compiled and eval_frame._debug_get_cache_entry_list(code)}
        state, pgo._CODE_STATE, convert_frame.input_codes = pgo._CODE_STATE, None, met
        try:
            for part in parts:
                part._compiled_call_impl = None
            with torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize):
                yield
        finally:
            pgo._CODE_STATE, convert_frame.input_codes = state, known
            for part, compiled in parts.items():
                part._compiled_call_impl = compiled
            with convert_frame.compile_lock:
                for code in _alive(met):
                    known.add(code)
                    if id(code) not in kept:
                        eval_frame.reset_code(code)


def _alive(tracker: Any) -> list[Any]:
    return [code for reference in tracker.seen if (code := reference())]


def run_frame_in_python(reason: str) -> NoReturn:
    """A backend calls this to run the function itself, and not Dynamo's graph of it.

    The functions that it calls are compiled.
    """
    raise SkipFrame(reason)


def must_compile_frame() -> bool:
    """Return whether Dynamo raises after a call in which it compiled nothing, as newer releases do under
    `fullgraph`.
    """
    tracer = current_tracer()
    return bool(tracer and tracer.one_graph and hasattr(eval_frame, "set_fullgraph_compiled_frame_count"))


def break_after(module: GraphModule) -> list[tuple[str, str]]:
    """Return the line and the cause of the graph break that ended Dynamo's graph, if one did."""
    return _break_at(getattr(module, "compile_subgraph_reason", None))


def _break_at(end: Any) -> list[tuple[str, str]]:
    frames = end.user_stack[-1:] if end and end.graph_break else []
    return [(f"{frame.filename}:{frame.lineno}", _cause(end.reason)) for frame in frames]


def _cause(reason: str) -> str:
    if builtin := re.search(r"how to trace builtin operator (`\w+`)", reason):
        return f"A call of {builtin[1]} that Dynamo cannot trace"
    return "Data-dependent branching" if reason.startswith("generic_jump") else reason.strip().partition("\n")[0]


def current_tracer() -> Any:
    """Return the tracer that made the backend's graph, if Dynamo is the caller."""
    return None if imports.missing else getattr(symbolic_convert.tls, "current_tx", None)


class CompilationLog:
    """A reader of Dynamo's lists of its last compilations and of its graph breaks, which all threads share."""

    def __init__(self) -> None:
        self.seen, self.breaks = self._entries(), self._breaks()

    def _entries(self) -> dict[int, Any]:
        return {} if imports.missing else {id(entry): entry for entry in get_compilation_metrics()}

    def _breaks(self) -> dict[int, Any]:
        return {} if imports.missing else {id(end): end for end in graph_break_reasons}

    def new_breaks(self) -> list[tuple[str, str]]:
        """Return the line and the cause of each graph break since the last call, once for each function that met it."""
        old, self.breaks = self.breaks, self._breaks()
        return [found for key, end in self.breaks.items() if key not in old for found in _break_at(end)]

    def new_failures(self) -> list[tuple[str, str]]:
        """Return the line and the cause for each function that Dynamo has given up since the last call."""
        old, self.seen = self.seen, self._entries()
        frames = {str(entry.compile_id).partition("/")[0]: entry for entry in self.seen.values() if entry.co_filename}
        found = []
        for entry in (entry for key, entry in self.seen.items() if key not in old and entry.fail_reason):
            frame = frames.get(str(entry.compile_id).partition("/")[0])  # an entry of the recompile limit has no file
            function = f"{frame.co_filename}:{frame.co_firstlineno}" if frame else "unknown:0"
            place = (
                entry.fail_user_frame_filename and f"{entry.fail_user_frame_filename}:{entry.fail_user_frame_lineno}"
            )
            found.append((place or function, _cause(entry.fail_reason)))
        return found


def register_backend(name: str, backend: Any) -> None:
    """An installed package has an entry point for this; a checkout on the path does not."""
    if name not in torch._dynamo.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend, name)


@property  # type: ignore[misc]
def _get_compiler_config(wrapper: Any) -> Any:
    """Torch asks only its own backend for this. For another one than ours, the attribute is still missing."""
    return functools.partial(wrapper.compiler_fn.inductor_settings, **wrapper.kwargs)


if not hasattr(torch._TorchCompileWrapper, "get_compiler_config"):
    torch._TorchCompileWrapper.get_compiler_config = _get_compiler_config  # type: ignore[attr-defined]
