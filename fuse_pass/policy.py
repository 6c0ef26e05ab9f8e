"""Whether a site is rewritten, and the reason either way. One rule serves every family.

An op is a fusion barrier, so a rewrite must save more than the barrier costs. Both are counted in passes: one pass
reads or writes the site's tensor once.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from .options import Options

BARRIER = 2  # a tensor that Inductor would have kept in registers is written and read
LAUNCH_BOUND = 2**21  # elements; up to here one more launch costs more than a faster kernel saves
LAUNCH = 2**22  # elements that memory reads and writes in the time that a launch takes
MOST_FLOORS = 2


@dataclass(frozen=True)
class Decision:
    fuse: bool
    reason: str


@dataclass(frozen=True)
class Costs:
    """What the rule needs to know of a site and its op."""

    contents: str  # what the op does, in the user's terms
    no_kernel: str | None  # why its device cannot run it
    elements: int  # of the site's tensor, at the first call
    saving: float  # passes' worth of time that Inductor takes beyond ours
    before: float  # tensors like the site's that go through memory only because the op is there
    after: float
    launches: int  # those that the rewrite adds
    drawback: str | None  # why the kernel is a poor fit, whatever its neighbours


@dataclass(frozen=True)
class Slowness:
    floors: float  # the kernel's time over that of moving its bytes, on a large tensor
    cause: str


def too_slow(slownesses: Iterable[Slowness], elements: int) -> str | None:
    """A drawback, if the kernel would take over twice its floor. A small tensor's floor is mostly the launch."""
    worst = max(slownesses, key=lambda slowness: slowness.floors, default=None)
    if worst and LAUNCH + worst.floors * elements > MOST_FLOORS * (LAUNCH + elements):
        return f"{worst.cause}, so the kernel would run at under half of memory speed"
    return None


def decide(costs: Costs, options: Options, training: bool) -> Decision:
    if options.force:
        return Decision(True, f"forced: {costs.contents}")
    loss = "gradients are wanted; use torch.no_grad() for inference" if training else _loss(costs)
    if costs.no_kernel:
        return Decision(False, f"{costs.no_kernel}; {f'also, {loss}' if loss else 'a GPU would fuse it'}")
    return Decision(not loss, loss or costs.contents)


def _loss(costs: Costs) -> str | None:
    if not costs.elements:
        return "the tensor is empty"
    if costs.drawback:
        return costs.drawback
    adds_a_launch = costs.launches > 0 and costs.elements <= LAUNCH_BOUND
    if BARRIER * (costs.before + costs.after) > costs.saving or adds_a_launch:
        sides = " and ".join(side for side, cut in (("before", costs.before), ("after", costs.after)) if cut)
        neighbour = f"the operation {sides} it" if sides else "the work on one of its operands"
        return f"Inductor fuses it with {neighbour}, which a kernel of ours would split off"
    return None
