"""Our options for Triton go into a kernel's metadata, since a launch cannot pass them. Needed up to torch 2.11."""

from collections.abc import Callable
from typing import Any
from unittest import mock


def with_triton_options(codegen: Callable[[Any], None], options: dict[str, Any], wrapper: Any) -> None:
    define, opened = wrapper.define_kernel, repr(options)[:-1]

    def with_options(name: str, source: str, *args: Any, **kwargs: Any) -> Any:
        return define(name, source.replace("triton_meta={", f"triton_meta={opened}, ", 1), *args, **kwargs)

    with mock.patch.object(wrapper, "define_kernel", with_options):
        codegen(wrapper)
