"""Which kernels run on which card, and where they have eager's bits."""

import functools
import math
from dataclasses import dataclass

import torch

from . import toolchain


@dataclass(frozen=True)
class Card:
    """The tests build every kernel for each of these. That alone says nothing of its speed or its bits."""

    capability: tuple[int, int]
    fp8: bool  # whether the kernels that convert to fp8 run, besides all others
    early_launch: bool  # programmatic dependent launch
    shared_memory: int  # bytes that one program may ask for
    measured_on: str | None = None  # where the GPU tests and the benchmark have run
    exact_under: tuple[str, ...] = ()  # releases of torch whose sums and functions the row kernel matched there
    tuned_attention: bool = False  # whether skipped blocks and wide heads in products are known to beat its library
    matvec_bytes: tuple[float, ...] = ()  # of weights, up to which our product beats the library at 1, 2, ... rows
    skips_inserted_zeros: bool = False  # whether cuDNN's transposed 2-D convolutions are known to do no idle work
    wider_filters: tuple[tuple[int, int], ...] = ()  # 3-D output widths that cuDNN runs badly, each with a faster one
    narrow_from: float = math.inf  # positions, from which our convolution with few outputs beats the library
    gelu_epilogue: bool = False  # whether cuBLASLt's product with a GELU is known to beat two kernels


CARDS = (
    Card((8, 0), fp8=False, early_launch=False, shared_memory=166912),  # the first with bf16 conversions
    Card((8, 6), fp8=False, early_launch=False, shared_memory=101376),
    Card((8, 9), fp8=True, early_launch=False, shared_memory=101376),
    Card(
        (9, 0),
        fp8=True,
        early_launch=True,
        shared_memory=232448,
        measured_on="H100 and an H200",
        exact_under=("2.11",),
        tuned_attention=True,
        matvec_bytes=(math.inf, math.inf, 2**24, 2**24),
        skips_inserted_zeros=True,
        wider_filters=((48, 64), (80, 128), (96, 128), (112, 128)),
        narrow_from=2**15,
        gelu_epilogue=True,
    ),
    Card((10, 0), fp8=True, early_launch=True, shared_memory=232448),
    Card((10, 3), fp8=True, early_launch=True, shared_memory=232448),
    Card((12, 0), fp8=True, early_launch=True, shared_memory=101376),
)
MEASURED = next(row for row in CARDS if row.measured_on)
SHARED_MEMORY = min(row.shared_memory for row in CARDS)  # tiles are cut to fit this, so a plan suits every card


@functools.cache
def card(device: torch.device) -> Card:
    """Return the card of a supported device.

    One with no row can do what the row before it can, and nothing is measured on it.
    """
    capability = torch.cuda.get_device_capability(device)
    row = max((row for row in CARDS if row.capability <= capability), key=lambda row: row.capability)
    return row if row.capability == capability else Card(capability, row.fp8, row.early_launch, SHARED_MEMORY)


@functools.cache
def unsupported(device: torch.device) -> str | None:
    """Return why the kernels cannot run on `device`, or None if they can."""
    if device.type != "cuda":
        return f"no supported GPU: the tensors are on {device.type}"
    if torch.version.hip:
        return "no supported GPU: the kernels are not built for ROCm"
    if toolchain.UNUSABLE:
        return f"no supported GPU: {toolchain.UNUSABLE}"
    try:
        capability = torch.cuda.get_device_capability(device)
    except (RuntimeError, AssertionError) as error:  # fake tensors, with no driver or a build for CPUs
        return f"no supported GPU: {error}"
    if capability < CARDS[0].capability:
        return "no supported GPU: compute capability {}.{} is below {}.{}".format(*capability, *CARDS[0].capability)
    return None


def lacks_fp8(device: torch.device) -> str | None:
    if device.type == "cuda" and not card(device).fp8:
        return "no supported GPU: compute capability {}.{} has no fp8 conversion".format(*card(device).capability)
    return None


def inexact(device: torch.device) -> str | None:
    """Return why ATen's sums and functions are not known to have the same bits in the row kernel there, or None."""
    if unsupported(device):
        return f"eager's sums and functions are not reproduced on {device.type}"
    if (release := ".".join(torch.__version__.split(".")[:2])) not in card(device).exact_under:
        capability = "{}.{}".format(*card(device).capability)
        return f"eager's sums and functions are not established on compute capability {capability} with torch {release}"
    return None


def launches_early(device: torch.device) -> bool:
    """Return whether a kernel can be set up while the one before it still runs."""
    return device.type == "cuda" and card(device).early_launch


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
