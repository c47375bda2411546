import pytest

from ipukeras.compiler_core.grid import team
from tests.grid_tests import support


@pytest.fixture(scope="session", autouse=True)
def kept_workers():
    yield
    support.KEPT.clear()


@pytest.fixture
def no_workers(monkeypatch):
    def refuse(*_):
        pytest.fail("workers were started")

    monkeypatch.setattr(team, "started", refuse)
