"""Inductor's caches must know all that the pass depends on, and their own keys lack.

The first cache is looked up before the pass runs, and a hit skips it. The second holds the generated code, and is keyed
on the graph as the pass leaves it.
"""

import functools
import secrets

import fuse_kernels
import fuse_patterns
from fuse_kernels.op import source_hash

from ._torch import hooks
from .options import Options
from .passes.channels_last import library_settings


def key_of(options: Options, training: bool | None, must_run: bool = False) -> str:
    """With `must_run`, the first cache always misses.

    It does so with a user's fusions too, since no key can cover all that their code depends on.
    """
    misses = (must_run or options.fusions) and not hooks.is_generating_code()
    own = (options.force, options.exact, sorted(options.disable), [fusion.name for fusion in options.fusions])
    return repr((_source_hash(), *own, training, library_settings(), secrets.token_hex() if misses else ""))


@functools.cache
def _source_hash() -> str:
    return source_hash(__file__, fuse_patterns.__file__, fuse_kernels.__file__)
