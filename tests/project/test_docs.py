"""The manual's snippets run. What the recipes compute is checked in test_recipes.py."""

import re

import pytest
import torch
import torch.nn.functional as F

from benchmarks.models import randn
from fuse_pass._torch import inductor_compile
from fuse_pass.options import FAMILIES
from tests.support import snippets
from tests.support.graphs import rewritten

PAGES = [page for page in snippets.PAGES if "```python" in page.read_text()]


@pytest.mark.many
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_of_a_page_run(page, device, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if device == "cpu":  # building stock Inductor's C++ takes minutes, and shows nothing of ours
        monkeypatch.setattr(inductor_compile.Inductor, "__call__", lambda _, module, inputs: module.forward)
    found = snippets.snippets(page)
    assert len(found) == page.read_text().count("```python")
    snippets.run(found, device)


def test_every_link_leads_to_a_page_and_a_heading():
    for page in snippets.PAGES:
        for file, heading in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / file if file else page).read_text())
            assert heading in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)], page


def test_a_wrong_snippet_fails_at_its_line_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nn = 1\n```\n\n- A list\n\n  ```python\n  fuse_pass.FusedBackend(force=n)\n  ```\n")
    with pytest.raises(TypeError, match="True or False") as raised:
        snippets.run(snippets.snippets(page))
    assert [entry.lineno + 1 for entry in raised.traceback if entry.path == page] == [8]


# The shapes of the arguments of each function on the page of patterns.
PATTERNS = {
    "norm_act": [(2, 64, 8, 8), (2, 64, 8, 8), (64,), (64,)],
    "convolution": [(1, 64, 8, 8), (64, 64, 3, 3)],
    "attention": [(1, 8, 1, 64), (1, 2, 256, 64), (1, 2, 256, 64), (1, 1, 1, 256)],
    "qk_norm_rope": [(1, 4, 9, 64), (1, 2, 9, 64), (64,), (9, 64), (9, 64)],
    "indexer_k": [(9, 64), (9, 64), (9, 64)],
    "gated_residual": [(2, 9, 64), (2, 9, 64), (2, 1, 64), (2, 1, 64), (2, 1, 64)],
    "rms_norm": [(9, 64), (9, 64), (64,)],
    "swiglu": [(9, 64), (9, 64)],
    "matvec": [(1, 64), (128, 64), (128, 64)],
    "epilogue": [(64, 64), (128, 64), (128,)],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_the_code_that_the_manual_shows(family):
    fn = snippets.run(snippets.snippets(snippets.ROOT / "docs/patterns.md"))[family]
    args = [randn(*shape) for shape in PATTERNS[family]]
    if family == "indexer_k":
        args += [torch.arange(9), torch.zeros(16, 64, dtype=torch.float8_e4m3fn), torch.zeros(16, 1)]
    assert rewritten(fn, *args, fake_gpu=True).report.fused[family]


def test_the_readme_shows_the_graph_that_the_pass_leaves():
    def block(x, weight, bias, gamma, beta):
        return F.conv2d(
            F.interpolate(F.silu(F.group_norm(x, 32, gamma, beta)), scale_factor=2), weight, bias, padding=1
        )

    result = rewritten(block, randn(1, 64, 8, 8), randn(64, 64, 3, 3) / 24, randn(64), randn(64), randn(64))
    assert [step for step in result.work if step in ("group_norm", "convolution")] == ["group_norm", "convolution"]
    assert "_unsafe_index" not in result.work
