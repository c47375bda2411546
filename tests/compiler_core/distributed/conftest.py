import pytest

from ipukeras.compiler_core.distributed import launcher
from tests.support import meshes


@pytest.fixture(scope="session", autouse=True)
def kept_workers():
    yield
    meshes.KEPT.clear()


@pytest.fixture
def no_workers(monkeypatch):
    def refuse(*_):
        pytest.fail("workers were started")

    monkeypatch.setattr(launcher, "started", refuse)
