"""Every trap, through the whole backend. Those of a family that exists must also be fused."""

import pytest
import torch

import fuse_pass
from fuse_pass.options import FAMILIES
from tests.support.checking import check
from tests.support.traps import TRAPS, needs_gpu


@pytest.mark.many
@pytest.mark.parametrize("name", TRAPS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_trap(name, device):
    if device == "cpu" and needs_gpu(TRAPS[name]):
        pytest.skip("needs a GPU")
    with torch.device(device):  # Dynamo cannot trace every trap under a default device
        trap = TRAPS[name]()
    with fuse_pass.record() as report:
        check(trap, fuse_pass.fused_backend, {"fuse_pass.force": True})
    if trap.fuses in FAMILIES:
        assert report.fused[trap.fuses] == report.found[trap.fuses] > 0
