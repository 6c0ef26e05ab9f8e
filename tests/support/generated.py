"""A program through the code that a backend generates for a GPU: on the GPU, or else emulated."""

import torch

import fuse_pass
from fuse_pass import FusedBackend

from . import emulation, offline
from .checking import Trap, check


def seeded(build, *details):
    """`build` is a function of a module, so that another process can call it. It gives a function and its arguments."""
    torch.manual_seed(0)
    return build(*details)


def code_of(build, details=(), force=False, how=None):
    return offline.generated_code(*seeded(build, *details), backend=FusedBackend(force=force), **how or {})


def check_generated(kernels, pretending, build, *details, force=False):
    """The first two are the fixtures. The code must have a kernel of ours, and give eager's results with no race."""
    fn, args = seeded(build, *details)
    if kernels == "cuda":
        with fuse_pass.record() as report:
            check(Trap(fn, [tuple(arg.cuda() for arg in args)]), FusedBackend(force=force))
        assert report.fused
    else:
        code = pretending(code_of, build, details, force)
        assert any(name.startswith("fuse_pass") for name in offline.launches(code))
        check(Trap(fn, [args]), emulation.backend_running(code))
