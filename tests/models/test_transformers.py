"""Unchanged DiTs and language models at tiny sizes."""

import pytest
import torch

import fuse_pass
from benchmarks.models import MODELS
from benchmarks.targets import SITES
from fuse_pass.options import FAMILIES
from tests.support.checking import left_sites
from tests.support.graphs import rewriting
from tests.support.survey import SURVEY, call, inference

EXPECTED = {name: sites for name, sites in SITES.items() if "norm_act" not in sites and sites.keys() <= set(FAMILIES)}
QUICK = {"Olmo2", "CogView4Transformer2DModel", "Persimmon", "Gemma2"}
# Sites of qk_norm_rope where there are not just two, q and k, by the start of the model's name
ROTATED = {
    0: "Dinov2 KimiLinear Mamba2",
    1: "Mochi",  # a graph break parts the norms from the one function that rotates
    3: "DeepseekV4 Gemma3nText Gemma4Vision NucleusMoEImage PRX",
    4: "Afmoe Exaone4 MuseGlimmerText Anima AnyFlow ChronoEdit Cosmos EasyAnimate Helios HunyuanDiT HunyuanVideo15 Joy "
    "LongCatAudio LTXVideo LuminaNext MiniMaxH3 QwenImageControlNet SanaVideo SanaWMLTX2 SkyReelsV2",
    6: "Gemma4Text Gemma4Unified StableLm Bria Chroma Flux HiDream HunyuanImage HunyuanVideo Kandinsky5 Krea2 "
    "LongCatImage Lumina2 MotifVideo OvisImage PAN2 WanAnimate ZImage",
    7: "KandinskyS2V",
    8: "AutoencoderSAME SanaWM SD3 StableAudio3 WanVACE",
    10: "BriaFibo2",
    12: "LTX2Video",
    16: "Kandinsky6Transformer",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.once
def test_every_site_of_a_benchmark_model_is_found(name):
    work = MODELS[name](False)
    with inference(work, "cpu"):
        found = fuse_pass.explain(work.fn, *work.args, **work.kwargs).found
    assert {family: min(found[family], count) for family, count in EXPECTED[name].items()} == EXPECTED[name]


@pytest.mark.gpu
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_benchmark_model_is_fused_and_gives_eagers_results(name, force):
    def run(backend):
        torch.manual_seed(0)
        with torch.device("cuda"):
            work = MODELS[name](False)
        return call(work, torch.compile(work.fn, backend=backend) if backend else work.fn, "cuda")[0].float()

    with fuse_pass.record() as report:
        got, want = run(fuse_pass.FusedBackend(force=force)), run(None)
    assert report.fused["qk_norm_rope"] >= EXPECTED[name].get("qk_norm_rope", 0)
    assert not (force and left_sites(report))
    assert (got - want).norm() <= 1.25 * (run("inductor") - want).norm()  # as for the full sizes


@pytest.mark.slow
@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.survey) for n in SURVEY])
def test_a_public_model_has_its_sites_fused_and_keeps_its_values(name):
    work, (backend, result) = SURVEY[name](), rewriting()
    starts = [
        (len(start), count) for count, each in ROTATED.items() for start in each.split() if name.startswith(start)
    ]

    def either(graph, inputs):
        """One trace by Dynamo serves both calls."""
        rewritten = backend(graph, inputs)
        return lambda *args: (rewritten if fusing else graph)(*args)

    compiled, fusing = torch.compile(work.fn, backend=either), True
    got = call(work, compiled)
    assert result.report.fused["qk_norm_rope"] >= max(starts, default=(0, 2))[1]
    assert [site for site in left_sites(result.report) if site.family != "norm_act"] == []
    fusing = False
    torch.testing.assert_close(got, call(work, compiled), rtol=1e-4, atol=1e-4)
