"""Importing Inductor has side effects that importing fuse_pass must not have. Needed up to torch 2.16."""

import contextlib
import os
from collections.abc import Iterator

# Torch 2.11 asks whether there is a GPU. Unless NVML answers, that starts the driver, after which
# CUDA_VISIBLE_DEVICES has no effect and a forked process cannot use CUDA.
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_CACHE = "TORCHINDUCTOR_CACHE_DIR"  # torch writes its default there, and does so again when it compiles


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    before = {name: os.environ.get(name) for name in (_ASK_NVML, _CACHE)}
    os.environ[_ASK_NVML] = "1"
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
