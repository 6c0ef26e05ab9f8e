"""`fuse-pass compare`: a script runs as it is, and one call of each function that it compiles is measured afterwards.

Nothing is measured before the script has ended, and the tensors written then are put back for its exit handlers.
"""

import contextlib
import functools
import gc
import inspect
import json
import os
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from fuse_pass import faults
from fuse_pass._torch import callers, tensor_meta
from fuse_pass.backend import FusedBackend
from fuse_pass.options import PREFIX
from fuse_pass.report.tables import counted, tensor_type

from . import launcher, snapshot
from .compare import Comparison, compare_with

SHOWN_TENSORS = 4


class _Call:
    """A call as it was about to begin: its arguments, the state of its module, and the modes of autograd and casts."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if inspect.isfunction(model) and args and isinstance(args[0], torch.nn.Module):  # Its weights are not copied.
            model, args = types.MethodType(model, args[0]), args[1:]
        self.model, self.state = model, snapshot.of_model(model)
        (self.args, self.kwargs), _ = snapshot.copied((args, kwargs))
        self.inference, self.grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self.casts = {
            kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
        }

    def __str__(self) -> str:
        tensors = tensor_meta.tensors_in((self.args, self.kwargs))
        shapes = [tensor_type(x) for x in tensors[:SHOWN_TENSORS]]
        given = ", ".join(shapes + ["..."] * (len(tensors) > SHOWN_TENSORS)) or "no tensor"
        return f"a call with {given}" + "; gradients were on, but a later backward pass is not timed" * self.grad

    def measured(self, compare: Callable[..., Comparison]) -> Comparison:
        with contextlib.ExitStack() as stack:
            stack.callback(snapshot.of_model(self.model).restore)
            self.state.restore()
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            return compare(self.model, *self.args, **self.kwargs)


@dataclass
class _Function:
    """What the script has compiled. Repeated blocks count as one."""

    name: str
    keywords: dict[str, Any]  # of `compare_with`
    calls: int = 0
    kept: _Call | None = None
    measured: str | None = None
    comparison: Comparison | None = None
    failure: str | None = None

    @torch.compiler.disable
    def note(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Keep calls 1, 2, 4, 8 and so on, each in place of the last. That is cheap, and gets past a warm-up."""
        if _ENDED.is_set():
            return
        self.calls += 1
        if self.calls.bit_count() == 1:
            try:
                self.kept, self.failure = _Call(model, args, kwargs), None
            except Exception as error:
                self.failure = f"its call could not be copied: {faults.summary(error)}"

    def measure(self) -> None:
        call, self.kept = self.kept, None
        try:
            if call:
                print(f"fuse-pass: comparing {self.name}", file=sys.stderr)
                self.measured = str(call)
                self.comparison, self.failure = call.measured(compare_with(**self.keywords)), None
        except Exception as error:
            self.failure = faults.summary(error)

    def as_text(self) -> str:
        title = f"== {self.name}, {counted(self.calls, 'call')} =="
        if not self.comparison:
            return f"{title}\nIt was not compared: {self.failure}"
        return f"{title}\nMeasured: {self.measured}.\n{self.comparison}"

    def as_data(self) -> dict[str, Any]:
        comparison = self.comparison and json.loads(self.comparison.to_json())
        fields = {name: getattr(self, name) for name in ("name", "calls", "measured", "failure")}
        return fields | {"comparison": comparison}


_FUNCTIONS: dict[Any, _Function] = {}
_ENDED = threading.Event()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_FUNCTIONS.clear)


def compile_for_script(
    stock: Callable[..., Any], overrides: Mapping[str, Any], /, model: Any = None, **kwargs: Any
) -> Any:
    """Compile as the script asks, and note the calls. As a decorator, `stock` comes back here with the function."""
    backend, compiled = launcher.backend_for(kwargs), stock(model, **kwargs)
    if backend is None or model is None or compiled is model or kwargs.get("disable") or _ENDED.is_set():
        return compiled
    keywords, name = _with_overrides(backend, kwargs, overrides), callers.name_of(model)
    try:
        kind = kind_of(model)
    except Exception:  # It holds a module that is still being built, for one.
        kind = object()
    function = _FUNCTIONS.setdefault((name, kind, repr(keywords)), _Function(name, keywords))
    call = compiled.forward if isinstance(compiled, torch.nn.Module) else compiled

    @functools.wraps(call)
    def noting(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # There it is a part of the function that calls it.
            function.note(model, args, kwargs)
        return call(*args, **kwargs)

    if call is compiled:
        return noting
    compiled.forward = noting
    return compiled


def kind_of(given: Any, depth: int = 4) -> Hashable:
    """Return what it shares with others that do the same work: its code, its layers and the shapes that it holds.

    Numbers do not count, or a closure over a layer's index or a step would be a new function each time.
    """
    if isinstance(given, torch.Tensor):
        return given.dtype, None if is_lazy(given) else given.shape
    if isinstance(given, torch.nn.Module):
        layers = [(type(module), module.extra_repr()) for module in given.modules()]
        return *layers, *map(kind_of, given.parameters())
    if isinstance(given, str | bool | type | types.CodeType | types.BuiltinFunctionType):
        return given
    return type(given), *(kind_of(part, depth - 1) for part in (_parts(given) if depth else ()))


def _parts(given: Any) -> Iterable[Any]:
    if isinstance(given, functools.partial):
        return given.func, *given.args, *given.keywords.values()
    if isinstance(given, list | tuple | dict):
        return filter(callable, given.values() if isinstance(given, dict) else given)
    if inspect.ismethod(given):
        return given.__func__, given.__self__
    if inspect.isfunction(given):  # A cell refers to its value, or to nothing while it is empty.
        return given.__code__, *gc.get_referents(*given.__closure__ or ()), *(given.__defaults__ or ())
    return getattr(given, "__dict__", {}).values() if callable(given) else ()


def _with_overrides(backend: FusedBackend, kwargs: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The command's options go into the backend, since `torch.compile` takes none beside a mode."""
    own = vars(backend._options) | {name.removeprefix(PREFIX): value for name, value in overrides.items()}
    options = {name: value for name, value in (kwargs.get("options") or {}).items() if name not in overrides}
    return kwargs | {"backend": FusedBackend(**own), "options": options or None}


def _measure_then(shut_down: Callable[[], None]) -> None:
    _ENDED.set()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            for function in _FUNCTIONS.values():
                function.measure()
    finally:
        shut_down()


# Python calls this first when the script ends. `atexit` is too late: by then the compiler's thread pools refuse work.
vars(threading)["_shutdown"] = functools.partial(_measure_then, vars(threading)["_shutdown"])


def summary() -> tuple[str, str] | None:
    """Return the comparisons of this process as text and as JSON, if it called anything compiled."""
    if not (called := [function for function in _FUNCTIONS.values() if function.calls]):
        return None
    title = f"fuse-pass: {counted(len(called), 'compiled function')} in process {os.getpid()}"
    text = "\n\n".join([title, *(function.as_text() for function in called)])
    return text, json.dumps([function.as_data() for function in called], indent=1)
