"""Draws whole runs, and compares their weights, buffers, scores and files with a plain loop's."""

import concurrent.futures
import csv
import dataclasses
import signal
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ipukeras as ik
from ipukeras.callbacks import LambdaCallback
from ipukeras.compiler_core.distributed import launcher
from tests.generated import networks, plain_loop, scenarios
from tests.generated.plain_loop import PlainLoop
from tests.generated.scenarios import collate
from tests.support import builds, meshes

CLOSE = {"rtol": 2e-4, "atol": 2e-5}
FAILURES = {"signal": KeyboardInterrupt, "signal in validation": KeyboardInterrupt}
FAILURES |= {"error": OSError, "error between epochs": OSError, "nan": FloatingPointError}


class OwnStep(ik.Model):
    def train_step(self, data):
        return super().train_step(data)


class Script:
    """The objects that a user's script makes, each time that it is started."""

    def __init__(self, scenario, folder):
        self.scenario, self.folder = scenario, folder
        self.network, self.objective = scenario.network(), networks.Objective(scenario.loss)
        self.network.gain = self.network.gain.to(scenario.device)
        self.objective.state.to(scenario.device)
        self.model = (OwnStep if scenario.method == "own step" else ik.Model)(self.network)
        optimizer = scenario.make_optimizer(self.network, self.objective)
        rate = scenarios.rate_at if scenario.schedule == "function" else None
        if scenario.schedule == "scheduler":
            rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + 0.2 * n))
        loss, weights = self.objective.given, None
        metrics = [networks.spread if name == "spread" else name for name in scenario.metrics]
        self.prefix = {"one": "", "tuple": "output_0_", "dict": "main_"}[scenario.outputs]
        if scenario.outputs == "tuple":
            loss, weights, metrics = [loss, loss], [1, plain_loop.SIDE_WEIGHT], [metrics, []]
        elif scenario.outputs == "dict":
            loss, weights = {"main": loss, "side": loss}, {"side": plain_loop.SIDE_WEIGHT}
            metrics = {"main": metrics}
        settings = {"learning_rate": rate, "loss_weights": weights, "class_axis": -1, "seed": 0}
        settings["device"] = scenario.device
        self.model.compile(optimizer, loss, metrics, **settings, **scenario.options)
        if scenario.options["replicas"]:
            meshes.KEPT[2] = launcher.started(2, torch.device("cpu"))

    @property
    def state(self):
        state = plain_loop.state_of(self)
        return {n: t if nn.parameter.is_lazy(t) else t.cpu() for n, t in state.items()}

    def held_out(self, size):
        return DataLoader(self.scenario.examples(is_held_out=True), size, collate_fn=collate)

    def callbacks(self):
        scenario, folder, kinds, hook = self.scenario, self.folder, ik.callbacks, LambdaCallback
        x = collate(scenario.examples())[0]
        makers = {
            "best weights": lambda: kinds.EarlyStopping(patience=9, restore_best_weights=True),
            "mean": kinds.WeightAveraging,
            "moving average": lambda: kinds.WeightAveraging(0.7),
            "checkpoint": lambda: kinds.ModelCheckpoint(folder / "best.pt", save_best_only=True),
            "csv": lambda: kinds.CSVLogger(folder / "log.csv"),
            "tensorboard": lambda: kinds.TensorBoard(folder / "logs"),
            "pruning": lambda: hook(
                on_epoch_begin=lambda n, _: scenarios.thin_out(self.network, n)
            ),
            "batch hook": lambda: hook(on_train_batch_end=lambda batch, logs: None),
            "predicts": lambda: hook(on_train_batch_end=lambda *_: self.model.predict_on_batch(x)),
        }
        found = [makers[name]() for name in sorted(scenario.callbacks)]
        if scenario.schedule == "by epoch":
            found.append(kinds.LearningRateScheduler(lambda n, rate: rate / 2 if n else rate))
        if scenario.interrupt:
            found.append(kinds.BackupAndRestore(folder / "backup", scenario.backup_every))
        return found

    def fit(self, *others, **options):
        options = {"epochs": self.scenario.epochs, "verbose": 0} | options
        options["shuffle"] = self.scenario.is_random
        options |= self.scenario.training_data()
        callbacks = [*self.callbacks(), *others]
        return self.model.fit(validation_data=self.held_out(5), callbacks=callbacks, **options)

    def scores(self, logs):
        """Those that the plain loop has too, under its names."""
        logs = {name.replace(self.prefix, ""): value for name, value in logs.items()} | {
            name: logs[name] for name in ("loss", "val_loss") if name in logs
        }
        wanted = ("loss", *self.scenario.metrics)
        return {n: float(value) for n, value in logs.items() if n.removeprefix("val_") in wanted}


def by_epoch(history):
    return [dict(zip(history, row, strict=True)) for row in zip(*history.values(), strict=True)]


def assert_state(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), **CLOSE)


def assert_scores(found, expected):
    assert found == pytest.approx(expected, rel=2e-4, abs=2e-5, nan_ok=True), (found, expected)


