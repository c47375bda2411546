"""Compiling never changes behaviour."""

import copy
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ipukeras as ik
from ipukeras.compiler_core import CompileError
from ipukeras.compiler_core.jit import policy
from tests.support.training import (
    assert_same,
    causes,
    compiled,
    fit,
    mlp,
    normed,
    notices,
    sgd,
    table,
)


class Quirky(nn.Linear):
    def __init__(self, quirk):
        super().__init__(5, 3)
        self.quirk, self.calls, self.scale = quirk, 0, 1.0

    def forward(self, x):
        x = super().forward(x) * self.scale
        if self.quirk == "branches" and x.sum() > 0:
            return -x
        if self.quirk == "counts":
            self.calls += 1
            return x / self.calls
        return x * {"random": random.random, "numpy": np.random.rand}.get(self.quirk, lambda: 1)()


def both_tiers(module, jit_compile=True, callbacks=list, rows=24, **options):
    (x, y), models = table(rows), []
    for jit in (jit_compile, False):
        random.seed(0)
        np.random.seed(0)
        models.append(compiled(copy.deepcopy(module), sgd, jit_compile=jit, **options))
        fit(models[-1], x, y, batch_size=4, epochs=3, callbacks=callbacks())
    assert_same(models[0].module, models[1].module)
    assert models[0].history.history["loss"] == pytest.approx(
        models[1].history.history["loss"], 1e-5
    )
    return models[0]


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("branches", r"depend on the data \(test_capture.py:\d+\)"),
        ("random", "random numbers from Python or NumPy"),
        ("numpy", "random numbers from Python or NumPy"),
        ("counts", "changes calls"),
        ("hook", "has a hook"),
    ],
)
def test_what_a_trace_would_bake_in_stays_eager(quirk, reason, captures, always_pays):
    module = Quirky(quirk)
    if quirk == "hook":
        module.register_forward_hook(lambda _, __, output: output * 2)
    with notices() as said:
        both_tiers(module, "auto")
    assert (captures, len(said)) == ([], 1)
    assert "stays eager" in said[0]
    with pytest.raises(CompileError, match=reason):
        fit(compiled(module, jit_compile=True), *table())


class Tricky(nn.Linear):
    calls = 0

    def __init__(self, trick):
        super().__init__(5, 3)
        self.trick, self.count, self.mask = trick, torch.zeros(()), torch.eye(3, 5)

    def forward(self, x):
        match self.trick:
            case "masks":
                self.weight.data *= self.mask
            case "clamps":
                self.weight.data = self.weight.data.clamp(-0.2, 0.2)
            case "counts in a tensor":
                x = x / self.count.add_(1)
            case "counts in its class":
                Tricky.calls += 1
            case "catches":
                try:
                    x = x * float(x.mean())
                except RuntimeError:
                    x = -x
            case "checkpoints":
                dropped = nn.Sequential(nn.Dropout(), nn.Tanh())
                return checkpoint(dropped, super().forward(x), use_reentrant=False)
            case "is sparse":
                return nn.functional.embedding(x[:, :3].argmax(1), self.weight, sparse=True)
        return super().forward(x)


