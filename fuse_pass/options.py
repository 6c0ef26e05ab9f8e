"""The backend's own options, and their separation from Inductor's."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from ._torch import inductor_compile, settings
from .fusion import Fusion
from .fusions import FUSIONS

PREFIX = "fuse_pass."
FAMILIES = tuple(dict.fromkeys(name for fusion in FUSIONS if not fusion.note for name in fusion.names))
CAN_DISABLE = tuple(dict.fromkeys(name for fusion in FUSIONS for name in fusion.names))


@dataclasses.dataclass(frozen=True)
class Options:
    force: bool = False
    disable: frozenset[str] = frozenset()
    verify: bool = False
    exact: bool = False
    fusions: tuple[Fusion, ...] = ()  # the user's own

    @property
    def all_fusions(self) -> tuple[Fusion, ...]:
        return *self.fusions, *FUSIONS

    @property
    def kept_whole(self) -> set[Any]:
        return {op for fusion in self.all_fusions for op in fusion.keep_whole}

    @property
    def rival(self) -> str:
        """Return what runs the work that we leave."""
        return "eager's operators" if self.exact else "Inductor"

    def merged(self, other: "Options") -> "Options":
        """Return the options that have all that either asks for."""
        flags = {name: getattr(self, name) or getattr(other, name) for name in ("force", "verify", "exact")}
        fusions = tuple(dict.fromkeys((*self.fusions, *other.fusions)))
        return Options(disable=self.disable | other.disable, fusions=fusions, **flags)

    def updated(self, **changes: Any) -> "Options":
        """Raise on a name or a value that makes no sense."""
        disable, fusions = changes.pop("disable", self.disable), _checked(changes.pop("fusions", self.fusions))
        known = (*(name for fusion in fusions for name in fusion.names), *CAN_DISABLE)
        for name, flag in changes.items():
            if PREFIX + name not in NAMES:
                raise TypeError(f"unknown option {name!r}; the options are {', '.join(NAMES).replace(PREFIX, '')}")
            if not isinstance(flag, bool):
                raise TypeError(f"{PREFIX}{name} must be True or False, not {flag!r}")
        if isinstance(disable, str):
            disable = disable.replace(",", " ").split()
        if not isinstance(disable, Iterable):
            raise TypeError(f"{PREFIX}disable takes names out of {', '.join(known)}, not {disable!r}")
        names = list(disable)
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"{PREFIX}disable: unknown family {unknown[0]!r}; the names are {', '.join(known)}")
        return dataclasses.replace(self, disable=frozenset(names), fusions=fusions, **changes)


def _checked(fusions: Any) -> tuple[Fusion, ...]:
    listed = tuple(fusions) if isinstance(fusions, Iterable) else (None,)
    if not all(isinstance(fusion, Fusion) for fusion in listed):
        raise TypeError(f"{PREFIX}fusions takes a list of Fusion objects, not {fusions!r}")
    if taken := [name for fusion in listed for name in fusion.names if name in CAN_DISABLE]:
        raise ValueError(f"{PREFIX}fusions: the name {taken[0]!r} is that of a built-in fusion")
    return listed


NAMES = [PREFIX + field.name for field in dataclasses.fields(Options)]


def split(defaults: Options, given: Mapping[str, Any], **others: Any) -> tuple[Options, inductor_compile.Inductor]:
    """Return our part of `torch.compile`'s `options`, and Inductor with the rest and with its `others` arguments."""
    theirs = {name: value for name, value in given.items() if name not in NAMES}
    try:
        inductor = inductor_compile.Inductor(options=theirs, **others)
    except RuntimeError:
        known = settings.inductor_option_names()
        for name in (name for name in theirs if name.replace("-", "_") not in known):
            close = difflib.get_close_matches(name, [*NAMES, *known], n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            message = f"unknown option {name!r}.{guess} The options are {', '.join(NAMES)}, and Inductor's."
            raise ValueError(message) from None
        raise
    return defaults.updated(**{name.removeprefix(PREFIX): given[name] for name in NAMES if name in given}), inductor
