"""The manual's snippets run. What the recipes compute is checked in test_recipes.py."""

import re

import pytest

from fuse_pass._torch import inductor_compile
from tests.support import snippets

PAGES = [page for page in snippets.PAGES if "```python" in page.read_text()]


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
