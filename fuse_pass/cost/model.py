"""One rule decides for every fusion whether a site is rewritten, and gives the reason either way.

A kernel of ours is a barrier to Inductor's own fusion, so a rewrite must save more than that barrier costs.
"""

from collections.abc import Iterable
from dataclasses import dataclass

FLOPS_PER_BYTE = 200  # The tensor cores of an H200 compute about this much in the time that its memory moves a byte.
LAUNCH = 2**24  # Memory moves this many bytes in the time that a launch takes.
LAUNCH_BOUND = 2**23  # In a site that moves no more bytes, one more launch costs more than a faster kernel saves.
BARRIER = 2  # A tensor that Inductor would have kept in registers is written and read.
MOST_FLOORS = 2
GRADIENTS = "gradients are wanted; use torch.no_grad() for inference"


@dataclass(frozen=True)
class Cost:
    """An amount of work on a GPU has bytes that go through memory, arithmetic, and launches."""

    bytes: float = 0
    flops: float = 0
    launches: int = 0

    @property
    def work(self) -> float:
        """This is the time of the bytes and the arithmetic together, in bytes."""
        return self.bytes + self.flops / FLOPS_PER_BYTE


@dataclass(frozen=True)
class Estimate:
    """The rule needs to know this much of a site. Sizes are those of the first call."""

    floor: int  # Any kernel must move this many bytes.
    saving: Cost = Cost()  # Inductor spends this on the site beyond what the rewrite does.
    before: Cost = Cost()  # The barrier costs this in front of the site,
    after: Cost = Cost()  # and this behind it.
    drawback: str | None = None  # This is why the kernel is a poor fit, whatever its neighbours.
    no_kernel: str | None = None  # This is why the device cannot run it.


@dataclass(frozen=True)
class Decision:
    fuse: bool
    reason: str
    lacks_only_a_gpu: bool = False
    lacks_only_no_grad: bool = False  # It pays even beside the backward pass, whose reads make most sites look costly.
    saving: Cost = Cost()  # over Inductor, after the barriers, if the site is fused or lacks only a GPU


@dataclass(frozen=True)
class Slowness:
    floors: float  # On a large tensor, the kernel takes this many times as long as moving its bytes does.
    cause: str


def element_bytes(itemsize: int) -> int:
    """Return the bytes that an element of a site counts as. A result in fp8 was made of 16-bit values at least."""
    return max(itemsize, 2)


def too_slow(slownesses: Iterable[Slowness], floor: int) -> str | None:
    """Return a drawback if the kernel would take over twice its floor. A small tensor's floor is mostly the launch."""
    worst = max(slownesses, key=lambda slowness: slowness.floors, default=None)
    if worst and LAUNCH + worst.floors * floor > MOST_FLOORS * (LAUNCH + floor):
        return f"{worst.cause}, so the kernel would run at under half of memory speed"
    return None


def decide(estimate: Estimate, description: str, force: bool, training: bool) -> Decision:
    saving = _net_saving(estimate)
    if force:
        return Decision(True, f"forced: {description}", saving=saving)
    loss = GRADIENTS if training else _loss(estimate)
    if loss and estimate.no_kernel:
        return Decision(False, f"{estimate.no_kernel}; also, {loss}")
    if loss:
        return Decision(False, loss, lacks_only_no_grad=not _loss(estimate))
    if estimate.no_kernel:
        return Decision(False, f"{estimate.no_kernel}; a GPU would fuse it", lacks_only_a_gpu=True, saving=saving)
    return Decision(True, description, saving=saving)


def _net_saving(estimate: Estimate) -> Cost:
    saving, before, after = estimate.saving, estimate.before, estimate.after
    return Cost(saving.work - before.work - after.work, launches=saving.launches - before.launches - after.launches)


def _loss(estimate: Estimate) -> str | None:
    if not estimate.floor:
        return "the tensor is empty"
    if estimate.drawback:
        return estimate.drawback
    saving, before, after = estimate.saving, estimate.before, estimate.after
    adds_a_launch = before.launches + after.launches > saving.launches and estimate.floor <= LAUNCH_BOUND
    if before.work + after.work <= saving.work and not adds_a_launch:
        return None
    if before == after == Cost():
        return "the rewrite costs more than it saves"
    sides = " and ".join(side for side, barrier in (("before", before), ("after", after)) if barrier.bytes)
    neighbour = f"the operation {sides} it" if sides else "the work on one of its operands"
    return f"Inductor fuses it with {neighbour}, which a kernel of ours would split off"
