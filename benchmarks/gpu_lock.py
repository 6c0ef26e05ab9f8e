"""Turns on one GPU, for processes that compile side by side and must not disturb each other's timing."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import triton


class Gpu:
    """Work that is timed or tuned takes it `alone`, and other work `shared`. Inside a turn, either does nothing."""

    def __init__(self) -> None:
        self.file = os.open(os.path.join(tempfile.gettempdir(), "fuse_pass_benchmark.lock"), os.O_CREAT | os.O_WRONLY)
        self.mode, self.waited = fcntl.LOCK_UN, 0.0

    @contextlib.contextmanager
    def _in_mode(self, mode: int) -> Iterator[None]:
        before = self.mode
        self._switch(mode)
        try:
            yield
        finally:
            self._switch(before)

    def _switch(self, mode: int) -> None:
        if mode == self.mode:
            return
        try:
            if mode == fcntl.LOCK_UN:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        finally:  # a CUDA error must not stop the other processes
            start, self.mode = time.perf_counter(), mode
            fcntl.flock(self.file, mode)
            self.waited += time.perf_counter() - start

    def shared(self) -> contextlib.AbstractContextManager[None]:
        return self._in_mode(fcntl.LOCK_SH if self.mode == fcntl.LOCK_UN else self.mode)

    def alone(self) -> contextlib.AbstractContextManager[None]:
        return self._in_mode(fcntl.LOCK_EX if self.mode == fcntl.LOCK_UN else self.mode)

    def _released(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._in_mode(fcntl.LOCK_UN):
            return fn(*args, **kwargs)

    @contextlib.contextmanager
    def free_while_triton_compiles(self) -> Iterator[None]:
        """As a tuner does between its timings, and a hand-written kernel at its first call, for up to a minute."""
        released = partial(self._released, triton.compile)
        with mock.patch("triton.compile", released), mock.patch("triton.compiler.compile", released):
            yield

    @contextlib.contextmanager
    def alone_between_compilations(self) -> Iterator[None]:
        """For a first call, which tunes the kernels that it has compiled."""
        switches = {"start_callbacks": fcntl.LOCK_UN, "end_callbacks": fcntl.LOCK_EX}
        callbacks = {name: [lambda _, mode=mode: self._switch(mode)] for name, mode in switches.items()}
        with self._in_mode(fcntl.LOCK_UN), mock.patch.multiple(torch._dynamo.callback_handler, **callbacks):
            yield
