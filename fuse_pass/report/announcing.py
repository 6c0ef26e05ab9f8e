"""Who hears of a compiled graph: the open `record` blocks, the log and, if speed was lost, `warnings`."""

import logging
import warnings

from torch import nn
from torch.fx import GraphModule

from fuse_pass import faults
from fuse_pass._torch import callers
from fuse_pass.dynamo_graph import has_supported_device

from .entries import Report, totals
from .recording import publish, recording
from .tables import counted

LOG = logging.getLogger("fuse_pass")
_WARNED: list[str] = []  # the model for which `no_grad` was recommended, which happens once in a process


def wants_report(with_gradients: GraphModule | None = None) -> bool:
    """Return whether a graph that the pass would not see, as after a cache hit, is worth tracing for its report.

    A level that the logger only inherits is no such wish: a program that logs everything keeps its warm start.
    """
    if recording() or logging.NOTSET < LOG.level <= logging.INFO:
        return True
    return with_gradients is not None and has_supported_device(with_gradients.graph) and _may_have_forgotten_no_grad()


def announce(report: Report | None, rival: str = "Inductor") -> None:
    """Tell of one graph. It has no report if the pass did not see it."""
    if LOG.isEnabledFor(logging.INFO):
        LOG.info("%s: %s", callers.compiled_name(), _line(report))
    if report is None:
        return
    if recording():
        publish(report._of_graph(callers.compiled_name()))
    faults.warn(report, rival)
    if report._lost_to_gradients and _may_have_forgotten_no_grad():
        _WARNED.append(name := callers.compiled_name())
        message = (
            f"{name} runs in eval mode with gradients on, so fuse_pass leaves "
            f"{counted(len(report._lost_to_gradients), 'site')} unfused. For inference, call it under torch.no_grad()."
        )
        warnings.warn(message, faults.FusePassWarning, stacklevel=2)


def _line(report: Report | None) -> str:
    if report is None:
        return "a graph came from the cache or went to Inductor untouched; set this logger's level to list its sites"
    lost = [f"torch.no_grad() would gain {counted(n, 'site')}" for n in [len(report._lost_to_gradients)] if n]
    return "; ".join([*totals(report.sites), *lost, *dict.fromkeys(report._notes)])


def _may_have_forgotten_no_grad() -> bool:
    """Return whether the model is as it was loaded: in eval mode, with no weight frozen and no input to optimise."""
    if _WARNED or not (modules := callers.traced_modules()) or any(module.training for module in modules):
        return False
    inputs = [x for x in callers.traced_inputs() if x.is_floating_point()]
    weights = [x.requires_grad for x in inputs if isinstance(x, nn.Parameter)]
    optimised = any(x.requires_grad and x.is_leaf for x in inputs if not isinstance(x, nn.Parameter))
    return any(weights) and all(weights) and not optimised
