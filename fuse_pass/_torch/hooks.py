"""How a pass of ours shares one of Inductor's hooks with the passes that the user has put there."""

import secrets
import traceback
import weakref
from collections.abc import Mapping
from typing import Any

from torch._inductor import config
from torch.fx import Graph

from . import imports
from .settings import JOINT_HOOK

CustomGraphPass: Any = object
with imports.optional():
    from torch._inductor.custom_graph_pass import CustomGraphPass

_CALLERS: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the passes of others that have called ours


class _NoKey(str):
    """A false key turns Inductor's caches off. vLLM hashes whatever it gets, so this one also never comes twice."""

    def __bool__(self) -> bool:
        return False


class ChainedPass(CustomGraphPass):
    """A subclass calls `theirs`, which are the passes that were in its hook before."""

    hook = JOINT_HOOK
    theirs: tuple[Any, ...] = ()

    def key(self) -> str | None:
        """Return all that the pass depends on and Inductor's own key lacks. None turns the caches off."""
        raise NotImplementedError

    def added_to(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return those settings with this pass in its hook."""
        self.theirs = tuple(_listed(settings.get(self.hook, getattr(config, self.hook))))
        return {**settings, self.hook: self}

    def call_theirs(self, graph: Graph) -> None:
        for their_pass in self.theirs:
            their_pass(graph)

    def uuid(self) -> Any:
        keys = (self.key(), *(p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs))
        return keys if all(keys) else _NoKey(secrets.token_hex())

    def __deepcopy__(self, memo: object) -> "ChainedPass":
        return self

    def __reduce__(self) -> Any:
        return str, (repr(self.uuid()),)  # Inductor pickles its settings for logs and keys, and never runs the copy.


def _listed(hook: Any) -> list[Any]:
    return list(hook) if isinstance(hook, list | tuple) else [hook] * (hook is not None)


def without_our_passes(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Take the passes of ours out of the first hook. Return the settings that are left, and those passes."""
    present = _listed(settings.get(JOINT_HOOK, getattr(config, JOINT_HOOK)))
    ours = [each for each in present if isinstance(each, ChainedPass)]
    theirs = [each for p in present for each in (p.theirs if isinstance(p, ChainedPass) else [p])]
    hook = theirs if len(theirs) > 1 else next(iter(theirs), None)
    return {**settings, JOINT_HOOK: hook} if ours else dict(settings), ours


def remember_caller() -> None:
    """Our pass calls this as it runs. If it is not in the hook itself, then a pass that is there has called it."""
    if not runs_our_pass():
        _CALLERS.update(_listed(getattr(config, JOINT_HOOK)))


def runs_our_pass() -> bool:
    """Return whether the current compilation has our pass, whose key covers the source of the kernels."""
    present = _listed(getattr(config, JOINT_HOOK))
    return any(isinstance(p, ChainedPass) or any(p is caller for caller in _CALLERS) for p in present)


def is_generating_code() -> bool:
    """Return whether the first hook has run on the current graph, so that a cache key covers the rewritten one."""
    return _is_called_from("compile_fx_inner")


def is_partitioning() -> bool:
    """Return whether the first hook is running on a graph with a backward pass, or on one of its subgraphs."""
    return _is_called_from("partition_fn")


def _is_called_from(name: str) -> bool:
    """Inductor tells a pass nothing of the stage that it is in."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(f.f_code.co_name == name and f.f_globals["__name__"] == "torch._inductor.compile_fx" for f in frames)
