import copy

import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras.compiler_core import Report
from ipukeras.compiler_core.loss_scaling import DynamicLossScale
from tests.support.towers import assert_same_state, compiled, rows, tower


def faint(output, target):
    return 1e-8 * nn.functional.mse_loss(output, target)


@pytest.mark.parametrize("precision", ["mixed_float16", "float16"])
def test_gradients_that_underflow_are_learned_with_scaling(precision):
    module, x = nn.Linear(4, 1, bias=False), torch.randn(64, 4)
    nn.init.zeros_(module.weight)

    def learned(scaling):
        options = {"precision": precision, "loss_scaling": scaling, "learning_rate": 3e7}
        model = compiled(module, loss=faint, **options)
        model.fit(x, x.sum(1, keepdim=True) / 2, batch_size=64, epochs=20, verbose=0)
        return model.module.weight.detach().float()

    assert not learned(None).any()
    for scaling in ("auto", 2**15):
        torch.testing.assert_close(learned(scaling), torch.full((1, 4), 0.5), rtol=0, atol=0.02)


@pytest.mark.parametrize("precision", ["mixed_float16", "float16"])
def test_an_overflow_keeps_weights_moments_buffers_and_schedule(precision):
    def loss(output, target):
        return (output.square().mean(1) * target).mean()

    options = {"precision": precision, "micro_batch_size": 4}
    module = tower(1, norm=nn.BatchNorm1d)
    model = compiled(module, "adam", loss, learning_rate=lambda n: 0.01 / (1 + n), **options)
    x, mild = rows(8)[0], torch.full((8,), 0.01)
    model.fit(x, mild, verbose=0)
    before = copy.deepcopy((model.module.state_dict(), model.optimizer.state_dict()["state"]))
    harsh = torch.cat([mild[:7], torch.tensor([1e4])])  # only the second micro-batch overflows
    logs = model.fit(x, harsh, shuffle=False, verbose=0).history
    assert (logs["loss_scale"], logs["skipped_updates"]) == ([2**15], [1])
    after = model.module.state_dict(), model.optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert model.learning_rate == 0.005


@pytest.mark.parametrize("scale", [1, 1024])
def test_clipping_sees_the_whole_unscaled_gradient(scale):
    module, (x, y) = tower(2), rows(15)
    options = {"clip_norm": 0.05, "micro_batch_size": 4, "learning_rate": 1.0}
    model = compiled(module, loss_scaling=scale, **options)
    model.train_on_batch(x, y)
    nn.functional.cross_entropy(module(x), y).backward()
    assert nn.utils.clip_grad_norm_(module.parameters(), 0.05) > 0.1
    torch.optim.SGD(module.parameters(), lr=1.0).step()
    assert_same_state(model.module, module)


def test_a_loss_that_stays_nan_ends_the_fit_and_spares_the_checkpoint(tmp_path):
    calls = []

    def loss(output, target):
        calls.append(None)
        value = nn.functional.cross_entropy(output, target) / 100
        return value * float("nan") if 2 < len(calls) <= 34 else value

    model, path = compiled(tower(1), loss=loss, precision="mixed_float16"), tmp_path / "last.pt"
    with pytest.raises(FloatingPointError, match="32 updates in a row were skipped"):
        model.fit(*rows(8), 4, 1000, verbose=0, callbacks=[ik.callbacks.ModelCheckpoint(path)])
    assert len(calls) == 34
    saved = torch.load(path, weights_only=True)["model_state_dict"]
    torch.testing.assert_close(saved, model.module.state_dict(), rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in saved.values())
    assert model.fit(*rows(8), verbose=0).history["loss_scale"] == [2**16]


def test_a_fixed_scale_that_overflows_raises():
    model = compiled(tower(1), precision="mixed_float16", loss_scaling=2.0**30)
    with pytest.raises(FloatingPointError, match="loss_scaling='auto'"):
        model.fit(*rows(8), verbose=0)


def test_the_scale_grows_backs_off_and_stays_within_bounds():
    scale = DynamicLossScale(2.0**23)

    def after(updates, applied):
        for _ in range(updates):
            scale.observe(Report(0.0, {}, {}, [], applied))
        return scale.value

    assert [after(1999, True), after(1, True), after(2000, True)] == [2**23, 2**24, 2**24]
    assert [after(1999, True), after(1, False), after(1999, True)] == [2**24, 2**23, 2**23]
    assert (after(31, False), scale.is_exhausted, scale.skipped) == (1, False, 32)


def test_the_scale_is_saved_with_the_model(tmp_path):
    model, (x, y) = compiled(tower(1), loss="mse", precision="float16"), rows(8)
    y = torch.full((8, 3), 30.0)
    logs = model.fit(x, y, epochs=2, verbose=0).history
    assert logs["loss_scale"] == [2**15, 2**14]
    model.save(tmp_path / "model.pt")
    logs = ik.load_model(tmp_path / "model.pt", tower(1)).fit(x, y, verbose=0).history
    assert (logs["loss_scale"], logs["skipped_updates"]) == ([2**13], [3])
