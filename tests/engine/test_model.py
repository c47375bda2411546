import copy
import io
import os
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ipukeras as ik
from tests.support.training import assert_same, compiled, fit, mlp, normed, plain_loop, sgd, table


class Diary(ik.callbacks.Callback):
    def __init__(self):
        self.calls = []
        for name in dir(ik.callbacks.Callback):
            if name.startswith("on_") and not name.startswith("on_batch"):
                setattr(
                    self, name, lambda *given, name=name: self.calls.append((name[3:], *given[:-1]))
                )


def test_hooks_come_in_keras_order_and_see_every_update():
    diary, (x, y) = Diary(), table(8)
    model = compiled(mlp(), steps_per_execution=10, micro_batch_size=2)
    fit(
        model,
        x,
        y,
        batch_size=4,
        validation_data=(x[:3], y[:3]),
        initial_epoch=1,
        epochs=2,
        callbacks=[diary],
    )
    assert diary.calls == [
        *[("train_begin",), ("epoch_begin", 1)],
        *[(f"train_batch_{edge}", batch) for batch in (0, 1) for edge in ("begin", "end")],
        *[("test_begin",), ("test_batch_begin", 0), ("test_batch_end", 0), ("test_end",)],
        *[("epoch_end", 1), ("train_end",)],
    ]
    assert model.history.epoch == [1]


def test_stop_training_ends_fit_after_that_update():
    (x, y), module = table(20), mlp()
    expected = plain_loop(module, sgd, lambda m, r: functional.cross_entropy(m(x[r]), y[r]), 8, 4)

    class Stop(ik.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 1

    history = fit(compiled(module, sgd), x, y, batch_size=4, epochs=5, callbacks=[Stop()])
    assert len(history["loss"]) == 1
    assert_same(module, expected)


def test_ctrl_c_finishes_the_update_and_keeps_the_history():
    (x, y), module, calls = table(8), normed(), []
    expected = plain_loop(
        module, sgd, lambda m, r: functional.cross_entropy(m(x[r]), y[r]), 8, 8, 3
    )

    def interrupted(output, target):
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return functional.cross_entropy(output, target)

    model, handler = (
        compiled(module, sgd, interrupted),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(model, x, y, epochs=9)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same(module, expected)
    assert len(model.history.history["loss"]) == 2


def test_the_batch_methods_report_that_batch_alone():
    (x, y), module = table(6), mlp()
    model = compiled(module, sgd, metrics=["accuracy"])
    expected = plain_loop(module, sgd, lambda m, _: functional.cross_entropy(m(x), y), 6, 6)
    scores = [
        functional.cross_entropy(module(x), y).item(),
        (module(x).argmax(1) == y).float().mean().item(),
    ]
    assert model.test_on_batch(x, y) == pytest.approx(scores)
    assert model.train_on_batch(x.numpy(), y.numpy()) == pytest.approx(scores)
    assert_same(module, expected)
    np.testing.assert_allclose(
        ik.Model(module).predict_on_batch(x), expected(x).detach(), atol=1e-6
    )


def test_a_frozen_part_does_not_drift_and_every_mode_comes_back():
    module = nn.ModuleDict({"body": normed(5, 4), "calm": nn.BatchNorm1d(4), "head": normed(4, 3)})
    module = nn.Sequential(*module.values())
    module[1].eval()
    before, modes = copy.deepcopy(module), [each.training for each in module.modules()]
    model = ik.Model(module)
    model.freeze("0")
    model.compile("adamw", "crossentropy", jit_compile=False)
    fit(model, *table(40), batch_size=8, epochs=2, validation_split=0.2)
    assert_same(module[0], before[0], 0)
    assert (module[1].num_batches_tracked, module[2][1].num_batches_tracked) == (0, 8)
    assert [each.training for each in module.modules()] == modes
    model.unfreeze("0.*")
    fit(model, *table(8))
    assert module[0][1].num_batches_tracked == 1
    assert not torch.equal(module[0][0].weight, before[0][0].weight)
    with pytest.raises(ValueError, match="nothing"):
        model.freeze("nothing*")


def test_the_seed_fixes_dropout_and_leaves_the_users_generator_alone():
    (x, y), module = table(), nn.Sequential(nn.Dropout(), mlp())
    state, runs = torch.get_rng_state(), [copy.deepcopy(module) for _ in range(3)]
    for run, seed in zip(runs, (5, 5, 6), strict=True):
        fit(compiled(run, sgd, seed=seed), x, y)
    assert_same(runs[0], runs[1], 0)
    assert not torch.equal(runs[0][1][0].weight, runs[2][1][0].weight)
    assert torch.equal(torch.get_rng_state(), state)


def test_lazy_modules_train():
    module = nn.LazyLinear(3)
    history = fit(compiled(module, "adam", learning_rate=0.1), *table(), epochs=3)
    assert history["loss"][-1] < history["loss"][0]


def test_summary_counts_tied_and_frozen_weights():
    module, lines = nn.Sequential(nn.Embedding(100, 30), nn.Linear(30, 100)), []
    module[1].weight = module[0].weight
    model = ik.Model(module)
    model.freeze("1.bias")
    model.summary(print_fn=lines.append)
    for words in (
        "Embedding",
        "Total params: 3,100",
        "Trainable params: 3,000",
        "Non-trainable params: 100",
    ):
        assert words in "\n".join(lines)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_progress_suits_log_files_and_terminals(stream, monkeypatch):
    monkeypatch.setattr("sys.stdout", output := stream())
    history = fit(compiled(mlp()), *table(), batch_size=8, epochs=2, verbose=1)
    last = output.getvalue().splitlines()[-1]
    assert last.startswith("Epoch 2/2 5/5 - ")
    assert last.endswith(f"rows/s - loss: {history['loss'][-1]:.4f}")
    assert ("\r" in output.getvalue()) == (stream is Terminal)
