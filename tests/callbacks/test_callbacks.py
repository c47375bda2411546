import math
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

from ipukeras import callbacks as cb
from tests.support.files import (
    Crash,
    Recorder,
    arrays,
    assert_same,
    at_call,
    compiled,
    files_limited_to,
    fit,
    network,
    scripted,
    state,
    table,
)


def test_hooks_come_in_keras_order():
    calls = []
    names = [n for n in vars(cb.Callback) if n.startswith(("on_train", "on_epoch", "on_test"))]
    hooks = {name: lambda *_, name=name: calls.append(name[3:]) for name in names}
    fit(compiled(), cb.LambdaCallback(**hooks), epochs=1, batch_size=20, validation_data=arrays(4))
    batch = ["train_batch_begin", "train_batch_end"]
    validation = ["test_begin", "test_batch_begin", "test_batch_end", "test_end"]
    assert calls == [
        "train_begin",
        "epoch_begin",
        *batch * 2,
        *validation,
        "epoch_end",
        "train_end",
    ]


def test_a_subclass_of_a_built_in_sees_every_update():
    class Counting(cb.ModelCheckpoint):
        def on_batch_begin(self, batch, logs=None):
            seen.append(batch)

    seen = []
    fit(compiled(steps_per_execution=4), Counting("model.pt"), epochs=1)
    assert seen == [0, 1, 2, 3, 4]


def test_every_callback_ends_after_an_error():
    ended = []
    last = cb.LambdaCallback(on_train_end=ended.append)
    with pytest.raises(KeyError):
        fit(
            compiled(),
            at_call("on_epoch_end", 1, Crash),
            at_call("on_train_end", 1, KeyError),
            last,
        )
    assert len(ended) == 1


def test_the_best_weights_return_without_a_stop_and_a_second_fit_starts_clean():
    stopping = cb.EarlyStopping(patience=10, restore_best_weights=True)
    for losses, best in (([3, 1, 2, 2], 1), ([9, 8, 7, 8], 2)):
        model, recorder = compiled(), Recorder()
        fit(model, scripted(losses), stopping, recorder, epochs=4)
        assert_same(state(model), recorder.states[best])


@pytest.mark.parametrize(
    ("values", "options", "epochs"),
    [
        ([3, 2, 2, 1, 1, 1], {}, 3),
        ([3, 2, 2, 1, 1, 1, 1], {"patience": 2}, 6),
        ([3, 2.95, 2.92, 1], {"patience": 2, "min_delta": 0.1}, 3),
        ([5, 4, 4, 4, 4], {"patience": 3, "baseline": 1}, 3),
        ([1, 2, 3, 4, 5, 6], {"patience": 1, "start_from_epoch": 3}, 5),
        ([1, 2, 3, 2, 5], {"mode": "max"}, 4),
        ([math.nan, 2, math.nan, math.nan, 1], {"patience": 2}, 4),
    ],
)
def test_when_early_stopping_stops(values, options, epochs):
    history = fit(compiled(), scripted(values), cb.EarlyStopping(**options), epochs=len(values))
    assert len(history.epoch) == epochs


def test_accuracy_should_rise_and_an_unknown_direction_is_an_error():
    rising = scripted([0.1, 0.2, 0.1, 0.9], "accuracy")
    assert len(fit(compiled(), rising, cb.EarlyStopping("accuracy"), epochs=4).epoch) == 3
    with pytest.raises(ValueError, match="mode='max' or mode='min'"):
        fit(compiled(), scripted([1], "score"), cb.EarlyStopping("score"))


@pytest.mark.parametrize(
    "make",
    [
        cb.EarlyStopping,
        cb.ReduceLROnPlateau,
        lambda monitor: cb.ModelCheckpoint("best.pt", monitor, save_best_only=True),
    ],
)
def test_a_missing_monitor_lists_the_logs(make):
    with pytest.raises(ValueError, match=r"'val_acc'.*'val_loss', 'val_accuracy'"):
        fit(compiled(), make("val_acc"), validation_data=arrays(4))
    with pytest.raises(ValueError, match=r"'loss', 'accuracy'. Give fit validation_data"):
        fit(compiled(), make("val_loss"), at_call("on_epoch_begin", 1, Crash))
    history = fit(compiled(), make("val_loss"), validation_data=arrays(4), validation_freq=3)
    assert len(history.history["val_loss"]) == 1


def test_the_rate_falls_on_a_plateau_with_a_cooldown_and_a_floor():
    plateau = cb.ReduceLROnPlateau(factor=0.5, patience=1, cooldown=2, min_lr=0.02)
    history = fit(compiled(learning_rate=0.1), scripted([1] * 8), plateau, epochs=8)
    assert history.history["learning_rate"] == [0.1, 0.1, 0.05, 0.05, 0.025, 0.025, 0.02, 0.02]


