import pytest

from fuse_pass._torch import inductor_compile


@pytest.fixture
def no_code(monkeypatch):
    """A graph that goes to Inductor untouched runs in eager, which saves the build of its C++."""
    monkeypatch.setattr(inductor_compile.Inductor, "__call__", lambda _, module, inputs: module.forward)
