"""The backend's own options, and their separation from Inductor's."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from fuse_patterns.row_sites import GATED_RESIDUAL, INDEXER_K, QK_NORM_ROPE, RMS_NORM, SWIGLU

from . import torch_internals as internals

PREFIX = "fuse_pass."
NORM_ACT, LAYOUT = "norm_act", "layout"
FAMILIES = (NORM_ACT, QK_NORM_ROPE, INDEXER_K, GATED_RESIDUAL, RMS_NORM, SWIGLU)
CAN_DISABLE = (*FAMILIES, LAYOUT)


@dataclasses.dataclass(frozen=True)
class Options:
    force: bool = False
    disable: frozenset[str] = frozenset()
    verify: bool = False
    exact: bool = False

    @property
    def rival(self) -> str:
        """What runs the work that we leave."""
        return "eager's operators" if self.exact else "Inductor"

    def updated(self, **changes: Any) -> "Options":
        """Raises on a value that makes no sense."""
        disable = changes.pop("disable", self.disable)
        for name, flag in changes.items():
            if not isinstance(flag, bool):
                raise TypeError(f"{PREFIX}{name} must be True or False, not {flag!r}")
        if isinstance(disable, str):
            disable = disable.replace(",", " ").split()
        if not isinstance(disable, Iterable):
            raise TypeError(f"{PREFIX}disable takes names out of {', '.join(CAN_DISABLE)}, not {disable!r}")
        names = list(disable)
        if unknown := [name for name in names if name not in CAN_DISABLE]:
            raise ValueError(f"{PREFIX}disable: unknown family {unknown[0]!r}; the names are {', '.join(CAN_DISABLE)}")
        return dataclasses.replace(self, disable=frozenset(names), **changes)


NAMES = [PREFIX + field.name for field in dataclasses.fields(Options)]


def split(defaults: Options, given: Mapping[str, Any], **others: Any) -> tuple[Options, internals.Inductor]:
    """Our part of `torch.compile`'s `options`, and Inductor with the rest and with its `others` arguments."""
    theirs = {name: value for name, value in given.items() if name not in NAMES}
    try:
        inductor = internals.Inductor(options=theirs, **others)
    except RuntimeError:
        known = internals.inductor_option_names()
        for name in (name for name in theirs if name.replace("-", "_") not in known):
            close = difflib.get_close_matches(name, [*NAMES, *known], n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            message = f"unknown option {name!r}.{guess} The options are {', '.join(NAMES)}, and Inductor's."
            raise ValueError(message) from None
        raise
    return defaults.updated(**{name.removeprefix(PREFIX): given[name] for name in NAMES if name in given}), inductor
