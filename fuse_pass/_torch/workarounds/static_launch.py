"""The process that builds a kernel is told of the static launcher, as in later releases. Needed up to torch 2.11."""

from typing import Any

from torch._inductor import config

from fuse_pass._torch import imports
from fuse_pass._torch.settings import STATIC_LAUNCH

with imports.optional():
    from torch._inductor import async_compile


def tell_workers_of_static_launch() -> None:
    if STATIC_LAUNCH in async_compile.AsyncCompile.triton.__code__.co_names:
        return
    submit, build = async_compile.SubprocPool.submit, async_compile._worker_compile_triton

    def with_option(pool: Any, job: Any, *args: Any, **kwargs: Any) -> Any:
        if job is build and len(args) == 3 and getattr(config, STATIC_LAUNCH):  # the kernel, environment and options
            args = (*args[:2], args[2] | {STATIC_LAUNCH: True})
        return submit(pool, job, *args, **kwargs)

    async_compile.SubprocPool.submit = with_option  # type: ignore[method-assign, assignment]
