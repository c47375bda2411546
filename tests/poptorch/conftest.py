import pytest

from ipukeras import poptorch
from ipukeras.compiler_core.jit import policy
from tests.support.builds import interpret


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("IPUKERAS_POPTORCH_DEVICE", "cpu")


@pytest.fixture
def debug_log(capsys):
    poptorch.setLogLevel("DEBUG")
    yield lambda: capsys.readouterr().err
    poptorch.setLogLevel("WARN")


@pytest.fixture
def captured_runs(monkeypatch):
    """Captures every step at once, and interprets the graph in place of Inductor's code."""
    runs = []
    interpret(monkeypatch, lambda build: build.captured.graph, runs)
    monkeypatch.setattr(
        policy.JitPolicy, "is_candidate", lambda _, shape, *__: shape.tier != "never"
    )
    monkeypatch.setattr(policy.JitPolicy, "_pays", lambda *_: True)
    return runs
