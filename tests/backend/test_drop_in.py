"""One list of uses of `torch.compile`, under stock Inductor and under our backend."""

import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import compile_fx
from torch._inductor.utils import run_and_get_code

import fuse_pass
from fuse_pass import FusedBackend
from tests.support import offline

FORCED = FusedBackend(force=True)
BOTH = pytest.mark.parametrize("backend", ["inductor", FORCED], ids=["inductor", "fuse_pass"])
HAS_NAME = "name" in inspect.signature(torch.compile).parameters


def model(x, w):
    return (F.conv2d if x.ndim == 4 else F.conv3d)(F.silu(F.group_norm(x, 4)), w)


def arguments():
    return torch.randn(2, 8, 4, 4), torch.randn(8, 8, 1, 1)


def compiled_with(**how):
    return lambda backend, args: torch.compile(model, backend=backend, **how)(*args)


def ahead_of_time(backend, args):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(model, backend=backend, fullgraph=True).aot_compile((args, {}))
        return type(compiled).deserialize(type(compiled).serialize(compiled).serialized_data)(*args)


def without_cudnn(backend, args):
    """As a 3-D convolution: for a 2-D one, stock Inductor itself expects cuDNN's strides."""
    with torch.backends.cudnn.flags(enabled=False):
        return torch.compile(model, backend=backend)(*(arg.unsqueeze(2) for arg in args)).squeeze(2)


def in_a_subprocess(backend, args):
    with mock.patch.object(compile_fx, "fx_compile_mode", compile_fx.FxCompileMode.SERIALIZE):
        return compiled_with()(backend, args)


USES = {
    "name": compiled_with(**{"name": "decoder"} if HAS_NAME else {}),
    "alias": compiled_with(options={"force_disable_caches": True} if HAS_NAME else {"fx-graph-cache": False}),
    "no_layout_optimization": compiled_with(options={"layout_optimization": False}),
    "lite": compiled_with(mode="lite"),
    "no_post_grad_passes": compiled_with(options={"use_post_grad_passes": False}),
    "aot_compile": ahead_of_time,
    "no_cudnn": without_cudnn,
    "serialised": in_a_subprocess,
}


@pytest.mark.many
@BOTH
@pytest.mark.filterwarnings("ignore:dynamo_pgo")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_use_gives_eagers_values_and_strides(use, backend, where):
    args = tuple(arg.to(where) for arg in arguments())
    with torch.no_grad():
        torch.testing.assert_close(USES[use](backend, args), model(*args), rtol=1e-2, atol=1e-2, check_stride=True)


@BOTH
def test_the_compilers_config(backend):
    compiled = torch.compile(model, backend=backend, mode="max-autotune")
    assert compiled.get_compiler_config()["max_autotune"] is True


def test_another_backend_still_has_no_config():
    assert torch.compile(model, backend="eager").get_compiler_config() is None


@pytest.mark.parametrize("how", [{"mode": "lite"}, {"options": {"use_post_grad_passes": False}}])
def test_the_report_claims_no_fusion_when_the_pass_cannot_run(how):
    with torch.no_grad(), fuse_pass.record() as report:
        _, code = run_and_get_code(torch.compile(model, backend=FORCED, **how), *arguments())
    (site,) = report.sites
    assert "fuse_pass" not in "".join(code)
    assert site.outcome == "left"
    assert "turns off a step that fuse_pass needs" in site.reason


def is_channels_last(options):
    args = [arg.bfloat16() for arg in arguments()]
    return "(2, 8, 4, 4), (128, 1, 32, 8)" in offline.generated_code(model, args, backend="fuse_pass", options=options)


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [False, True])
def test_the_layout_follows_inductors_option(wanted, pretending):
    assert pretending(is_channels_last, {"layout_optimization": wanted}) == wanted


def test_explain_does_not_take_the_blame_for_torchs_refusal():
    def write(x):
        rows = (x * 2).view(12, 2, 32)
        rows.as_strided((12, 2, 16, 2), (64, 32, 2, 1))[..., 0].mul_(3)
        return rows

    assert "fault in fuse_pass" not in str(fuse_pass.explain(write, torch.randn(12, 64)))
