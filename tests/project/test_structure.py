"""Rules on how the packages depend on each other and on torch."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

from fuse_pass.faults import TESTED
from fuse_pass.options import FAMILIES

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / "fuse_pass", ROOT / "patterns/fuse_patterns", ROOT / "kernels/fuse_kernels"]  # from the top down


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("level", range(len(PACKAGES)))
def test_imports_run_downwards(level):
    used = {name.split(".")[0] for path in PACKAGES[level].rglob("*.py") for name in imports(path)}
    assert "torch" in used
    assert not used & {"tests", "benchmarks", *(package.name for package in PACKAGES[:level])}


SOURCES = [path for package in PACKAGES for path in package.rglob("*.py")]


def test_private_torch_is_used_only_in_the_subpackages_for_it():
    texts = {path: "\n".join([path.read_text(), *imports(path)]) for path in SOURCES}
    private = [path for path, text in texts.items() if re.search(r"(?<![\w.])torch(\.(?!ops\b)\w+)*\._[a-zA-Z]", text)]
    assert private and [path for path in private if "_torch" not in path.parts] == []


def test_no_file_or_folder_has_outgrown_its_job():
    assert [path for path in SOURCES if len(path.read_text().splitlines()) > 350] == []
    files = Counter(path.parent for path in [*SOURCES, *ROOT.glob("tests/*/test_*.py")])
    assert [folder for folder, count in files.items() if count > 18] == []


def test_the_driver_and_the_cost_model_know_no_family():
    paths = [ROOT / "fuse_pass/passes/driver.py", *ROOT.glob("fuse_pass/cost/*.py")]
    assert not [name for path in paths for name in imports(path) if name.startswith("fuse_pass.fusions")]
    assert not [name for path in paths for name in FAMILIES if f'"{name}"' in path.read_text()]


def test_each_workaround_is_for_a_release_that_is_still_supported():
    folder = ROOT / "fuse_pass/_torch/workarounds"
    paths = {*folder.rglob("[a-z]*.py"), ROOT / "kernels/fuse_kernels/_torch/write_order.py"}
    for path in paths - {folder / "install.py"}:
        last = re.search(r"Needed up to torch (\d+)\.(\d+)", ast.get_docstring(ast.parse(path.read_text())))
        assert last and tuple(map(int, last.groups())) >= TESTED[0], path


def test_the_source_roots_are_not_packages():
    assert not [package for package in PACKAGES if (package.parent / "__init__.py").exists()]