@pytest.mark.parametrize("schedule", [lambda epoch: 0.5 ** (epoch + 1), lambda _, rate: rate / 2])
def test_the_scheduler_trains_as_a_plain_loop_does(schedule):
    x, y = arrays()
    model, plain = compiled(nn.Linear(4, 3), "sgd", learning_rate=1.0), nn.Linear(4, 3)
    plain.load_state_dict(state(model))
    history = fit(model, cb.LearningRateScheduler(schedule), batch_size=37, shuffle=False)
    for rate in (0.5, 0.25, 0.125):
        plain.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        torch.optim.SGD(plain.parameters(), rate).step()
    torch.testing.assert_close(state(model), plain.state_dict())
    assert history.history["learning_rate"] == [0.5, 0.25, 0.125]


@pytest.mark.parametrize("callback", [cb.ReduceLROnPlateau("loss"), cb.LearningRateScheduler(abs)])
def test_two_owners_of_the_rate_are_refused(callback):
    with pytest.raises(ValueError, match="so does the schedule"):
        fit(compiled(learning_rate=lambda step: 0.1), callback)


def test_terminate_on_nan_keeps_the_last_good_weights():
    x, y = arrays()
    x[20] = math.nan
    model, good = compiled(), compiled()
    history = fit(model, cb.TerminateOnNaN(), data=(x, y), shuffle=False)
    fit(good, data=(x[:16], y[:16]), shuffle=False, epochs=1)
    assert history.epoch == [0]
    assert_same(state(model), state(good))
    with pytest.raises(FloatingPointError, match="batch 3"):
        fit(model, cb.TerminateOnNaN(raise_error=True), data=(x, y), shuffle=False)


def test_checkpoints_are_named_from_the_logs_and_only_improve():
    model, recorder = compiled(), Recorder()
    named = cb.ModelCheckpoint(
        "each/{epoch:02d}-{val_loss:.1f}.pt", save_best_only=True, initial_value_threshold=2.5
    )
    best = cb.ModelCheckpoint("best.safetensors", save_best_only=True, save_weights_only=True)
    fit(model, scripted([3, 2, math.nan, 1, 2]), named, best, recorder, epochs=5)
    fit(model, scripted([1.5]), best, epochs=1)
    assert sorted(os.listdir("each")) == ["02-2.0.pt", "04-1.0.pt"]
    model.load_weights("best.safetensors")
    assert_same(state(model), recorder.states[3])


@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 3}, {"micro_batch_size": 5, "steps_per_execution": 50}]
)
def test_checkpoints_fall_on_the_same_updates_however_those_run(options):
    fit(compiled(**options), cb.ModelCheckpoint("{epoch}-{batch}.pt", save_freq=4))
    saved = {name: torch.load(name)["progress"]["updates"] for name in os.listdir()}
    assert saved == {"1-4.pt": 4, "2-3.pt": 8, "3-2.pt": 12}


@pytest.mark.parametrize(
    "make",
    [
        cb.ModelCheckpoint,
        cb.CSVLogger,
        cb.TensorBoard,
        cb.BackupAndRestore,
        lambda path: cb.ModelCheckpoint(path + "/{epoch}/model.pt"),
    ],
)
def test_an_unwritable_path_is_found_before_training(make):
    Path("file").touch()
    with pytest.raises(OSError, match="file is a file, not a folder"):
        fit(compiled(), make("file/inside"), at_call("on_epoch_begin", 1, Crash))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cb.ModelCheckpoint("a.pt", save_freq=0), "save_freq=0"),
        (lambda: cb.ModelCheckpoint("a.pt", save_freq=2, save_best_only=True), "no 'val_loss'"),
        (lambda: cb.ModelCheckpoint("a.safetensors"), "save_weights_only=True"),
        (lambda: cb.ModelCheckpoint("{epoch.pt"), "no format string"),
        (lambda: cb.ModelCheckpoint("{}.pt"), "needs a name"),
        (lambda: cb.BackupAndRestore("a", "epochs"), "save_freq='epochs'"),
        (lambda: cb.BackupAndRestore(""), "backup_dir is empty"),
        (lambda: cb.EarlyStopping(mode="minimum"), "mode='minimum'"),
        (lambda: cb.ReduceLROnPlateau(factor=1), "factor=1"),
        (lambda: cb.CSVLogger("a", separator=", "), "one character"),
        (lambda: cb.TensorBoard(profile_batch=(3, 2)), "profile_batch"),
        (lambda: cb.WeightAveraging(decay=1), "decay=1"),
        (lambda: cb.LambdaCallback(on_epoch_ends=print), "Did you mean 'on_epoch_end'"),
        (lambda: fit(compiled(), cb.ModelCheckpoint("{los}.pt")), "'los'.*'loss'"),
        (lambda: fit(compiled(), cb.WeightAveraging(start_from_epoch=3)), "nothing would be"),
        (lambda: fit(compiled(), cb.LearningRateScheduler(lambda _: None)), "returned None"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    ("options", "sampled"),
    [
        ({}, [5, 10, 15]),
        ({"start_from_epoch": 1}, [10, 15]),
        ({"decay": 0.8}, range(1, 16)),
        ({"decay": 0.5, "update_freq": 4}, [4, 8, 12]),
    ],
)
def test_the_average_is_validated_saved_and_kept(options, sampled):
    plain, states = compiled(learning_rate=0.1), [None]
    history = fit(plain, cb.LambdaCallback(on_batch_end=lambda *_: states.append(state(plain))))
    rule = (
        swa_utils.get_ema_avg_fn(options["decay"])
        if "decay" in options
        else swa_utils.get_swa_avg_fn()
    )
    reference = swa_utils.AveragedModel(plain.module, avg_fn=rule, use_buffers=True)
    for step in sampled:
        plain.module.load_state_dict(states[step])
        reference.update_parameters(plain.module)
    expected = reference.module.state_dict() | {"1.num_batches_tracked": torch.tensor(15)}

    model, (x, y) = compiled(learning_rate=0.1), arrays(9, seed=2)
    saving = [cb.ModelCheckpoint("epoch.pt"), cb.ModelCheckpoint("update.pt", save_freq=15)]
    averaged = fit(model, *saving, cb.WeightAveraging(**options), validation_data=(x, y))
    assert averaged.history["loss"] == history.history["loss"]
    torch.testing.assert_close(state(model), expected)
    torch.testing.assert_close(torch.load("epoch.pt")["model_state_dict"], expected)
    if "decay" in options:
        torch.testing.assert_close(torch.load("update.pt")["model_state_dict"], expected)
    loss = nn.functional.cross_entropy(reference.eval()(x), y).item()
    assert averaged.history["val_loss"][-1] == pytest.approx(loss, rel=1e-5)


