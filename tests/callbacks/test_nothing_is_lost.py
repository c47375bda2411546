"""Callbacks replace only their own run's files, and a backup hides no change."""

import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils import data

import ipukeras as ik
from ipukeras import callbacks
from ipukeras.compiler_core import disk
from tests.support import builds, files
from tests.support.training import assert_same, compiled, fit, mlp, notices, sgd, table

pytestmark = pytest.mark.usefixtures("in_own_folder")


class PowerCut(Exception):
    pass


def cut_at(update):
    seen = []

    def hook(batch, logs):
        if seen.append(1) or len(seen) > update:
            raise PowerCut

    return callbacks.LambdaCallback(on_train_batch_begin=hook)


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(mlp(), nn.Dropout(dropout))


@pytest.mark.parametrize("name", ["best.pt", "best.safetensors"])
def test_the_best_file_yields_only_to_a_better_score_on_the_same_data(name):
    x, y = table(24)

    def run(rate, rows=24):
        best = callbacks.ModelCheckpoint(
            name, save_best_only=True, save_weights_only="safe" in name
        )
        held_out = x[:rows], y[:rows]
        fit(
            compiled(network(), learning_rate=rate),
            x,
            y,
            validation_data=held_out,
            callbacks=[best],
        )
        return Path(name).read_bytes()

    first = run(0.1)
    with notices() as said:
        assert run(0.01) == first
    assert "stays as it was" in said[0]
    better = run(0.3)
    assert better != first
    assert run(0.01, rows=12) != better
    assert Path(name.replace(".", ".earlier-1.")).read_bytes() == better


def test_a_checkpoints_name_takes_any_key_and_stays_in_its_folder():
    log = callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: logs.update({"map_0.5": 0.25, "tag": "../../x"})
    )
    saving = callbacks.ModelCheckpoint("a/b/{tag}-{map_0.5:.2f}.pt")
    fit(compiled(mlp()), *table(), callbacks=[log, saving])
    assert os.listdir("a/b") == [".._.._x-0.25.pt"]


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (callbacks.CSVLogger, "log.csv"),
        (callbacks.ModelCheckpoint, "model.pt"),
        (lambda path: callbacks.BackupAndRestore("backup"), "backup/backup.pt"),
    ],
)
def test_two_runs_never_share_a_file(make, path):
    with disk.claimed(Path(path)), pytest.raises(OSError, match="in use by another run"):
        fit(compiled(mlp()), *table(), callbacks=[make(path)])
    fit(compiled(mlp()), *table(), callbacks=[make(path)])


def test_a_log_keeps_the_earlier_epochs_and_replaces_no_other_table():
    model = compiled(mlp())
    for first, last in ((0, 4), (2, 3)):
        fit(model, *table(), initial_epoch=first, epochs=last, callbacks=[callbacks.CSVLogger("a")])
    assert [row["epoch"] for row in files.table("a")] == ["0", "1", "2"]
    Path("data.csv").write_text("text,label\n")
    with pytest.raises(ValueError, match="is no log"):
        fit(model, *table(), callbacks=[callbacks.CSVLogger("data.csv")])


def test_tensorboard_goes_back_with_its_own_run_and_keeps_the_rest():
    def run(model, first, last):
        board = callbacks.TensorBoard("logs", update_freq=1, histogram_freq=1)
        saving = callbacks.ModelCheckpoint("{epoch}.pt")
        fit(model, *table(), initial_epoch=first, epochs=last, callbacks=[board, saving])

    run(compiled(mlp()), 0, 2), run(compiled(mlp()), 0, 4)
    run(ik.load_model("1.pt", mlp()), 1, 3)
    assert [step for step, _ in files.points("logs/train", "epoch_loss")] == [0, 1, 2, 3, 4]
    assert [step for step, _ in files.points("logs/train", "batch_loss")] == list(range(1, 11))
    assert len(files.points("logs/superseded/train", "epoch_loss")) == 4


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_deleting_tensorboards_folder_does_not_end_the_run():
    def tidy(epoch, logs):
        shutil.rmtree("logs" if epoch == 1 else "absent", ignore_errors=True)

    given = [callbacks.LambdaCallback(on_epoch_begin=tidy), callbacks.TensorBoard("logs")]
    fit(compiled(mlp()), *table(), epochs=3, callbacks=given)
    assert [step for step, _ in files.points("logs/train", "epoch_loss")] == [1, 2]


