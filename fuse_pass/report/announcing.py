"""Who hears of a compiled graph: the open `record` blocks, the log and, if speed was lost, `warnings`."""

import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from fuse_pass import faults
from fuse_pass._torch import callers
from fuse_pass.cost.model import GRADIENTS

from .entries import Report, totals
from .recording import publish, recording

LOG = logging.getLogger("fuse_pass")
_WARNED: list[str] = []  # the model for which `no_grad` was recommended, which happens once in a process


def wants_report() -> bool:
    """Return whether a graph that the pass would not see, as after a cache hit, is worth tracing for its report.

    A level that the logger only inherits is no such wish: a program that logs everything keeps its warm start.
    """
    return recording() or logging.NOTSET < LOG.level <= logging.INFO


def announce(report: Report | None, rival: str = "Inductor") -> None:
    """Tell of one graph. It has no report if the pass did not see it."""
    if LOG.isEnabledFor(logging.INFO):
        LOG.info("%s: %s", callers.compiled_name(), _line(report))
    if report and recording():
        publish(report._of_graph(callers.compiled_name()))
    if report:
        faults.warn(report, rival)


def _line(report: Report | None) -> str:
    if report is None:
        return "a graph came from the cache or went to Inductor untouched; set this logger's level to list its sites"
    gradients = {site.reason for site in report.sites} & {GRADIENTS}
    return "; ".join([*totals(report.sites), *gradients, *dict.fromkeys(report._notes)])


def advise_no_grad(would_gain: Callable[[], bool]) -> None:
    """Warn of a graph with gradients, if they look like an oversight. `would_gain` may be slow, and is asked last."""
    if not _WARNED and _may_have_forgotten_no_grad() and would_gain():
        _WARNED.append(name := callers.compiled_name())
        message = (
            f"{name} runs in eval mode with gradients on, so fuse_pass leaves work to Inductor that it could fuse. "
            "For inference, call it under torch.no_grad()."
        )
        warnings.warn(message, faults.FusePassWarning, stacklevel=2)


def _may_have_forgotten_no_grad() -> bool:
    """Return whether the model is as it was loaded: in eval mode, with no weight frozen and no input to optimise."""
    if not (modules := callers.traced_modules()) or any(module.training for module in modules):
        return False
    inputs = [x for x in callers.traced_inputs() if x.is_floating_point()]
    weights = [x.requires_grad for x in inputs if isinstance(x, nn.Parameter)]
    return any(weights) and all(weights) and all(isinstance(x, nn.Parameter) for x in _leaves(inputs))


def _leaves(tensors: list[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors that would get a gradient through these."""
    yield from (x for x in tensors if x.requires_grad and x.is_leaf)
    pending: list[Any] = [x.grad_fn for x in tensors]
    seen = {None}
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            yield from [step.variable] if type(step).__name__ == "AccumulateGrad" else ()
