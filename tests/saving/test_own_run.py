"""Checkpoints and backups know their own run's rows, and cost no more as the run goes on."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import ipukeras as ik
from ipukeras import callbacks
from ipukeras.compiler_core import trees
from ipukeras.saving import plain
from tests.support import files
from tests.support.training import assert_same, compiled, fit, mlp, sgd, table

X, Y = table(24)
ROWS, HALVES = data.TensorDataset(X, Y), (list(range(12)), list(range(12, 24)))


class PowerCut(Exception):
    pass


def cut_in(number):
    def hook(epoch, logs):
        if epoch == number:
            raise PowerCut

    return callbacks.LambdaCallback(on_epoch_begin=hook)


def model_with(rate=0.1):
    torch.manual_seed(0)
    return compiled(mlp(), learning_rate=rate, seed=0)


class InPlaceShuffler:
    """A batch sampler that hides its rows."""

    def __init__(self, rows):
        self._rows = list(rows)

    def __iter__(self):
        random.shuffle(self._rows)
        return iter([self._rows[:6], self._rows[6:]])


def weighted(rows):
    weights, generator = torch.zeros(24).index_fill(0, torch.tensor(rows), 1), torch.Generator()
    sampler = data.WeightedRandomSampler(weights, 12, generator=generator.manual_seed(0))
    return data.DataLoader(ROWS, 6, sampler=sampler)


INDEXED = {
    "sampler": lambda rows: data.DataLoader(ROWS, 5, sampler=data.SubsetRandomSampler(rows)),
    "list": lambda rows: data.DataLoader(ROWS, 5, sampler=rows, drop_last=True),
    "batch sampler": lambda rows: data.DataLoader(ROWS, batch_sampler=InPlaceShuffler(rows)),
    "weights": weighted,
    "subset": lambda rows: data.Subset(ROWS, rows),
}
FORMS = INDEXED | {"stream": lambda rows: lambda: iter([ROWS[rows]])}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{"save_best_only": True}, {"keep_best": 1}, {}])
def test_each_fold_gets_its_own_checkpoint_and_the_one_before_is_kept(form, options):
    """The first fold scores better. The callback is used again, as is the name."""
    saving, models = callbacks.ModelCheckpoint("{epoch}.pt", **options), []
    for rate, order in ((0.1, 1), (30.0, -1)):
        training, held_out = map(FORMS[form], HALVES[::order])
        models.append(model_with(rate))
        models[-1].fit(training, validation_data=held_out, callbacks=[saving], verbose=0)
    for model, name in zip(models, ("1.earlier-1.pt", "1.pt"), strict=True):
        assert_same(ik.load_model(name, mlp()).module, model.module, 0)


@pytest.mark.parametrize("form", FORMS)
def test_a_seeded_run_leaves_its_files_once_and_a_worse_one_spares_the_best(form):
    def run(rate, *names):
        random.seed(0)
        given = [callbacks.ModelCheckpoint(n, save_best_only=n == "best.pt") for n in names]
        training, held_out = map(FORMS[form], HALVES)
        model_with(rate).fit(training, validation_data=held_out, callbacks=given, verbose=0)
        return Path("best.pt").read_bytes()

    run(0.1, "best.pt", "last.pt")
    assert run(0.1, "best.pt", "last.pt") == run(30.0, "best.pt")
    assert sorted(os.listdir()) == ["best.pt", "last.pt"]


@pytest.mark.parametrize("form", INDEXED)
def test_the_backup_of_another_fold_is_refused(form):
    def run(half, *more):
        training, held_out = (INDEXED[form](HALVES[n]) for n in (half, 0))
        given = [callbacks.BackupAndRestore("backup"), *more]
        model_with().fit(training, epochs=2, validation_data=held_out, callbacks=given, verbose=0)

    with pytest.raises(PowerCut):
        run(0, cut_in(1))
    with pytest.raises(ValueError, match=": the data has other values"):
        run(1)
    run(0)


def test_telling_runs_apart_leaves_a_data_set_and_a_sampler_as_they_were():
    class Noisy(data.Dataset):
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def __getitem__(self, row):
            return X[row] + self.generator.random(), Y[row]

        def __len__(self):
            return 12

    def run(*given):
        random.seed(0)
        model, sampler = model_with(), InPlaceShuffler(range(12))
        model.fit(data.DataLoader(Noisy(), batch_sampler=sampler), callbacks=given, verbose=0)
        return model.module

    assert_same(run(callbacks.ModelCheckpoint("last.pt")), run(), 0)


class Shared(nn.Linear):
    def save_pretrained(self, folder):
        Path(folder, "notes.txt").write_text(str(self.bias.tolist()))


def test_another_runs_folder_gives_up_its_model_and_keeps_the_rest():
    for half in HALVES:
        given = [callbacks.ModelCheckpoint("out", save_pretrained=True)]
        given += [callbacks.CSVLogger("out/log.csv", append=True)]
        fit(compiled(Shared(5, 3)), *ROWS[half], epochs=2, callbacks=given)
    assert sorted(os.listdir("out.earlier-1")) == ["ipukeras.json", "notes.txt"]
    assert Path("out/notes.txt").read_text() != Path("out.earlier-1/notes.txt").read_text()
    assert len(files.table("out/log.csv")) == 4


def test_callbacks_and_save_pretrained_keep_the_users_files():
    Path("notes.txt").write_text("epoch_time,mine\n")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        ik.Model(Shared(1, 1)).save_pretrained(".")
    with pytest.raises(ValueError, match="is no log"):
        fit(model_with(), X, Y, callbacks=[callbacks.CSVLogger("notes.txt")])
    fit(model_with(), X, Y, epochs=2, callbacks=[callbacks.ModelCheckpoint("notes.txt")])
    assert sorted(os.listdir()) == ["notes.earlier-1.txt", "notes.txt"]
    assert Path("notes.earlier-1.txt").read_text() == "epoch_time,mine\n"


@pytest.mark.parametrize(
    ("folders", "used_after", "files"),
    [("aaaaaaa", None, 5), ("aaaaaaa", 1, 6), ("abababa", 1, 8), ("aabbbbb", None, 7)],
)
def test_a_loop_of_fits_keeps_few_backups_and_resumes_exactly(folders, used_after, files):
    def script(root, fails=False):
        torch.manual_seed(0)
        model, seen, begun, most = compiled(mlp(), sgd, seed=0), [], set(), [0]

        def watch(epoch, logs):
            begun.add(len(seen))
            most[0] = max(most[0], len(list(Path(root).rglob("*.pt"))))

        for number, folder in enumerate(folders):
            given = [callbacks.LambdaCallback(on_epoch_end=watch)]
            given += [callbacks.BackupAndRestore(f"{root}/{folder}")]
            given += [cut_in(1)] * (fails and number == 6)
            history = fit(model, X + number, Y, epochs=2, callbacks=given)
            score = model.evaluate(X, Y, verbose=0) if number == used_after else None
            seen.append((history, score))
        return model.module, seen, sorted(begun), most[0]

    with pytest.raises(PowerCut):
        script("cut", fails=True)
    resumed, whole = script("cut"), script("whole")
    assert_same(resumed[0], whole[0], 0)
    assert resumed[1:3] == (whole[1], [6])
    assert whole[3] <= files and not [file for file in Path().rglob("*") if file.is_file()]


@pytest.mark.parametrize(
    "use", [lambda m: m(X), lambda m: m.state_dict(), lambda m: m[0].bias.data]
)
def test_a_script_never_gets_the_weights_of_a_skipped_fit(use):
    def script(root, fails=False):
        torch.manual_seed(0)
        model, seen = compiled(mlp(), sgd, seed=0), []
        for number in range(5):
            given = [callbacks.BackupAndRestore(root), *[cut_in(0)] * (fails and number == 4)]
            fit(model, X + number, Y, callbacks=given)
            seen.append(trees.map_tensors(torch.clone, use(model.module)))
        return seen

    with pytest.raises(PowerCut):
        script("cut", fails=True)
    with pytest.raises(RuntimeError, match="Start the script again"):
        script("cut")
    torch.testing.assert_close(script("cut"), script("whole"), rtol=0, atol=0)


def test_another_script_is_not_skipped_for_the_fits_of_a_loop():
    model = model_with()
    with pytest.raises(PowerCut):
        for number in range(4):
            given = [callbacks.BackupAndRestore("backup"), *[cut_in(0)] * (number == 3)]
            fit(model, X, Y, callbacks=given)
    with pytest.raises(ValueError, match="another fit"):
        fit(model_with(), X + 1, Y, callbacks=[callbacks.BackupAndRestore("backup")])


def test_confusion_matrices_hardly_enlarge_a_backup_and_come_back(monkeypatch):
    packed, pack, sizes = [], plain.pack, []
    monkeypatch.setattr(plain, "pack", lambda value: packed.append(None) or pack(value))

    def measure(epoch, logs):
        sizes.extend(file.stat().st_size for file in Path().glob("*/backup.pt"))

    def run(name, *more):
        torch.manual_seed(0)
        model = compiled(nn.Linear(5, 100), metrics=["confusion_matrix"], seed=0)
        given = [callbacks.CSVLogger(f"{name}.csv"), callbacks.BackupAndRestore(name), *more]
        return fit(model, X, Y, epochs=12, callbacks=given), files.table(f"{name}.csv")

    with pytest.raises(PowerCut):
        run("cut", callbacks.LambdaCallback(on_epoch_end=measure), cut_in(10))
    assert len(packed) == 10
    assert (sizes[-1] - sizes[3]) / 5 < 1000  # of a matrix of 10,000 numbers
    assert run("cut") == run("whole")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, lambda array: array.T])
def test_a_backup_reads_little_of_a_mapped_array(wrap):
    def resident():
        mapping = Path("/proc/self/smaps").read_text().partition(os.path.abspath("x.npy"))[2]
        return 1024 * int(mapping.partition("Rss:")[2].split()[0])

    array = np.lib.format.open_memmap("x.npy", "w+", np.float32, (8192, 8192))
    stop = callbacks.LambdaCallback(on_epoch_begin=lambda *_: sizes.append(resident()) or 1 / 0)
    sizes, given = [], [callbacks.BackupAndRestore("backup"), stop]
    with pytest.raises(ZeroDivisionError):
        fit(compiled(nn.Linear(8192, 3)), wrap(array), torch.zeros(8192).long(), callbacks=given)
    assert sizes[0] < array.nbytes / 4


def test_one_model_that_is_reset_for_each_fold_of_a_sparse_matrix_gets_its_own_best():
    matrix = pytest.importorskip("scipy.sparse").csr_matrix(X.numpy())
    model, targets = ik.Model(nn.Linear(5, 3)), torch.zeros(12).long()
    best = callbacks.ModelCheckpoint("a.safetensors", save_best_only=True, save_weights_only=True)
    for rate, (training, held_out) in ((1.0, HALVES), (1e-4, HALVES[::-1])):
        model.module.reset_parameters()
        model.compile("sgd", "crossentropy", learning_rate=rate)
        held_out = matrix[held_out], targets
        history = fit(model, matrix[training], targets, validation_data=held_out, callbacks=[best])
        model.load_weights("a.safetensors")
        assert [model.evaluate(*held_out, verbose=0)] == pytest.approx(history["val_loss"])


def test_a_resumed_run_spares_the_file_that_another_wrote_meanwhile():
    def run(half, *more):
        given = [callbacks.ModelCheckpoint("best.pt", "loss", save_best_only=True), *more]
        given += [callbacks.BackupAndRestore(f"backup{half}")]
        fit(model_with(), *ROWS[HALVES[half]], epochs=3, callbacks=given)
        return Path("best.pt").read_bytes()

    with pytest.raises(PowerCut):
        run(0, cut_in(1))
    other = run(1)
    assert run(0) != other == Path("best.earlier-2.pt").read_bytes()


def test_a_loop_of_fits_with_a_frozen_base_and_logs_resumes_as_if_unbroken():
    def script(root, *more):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(5, 4096).requires_grad_(False), nn.Linear(4096, 3))
        rate = ik.schedules.CosineDecay(1e-3, 50)
        model, log = compiled(module, "adam", learning_rate=rate), callbacks.CSVLogger(f"{root}/a")
        for first in range(0, 12, 2):
            given = [log, callbacks.TensorBoard(root), callbacks.BackupAndRestore(root), *more]
            given += [callbacks.ModelCheckpoint(f"{root}/models/last.pt")]
            fit(model, X + first, Y, initial_epoch=first, epochs=first + 2, callbacks=given)
        logs = files.table(f"{root}/a"), files.points(f"{root}/train", "epoch_loss")
        return module, logs, [file.name for file in Path(root).rglob("*.pt")]

    for epoch in (9, 11):
        with pytest.raises(PowerCut):
            script("cut", cut_in(epoch))
    resumed, whole = script("cut"), script("whole")
    assert_same(resumed[0], whole[0], 0)
    assert resumed[1:] == whole[1:]
