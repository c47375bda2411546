import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import ipukeras as ik
from ipukeras import callbacks as cb
from ipukeras.engine import interrupts, parameter_groups
from tests.support import training
from tests.support.files import (
    Augmented,
    Crash,
    arrays,
    assert_same,
    at_call,
    compiled,
    events,
    fit,
    network,
    points,
    scripted,
    state,
    table,
)


def backup(save_freq=2, **options):
    return cb.BackupAndRestore("backup", save_freq, **options)


def crash(model, *callbacks, update=8, **options):
    with pytest.raises(Crash):
        fit(model, at_call("on_train_batch_end", update, Crash), *callbacks, **options)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def signals():
    """A shell's background jobs start with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def run_of_version_1(*others, seed=0):
    rate = ik.schedules.CosineDecay(0.05, 15)
    module = network(seed)
    module[0].bias = None  # before a norm its gradient is rounding noise, which Adam would follow
    model = compiled(module, learning_rate=rate, seed=3, device="cpu")
    stateful = cb.WeightAveraging(), cb.EarlyStopping(patience=9, restore_best_weights=True)
    history = fit(model, *others, *stateful, backup(), validation_data=arrays(11, seed=2))
    return state(model), history.history


def test_a_backup_of_version_1_still_resumes(torchs_dropout):
    """It stopped in the second epoch, and is never written again: every release must read it."""
    unbroken = run_of_version_1()
    shutil.copytree(Path(__file__).parent / "version_1/backup", "backup", dirs_exist_ok=True)
    torch.testing.assert_close(run_of_version_1(seed=7), unbroken, rtol=1e-3, atol=1e-3)


class Meddler(cb.Callback):
    """Changes the run in every way that a backup must hold or a resume must repeat."""

    def on_train_begin(self, logs=None):
        self.draws = np.zeros(2)

    def on_epoch_begin(self, epoch, logs=None):
        self.model.module[3].p = 0.1 * (epoch + 1)
        self.model.learning_rate *= 0.9
        self.draws[0] += random.random()

    def on_train_batch_end(self, batch, logs=None):
        self.draws[1] += np.random.rand() + torch.rand(()).item()
        self.model.module[4].bias.data += 1e-3 * self.draws.sum()

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.model.freeze("1")

    def state_dict(self):
        return {"draws": self.draws}

    def load_state_dict(self, state):
        self.draws = state["draws"]


def busy_run(folder, *others, seed=0, save_freq=2):
    random.seed(seed)
    np.random.seed(seed)
    model = compiled(network(seed), metrics=["accuracy", "f1"], learning_rate=0.05)
    history = fit(
        model,
        *others,
        Meddler(),
        cb.LearningRateScheduler(lambda epoch, rate: rate * 0.8),
        cb.WeightAveraging(),
        cb.WeightAveraging(0.5, 3),
        cb.EarlyStopping(patience=9, restore_best_weights=True),
        cb.CSVLogger(f"{folder}/log.csv"),
        cb.TensorBoard(folder, histogram_freq=1, update_freq=1),
        cb.BackupAndRestore(f"{folder}/backup", save_freq),
        data=[Augmented()],
        validation_data=arrays(11, seed=2),
    )
    histograms = [each.step for each in events(f"{folder}/train").Histograms("weights/0.weight")]
    logged = points(f"{folder}/train", "batch_loss"), points(f"{folder}/validation", "epoch_loss")
    return state(model), history.history, (table(f"{folder}/log.csv"), histograms, logged)


@pytest.fixture(scope="module")
def unbroken_busy_run(tmp_path_factory):
    return busy_run(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize(
    ("hook", "count", "action", "save_freq"),
    [
        ("on_train_batch_end", 9, Crash, 2),
        ("on_train_batch_end", 11, Crash, 2),
        ("on_train_batch_end", 13, Crash, "epoch"),
        ("on_train_end", 1, Crash, 4),
        ("on_train_batch_end", 7, KeyboardInterrupt, "epoch"),
        ("on_train_batch_begin", 8, KeyboardInterrupt, 2),
        ("on_epoch_begin", 2, KeyboardInterrupt, 100),
        ("on_epoch_end", 2, SystemExit, 100),
        ("on_train_batch_begin", 7, ctrl_c, 100),
        ("on_test_batch_end", 3, ctrl_c, 100),
        ("on_epoch_end", 1, ctrl_c, "epoch"),
        ("on_train_end", 1, ctrl_c, "epoch"),
    ],
)
def test_a_break_at_any_hook_changes_nothing(
    signals, unbroken_busy_run, hook, count, action, save_freq
):
    weights, history, logs = unbroken_busy_run
    with pytest.raises(action if isinstance(action, type) else KeyboardInterrupt):
        busy_run("broken", at_call(hook, count, action), save_freq=save_freq)
    resumed = busy_run("broken", seed=5, save_freq=save_freq)
    assert_same(resumed[0], weights)
    assert resumed[1:] == (history, logs)
    assert not Path("broken/backup").exists()


def one_cycle():
    module = network()
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=16)
    return compiled(module, optimizer, learning_rate=scheduler)


class OwnScheduler(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, held):
        self.held = held
        super().__init__(optimizer)

    def get_lr(self):
        return [0.1 / (1 + self.last_epoch)]


def with_own_scheduler(held=abs):
    module = network()
    optimizer = torch.optim.SGD(module.parameters())
    return compiled(module, optimizer, learning_rate=OwnScheduler(optimizer, held))


def test_a_scheduler_with_objects_in_it_is_saved_but_not_backed_up():
    model = with_own_scheduler(held=object())
    model.save("model.pt")
    assert_same(torch.load("model.pt")["model_state_dict"], state(model))
    with pytest.raises(TypeError, match=r"scheduler's state_dict\(\)\['held'\]"):
        fit(model, backup(), at_call("on_epoch_begin", 1, Crash))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (with_own_scheduler, {}),
        (one_cycle, {}),
        (lambda: compiled(precision="float16", micro_batch_size=5), {"batch_size": 10}),
        (lambda: compiled(optimizer="nadam", precision="bfloat16"), {}),
        (lambda: compiled(steps_per_execution=4), {"steps_per_epoch": 3, "epochs": 5}),
        (lambda: compiled(nn.Sequential(network(), nn.LazyLinear(3))), {}),
    ],
)
def test_other_setups_resume_exactly(make, options):
    unbroken = make()
    history = fit(unbroken, **options)
    crash(make(), backup(), **options)
    resumed, begun = make(), []
    counter = cb.LambdaCallback(on_train_batch_begin=lambda *_: begun.append(None))
    assert fit(resumed, backup(), counter, **options).history == history.history
    assert_same(state(resumed), state(unbroken))
    assert len(begun) == len(history.epoch) * history.params["steps"] - 6


def test_a_loader_goes_on_where_it_stopped():
    def run(*callbacks):
        random.seed(0)
        np.random.seed(0)
        model = compiled()
        fit(model, *callbacks, data=[DataLoader(Augmented(), 8, shuffle=True)])
        return state(model)

    with pytest.raises(Crash):
        run(backup(), at_call("on_train_batch_end", 9, Crash))
    assert_same(run(backup()), run())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_loader_starts_after_the_epoch_has_set_up_its_data(workers):
    def run(*callbacks):
        model, (x, y) = compiled(), arrays()
        data = Subset(TensorDataset(x, y), range(37))
        shorten = cb.LambdaCallback(
            on_epoch_begin=lambda n, _: setattr(data, "indices", range(n, 37))
        )
        fit(
            model,
            shorten,
            *callbacks,
            epochs=2,
            data=[DataLoader(data, 8, True, num_workers=workers)],
        )
        return state(model)

    with pytest.raises(Crash):
        run(backup(), at_call("on_train_batch_end", 8, Crash))
    assert_same(run(backup()), run())


def test_groups_that_a_callback_added_come_back():
    def run(*callbacks):
        module = network()
        model = compiled(module, torch.optim.Adam(module[4].parameters()))

        def widen(epoch, logs):
            if epoch in (1, 2):
                model.optimizer.add_param_group({"params": module[epoch - 1].parameters()})

        fit(model, cb.LambdaCallback(on_epoch_begin=widen), *callbacks)
        return state(model)

    with pytest.raises(Crash):
        run(backup(), at_call("on_train_batch_end", 13, Crash))
    assert_same(run(backup()), run())


def test_patience_and_the_best_file_outlast_a_restart():
    def run(*callbacks):
        history = fit(
            compiled(learning_rate=0.1),
            scripted([3, 1, 2, 2, 2, 2, 2, 2]),
            cb.ModelCheckpoint("best.pt", save_best_only=True),
            cb.ReduceLROnPlateau(factor=0.5, patience=2),
            cb.EarlyStopping(patience=4),
            *callbacks,
            epochs=8,
        )
        return history

    with pytest.raises(Crash):
        run(backup("epoch"), at_call("on_epoch_begin", 4, Crash))
    best = os.stat("best.pt")
    history = run(backup("epoch"))
    assert history.history["learning_rate"] == [0.1] * 4 + [0.05] * 2
    assert (os.stat("best.pt").st_mtime_ns, torch.load("best.pt")["epoch"]) == (best.st_mtime_ns, 2)


def test_a_stop_in_mid_epoch_still_ends_that_epoch():
    model = compiled()
    stop = at_call("on_train_batch_end", 2, lambda: setattr(model, "stop_training", True))
    with pytest.raises(Crash):
        fit(model, stop, backup(), at_call("on_epoch_end", 1, Crash))
    resumed = compiled()
    assert fit(resumed, backup()).epoch == [0]
    assert_same(state(resumed), state(model))


def test_a_damaged_backup_gives_way_to_the_one_before():
    unbroken, newest = compiled(), Path("backup/backup.pt")
    fit(unbroken)
    crash(compiled(), backup())
    newest.write_bytes(newest.read_bytes()[:-500])
    with pytest.warns(UserWarning, match=r"backup\.pt is damaged.*the backup before"):
        crash(compiled(), backup(), update=3)
    assert torch.load("backup/previous.pt")["progress"]["updates"] == 4
    resumed = compiled()
    fit(resumed, backup())
    assert_same(state(resumed), state(unbroken))


def test_a_damaged_only_backup_is_an_error():
    crash(compiled(), backup(double_checkpoint=False))
    assert os.listdir("backup") == ["backup.pt"]
    Path("backup/backup.pt").write_bytes(b"")
    with pytest.raises(ValueError, match="no sound backup"):
        fit(compiled(), backup())


def trained():
    model = compiled(network(3))
    fit(model, epochs=1)
    return model


def frozen():
    model = compiled()
    model.freeze("0")
    return model


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda: compiled(nn.Linear(4, 3)), {}, "do not fit the module"),
        (lambda: compiled(optimizer="sgd"), {}, "optimizer was 'Adam' and is now 'SGD'"),
        (lambda: compiled(learning_rate=0.5), {}, "learning_rate was None and is now 0.5"),
        (compiled, {"batch_size": 10}, "batch_size was 8 and is now 10"),
        (compiled, {"data": arrays(seed=9)}, "the data has other values"),
        (compiled, {"epochs": 1}, "has reached epoch 2"),
        (trained, {}, "earlier updates was 0 and is now 5"),
        (frozen, {}, "other layers are frozen"),
    ],
)
def test_the_backup_of_another_fit_is_refused_and_nothing_is_lost(make, options, reason):
    crash(compiled(), backup(), cb.CSVLogger("log.csv"))
    files = {path: path.read_bytes() for path in Path().rglob("*.*")}
    model = make()
    before = state(model)
    with pytest.raises(ValueError, match=f"backup of another fit.*{reason}"):
        fit(model, backup(), cb.CSVLogger("log.csv"), **options)
    assert_same(state(model), before)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == files


def test_other_execution_options_go_on_with_a_warning():
    crash(compiled(), backup())
    with pytest.warns(UserWarning, match="precision was 'float32' and is now 'bfloat16'"):
        assert fit(compiled(precision="bfloat16"), backup()).epoch == [0, 1, 2]


def test_the_same_model_and_callbacks_resume_as_in_a_notebook():
    unbroken, model, callback = compiled(), compiled(), backup()
    fit(unbroken)
    crash(model, callback)
    fit(model, callback)
    assert_same(state(model), state(unbroken))


def test_a_kept_backup_is_found_finished_and_takes_more_epochs():
    unbroken = compiled()
    history = fit(unbroken, epochs=4)
    for seed, epochs in enumerate((3, 3, 4)):
        model = compiled(network(seed))
        resumed = fit(model, backup(4, delete_checkpoint=False), epochs=epochs)
        assert resumed.history["loss"] == history.history["loss"][:epochs]
    assert_same(state(model), state(unbroken))
    assert_same(state(ik.load_model("backup/backup.pt", network())), state(unbroken))


def test_only_the_backups_are_deleted():
    Path("backup").mkdir()
    Path("backup/notes.txt").write_text("mine")
    fit(compiled(), backup())
    assert os.listdir("backup") == ["notes.txt"]


def test_state_that_cannot_be_stored_is_found_before_training():
    class Holder(cb.Callback):
        def state_dict(self):
            return {"file": object()}

    with pytest.raises(TypeError, match=r"Holder.state_dict\(\)\['file'\]"):
        fit(compiled(), Holder(), backup(), at_call("on_epoch_begin", 1, Crash))


@pytest.mark.parametrize(("echo_seconds", "is_backed_up"), [(0, False), (1000, True)])
def test_a_second_ctrl_c_exits_at_once(signals, monkeypatch, echo_seconds, is_backed_up):
    monkeypatch.setattr(interrupts, "_ECHO_SECONDS", echo_seconds)
    twice = at_call("on_train_batch_end", 1, lambda: (ctrl_c(), ctrl_c()))
    with pytest.raises(KeyboardInterrupt):
        fit(compiled(), twice, backup(100))
    assert Path("backup/backup.pt").exists() == is_backed_up
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_backup_keeps_the_weights_that_its_decay_spared(monkeypatch):
    class Stop(ik.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            if epoch == 1:
                raise KeyboardInterrupt

    def run(*callbacks):
        torch.manual_seed(0)
        model = training.compiled(training.mlp(), "adamw", weight_decay=0.5, learning_rate=0.1)
        training.fit(model, *training.table(), epochs=3, callbacks=callbacks)
        return model.module

    with monkeypatch.context() as patch:
        patch.setattr(parameter_groups, "_is_spared", lambda layer, weight: len(weight) == 3)
        expected = run()
        with pytest.raises(KeyboardInterrupt):
            run(ik.callbacks.BackupAndRestore("backup"), Stop())
    training.assert_same(run(ik.callbacks.BackupAndRestore("backup")), expected, 0)
