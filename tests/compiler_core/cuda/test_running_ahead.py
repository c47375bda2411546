"""The host counts an update before it knows the result, and takes that back after a failure."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras.compiler_core.cuda import flights
from tests.support.training import assert_same, compiled, fit, normed, plain_loop, table

OPTIMIZERS = {
    "fused adam": lambda p: torch.optim.Adam(p, 0.05, eps=1e-2, fused=True),
    "adamw": lambda p: torch.optim.AdamW(p, 0.05, eps=1e-2, amsgrad=True),
    "sgd": lambda p: torch.optim.SGD(p, 0.1),
    "nesterov": lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.01, nesterov=True),
    "dampened": lambda p: torch.optim.SGD(p, 0.1, 0.5, 0.3),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.01, eps=1e-2),
}
ROWS, SIZE = 51, 4


def cycle(optimizer):
    """It changes the momentum or the betas too."""
    has_momentum = bool(optimizer.defaults.get("momentum", "betas" in optimizer.defaults))
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 40, cycle_momentum=has_momentum)


def own_loop(module, name, x, y, rows):
    """Returns the module, the optimizer and the scheduler after these rows."""
    module = copy.deepcopy(module)
    scheduler = cycle(optimizer := OPTIMIZERS[name](module.parameters()))
    for start in range(0, rows, SIZE):
        optimizer.zero_grad()
        F.cross_entropy(module(x[start : start + SIZE]), y[start : start + SIZE]).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    return module, optimizer, scheduler


def scheduled(module, name, device, **options):
    module = copy.deepcopy(module)
    scheduler = cycle(optimizer := OPTIMIZERS[name](module.parameters()))
    given = {"learning_rate": scheduler, "clip_norm": 0.5, "device": device}
    return compiled(module, optimizer, **given, **options), scheduler


def assert_same_run(model, scheduler, expected):
    module, optimizer, its_scheduler = expected
    assert_same(copy.deepcopy(model.module).cpu(), module, 1e-4)
    ours, theirs = model.optimizer.state_dict(), optimizer.state_dict()
    torch.testing.assert_close(
        ours["state"], theirs["state"], check_device=False, atol=1e-4, rtol=0
    )
    assert ours["param_groups"] == theirs["param_groups"]
    assert scheduler.last_epoch == its_scheduler.last_epoch


@pytest.fixture
def most_in_flight(monkeypatch):
    found, add = [0], flights.Updates.add

    def note(self, *given, **options):
        add(self, *given, **options)
        found[0] = max(found[0], len(self._flights))

    monkeypatch.setattr(flights.Updates, "add", note)
    return found


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_learns_what_a_plain_loop_does(name, running_ahead, most_in_flight):
    module, (x, y) = normed(), table(ROWS)
    model, scheduler = scheduled(module, name, running_ahead)
    fit(model, x, y, batch_size=SIZE)
    assert_same_run(model, scheduler, own_loop(module, name, x, y, ROWS))
    assert most_in_flight == [1 if name == "rmsprop" else 5]


@pytest.mark.parametrize("batch", [1, 2, 5, 12])
@pytest.mark.parametrize("fault", ["nan", "label"])
@pytest.mark.parametrize("name", ["fused adam", "adamw", "nesterov", "rmsprop"])
def test_a_failure_leaves_the_state_before_its_batch(name, fault, batch, running_ahead):
    module, (x, y) = normed(), table(ROWS)
    spoilt = x.clone(), y.clone()
    spoilt[fault == "label"][batch * SIZE + 1] = 7 if fault == "label" else torch.nan
    model, scheduler = scheduled(module, name, running_ahead)
    row = f"Row {batch * SIZE + 1} of the data"
    kind, text = (ValueError, "label 7") if fault == "label" else (FloatingPointError, row)
    with pytest.raises(kind, match=text) as raised:
        fit(model, *spoilt, batch_size=SIZE)
    told = " ".join([str(raised.value), *getattr(raised.value, "__notes__", ())])
    assert f"epoch 1, batch {batch + 1}" in told
    assert_same_run(model, scheduler, own_loop(module, name, x, y, batch * SIZE))
    fit(model, x[batch * SIZE :], y[batch * SIZE :], batch_size=SIZE)
    assert_same_run(model, scheduler, own_loop(module, name, x, y, ROWS))


def test_terminate_on_nan_logs_only_the_batches_before(running_ahead, monkeypatch):
    module, (x, y) = normed(), table(ROWS)
    x[3 * SIZE] = torch.nan
    runs = []
    for device in (running_ahead, "cpu"):
        rate = {"learning_rate": lambda n: 0.1 / (1 + n), "device": device}
        model, seen = compiled(copy.deepcopy(module), "adam", metrics=["accuracy"], **rate), []
        callbacks = [ik.callbacks.TerminateOnNaN()]
        history = fit(model, x, y, batch_size=SIZE, epochs=2, callbacks=callbacks)
        progress = model._state.setup.main.progress
        seen += [model.learning_rate, progress.updates, progress.batches_trained]
        runs.append((history, seen, model.module.cpu().state_dict()))
        monkeypatch.undo()
    torch.testing.assert_close(*runs, atol=1e-4, rtol=0)


def test_an_earlier_failure_comes_before_the_error_of_the_data(running_ahead):
    module, (x, y) = normed(), table(ROWS)

    def batches():
        yield from ((x[at : at + SIZE], y[at : at + SIZE]) for at in (0, SIZE))
        yield x[:SIZE] * torch.inf, y[:SIZE]
        yield x[:SIZE], y[:SIZE]
        raise KeyError("the fifth")

    model, scheduler = scheduled(module, "adamw", running_ahead)
    with pytest.raises(FloatingPointError, match="batch 3"):
        fit(model, batches())
    assert_same_run(model, scheduler, own_loop(module, "adamw", x, y, 2 * SIZE))


def test_terminate_on_nan_meets_no_error_from_beyond_its_stop(running_ahead):
    x, y = table(SIZE)

    def batches():
        yield from [(x, y), (x, y), (x * torch.inf, y)]
        raise KeyError("the fourth")

    model = compiled(normed(), "adam", device=running_ahead)
    history = fit(model, batches(), callbacks=[ik.callbacks.TerminateOnNaN()])
    assert np.isfinite(history["loss"]).all() and model._state.setup.main.progress.updates == 2


def test_an_overflow_under_a_dynamic_scale_loses_no_other_batch(running_ahead):
    module, (x, y) = normed(), table(ROWS)
    model = compiled(module, "adam", device=running_ahead, precision="mixed_float16")
    skipped = fit(model, x, y, batch_size=SIZE, sample_weight=torch.full((ROWS,), 20.0))
    skipped = skipped["skipped_updates"][0]
    steps = {int(state["step"]) for state in model.optimizer.state.values()}
    assert 0 < skipped < 13 and steps == {13 - skipped} == {int(module[1].num_batches_tracked)}


def test_a_loss_of_ones_own_passes_over_a_batch_without_labels(running_ahead):
    def loss(output, target):
        counts = target != -100
        return (F.cross_entropy(output, target, reduction="none") * counts).sum() / counts.sum()

    module, (x, y) = nn.Linear(5, 3), table(ROWS)
    y[2 * SIZE : 3 * SIZE] = -100
    model = compiled(copy.deepcopy(module), OPTIMIZERS["sgd"], loss, device=running_ahead)
    fit(model, x, y, batch_size=SIZE)
    x, y = x[y != -100], y[y != -100]
    expected = plain_loop(module, OPTIMIZERS["sgd"], lambda m, r: loss(m(x[r]), y[r]), len(x), SIZE)
    assert_same(model.module.cpu(), expected)


def test_scores_and_predictions_have_each_row_once_and_in_order(running_ahead):
    module, (x, y) = normed().eval(), table(ROWS)
    logits = module(x).detach()
    model = compiled(copy.deepcopy(module), metrics=["accuracy", "f1"], device=running_ahead)
    np.testing.assert_allclose(model.predict(x, SIZE, verbose=0), logits, atol=1e-5)
    expected = compiled(module, metrics=["accuracy", "f1"]).evaluate(x, y, ROWS, verbose=0)
    assert expected[0] == pytest.approx(F.cross_entropy(logits, y).item())
    assert model.evaluate(x, y, SIZE, verbose=0) == pytest.approx(expected, abs=1e-5)
    y[9] = 3
    with pytest.raises(ValueError, match="label 3") as raised:
        model.evaluate(x, y, SIZE, verbose=0)
    assert "batch 3 of the evaluation" in raised.value.__notes__[-1]
