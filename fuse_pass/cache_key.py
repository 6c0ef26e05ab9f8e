"""Inductor's caches must know all that the pass depends on: its source, its options and the user's fusions."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import fuse_kernels
import fuse_patterns
from fuse_kernels.op import source_hash

from .fusion import Fusion
from .options import Options
from .passes.channels_last import library_settings

CONSTANTS = (bool, int, float, str, bytes, type(None))
COVERED = ("torch", "triton", "fuse_pass", "fuse_patterns", "fuse_kernels")  # Other parts of the key stand for these.
BY_REPR = ("OpOverload", "OpOverloadPacket", "CustomOpDef", "dtype", "device", "Cost")


class _Unkeyed(Exception):
    """A fusion depends on something that no key can stand for."""


def key_of(options: Options, training: bool | None) -> str | None:
    """Return None if the caches must be off."""
    if options.verify:
        return None
    try:
        fusions = list(map(_fusion_key, options.fusions))
    except _Unkeyed:
        return None
    own = (options.force, options.exact, sorted(options.disable), fusions)
    return repr((_source_hash(), *own, training, library_settings()))


@functools.cache
def _source_hash() -> str:
    return source_hash(__file__, fuse_patterns.__file__, fuse_kernels.__file__)


def _fusion_key(fusion: Fusion) -> str:
    ops = [sorted(map(str, listed)) for listed in (fusion.roots, fusion.keep_whole)]
    return hashlib.sha256(repr((fusion.names, ops, [*_parts(fusion.match, [])])).encode()).hexdigest()


def _parts(given: Any, seen: list[int]) -> Iterator[Any]:
    """Yield what a value depends on. For a function, that is its code and all that its code names."""
    if isinstance(given, CONSTANTS):
        yield repr(given)
    elif id(given) in seen:
        yield "function", seen.index(id(given))
    elif isinstance(given, list | tuple | dict):
        yield type(given).__name__, len(given)
        for item in given.items() if isinstance(given, dict) else given:
            yield from _parts(item, seen)
    elif isinstance(given, set | frozenset):
        yield sorted(repr([*_parts(item, list(seen))]) for item in given)
    elif isinstance(given, functools.partial):
        yield from _parts((given.func, given.args, given.keywords), seen)
    elif _is_library(given):
        yield _name_of(given)
    elif inspect.isfunction(given):
        seen.append(id(given))
        names = _names_in(given.__code__)
        yield from _code(given.__code__)
        cells = [cell.cell_contents for cell in given.__closure__ or ()]
        named = {name: given.__globals__[name] for name in names if name in given.__globals__}
        for name, module in list(named.items()):
            if inspect.ismodule(module) and not _is_library(module):  # Only the attributes that it may read count.
                named[name] = {each: vars(module)[each] for each in names if each in vars(module)}
        yield from _parts((given.__defaults__, given.__kwdefaults__, cells, named), seen)
    else:
        raise _Unkeyed


def _code(code: Any) -> Iterator[Any]:
    yield code.co_code, code.co_names, code.co_varnames
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _code(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)


def _names_in(code: Any) -> list[str]:
    inner = (name for constant in code.co_consts if inspect.iscode(constant) for name in _names_in(constant))
    return sorted({*code.co_names, *inner})


def _is_library(given: Any) -> bool:
    """Return whether it is an op, a dtype or a `Cost`, or a module, class or function of torch, of Python or ours."""
    named = inspect.ismodule(given) or inspect.isclass(given) or inspect.isroutine(given)
    module = given if inspect.ismodule(given) else inspect.getmodule(given if named else type(given))
    top = getattr(module, "__name__", "").partition(".")[0]
    if not named or inspect.ismethod(given):
        return top in COVERED and type(given).__name__ in BY_REPR
    return top in COVERED or top in sys.stdlib_module_names


def _name_of(given: Any) -> str:
    return f"{getattr(given, '__module__', '')}.{given.__qualname__}" if hasattr(given, "__qualname__") else repr(given)
