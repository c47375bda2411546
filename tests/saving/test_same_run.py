"""A run stays itself as its module, loss or validation data change, and is told without a trace."""

import collections.abc
import functools
import os
import queue
import tempfile
import threading
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils import data

import ipukeras as ik
from ipukeras import callbacks
from tests.saving.test_own_run import HALVES, ROWS, PowerCut, X, Y, cut_in, model_with
from tests.support.training import assert_same, compiled, fit, mlp


def scoring(*values, key="val_loss"):
    return callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update({key: values[epoch]})
    )


def best(monitor="val_loss"):
    return callbacks.ModelCheckpoint("best.pt", monitor, save_best_only=True, mode="min")


def assert_only_best(value):
    assert os.listdir() == ["best.pt"]
    assert torch.load("best.pt")["score"]["value"] == value


@pytest.mark.parametrize("change", ["prune", "grow"])
def test_a_module_that_changes_its_shapes_keeps_its_best(change):
    def alter(module, epoch, logs):
        if change == "grow":
            module.register_buffer("bank", torch.zeros(epoch))
        elif epoch == 1:
            prune.l1_unstructured(module, "weight", 0.5)

    for values in ((2.0, 1.0, 3.0), (4.0, 5.0, 6.0)):  # the script is run again
        module = nn.Linear(5, 3)
        hook = callbacks.LambdaCallback(on_epoch_begin=functools.partial(alter, module))
        given = [hook, scoring(*values), best()]
        fit(compiled(module), X, Y, epochs=3, validation_data=(X, Y), callbacks=given)
        assert_only_best(1.0)


@pytest.mark.parametrize("monitor", ["val_error", "val_loss"])
def test_another_loss_matters_only_if_it_is_monitored(monitor):
    model = ik.Model(mlp())
    for loss, value in ((nn.CrossEntropyLoss(), 1.0), (nn.MultiMarginLoss(), 2.0)):
        model.compile("sgd", loss)
        given = [scoring(value, key=monitor), best(monitor)]
        fit(model, X, Y, validation_data=(X, Y), callbacks=given)
    expected = {"best.pt": 1} if monitor == "val_error" else {"best.pt": 2, "best.earlier-1.pt": 1}
    assert {name: torch.load(name)["score"]["value"] for name in os.listdir()} == expected


def test_one_callback_keeps_the_best_over_chunks_but_not_over_a_reset():
    model, saving = compiled(nn.Linear(5, 3)), best()
    for number, value in enumerate((3.0, 4.0, 1.0, 2.0)):
        fit(model, X + number, Y, validation_split=0.25, callbacks=[scoring(value), saving])
    assert_only_best(1.0)
    model.module.reset_parameters()
    fit(model, X, Y, validation_split=0.25, callbacks=[scoring(5.0), saving])
    assert torch.load("best.pt")["score"]["value"] == 5.0
    assert torch.load("best.earlier-1.pt")["score"]["value"] == 1.0


def test_the_same_stream_is_the_same_data():
    model, stream = compiled(mlp()), ((X + number, Y) for number in range(9))
    for value in (2.0, 1.0, 3.0):
        given = [scoring(value), best()]
        fit(model, X, Y, validation_data=stream, validation_steps=1, callbacks=given)
    assert_only_best(1.0)


def test_a_model_that_is_compiled_again_for_other_rows_replaces_its_last_file():
    model = ik.Model(mlp())
    for half in HALVES:
        model.compile("sgd", "crossentropy")
        fit(model, *ROWS[half], callbacks=[callbacks.ModelCheckpoint("last.pt")])
    assert os.listdir() == ["last.pt"]


def watchful_loader():
    """Returns it with a function that tells all that was done to its parts."""
    lines, waiting = Path("lines").open("w+b", buffering=0), queue.SimpleQueue()  # noqa: SIM115
    lines.write(bytes(range(256)))
    lines.seek(0)
    opened = functools.cache(lambda: events.append("cached"))
    events, local = [], threading.local()

    class Rows(data.Dataset):
        reads, handle = 0, None

        def __init__(self):
            self.targets = torch.ones(24, requires_grad=True).bfloat16()
            self.large = np.zeros((24, 2**14))

        def __len__(self):
            return 24

        def set_epoch(self, epoch):
            events.append(epoch)

        def __getitem__(self, row):
            Rows.reads += 1
            opened()
            if self.handle is None or not hasattr(local, "handle"):
                self.handle = local.handle = events.append("opened") or True
            offset = lines.read(1)[0]
            self.large[row] += 1
            return X[row] + offset / 256, Y[row]

    class Endless(data.Sampler):
        passes = 0

        def __iter__(self):
            Endless.passes += 1
            while True:
                yield [(Endless.passes + row) % 24 for row in range(6)]

    class Fed(data.Sampler):
        def __iter__(self):
            return (waiting.get_nowait() for _ in range(6))

    for number in range(24):
        waiting.put(number)
    rows = Rows()
    training = data.DataLoader(data.Subset(rows, range(24)), batch_sampler=Endless())
    held_out = data.DataLoader(ROWS, 6, sampler=Fed())

    def traces():
        with lines:
            counts = Rows.reads, Endless.passes, waiting.qsize(), lines.tell(), rows.large.sum()
            return events, counts, opened.cache_info().currsize

    return training, held_out, traces


