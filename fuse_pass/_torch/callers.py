"""What the user gave to `torch.compile` and called it with. Torch tells neither a backend nor a pass."""

import functools
import inspect
import traceback
from typing import Any

import torch

from . import dynamo
from .tensor_meta import modules_of, tensors_in

CALLS = ("__call__", "_call_impl", "_wrapped_call_impl", "forward")


def name_of(model: Any) -> str:
    """Return a module's class, or the name of a function or a method."""
    model = _unwrapped(model.func if isinstance(model, functools.partial) else model)
    owner, name = getattr(model, "__self__", model), getattr(model, "__name__", "__call__")
    if isinstance(owner, torch.nn.Module):
        return type(owner).__name__ + f".{name}" * (name not in CALLS)
    return getattr(model, "__qualname__", type(model).__name__).rpartition("<locals>.")[2]


def _unwrapped(model: Any) -> Any:
    return inspect.unwrap(model, stop=lambda each: inspect.ismethod(each) or isinstance(each, torch.nn.Module))


def _compiled() -> Any:
    """Return the module or function whose call is being compiled. It stays the same across graph breaks."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"] == "torch._dynamo.eval_frame":
            return _unwrapped(frame.f_locals.get("fn"))
    return None


def compiled_name() -> str:
    model = _compiled()
    return "unnamed" if model is None else name_of(model)


def traced_modules() -> list[torch.nn.Module]:
    """Return the modules of the compiled model, and those that Dynamo has met in the current graph."""
    tracer = dynamo.current_tracer()
    met = tracer.output.side_effects.keepalive if tracer else ()
    return [*modules_of(_compiled()), *(each for each in met if isinstance(each, torch.nn.Module))]


def traced_inputs() -> list[torch.Tensor]:
    """Return the real tensors that the current graph is called with, its parameters included."""
    tracer = dynamo.current_tracer()
    return tensors_in(tracer.output.example_inputs()) if tracer else []
