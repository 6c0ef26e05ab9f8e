"""Two models with real weights, forced on a CPU, as a new user would try them."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import fuse_pass
from tests.support.checking import left_sites

pytestmark = pytest.mark.pretrained
FORCED = fuse_pass.FusedBackend(force=True)


def test_smollm2_generates_eagers_greedy_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": "Explain gravity in simple words."}]
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    want = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    model.forward = torch.compile(model.forward, backend=FORCED)
    with fuse_pass.record() as report:
        assert torch.equal(model.generate(**prompt, max_new_tokens=20, do_sample=False), want)
    assert not left_sites(report)
    assert report.fused.keys() >= {"qk_norm_rope", "rms_norm"}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_smollm2_generates_eagers_greedy_tokens_for_a_padded_batch(cache):
    """The prompt is long enough for the decoding op to be chosen. The other layers would only be compiled alike."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=6)
    texts = ["Gravity is", "Tell me about the moon and the tides. " * 15 + "The moon"]
    prompts = AutoTokenizer.from_pretrained(name, padding_side="left")(texts, return_tensors="pt", padding=True)
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    want = model.generate(**prompts, **options)
    model.forward = torch.compile(model.forward, backend=FORCED)
    with fuse_pass.record() as report:
        assert torch.equal(model.generate(**prompts, **options), want)
    assert any("decoding" in site.absorbed for site in report.sites if site.outcome == "fused")


def test_dinov2_gives_eagers_features():
    model, images = AutoModel.from_pretrained("facebook/dinov2-small"), torch.randn(2, 3, 224, 224)
    with torch.no_grad(), fuse_pass.record() as report:
        got, want = torch.compile(model, backend=FORCED)(images), model(images)
    torch.testing.assert_close(got.last_hidden_state, want.last_hidden_state, rtol=1e-3, atol=1e-3)
    assert report.fused["gated_residual"] == report.found["gated_residual"] >= 24