@pytest.mark.parametrize(
    ("trick", "reason"),
    [
        ("clamps", r"assigns to a tensor's \.data"),
        ("counts in a tensor", "not a buffer"),
        ("counts in its class", r"changes Tricky\.calls|`setattr`"),
        ("catches", "depend on the data"),
        ("checkpoints", "its own checkpoints hold dropout"),
        ("is sparse", "sparse"),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused_and_leaves_no_mark(trick, reason, captures):
    module = Tricky(trick)
    before = copy.deepcopy(module)
    with pytest.raises(CompileError, match=reason):
        fit(compiled(module, jit_compile=True), *table())
    assert_same(module, before, 0)
    assert (Tricky.calls, module.count.item()) == (0, 0)


def test_a_weight_masked_in_place_is_compiled(captures):
    both_tiers(Tricky("masks"))
    assert len(captures) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_layers_that_stay_eager_are_named(captures):
    x, y = table()
    with pytest.raises(CompileError, match="the module is TorchScript"):
        fit(compiled(torch.jit.script(mlp()), jit_compile=True), x, y)
    with pytest.raises(CompileError, match="the module is a recurrent layer"):
        fit(compiled(nn.RNN(5, 3), loss=["crossentropy", None], jit_compile=True), x[:2], y[:2])


class Settings:
    factor = 1.0


settings = types.ModuleType("settings")
settings.factor = factor = 1.0


class Configured(nn.Linear):
    power = 1.0

    def scale(self):
        return factor * settings.factor * Settings.factor * self.power

    def forward(self, x):
        return super().forward(x) * self.scale()


@pytest.mark.parametrize("owner", [Settings, settings, Configured, sys.modules[__name__]])
def test_settings_outside_the_module_are_watched(owner, captures, monkeypatch):
    name = "power" if owner is Configured else "factor"

    def anneal(epoch, logs):
        monkeypatch.setattr(owner, name, 0.5 if epoch else 1.0)

    callback = ik.callbacks.LambdaCallback(on_epoch_begin=anneal)
    both_tiers(Configured(5, 3), callbacks=lambda: [callback], rows=4)
    assert len(captures) == 2


def test_changes_made_by_a_callback_cause_a_new_capture(captures):
    class Meddler(ik.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                self.model.module[1].scale = 0.5
            if epoch == 2:
                self.model.freeze("0")

    model = both_tiers(nn.Sequential(normed(5, 5), Quirky(None)), callbacks=lambda: [Meddler()])
    assert causes(model)[:2] == ["first use", "1.scale changed"]
    assert len(captures) == 3


def test_rates_betas_and_loss_scales_cause_none(captures):
    module = mlp()
    optimizer = torch.optim.Adam(module.parameters())
    one_cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=40)
    model = compiled(
        module, optimizer, learning_rate=one_cycle, precision="mixed_float16", jit_compile=True
    )
    model._state.setup.runner.scale.GROWTH_INTERVAL = 2
    history = fit(model, *table(), batch_size=4, epochs=3)
    assert len(set(history["loss_scale"])) > 1
    model = compiled(mlp(), jit_compile=True)
    plateau = ik.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=9)
    history = fit(model, *table(), batch_size=4, epochs=3, callbacks=[plateau])
    assert len(set(history["learning_rate"])) > 1
    assert len(captures) == 2


def test_a_short_last_batch_compiles_nothing_more(captures):
    with notices() as said:
        both_tiers(
            normed(), rows=23, learning_rate=ik.schedules.CosineDecay(0.1, 12, warmup_steps=3)
        )
    assert len(captures) == 1
    assert said[0] == "compiling the training step for 4x5, 4 (first use) ..."
    assert said[1].startswith("compiled in ")


def test_micro_batches_are_compiled(captures):
    both_tiers(normed(), micro_batch_size=2, clip_norm=0.5, loss_scaling=64)
    assert len(captures) == 1


def test_only_a_few_shapes_are_compiled(captures):
    def batches():
        for length in range(1, 8):
            yield torch.randn(2, length, 5), torch.randint(3, (2, length))

    fit(compiled(mlp(), class_axis=-1, jit_compile=True), batches, epochs=2)
    assert len(captures) == policy.MOST_SHAPES


def test_auto_leaves_a_short_run_eager(captures):
    both_tiers(mlp(), "auto")
    assert captures == []


def test_captured_dropout_keeps_its_share_and_never_repeats(captures):
    masks = []

    def note(output, target):
        masks.append(output != 0)
        return 0

    module = nn.Sequential(nn.Linear(1, 4000), nn.Dropout(0.3))
    model = compiled(module, loss="mse", metrics=[note], jit_compile=True)
    fit(model, torch.ones(20, 1), torch.ones(20, 4000), batch_size=5)
    kept = masks[-1].float()  # the epoch's value is that of all rows
    assert kept.mean().item() == pytest.approx(0.7, abs=0.01)
    assert (torch.corrcoef(kept) - torch.eye(20)).abs().max() < 0.08


@pytest.mark.parametrize("trick", ["clamps", "counts in a tensor"])
def test_the_look_before_the_first_step_leaves_no_mark(trick):
    module, (x, y) = Tricky(trick), table(12)
    twin = copy.deepcopy(module)
    fit(compiled(module, sgd), x, y, batch_size=12, epochs=2)
    optimizer = sgd(twin.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
    assert_same(module, twin)
    assert module.count == twin.count
