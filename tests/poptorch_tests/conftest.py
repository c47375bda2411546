import pytest
import torch

from ipukeras import poptorch
from ipukeras.compiler_core import program, tiers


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

    def finish(build):
        def code(inputs):
            runs.append(build)
            with torch.no_grad():
                return build.captured.graph(*inputs)

        return program.Program(code, build.captured, build.device)

    monkeypatch.setattr(program.Build, "finish", finish)
    monkeypatch.setattr(tiers.Tiers, "is_candidate", lambda _, shape, __: shape.tier != "never")
    monkeypatch.setattr(tiers.Tiers, "_pays", lambda *_: True)
    return runs