@pytest.mark.parametrize("kind", [callbacks.ModelCheckpoint, callbacks.BackupAndRestore])
def test_an_identity_is_read_without_a_trace(kind):
    def run(*given):
        model, (training, held_out, traces) = model_with(), watchful_loader()
        lengths = {"epochs": 2, "steps_per_epoch": 2}
        model.fit(training, validation_data=held_out, callbacks=given, verbose=0, **lengths)
        return model.module, traces()

    watched, plain = run(kind("saved.pt")), run()
    assert watched[1] == plain[1]
    assert_same(watched[0], plain[0], 0)


def test_rows_that_are_changed_as_they_are_read_are_read_once():
    class Rows(data.Dataset):
        def __init__(self):
            self.rows = [{"x": np.ones(5, "f4"), "y": 0} for _ in range(3000)]

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, row):
            self.rows[row]["x"] *= 2
            return self.rows[row]["x"], self.rows[row].pop("y")

    rows = Rows()
    fit(model_with(), rows, batch_size=1000, callbacks=[callbacks.ModelCheckpoint("last.pt")])
    assert {row["x"][0] for row in rows.rows} == {2}


@pytest.mark.parametrize("own_scheduler", [False, True])
def test_corrected_validation_labels_resume_the_run_with_no_best_score(own_scheduler):
    def run(labels, *more):
        model = model_with()
        lowering = callbacks.ReduceLROnPlateau(patience=0)
        if own_scheduler:
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(model.optimizer, patience=0)
            lowering = callbacks.LearningRateScheduler(plateau)
        given = [scoring(2.0, 1.0, 9.0, 8.0), best(), callbacks.EarlyStopping(), lowering]
        given += [callbacks.BackupAndRestore("backup"), *more]
        fit(model, X, Y, epochs=4, validation_data=(X, labels), callbacks=given)
        return model.module

    with pytest.raises(PowerCut):
        run(Y.roll(1), cut_in(2))
    earlier, plain = Path("best.pt").read_bytes(), model_with()
    fit(plain, X, Y, epochs=4)
    assert_same(run(Y, cut_in(0)), plain.module, 0)
    assert torch.load("best.pt")["score"]["value"] == 8.0
    assert Path("best.earlier-1.pt").read_bytes() == earlier


def test_other_validation_rows_tell_the_folds_of_a_stream_apart():
    def run(half, *more):
        given = [callbacks.BackupAndRestore("backup"), *more]
        options = {"validation_data": ROWS[HALVES[half]], "epochs": 2, "verbose": 0}
        model_with().fit(lambda: iter([ROWS[HALVES[1 - half]]]), callbacks=given, **options)

    with pytest.raises(PowerCut):
        run(0, cut_in(1))
    with pytest.raises(ValueError, match="the validation data has other values"):
        run(1)


@pytest.mark.parametrize(
    ("written", "theirs", "kept_as"),
    [
        ("config.json", '{"width": 1}', None),
        ("config.json", '{"mine": 1}', "config.earlier-1.json"),
        ("adapter_config.json", '{"mine": 1}', "config.json"),
    ],
)
def test_the_users_configuration_neither_stops_save_pretrained_nor_is_lost(
    written, theirs, kept_as
):
    module, ours = nn.Linear(1, 1), '{"width": 1, "depth": 2}'
    module.save_pretrained = lambda folder: Path(folder, written).write_text(ours)
    Path("config.json").write_text(theirs)
    for _ in range(2):
        ik.Model(module).save_pretrained(".")
    found = {file.name: file.read_text() for file in Path().glob("*config*")}
    assert found == {written: ours} | ({kept_as: theirs} if kept_as else {})


@pytest.mark.parametrize("in_loader", [True, False])
def test_folds_that_look_their_rows_up_are_separate_runs(in_loader):
    for fold, score in ((slice(0, 8), 1.0), (slice(8, 16), 2.0)):
        rows = {"x": data.Subset(range(8), range(8)), "collate_fn": looking_up(X[fold], Y[fold])}
        given = {"x": data.DataLoader(rows.pop("x"), 4, **rows)} if in_loader else rows
        model = compiled(mlp())
        fit(model, callbacks=[scoring(score, key="score"), best("score")], **given)
        assert_same(ik.load_model("best.pt", mlp()).module, model.module)


def looking_up(x, y):
    return lambda rows: (x[rows], y[rows])


def test_streams_that_begin_alike_are_not_taken_for_one():
    for last in (8, 16):
        parts = slice(0, 8), slice(last, last + 8)
        stream = functools.partial(iter, [(X[part], Y[part]) for part in parts])
        fit(model_with(), stream, callbacks=[scoring(last, key="score"), best("score")])
    assert sorted(os.listdir()) == ["best.earlier-1.pt", "best.pt"]


