import gc
import inspect
import multiprocessing
import os
import zlib
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0) and not torch.version.hip
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as each kernel is defined
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # Inductor's scalar C++ builds in under half the time.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")  # With bf16 instructions, a convolution's result has other strides.
if "PYTEST_XDIST_WORKER" in os.environ:  # There is a worker for each core already.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
QUICK_CASES = 2  # Without --slow, a test that is marked `many` runs this many of its cases on the CPU.
FLAGS = {
    "survey": "over a hundred public models at tiny sizes",
    "pretrained": "two small models that are downloaded from Hugging Face",
    "slow": "tests that compile much or in further processes, and every case of those that have many",
}


def pytest_addoption(parser):
    for flag, meaning in FLAGS.items():
        parser.addoption(f"--{flag}", action="store_true", help=f"also run {meaning}")
    parser.addoption("--seeds", default="0:24", help="the range of the fuzzer's seeds")
    parser.addoption("--half", type=int, choices=(0, 1), help="run every other case of the tests that are marked once")


def pytest_configure(config):
    for flag, meaning in FLAGS.items():
        config.addinivalue_line("markers", f"{flag}: {meaning}; skipped without --{flag}")
    config.addinivalue_line("markers", "many: has many cases, of which only a few run on the CPU without --slow")
    # Not in pyproject.toml, which would import the kernels before the interpreter is chosen.
    config.addinivalue_line("filterwarnings", "error::fuse_pass.faults.FusePassWarning")


def pytest_generate_tests(metafunc):
    given = [marker.args[0] for marker in metafunc.definition.iter_markers("parametrize")]
    if "seed" in metafunc.fixturenames and not any("seed" in names for names in given):
        metafunc.parametrize("seed", range(*map(int, metafunc.config.getoption("seeds").split(":"))))


def pytest_collection_modifyitems(config, items):
    for item in items:
        for flag in FLAGS:
            if item.get_closest_marker(flag) and not config.getoption(flag):
                item.add_marker(pytest.mark.skip(reason=f"needs --{flag}"))
        if item.get_closest_marker("gpu") and INTERPRETED:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    if not config.getoption("slow"):
        for cases in cases_marked("many", items):
            for item in sorted(cases, key=lambda item: zlib.crc32(item.name.encode()))[QUICK_CASES:]:
                item.add_marker(pytest.mark.skip(reason="needs --slow"))
    if (half := config.getoption("half")) is not None:
        for cases in cases_marked("once", items):
            for item in cases[1 - half :: 2]:
                item.add_marker(pytest.mark.skip(reason="is in the other --half"))


def cases_marked(marker, items):
    """For each test with that marker, its cases that would run on the CPU."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker(marker) and not any(map(item.get_closest_marker, ("gpu", "skip"))):
            cases[item.function].append(item)
    return cases.values()


def pytest_collection_finish():
    """Tracing makes many small objects, and each collection would walk all of torch's."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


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


@pytest.fixture
def calls(kernel_device, monkeypatch):
    """The calls of the row op. Its kernels run, in the interpreter if there is no GPU."""
    from fuse_kernels import hardware
    from tests.support.rows import both_ways

    if kernel_device == "cpu":
        monkeypatch.setattr(hardware, "unsupported", lambda _: None)
        monkeypatch.setattr(hardware, "multiprocessors", lambda _: 132)
    with both_ways() as calls:
        yield calls


@pytest.fixture(scope="session")
def pretending():
    """Calls a function in a helper process, where torch believes in a card and Triton does not interpret."""
    from tests.support import offline

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=offline.pretend_gpu) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()  # starts the process
        yield lambda check, *args: pool.submit(check, *args).result()


@pytest.fixture
def card_of(monkeypatch):
    """Call it with the compute capability to pretend. It returns a list of the devices that are then asked for one."""
    from fuse_kernels import hardware

    def pretend(capability):
        asked = []
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: asked.append(device) or capability)
        for cached in ("unsupported", "card"):
            monkeypatch.setattr(hardware, cached, inspect.unwrap(getattr(hardware, cached)))
        return asked

    return pretend
