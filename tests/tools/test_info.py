"""The registry of the kernels, `fuse-pass info` and `demo`, and the public names."""

import copy
import dataclasses
import pickle
import re

import pytest
import torch

import fuse_kernels
import fuse_pass
from fuse_kernels.eager import h3
from fuse_kernels.op import OPS
from fuse_pass.tools import cli
from tests.support import snippets

LAUNCH_NOTHING = {"H3_VAE_OPERATOR_TABLE", "H3VAEOperatorSet", "KernelInfo", "available", "registry"}
LAUNCH_NOTHING |= {"resolve_h3_vae_operators"}


def test_the_registry_has_every_op_and_every_direct_function():
    expected = [*(kind.overload.name() for kind in OPS.values()), *set(fuse_kernels.__all__) - LAUNCH_NOTHING]
    assert sorted(kernel.name for kernel in fuse_kernels.registry()) == sorted(expected)


def test_the_registry_says_what_a_card_lacks(card_of, monkeypatch):
    def refused(device):
        return {kernel.name: kernel.why_not for kernel in fuse_kernels.registry(device) if not kernel.runs}

    everything = len(fuse_kernels.registry())
    assert list(refused("cpu").values()) == ["no supported GPU: the tensors are on cpu"] * everything
    card_of((7, 5))
    assert sum("7.5 is below 8.0" in reason for reason in refused("cuda").values()) == everything
    card_of((8, 0))
    monkeypatch.setattr(h3, "_trial", lambda _: False)
    assert list(refused("cuda")) == ["fused_k_indexer_norm_rope_store", "try_qk_norm_rope_exact"]
    monkeypatch.setattr(h3, "_trial", lambda _: True)
    assert list(refused("cuda")) == ["fused_k_indexer_norm_rope_store"]
    card_of((9, 0))
    assert refused("cuda") == {}


def test_info_prints_the_versions_and_every_kernel(capsys):
    assert cli.main(["info"]) == 0
    printed = capsys.readouterr().out
    assert f"fuse-pass {fuse_pass.__version__}," in printed and f"torch {torch.__version__}," in printed
    for kernel in fuse_kernels.registry():
        assert re.search(f"(?m)^{kernel.name} +{'yes' if kernel.runs else 'no'} +{kernel.needs}", printed)
        assert kernel.computes in printed and (kernel.why_not or "") in printed


@pytest.mark.gpu
def test_info_names_the_card(capsys):
    cli.main(["info"])
    assert torch.cuda.get_device_name() in capsys.readouterr().out
    assert fuse_kernels.registry()[0].runs


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_demo_shows_a_vae_and_a_decoding_step(where, capsys):
    if where == "cpu" and torch.cuda.is_available():
        pytest.skip("the demo would take the GPU")
    code, printed = cli.main(["demo"]), capsys.readouterr().out
    assert (code, printed.count("The output matches eager's")) == (0, 2), printed
    assert re.search(r"(?s)== Decoder.*norm_act: [1-9].*== Qwen3ForCausalLM.*matvec: [1-9]", printed)
    assert printed.count("95% interval") == 2 * (where == "cuda")


def test_the_version_is_the_packages():
    assert f'\nversion = "{fuse_pass.__version__}"\n' in (snippets.ROOT / "pyproject.toml").read_text()


def test_a_model_whose_generation_config_has_a_backend_is_saved(tmp_path):
    from transformers import CompileConfig, GenerationConfig

    backend, (llm, _) = fuse_pass.FusedBackend(disable="layout"), snippets.language_model("cpu")
    llm.generation_config.compile_config = config = CompileConfig(backend=backend)
    llm.save_pretrained(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).compile_config is None  # transformers saves none
    assert '"layout"' in repr(llm.generation_config)
    copies = copy.deepcopy(backend), pickle.loads(pickle.dumps(backend)), dataclasses.asdict(config)["backend"]
    assert {*copies, config.to_dict()["backend"]} == {backend} and backend != fuse_pass.fused_backend


@pytest.mark.parametrize("method", ["forward_cuda", "forward_npu"])
def test_swiglu7_has_the_methods_of_each_platform(method):
    layer, x = fuse_kernels.SwiGLU7(), torch.randn(3, 8)
    assert torch.equal(getattr(layer, method)(x, 1.5, limit=1.0), layer(x, 1.5, 1.0))
