"""Which devices the kernels run on."""

import functools

import torch

LOWEST_CAPABILITY = (8, 0)  # the first with bf16 conversions
LOWEST_FOR_FP8 = (8, 9)
LOWEST_FOR_EARLY_LAUNCH = (9, 0)  # programmatic dependent launch


@functools.cache
def unsupported(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    if device.type != "cuda":
        return f"no supported GPU: the tensors are on {device.type}"
    if torch.version.hip:
        return "no supported GPU: the kernels are not built for ROCm"
    try:
        capability = torch.cuda.get_device_capability(device)
    except (RuntimeError, AssertionError) as error:  # fake tensors, with no driver or a build for CPUs
        return f"no supported GPU: {error}"
    if capability < LOWEST_CAPABILITY:
        return "no supported GPU: compute capability {}.{} is below {}.{}".format(*capability, *LOWEST_CAPABILITY)
    return None


@functools.cache
def lacks_fp8(device: torch.device) -> str | None:
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < LOWEST_FOR_FP8:
        return "no supported GPU: compute capability {}.{} has no fp8 conversion".format(*capability)
    return None


@functools.cache
def launches_early(device: torch.device) -> bool:
    """Whether a kernel can be set up while the one before it still runs."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= LOWEST_FOR_EARLY_LAUNCH


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
