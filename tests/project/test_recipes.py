"""The snippets of the recipes, with every site rewritten, against the same snippets in eager."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters

import fuse_pass
from fuse_pass.options import Options
from tests.support import snippets
from tests.support.checking import left_sites

PAGES = [snippets.ROOT / "docs/recipes.md", snippets.ROOT / "docs/integrations.md"]
RECIPES = {snippet.heading: snippet for page in PAGES for snippet in snippets.snippets(page)}


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(fuse_pass.fused_backend, "_options", Options(force=True))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def check(recipe, result, device, **given):
    """The report, and the number of graphs."""
    with torch.compiler.set_stance("force_eager"):
        want = snippets.run([recipe], device, **given)[result]
    counters.clear()
    with fuse_pass.record() as report:
        got = snippets.run([recipe], device, **given)[result]
    assert want.float().std() > 0
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    assert not left_sites(report)
    return report, counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_a_pipeline_shares_graphs_among_its_blocks_and_its_tiles(device):
    report, graphs = check(RECIPES["A diffusers pipeline"], "images", device)
    assert (report.found["qk_norm_rope"], report.found["norm_act"], graphs) == (2 * 2, 2 * 7, 2 + 2)


@pytest.mark.slow
def test_a_whole_tiled_decode_is_one_graph(device):
    vae, latent = snippets.image_vae(device)
    vae.enable_tiling()
    latent = torch.cat([latent, latent.flip(2)], 3)[..., :12, :20]
    with torch.no_grad(), fuse_pass.record() as report:
        got = torch.compile(vae.decode, backend="fuse_pass", fullgraph=True)(latent).sample
        torch.testing.assert_close(got, vae.decode(latent).sample, rtol=1e-3, atol=1e-3)
    assert report.fused["norm_act"] == 2 * 7


@pytest.mark.slow
def test_a_video_is_decoded_through_its_frame_cache(device):
    report, graphs = check(RECIPES["A video VAE with a frame cache"], "video", device)
    assert (report.found["norm_act"], graphs, report.graph_breaks) == (3 * 9, 3, [])


def test_generate_compiles_one_decoding_step(device, monkeypatch):
    monkeypatch.setattr("transformers.CompileConfig._compile_all_devices", True)
    report, graphs = check(RECIPES["transformers' `generate`"], "tokens", device)
    assert (report.found["qk_norm_rope"], graphs) == (2, 1)


def test_an_engines_pass_runs_after_ours_and_under_its_own_settings(device, monkeypatch):
    monkeypatch.setattr(fuse_pass, "inductor_config", functools.partial(fuse_pass.inductor_config, force=True))
    seen = []

    def engine_pass(graph):
        seen.append(("fuse_pass.group_norm" in str(graph), torch._inductor.config.size_asserts))

    check(RECIPES["Another Inductor configuration"], "y", device, engine_pass=engine_pass)
    assert seen == [(True, False)]


def test_an_exported_program_is_fused(device):
    report, _ = check(RECIPES["`torch.export`"], "y", device)
    assert report.fused == {"norm_act": 1}
