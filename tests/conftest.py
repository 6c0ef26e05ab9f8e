import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0) and not torch.version.hip
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as each kernel is defined
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and INTERPRETED:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    """A device on which `Op.run_kernels` runs the real kernels."""
    if request.param == "interpreter":
        if not INTERPRETED:
            pytest.skip("needs TRITON_INTERPRET=1")
        from tests.support.interpreter import mend

        mend(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def kernel_device(kernels):
    """The same, as the default device. Dynamo cannot trace everything under one."""
    with torch.device(kernels):
        yield kernels
