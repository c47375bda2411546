"""Weight decay, rates by glob, schedules that span the run, and runs counted in updates."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from tests.support import own_steps
from tests.support.training import assert_same, compiled, fit, mlp, normed, plain_loop, sgd, table


def share(step, total, warmup):
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


def rates_seen(model, *data, **options):
    seen = []
    watch = ik.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_: seen.append(model.learning_rate)
    )
    fit(model, *data, **options, callbacks=[watch, *options.pop("others", [])])
    return seen


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_recipe_equals_its_plain_loop(jit_compile, captures, tmp_path):
    x, y, module, steps = *table(36), normed(), itertools.count(1)
    peaks = [0.03, 0.03, 0.002, 0.002]

    def make(parameters):
        first, scale, shift, weight, bias = parameters
        parts = zip(
            [[weight], [bias], [first], [scale, shift]], peaks, [0.3, 0, 0.3, 0], strict=True
        )
        return torch.optim.AdamW(
            [{"params": p, "lr": r / 2, "weight_decay": d} for p, r, d in parts]
        )

    def advance(optimizer):
        factor = share(next(steps), 9, 2)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * factor

    expected = plain_loop(
        module, make, lambda m, at: F.cross_entropy(m(x[at]), y[at]), 36, 12, 3, advance
    )
    rates = {
        glob: ik.schedules.CosineDecay(r, warmup_steps=0.25)
        for glob, r in (("3", 0.03), ("*", 0.002))
    }
    model = compiled(
        module, "adamw", learning_rate=rates, weight_decay=0.3, jit_compile=jit_compile
    )
    fit(model, x, y, batch_size=12, epochs=3)
    assert_same(module, expected)
    model.save(tmp_path / "model.pt")
    loaded = ik.load_model(tmp_path / "model.pt", normed())
    for each in (model, loaded):
        fit(each, x, y, batch_size=12)
    assert_same(loaded.module, module)


def test_a_schedule_spans_each_fit_and_goes_on_from_initial_epoch():
    model = compiled(mlp(), learning_rate=ik.schedules.CosineDecay(1.0, warmup_steps=0.2))
    expected = [share(step, 10, 2) for step in range(10)]
    for _ in range(2):
        assert rates_seen(model, *table(20), batch_size=4, epochs=2) == pytest.approx(expected)
    later = rates_seen(model, *table(20), batch_size=4, epochs=2, initial_epoch=1)
    assert later == pytest.approx(expected[5:])
    assert rates_seen(model, *table(12), batch_size=4, max_updates=10) == pytest.approx(expected)
    with pytest.raises(ValueError, match="over"):
        model.train_on_batch(*table())
    with pytest.raises(ValueError, match="needs the run's length"):
        fit(model, lambda: iter([table()]))


def test_under_a_step_of_ones_own_it_spans_the_steps():
    model = own_steps.GAN()
    model.compile(
        {"d": "sgd", "g": "sgd"}, learning_rate=ik.schedules.LinearDecay(0.06), weight_decay=0.1
    )
    seen = rates_seen(model, *own_steps.data(), batch_size=12, epochs=2)
    assert seen == pytest.approx([0.06, 0.05, 0.04, 0.03, 0.02, 0.01])
    assert [group["weight_decay"] for group in model.optimizer.param_groups] == [0.1, 0] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": {"0": 0.1}}, "no rate for 2.weight"),
        ({"learning_rate": {"head": 0.1, "*": 0.1}}, "matches nothing"),
        ({"learning_rate": {"*": 0.1, "0": 0.2}}, "narrow ones first"),
        ({"learning_rate": {"*": -1.0}}, "not negative"),
        ({"weight_decay": -0.1}, "not negative"),
        ({"weight_decay": 0.1, "object": True}, "optimizer that compile makes"),
        ({"learning_rate": {"0": 0.1, "*": 0.2}, "object": True}, "several rates to one group"),
    ],
)
def test_a_recipe_that_cannot_apply_is_refused(options, message):
    module = mlp()
    with pytest.raises(ValueError, match=message):
        compiled(module, sgd(module.parameters()) if options.pop("object", 0) else "sgd", **options)


def test_an_application_takes_the_recipe():
    model = ik.applications.ResNet(18, classes=2)
    model.compile(weight_decay=0.2, learning_rate={"fc": 0.1, "*": 0.01})
    found = {
        (g["lr"], g["weight_decay"], w.ndim > 1)
        for g in model.optimizer.param_groups
        for w in g["params"]
    }
    assert found == {
        (rate, 0.2 * decays, decays) for rate in (0.1, 0.01) for decays in (True, False)
    }


def test_set_random_seed_fixes_the_whole_script():
    def run(seed):
        ik.set_random_seed(seed)
        model = compiled(nn.Sequential(nn.Dropout(), mlp()))
        return model.fit(*table(), batch_size=8, verbose=0).history

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize(
    ("options", "updates", "validations"),
    [
        ({"max_updates": 10}, 10, 3),
        ({"max_updates": 10, "epochs": 1}, 4, 1),
        ({"max_updates": 3, "epochs": 5}, 3, 1),
        ({"max_updates": 7, "validate_every": 3}, 7, 3),
        ({"epochs": 2, "validate_every": 3}, 8, 3),
        ({"epochs": 3, "validate_every": 6}, 12, 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_run_counted_in_updates(options, updates, validations, jit_compile, captures):
    x, y, module = *table(37), mlp()
    order = itertools.cycle(slice(at, at + 10) for at in range(0, 37, 10))
    expected = plain_loop(
        module, sgd, lambda m, _: F.cross_entropy(m(x[(at := next(order))]), y[at]), updates, 1
    )
    model = compiled(module, sgd, jit_compile=jit_compile)
    history = fit(model, x, y, batch_size=10, validation_data=(x, y), **options)
    assert_same(module, expected)
    assert len(history["val_loss"]) == validations


def test_a_run_counted_in_updates_stops_early_and_resumes(tmp_path):
    x, y, module = *table(37), mlp()

    def run(folder, fails_at=None):
        model = compiled(copy.deepcopy(module), learning_rate=ik.schedules.LinearDecay(0.1), seed=0)
        fail = ik.callbacks.LambdaCallback(on_epoch_end=lambda n, _: n == fails_at and 1 / 0)
        stop = ik.callbacks.EarlyStopping(min_delta=9, patience=3)
        callbacks = [fail, stop, ik.callbacks.BackupAndRestore(tmp_path / folder)]
        options = {"max_updates": 50, "validate_every": 3, "validation_split": 0.2}
        return model.module, fit(
            model, x, y, batch_size=7, shuffle=True, callbacks=callbacks, **options
        )

    with pytest.raises(ZeroDivisionError):
        run("broken", 2)
    (resumed, found), (unbroken, history) = run("broken"), run("unbroken")
    assert_same(resumed, unbroken, tolerance=0)
    assert found == history and len(history["loss"]) == 4


def test_a_stream_without_a_length_takes_max_updates():
    x, y, model = *table(8), compiled(mlp())
    assert len(rates_seen(model, lambda: iter([(x, y)] * 3), max_updates=7)) == 7
    with pytest.raises(ValueError, match="no length"):
        fit(model, lambda: iter([(x, y)]), epochs=2, max_updates=7)


def test_named_validation_sets_are_logged_and_monitored(tmp_path):
    x, y, model = *table(), compiled(mlp(), metrics=["accuracy"])
    sets = {"near": (x[:9], y[:9]), "far": list(zip(x[9:], y[9:], strict=True))}
    best = ik.callbacks.ModelCheckpoint(
        tmp_path / "best.pt", "val_far_accuracy", save_best_only=True
    )
    history = fit(model, x, y, validation_data=sets, callbacks=[best])
    for name, rows in (("near", slice(9)), ("far", slice(9, None))):
        found = [history[f"val_{name}_{key}"][0] for key in ("loss", "accuracy")]
        assert found == pytest.approx(model.evaluate(x[rows], y[rows], verbose=0))
    assert best.best == history["val_far_accuracy"][0]
