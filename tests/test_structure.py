"""Rules on how the packages depend on each other and on torch."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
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


def test_private_torch_is_used_in_one_module_of_a_package():
    sources = {
        path: "\n".join([path.read_text(), *imports(path)]) for package in PACKAGES for path in package.rglob("*.py")
    }
    private = [path.name for path, text in sources.items() if re.search(r"\btorch(\.(?!ops\b)\w+)*\._[a-zA-Z]", text)]
    assert private == ["torch_internals.py"] * 2  # the backend's and the ops'


def test_the_source_roots_are_not_packages():
    assert not [package for package in PACKAGES if (package.parent / "__init__.py").exists()]