def resumes(first, second):
    """Whether a run on the second data set takes up the backup of one on the first."""
    with tempfile.TemporaryDirectory() as folder:
        backup = callbacks.BackupAndRestore(folder)
        with pytest.raises(PowerCut):
            fit(model_with(), first, epochs=2, callbacks=[backup, cut_in(1)])
        try:
            fit(model_with(), second, epochs=2, callbacks=[backup])
        except ValueError as error:
            assert "the data has other values" in str(error)
            return False
    return True


def test_folds_that_differ_in_their_class_weights_are_separate_runs():
    given = [callbacks.ModelCheckpoint("last.pt"), callbacks.BackupAndRestore("backup")]
    with pytest.raises(PowerCut):
        fit(model_with(), X, Y, epochs=2, callbacks=[*given, cut_in(1)])
    with pytest.raises(ValueError, match="another fit"):
        fit(model_with(), X, Y, epochs=2, class_weight={0: 0}, callbacks=given)
    fit(model_with(), X, Y, epochs=2, class_weight={0: 0}, callbacks=given[:1])
    assert Path("last.earlier-1.pt").exists()


class Labelled(data.Dataset):
    def __init__(self, held):
        self.held = held

    def __len__(self):
        return len(self.held)

    def __getitem__(self, row):
        return X[0], int(self.held["tag"][row] if hasattr(self.held, "columns") else self.held[row])


@pytest.mark.parametrize(
    "form",
    [
        lambda y: [(X[0], label) for label in y.tolist()],
        Labelled,
        lambda y: data.StackDataset(data.Subset(X, [0] * len(y)), data.Subset([0, 1], y)),
        lambda y: [(X[0], np.array([1 - label, label, 0], np.float32)) for label in y],
        lambda y: Labelled(y.tolist()),
        lambda y: Labelled(pandas.DataFrame({"tag": y})),
    ],
)
def test_data_sets_that_differ_in_one_rare_label_are_separate_runs(form):
    first, twin, other = (form((np.arange(200) == row).astype(int)) for row in (7, 7, 8))
    assert resumes(first, twin) and not resumes(first, other)


@pytest.mark.parametrize(
    ("steps", "files"), [(1, ["best.earlier-1.pt", "best.pt"]), (99, ["best.pt"])]
)
def test_a_score_of_a_few_validation_batches_is_not_compared_with_one_of_all(steps, files):
    for score, limit in ((2.0, None), (1.0, steps)):
        given = {"validation_data": (X, Y), "validation_steps": limit, "batch_size": 4}
        fit(model_with(), X, Y, callbacks=[scoring(score), best()], **given)
    assert sorted(os.listdir()) == files


class Files(Labelled):
    def __getitem__(self, row):
        return X[0], 0


@pytest.mark.parametrize("kind", [str, Path])
def test_files_are_told_by_their_names_wherever_their_folder_is(kind):
    def files(folder, dropped):
        return Files([kind(f"/{folder}/{n}/scan.png") for n in range(100) if n != dropped])

    assert resumes(files("first", 7), files("second", 7))
    assert not resumes(files("second", 7), files("second", 8))


class Cached(data.Dataset):
    def __init__(self):
        self.cache, self.scores = [None] * 24, [0.0] * 24

    def __len__(self):
        return 24

    def __getitem__(self, row):
        self.cache[row] = self.cache[row] or (X[row], Y[row])
        return self.cache[row]


def test_a_cache_is_no_part_of_the_data():
    rows = Cached()
    assert resumes(rows, rows) and resumes(rows, Cached())


def test_what_a_skipped_fit_would_have_noted_in_the_data_set_is_not_missed():
    def script(folder, *more):
        model, rows = model_with(), Cached()
        note = callbacks.LambdaCallback(on_epoch_end=lambda *_: rows.scores.__setitem__(3, 1.0))
        for given in ([note], more):
            fit(model, rows, epochs=2, callbacks=[*given, callbacks.BackupAndRestore(folder)])
        return model.module

    with pytest.raises(PowerCut):
        script("cut", cut_in(1))
    assert_same(script("cut"), script("whole"), 0)


def test_an_evaluation_before_the_fit_does_not_hide_changed_labels():
    def script(labels, *more):
        model = model_with()
        model.evaluate(X, Y, verbose=0)
        fit(model, Labelled(labels), epochs=2, callbacks=[*more, callbacks.BackupAndRestore("b")])

    with pytest.raises(PowerCut):
        script([0] * 200, cut_in(1))
    with pytest.raises(ValueError, match="another fit"):
        script([0, 1] + [0] * 198)


def test_a_store_of_rows_is_not_read_through_for_a_summary():
    class Store(collections.abc.Mapping):
        __len__, __iter__ = lambda self: 200, lambda self: iter(range(200))

        def __getitem__(self, row):
            with open("reads", "a") as file:
                file.write(".")
            return 0

    fit(model_with(), Labelled(Store()), callbacks=[callbacks.ModelCheckpoint("last.pt")])
    assert len(Path("reads").read_text()) < 250
