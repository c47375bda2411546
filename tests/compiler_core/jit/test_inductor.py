"""Real builds. They take seconds each, so each graph here serves several checks."""

import copy
import shutil

import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras.compiler_core.jit import build, executables
from ipukeras.compiler_core.utils import torch_private
from tests.support.training import assert_same, compiled, fit, mlp, notices, sgd, table

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
DEVICES = [pytest.param("cpu", marks=needs_compiler), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("device", DEVICES)
def test_a_convolutional_network(device, monkeypatch, tmp_path, two_threads, unusual_kernels):
    monkeypatch.setenv("IPUKERAS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("ipukeras.compiler_core.jit.compiled_step._MOST_SECONDS", 100)
    module = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, bias=False), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 16, 3)),
        *(nn.GroupNorm(2, 16), nn.Conv2d(16, 16, 3, padding=1, groups=16)),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 2 * 3, 3)),
    )
    x, y = torch.randn(43, 1, 9, 10), torch.randint(3, (43,))
    repeats = []
    for kind in (executables.Code, executables.Library):
        monkeypatch.setattr(
            kind, "repeat", lambda *a, r=kind.repeat: repeats.append(r(*a)) or repeats[-1]
        )

    def train(x=x, y=y, **options):
        rate = ik.schedules.CosineDecay(0.02, 20)
        model = compiled(
            copy.deepcopy(module),
            sgd,
            metrics=["accuracy"],
            learning_rate=rate,
            device=device,
            **options,
        )
        try:
            fit(model, x, y, batch_size=5, epochs=2)
        except (ValueError, FloatingPointError) as error:
            model.error = error
        return model

    eager, ours = train(), train(jit_compile=True)
    assert_same(ours.module, eager.module, 1e-4)
    for name, values in eager.history.history.items():
        assert ours.history.history[name] == pytest.approx(values, abs=1e-4)
    assert [len(rows) for rows in repeats] == [7, 7]

    # A later process finds the program on disk, and how updates are grouped changes no bit.
    monkeypatch.setattr(build, "_loaded", {})
    with notices() as said:
        singly = train(jit_compile=True, steps_per_execution=1)
    assert said[0].startswith("loaded the compiled training step")
    assert_same(singly.module, ours.module, 0)
    assert singly.history.history == ours.history.history

    for bad_x, bad_y in (
        (x.index_fill(0, torch.tensor(17), torch.nan), y),
        (x, y.index_fill(0, torch.tensor(17), 9)),
    ):
        eager, ours = train(bad_x, bad_y), train(bad_x, bad_y, jit_compile=True)
        assert str(ours.error) == str(eager.error)
        assert_same(ours.module, eager.module, 1e-4)
        assert ours.learning_rate == eager.learning_rate


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)

    def forward(self, ids):
        return self.head(self.layer(self.embed(ids))[:, 0])


@pytest.mark.parametrize("device", DEVICES)
def test_a_transformer_in_micro_batches(device):
    x, y, module = torch.randint(11, (12, 5)), torch.randint(3, (12,)), Encoder()
    options = {"micro_batch_size": 3, "device": device}
    ours, eager = (
        compiled(copy.deepcopy(module), sgd, jit_compile=jit, **options) for jit in (True, False)
    )
    for model in (ours, eager):
        fit(model, x, y, batch_size=6, epochs=2)
    assert_same(ours.module, eager.module)
    # With gradients on, torch avoids its fused layer, whose GELU on CUDA is an approximation.
    expected = eager.module.eval()(x.to(device)).numpy(force=True)
    torch.testing.assert_close(ours.predict(x, verbose=0), expected)
    if device == "cpu":
        torch.testing.assert_close(ours.predict(x, verbose=0), eager.predict(x, verbose=0))
    with pytest.raises(IndexError):
        fit(ours, x + 5, y, batch_size=6)
    assert_same(ours.module, eager.module)


def test_without_a_compiler_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("IPUKERAS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch_private, "has_cpp_compiler", lambda: False)
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler.*jit_compile='auto'"):
        fit(compiled(mlp(), jit_compile=True), *table())
