"""`fuse-pass info`: the versions, the card, and the kernels that run on it."""

import importlib.metadata
import platform

import torch

import fuse_kernels
import fuse_pass
from fuse_kernels import hardware
from fuse_pass.report import tables


def text() -> str:
    versions = {"fuse-pass": fuse_pass.__version__, "Python": platform.python_version(), "torch": torch.__version__}
    versions |= {name: _installed(name) for name in ("triton", "diffusers", "transformers")}
    kernels = fuse_kernels.registry()
    reasons = {kernel.why_not for kernel in kernels}
    rows = [
        [kernel.name, "yes" if kernel.runs else "no", kernel.needs, kernel.computes, kernel.why_not or ""]
        for kernel in kernels
    ]
    # A reason that all share is given once.
    table = tables.table(["kernel", "runs", "needs"], [row[:4] for row in rows] if len(reasons) == 1 else rows)
    common = [f"No kernel runs here: {reason}" for reason in reasons if reason and len(reasons) == 1]
    return "\n".join([", ".join(map(" ".join, versions.items())), _card(), *common, "", table])


def _installed(name: str) -> str:
    return next((each.version for each in importlib.metadata.distributions(name=name)), "not installed")


def _card() -> str:
    if not torch.cuda.is_available():
        return "Card: none that torch can use"
    device = torch.device("cuda", torch.cuda.current_device())
    line = "Card: {}, compute capability {}.{}".format(
        torch.cuda.get_device_name(), *torch.cuda.get_device_capability()
    )
    if hardware.unsupported(device):
        return line
    measured = "measured" if hardware.card(device).measured_on else "built but not measured"
    return f"{line}, CUDA {torch.version.cuda}. The kernels have been {measured} on such a card."
