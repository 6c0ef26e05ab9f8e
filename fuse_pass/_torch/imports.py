"""A release may lack a private API that stock Inductor does not need. Graphs then go to stock Inductor."""

import contextlib
from collections.abc import Iterator

import torch

missing: list[ImportError] = []


@contextlib.contextmanager
def optional() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        missing.append(error)


def require_all() -> None:
    if missing:
        raise ImportError(f"torch {torch.__version__} lacks a private API that fuse_pass needs: {missing[0]}")