def interrupt(script, plain):
    """Breaks off a run, which must leave the state of its last whole update."""
    scenario, kind = script.scenario, script.scenario.interrupt
    starts, done = plain.first_updates, int(scenario.moment * len(plain.states))
    epoch, now = max(n for n, start in enumerate(starts) if start <= done), {}

    def strike(*_):
        if kind == "nan":
            script.network.gain.fill_(torch.nan)
        elif kind.startswith("signal"):
            signal.raise_signal(signal.SIGINT)
        else:
            raise OSError("power cut")

    hooks = {"on_epoch_begin": lambda n, _: now.update(epoch=n)}
    if kind == "error between epochs":
        hooks = {"on_epoch_begin": lambda n, _: n == epoch and strike()}
        done = starts[epoch]
    elif kind == "signal in validation":
        hooks["on_test_begin"] = lambda _: now["epoch"] == epoch and strike()
        done = [*starts, len(plain.states)][epoch + 1]
    else:
        place = epoch, done - starts[epoch]
        hooks["on_train_batch_begin"] = lambda n, _: (now["epoch"], n) == place and strike()
        done += kind == "signal"
    with pytest.raises(FAILURES[kind]):
        script.fit(LambdaCallback(**hooks))
    if scenario.is_random:
        return
    expected = dict([*plain.states, plain.last][done])
    found = {n: each for n, each in script.state.items() if not nn.parameter.is_lazy(each)}
    if kind.startswith("signal"):  # the next epoch's pruning has not yet happened
        found.pop("network.head.weight_mask", None)
    assert_state(found, {name: expected[name] for name in found})


def train(scenario, folder, plain):
    """Returns the script that has finished the training, and each epoch's logs."""
    script = Script(scenario, folder)
    if scenario.method == "batches":
        for x, y in (batch for epoch in range(scenario.epochs) for batch in plain.batches(epoch)):
            script.model.train_on_batch(x, y)
        return script, None
    if scenario.interrupt:
        interrupt(script, plain)
        script = Script(scenario, folder)
    if scenario.method in ("fit", "own step"):
        return script, by_epoch(script.fit().history)
    first = by_epoch(script.fit(epochs=1).history)
    if scenario.method == "saved between":
        script.model.save(folder / "model.pt")
        earlier, script.network = script.network, scenario.network()
        script.model = ik.load_model(folder / "model.pt", script.network)
        for name, buffer in earlier.named_buffers():  # no state dict has these
            if name.endswith("calls"):
                script.network.get_buffer(name).copy_(buffer)
    return script, first + by_epoch(script.fit(initial_epoch=1).history)


def check_files(script, plain):
    scenario, folder = script.scenario, script.folder
    assert not [*folder.glob("backup/*"), *folder.glob("*.earlier-*")]
    if "csv" in scenario.callbacks:
        with (folder / "log.csv").open() as file:
            for row, expected in zip(csv.DictReader(file), plain.history, strict=True):
                assert_scores(script.scores(row), expected)
    if "checkpoint" in scenario.callbacks:
        fresh, best = Script(scenario, folder), plain.validated[plain.best]
        fresh.model.load_weights(folder / "best.pt")
        saved = [name for name in best if not name.endswith("calls")]
        assert_state({n: fresh.state[n] for n in saved}, {name: best[name] for name in saved})


def check_inference(script, plain):
    scenario, model = script.scenario, script.model
    size, (x, y) = scenario.scoring_size, collate(scenario.examples(is_held_out=True))
    scores, outputs = plain.evaluate(size), plain.predict(x)

    def check(_):
        found = model.evaluate(script.held_out(size), verbose=0, return_dict=True)
        assert_scores(script.scores(found), scores)
        assert_scores(script.scores(model.test_on_batch(x, y, return_dict=True)), scores)
        for found in (model.predict(x, size, verbose=0), model.predict_on_batch(x)):
            found = [found] if scenario.outputs == "one" else plain_loop.as_list(found)
            torch.testing.assert_close(list(map(torch.from_numpy, found)), outputs, **CLOSE)

    if scenario.threads == 1:
        return check(0)
    with concurrent.futures.ThreadPoolExecutor(scenario.threads) as pool:
        list(pool.map(check, range(scenario.threads)))


def modes_of(script):
    return [
        each.training for each in (*script.network.modules(), *script.objective.state.modules())
    ]


def check_random_resume(scenario, plain):
    """With shuffling and dropout, a resumed run has the bits of an unbroken one."""
    ends = []
    for kind in (scenario.interrupt, None):
        with tempfile.TemporaryDirectory() as folder:
            twin = dataclasses.replace(scenario, is_random=True, interrupt=kind)
            script, history = train(twin, Path(folder), plain)
            ends.append((script.state, history))
    torch.testing.assert_close(*ends, rtol=0, atol=0, equal_nan=True)


def check_run(scenario):
    plain = PlainLoop(scenario, scenario.network())
    losses = sorted(logs["val_loss"] for logs in plain.history)
    hypothesis.assume(losses[1] - losses[0] > 1e-4)  # or rounding would choose the best epoch
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if scenario.compiles:
            builds.make_compiling_pay(patch)
        script, history = train(scenario, Path(folder), plain)
        assert_state(script.state, plain.state)
        for logs, expected in zip(history or (), plain.history, strict=history is not None):
            assert_scores(script.scores(logs), expected)
        check_files(script, plain)
        check_inference(script, plain)
        assert_state(script.state, plain.state)
        assert modes_of(script) == modes_of(plain)
        if scenario.interrupt and (scenario.device != "cpu" or not scenario.compiles):
            check_random_resume(scenario, plain)


def check_runs(count, seed, cost=1, device="cpu"):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(scenarios.scenarios(cost, device))
    def check(scenario):
        check_run(scenario)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a CI may ignore it
    try:
        check()
    finally:
        signal.signal(signal.SIGINT, handler)
        meshes.KEPT.clear()


@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("seed", range(2))
def test_drawn_runs_equal_a_plain_loop(seed):
    check_runs(100, seed, cost=2)


@pytest.mark.slow
@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("seed", range(2, 12))
def test_thousands_of_drawn_runs_equal_a_plain_loop(seed):
    check_runs(300, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12, 14))
def test_drawn_runs_on_a_gpu_equal_a_plain_loop_on_the_cpu(seed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    check_runs(40, seed, device="cuda")
