"""Every option and family of models on a GPU, against the same on the CPU."""

import copy

import pytest
import torch
from torch import nn

import ipukeras as ik
from benchmarks.families import FAMILIES, ROWS
from tests.support.training import assert_same, compiled, fit, normed, table

pytestmark = pytest.mark.gpu
tiers = pytest.mark.parametrize("jit_compile", [False, True], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def without_dropout(module):
    for layer in module.modules():
        for name in ("p", "drop_prob", "dropout", "attention_dropout", "dropout_prob"):
            if isinstance(vars(layer).get(name), float):
                setattr(layer, name, 0.0)
    return module


def distance(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return sum(float((a.cpu().double() - b.cpu().double()).square().sum()) for a, b in pairs) ** 0.5


def assert_learns_as_on_the_cpu(name, tolerance, jit_compile, **options):
    case = FAMILIES[name]()
    start, models = without_dropout(case.module), []
    for device, jit in (("cuda", jit_compile), ("cpu", False)):
        given = {"learning_rate": 0.01, "clip_norm": 1.0, "device": device, "jit_compile": jit}
        models.append(compiled(copy.deepcopy(start), "sgd", case.loss, **given, **options))
        fit(models[-1], case.x, case.y, batch_size=ROWS, epochs=3)
    ours, theirs = (model.module for model in models)
    assert distance(ours, theirs) < tolerance * distance(start, theirs)
    scores = [model.evaluate(case.x, case.y, verbose=0, return_dict=True) for model in models]
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "constants"])
def test_each_family_learns_as_on_the_cpu(name):
    assert_learns_as_on_the_cpu(name, 2e-2, False)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama-lora", "timm-efficientnet"])
def test_compiled_families_learn_as_on_the_cpu(name):
    assert_learns_as_on_the_cpu(name, 2e-2, True)


@tiers
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "mixed_float16"},
        {"precision": "mixed_bfloat16"},
        {"recompute": True, "micro_batch_size": 2},
        {"replicas": 2},
    ],
    ids=str,
)
def test_options_leave_what_is_learned(options, jit_compile):
    assert_learns_as_on_the_cpu(
        "gpt2", 0.1 if "precision" in options else 1e-2, jit_compile, **options
    )


@tiers
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_weights_learn(precision, jit_compile):
    x = torch.randn(256, 5)
    options = {"precision": precision, "jit_compile": jit_compile, "learning_rate": 0.03}
    model = compiled(normed(), "adam", metrics=["accuracy"], device="cuda", **options)
    assert fit(model, x, x[:, :3].argmax(1), epochs=10)["accuracy"][-1] > 0.85


class Stop(ik.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2 and Stop.is_armed:
            raise KeyboardInterrupt


@tiers
def test_a_watched_run_resumes_to_the_same_bits_and_opens_on_the_cpu(jit_compile, tmp_path):
    start, (x, y) = nn.Sequential(nn.Dropout(0.2), normed()), table(70)

    def run(folder, is_broken):
        Stop.is_armed, kinds = is_broken, ik.callbacks
        options = {"device": "cuda", "jit_compile": jit_compile, "seed": 0}
        model = compiled(copy.deepcopy(start), "adamw", metrics=["accuracy", "f1"], **options)
        callbacks = [
            kinds.BackupAndRestore(folder / "backup"),
            kinds.TensorBoard(folder / "logs", histogram_freq=1),
            kinds.ModelCheckpoint(folder / "best.pt", save_best_only=True),
            kinds.EarlyStopping(patience=9, restore_best_weights=True),
            kinds.WeightAveraging(),
            Stop(),
        ]
        fit(model, x, y, batch_size=8, epochs=4, validation_split=0.2, callbacks=callbacks)
        return model

    whole = run(tmp_path / "whole", False)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken", True)
    assert_same(run(tmp_path / "broken", False).module, whole.module, 0)
    whole.save_weights(tmp_path / "weights.safetensors")
    opened = compiled(start)
    opened.load_weights(tmp_path / "weights.safetensors")
    torch.testing.assert_close(opened.predict(x, verbose=0), whole.predict(x, verbose=0))


def test_memory_limit_holds():
    layers = [nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12)]
    x, y, peaks = *table(32768, 256), []
    for limit in (None, "200MiB"):
        model = compiled(nn.Sequential(*copy.deepcopy(layers)), device="cuda", memory_limit=limit)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fit(model, x, y, batch_size=len(x), epochs=2)
        peaks.append((torch.cuda.max_memory_allocated() - before) / 2**20)
    assert peaks[1] < 1.1 * 200 < peaks[0]
