"""A fault of ours costs speed, never the compilation: the site or the graph goes to Inductor, and the user is told."""

import functools
import os
import traceback
import warnings

import torch

from ._torch import dynamo
from .options import Options
from .report.entries import Report

TESTED = ((2, 11), (2, 16))  # the first and the last release of torch


class FusePassWarning(UserWarning):
    """Speed was lost, through a fault of ours or a forgotten `no_grad`. The results are not affected."""


def must_raise(error: Exception, options: Options) -> bool:
    return options.verify or dynamo.is_control_flow(error)


def reason(error: BaseException) -> str:
    """Return the report's words on a fault, with the place of its first cause."""
    error = getattr(error, "inner_exception", error)
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return f"a fault in fuse_pass{place}: {summary(error)}"


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:200]}"


def whole_graph(error: Exception, rival: str) -> Report:
    return Report(_notes=[f"a graph was left to {rival} after {reason(error)}"], _faults=[error])


def warn(report: Report, rival: str = "Inductor") -> None:
    """Warn once, however many layers met the fault."""
    for error in report._faults[:1]:
        warning = FusePassWarning(
            f"Some work was left to {rival} after {reason(error)}. The results are not affected. "
            "The option fuse_pass.verify raises the error instead."
        )
        warning.__cause__ = error
        warnings.warn(warning, stacklevel=2)


@functools.cache
def warn_if_untested() -> None:
    if not TESTED[0] <= tuple(map(int, torch.__version__.split(".")[:2])) <= TESTED[1]:
        releases = " to ".join("{}.{}".format(*release) for release in TESTED)
        message = (
            f"fuse_pass was tested with torch {releases}, not {torch.__version__}; check it with fuse_pass.verify."
        )
        warnings.warn(message, UserWarning, stacklevel=2)
