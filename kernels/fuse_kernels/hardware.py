"""Which devices the kernels run on."""

import functools

import torch

LOWEST_CAPABILITY = (8, 0)  # the first with bf16 conversions


@functools.cache
def unsupported(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    if device.type != "cuda":
        return f"no supported GPU: the tensors are on {device.type}"
    if torch.version.hip:
        return "no supported GPU: the kernels are not built for ROCm"
    capability = torch.cuda.get_device_capability(device)
    if capability < LOWEST_CAPABILITY:
        return "no supported GPU: compute capability {}.{} is below {}.{}".format(*capability, *LOWEST_CAPABILITY)
    return None


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
