"""Our options for Triton go into a kernel's metadata, since a launch cannot pass them. Needed up to torch 2.11."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from fuse_kernels.plan import TRITON_OPTIONS


def with_triton_options(codegen: Callable[[Any], None], wrapper: Any) -> None:
    define, options = wrapper.define_kernel, repr(TRITON_OPTIONS)[:-1]

    def with_options(name: str, source: str, *args: Any, **kwargs: Any) -> Any:
        return define(name, source.replace("triton_meta={", f"triton_meta={options}, ", 1), *args, **kwargs)

    with mock.patch.object(wrapper, "define_kernel", with_options):
        codegen(wrapper)