def test_a_second_fit_keeps_the_first_ones_embeddings():
    model = compiled(nn.Embedding(4, 3))
    for _ in range(2):
        board = callbacks.TensorBoard("logs", embeddings_freq=1)
        fit(model, torch.arange(4), torch.arange(4) % 3, callbacks=[board])
    assert Path("logs/train/projector_config.pbtxt").read_text().count("tensor_name") == 2


@pytest.mark.parametrize("normed", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_an_average_keeps_spectral_norms_and_refuses_a_change_that_it_would_drop(normed):
    module = nn.Sequential(normed(nn.Linear(5, 16)), normed(nn.Linear(16, 3)))
    model, (x, y) = compiled(module, "adam", learning_rate=0.1), table()
    fit(model, x, y, batch_size=4, epochs=3, callbacks=[callbacks.WeightAveraging(0.98)])
    module.eval()(x)
    norms = [torch.linalg.matrix_norm(layer.weight, 2).item() for layer in module]
    assert norms == pytest.approx([1, 1], abs=0.02)
    hook = callbacks.LambdaCallback(on_epoch_end=lambda *_: module[0].bias.data.zero_())
    with pytest.raises(ValueError, match="on_epoch_begin"):
        fit(model, x, y, callbacks=[callbacks.WeightAveraging(), hook])


class Jittered(data.Dataset):
    def __init__(self):
        self.rows = torch.linspace(-1, 1, 60).view(12, 5)

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return self.rows[row] + torch.rand(5) + random.random(), row % 3


def shuffled_by_python():
    rows = list(zip(Jittered().rows.split(4), torch.arange(12).remainder(3).split(4), strict=True))
    yield from random.sample(rows, len(rows))


def stateful():
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(Jittered(), 4, shuffle=True)


@pytest.mark.parametrize("update", [3, 5])
@pytest.mark.parametrize(
    "make",
    [
        lambda: data.DataLoader(Jittered(), 4, True, generator=torch.Generator().manual_seed(1)),
        lambda: data.DataLoader(Jittered(), 4, True, num_workers=1, persistent_workers=True),
        lambda: shuffled_by_python,
        stateful,
    ],
)
def test_loaders_and_generators_resume_exactly(make, update):
    def run(folder, *more):
        random.seed(0)
        model, backup = compiled(network(), sgd, seed=0), callbacks.BackupAndRestore(folder, 1)
        fit(model, make(), epochs=3, callbacks=[backup, *more])
        return model.module

    with pytest.raises(PowerCut):
        run("cut", cut_at(update))
    assert_same(run("cut"), run("whole"), 0)


@pytest.mark.parametrize("change", ["dropout", "split", "one label", "loss", "group", "rows"])
def test_a_backup_hides_no_change_of_the_script_or_the_data(change):
    def run(now, *more):
        module = network(0.2 if now == "dropout" else 0.1)
        x, y = table(200)
        y[101] = (y[101] + (now == "one label")) % 3
        rows = data.TensorDataset(x, y)
        rows = list(zip(x + (now == "rows"), y, strict=True)) if change == "rows" else rows
        split = data.random_split(
            rows, [0.9, 0.1], torch.Generator().manual_seed(int(now == "split"))
        )
        beta = 0.5 if now == "loss" else 0.1
        groups = [{"params": module[0][0].parameters()}, {"params": module[0][2].parameters()}]
        groups[1]["weight_decay"] = 0.1 if now == "group" else 0.0

        def loss(output, target):
            return nn.functional.cross_entropy(output, target) + beta * output.square().mean()

        given = [callbacks.BackupAndRestore("backup", 1, delete_checkpoint=False), *more]
        fit(compiled(module, sgd(groups), loss), data.DataLoader(split[0], 60), callbacks=given)

    with pytest.raises(PowerCut):
        run(None, cut_at(2))
    with pytest.raises(ValueError, match="another fit"):
        run(change)
    run(None)


def test_a_rate_that_is_set_after_an_interrupt_holds():
    (x, y), model = table(), compiled(mlp(), learning_rate=0.1)
    with pytest.raises(PowerCut):
        fit(model, x, y, epochs=3, callbacks=[callbacks.BackupAndRestore("backup"), cut_at(3)])
    model.learning_rate = 1e-4
    fit(model, x, y, epochs=3, callbacks=[callbacks.BackupAndRestore("backup")])
    assert model.learning_rate == 1e-4


@pytest.mark.parametrize("second", ["backup", "other"])
def test_a_crash_in_the_second_fit_does_not_train_the_first_again(second):
    def script(root, *more):
        model, updates = compiled(network(), sgd, seed=0), []
        count = callbacks.LambdaCallback(on_train_batch_end=lambda *_: updates.append(1))
        x, y = table()
        for folder, first in (("backup", 0), (second, 2)):
            given = [
                callbacks.BackupAndRestore(f"{root}/{folder}"),
                callbacks.TensorBoard(f"{root}/logs"),
            ]
            fit(
                model, x, y, initial_epoch=first, epochs=first + 2, callbacks=[*given, count, *more]
            )
        return model.module, len(updates)

    with pytest.raises(PowerCut):
        script("cut", cut_at(7))
    (resumed, updates), (whole, _) = script("cut"), script("whole")
    assert_same(resumed, whole, 0)
    assert updates == 2
    assert files.points("cut/logs/train", "epoch_loss") == files.points(
        "whole/logs/train", "epoch_loss"
    )
    assert not list(Path().rglob("*.pt"))


def test_a_pickled_history_holds_only_the_history():
    history = compiled(mlp()).fit(*table(4000), 4000, verbose=0)
    assert len(pickle.dumps(history)) < 1000


def test_files_say_what_is_wrong_with_them_and_keep_what_they_can():
    model = compiled(mlp(), metrics=["accuracy", lambda output, y: 0], precision="float16")
    torch.save(mlp().state_dict(), "4.pt", pickle_protocol=4)
    torch.save({name: 1e6 + value for name, value in mlp().state_dict().items()}, "large.pt")
    with pytest.warns((FutureWarning, DeprecationWarning)):
        torch.jit.trace(mlp(), torch.zeros(1, 5)).save("script.pt")
    for name, cause in (("4", "protocol 4"), ("script", "TorchScript"), ("large", "cannot hold")):
        with pytest.raises(ValueError, match=cause):
            model.load_weights(f"{name}.pt")
    with pytest.raises(TypeError, match="complex128"):
        ik.Model(nn.Linear(1, 1, dtype=torch.complex128)).save_weights("a.safetensors")
    model.save("model.pt")
    with pytest.warns(UserWarning, match="only the metrics that are names"):
        assert "accuracy" in ik.load_model("model.pt", mlp()).evaluate(
            *table(), verbose=0, return_dict=True
        )


@pytest.mark.parametrize("update", [2, 4, 5, 13, 17])
def test_a_default_run_changes_tier_at_the_same_updates_after_a_resume(
    update, always_pays, monkeypatch
):
    compiled_calls = []
    builds.interpret(monkeypatch, lambda build: build.captured.graph, compiled_calls)

    def run(folder, *more):
        model = compiled(network(0.3), "adam", seed=0, jit_compile="auto")
        anneal = callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: setattr(model.module[1], "p", 0.3 / (1 + epoch))
        )
        given = [callbacks.BackupAndRestore(folder, 1), anneal, *more]
        fit(model, *table(24), batch_size=4, epochs=3, callbacks=given)
        return model.module

    with pytest.raises(PowerCut):
        run("cut", cut_at(update))
    resumed, count = run("cut"), len(compiled_calls)
    assert_same(resumed, run("whole"), 0)
    assert count == len(compiled_calls) - count == 18 - 4