def test_early_stopping_restores_the_best_average():
    module = network()
    module.register_buffer("mask", torch.tensor([-math.inf, 0.0]))
    model, recorder = compiled(module), Recorder()
    stopping = cb.EarlyStopping(patience=5, restore_best_weights=True)
    fit(model, scripted([2, 1, 3]), stopping, cb.WeightAveraging(), recorder)
    assert_same(state(model), recorder.states[1])
    assert module.mask.tolist() == [-math.inf, 0.0]


def test_csv_takes_late_columns_and_keeps_text_as_text():
    notes = scripted(['a;"b"\nc', "=1+1", -2.5], "note")
    logger = cb.CSVLogger("new/log.csv", separator=";")
    history = fit(compiled(), logger, notes, validation_data=arrays(4), validation_freq=2).history
    rows = table("new/log.csv", delimiter=";")
    assert [row["epoch"] for row in rows] == ["0", "1", "2"]
    assert [float(row["loss"]) for row in rows] == history["loss"]
    assert [row["val_loss"] for row in rows] == ["NA", str(history["val_loss"][0]), "NA"]
    assert [row["note"] for row in rows] == ['a;"b"\nc', "'=1+1", "-2.5"]
    fit(compiled(), logger, epochs=1)
    assert len(table("new/log.csv", delimiter=";")) == 4
    fit(compiled(), cb.CSVLogger("new/log.csv", separator=";"), epochs=1)
    assert len(table("new/log.csv", delimiter=";")) == 1


@pytest.mark.parametrize(
    "earlier", [b"epoch,loss\n0,9", b"\xef\xbb\xbfloss, epoch,\r\n\r\n9,0,\r\n,,\r\n"]
)
def test_csv_appends_under_the_right_columns(earlier):
    Path("log.csv").write_bytes(earlier)
    history = fit(compiled(), cb.CSVLogger("log.csv", append=True), initial_epoch=1).history
    rows = table("log.csv")
    assert [float(row["loss"]) for row in rows] == [9, *history["loss"]]
    assert [row["epoch"] for row in rows] == ["0", "1", "2"]


@pytest.mark.parametrize(
    "earlier", [b"epoch;loss\n0;9", "epoch,loss".encode("utf-16"), b"epoch,a,a", b"epoch\n0,9"]
)
def test_csv_refuses_to_append_to_what_it_cannot_read(earlier):
    Path("log.csv").write_bytes(earlier)
    with pytest.raises(ValueError, match=r"Cannot append to log\.csv"):
        fit(compiled(), cb.CSVLogger("log.csv", append=True))
    assert Path("log.csv").read_bytes() == earlier


def test_csv_keeps_whole_rows_on_a_full_disk():
    notes = scripted(["x" * 800_000] * 3, "note")
    with pytest.raises(OSError, match=r"Cannot write log\.csv"), files_limited_to(2 * 10**6):
        fit(compiled(), notes, cb.CSVLogger("log.csv"))
    assert [len(line) // 10**5 for line in Path("log.csv").read_text().split("\n")] == [0, 8, 8, 0]
