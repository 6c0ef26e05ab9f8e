"""How a pass of ours shares one of Inductor's hooks with the passes that the user has put there."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch._guards import TracingContext
from torch._inductor import config
from torch.fx import Graph

from . import imports
from .settings import JOINT_HOOK

CustomGraphPass: Any = object
with imports.optional():
    from torch._inductor.custom_graph_pass import CustomGraphPass

_CALLERS: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the passes of others that have called ours


class ChainedPass(CustomGraphPass):
    """A subclass calls `theirs`, which are the passes that were in its hook before."""

    hook = JOINT_HOOK
    theirs: tuple[Any, ...] = ()

    def key(self) -> str | None:
        """Return all that the pass depends on and Inductor's own key lacks. None turns the caches off."""
        raise NotImplementedError

    def added_to(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return those settings with this pass in its hook. An earlier pass of ours gives way to it."""
        present = _listed(settings.get(self.hook, getattr(config, self.hook)))
        self.theirs = tuple(each for p in present for each in (p.theirs if isinstance(p, ChainedPass) else [p]))
        return {**settings, self.hook: self}

    def call_theirs(self, graph: Graph) -> None:
        for their_pass in self.theirs:
            their_pass(graph)

    def uuid(self) -> Any:
        keys = (self.key(), *(p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs))
        return keys if all(keys) else None

    def __deepcopy__(self, memo: object) -> "ChainedPass":
        return self

    def __reduce__(self) -> Any:
        return str, (repr(self.uuid()),)  # Inductor pickles its settings for logs and keys, and never runs the copy.


def _listed(hook: Any) -> list[Any]:
    return list(hook) if isinstance(hook, list | tuple) else [hook] * (hook is not None)


def remember_caller() -> None:
    """Our pass calls this as it runs. If it is not in the hook itself, then a pass that is there has called it."""
    if not runs_our_pass():
        _CALLERS.update(_listed(getattr(config, JOINT_HOOK)))


def runs_our_pass() -> bool:
    """Return whether the current compilation has our pass, whose key covers the source of the kernels."""
    present = _listed(getattr(config, JOINT_HOOK))
    return any(isinstance(p, ChainedPass) or any(p is caller for caller in _CALLERS) for p in present)


def is_past_tracing() -> bool:
    """Return whether AOTAutograd has traced the current graph, so that only the cache of generated code is ahead."""
    return getattr(TracingContext.try_get(), "fw_metadata", None) is not None
