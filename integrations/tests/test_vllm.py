"""The recipe of docs/integrations.md in vLLM's own compiler, on its own Qwen3. Each run is a new process."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("vllm")
import vllm_worker
from transformers import Qwen3Config
from vllm import EngineArgs

import fuse_pass

LAYERS, ROOT = 3, Path(__file__).parents[2]
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 128}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}


@pytest.fixture
def serve(tmp_path):
    """Configures an engine here, and runs a worker with that configuration. Runs of one test share vLLM's cache."""
    Qwen3Config(architectures=["Qwen3ForCausalLM"], num_hidden_layers=LAYERS, **SIZES, **HEADS).save_pretrained(
        tmp_path
    )

    def run(settings, device="cpu", **compilation):
        compilation = {"inductor_compile_config": settings, "ir_enable_torch_wrap": False} | compilation
        small = {"skip_tokenizer_init": True, "max_num_batched_tokens": 128, "max_num_seqs": 4}
        config = EngineArgs(
            str(tmp_path), dtype="bfloat16", compilation_config=compilation, **small
        ).create_engine_config()
        (tmp_path / "config.pickle").write_bytes(pickle.dumps(config))
        path = os.pathsep.join(str(ROOT / part) for part in ("", "patterns", "kernels"))
        command = [sys.executable, "-W", "error:Some work was left", vllm_worker.__file__, tmp_path, device]
        environment = os.environ | {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "PYTHONPATH": path}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        result = json.loads((tmp_path / "result.json").read_text())
        assert all(error < 0.03 for error in result.get("errors", ()))
        return result

    return run


def test_the_pieces_are_fused_saved_and_loaded_and_other_options_compile_again(serve):
    cold = serve(fuse_pass.inductor_config(force=True))
    assert cold["calls"]["fuse_pass::rows"] >= 3 * LAYERS + 1  # the residual norms, and q with k
    assert cold["num_piecewise_capturable_graphs_seen"] == LAYERS + 1

    warm = serve(fuse_pass.inductor_config(force=True))
    assert (warm["num_aot_artifacts_loaded"], warm["num_inductor_compiles"]) == (1, 0)
    assert (warm["calls"], warm["errors"]) == (cold["calls"], cold["errors"])

    other = serve(fuse_pass.inductor_config(force=True, disable="qk_norm_rope,rms_norm,matvec"))
    assert (other["num_aot_artifacts_loaded"], other["calls"]) == (0, {})


def test_vllms_own_ops_hide_the_norms(serve):
    assert serve(fuse_pass.inductor_config(force=True), ir_enable_torch_wrap=True)["calls"] == {}


def test_a_piece_for_one_token_takes_in_the_products(serve):
    assert serve(fuse_pass.inductor_config(force=True), compile_sizes=[1])["calls"]["fuse_pass::matvec"] >= LAYERS


def test_verify_checks_the_sites_at_every_start(serve):
    for _ in range(2):
        result = serve(fuse_pass.inductor_config(force=True, verify=True))
        assert result["num_aot_artifacts_loaded"] == 0
        assert result["calls"]["fuse_pass::verify"] == result["calls"]["fuse_pass::rows"]


def test_with_default_options_the_cuda_code_launches_our_kernels(serve):
    """With no splitting op, the first piece is the whole model. vLLM turns combo kernels on for a GPU."""
    settings = fuse_pass.inductor_config({"combo_kernels": True, "benchmark_combo_kernel": False})
    result = serve(settings, "cuda", splitting_ops=[], pass_config={"fuse_rope_kvcache_cat_mla": False})
    ours = [name for name in result["launches"] if name.startswith("fuse_pass")]
    assert len(ours) >= 3 * LAYERS + 1 and result["built"]
    assert all(f"{name}.run(" in result["trials"] for name in result["built"])
    assert not [name for name in result["launches"] if name.startswith("torch.ops.fuse_pass")]
