"""An earlier run's checkpoint is deleted only for a better one, on the very same rows."""

import functools
import os
import random
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import ipukeras as ik
from ipukeras import callbacks
from tests.saving.test_own_run import ROWS, PowerCut, Shared, cut_in
from tests.saving.test_same_run import best, scoring
from tests.support.training import compiled, fit, mlp, notices, table

X, Y = table(100)


class OnDisk(data.Dataset):
    """It holds nothing that would tell it from another."""

    def __init__(self, noise=0.0):
        self.noise = noise

    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        x, y = np.load("rows.npz").values()
        return torch.from_numpy(x[row]) + self.noise * torch.randn(5), int(y[row])


class Streamed(data.IterableDataset):
    def __iter__(self):
        return zip(*map(torch.from_numpy, np.load("rows.npz").values()), strict=True)


def arrays():
    return tuple(np.load("rows.npz").values())


FORMS = {
    "arrays": arrays,
    "data set": OnDisk,
    "loader": lambda: data.DataLoader(OnDisk(), 32, shuffle=True),
    "stream": Streamed,
}


def store(change=None):
    x, y = X.numpy().copy(), Y.numpy().copy()
    if change == "last bit":
        x[51, 2] = np.nextafter(x[51, 2], np.inf)
    if change == "swap":
        rows = [next(r for r in range(47, 52) if y[r] == label) for label in set(y[47:52])][:2]
        y[rows] = y[rows[::-1]]
    np.savez("rows.npz", x=x, y=y)


def run(training, held_out, score, seed, **options):
    model = compiled(mlp(), seed=seed)
    given = training if isinstance(training, tuple) else (training,)
    fit(model, *given, validation_data=held_out, callbacks=[scoring(score), best()], **options)
    return {file.name: torch.load(file)["score"]["value"] for file in Path().glob("*.pt")}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("change", ["last bit", "swap"])
@pytest.mark.parametrize("is_validation", [True, False])
def test_one_changed_row_makes_another_run(form, change, is_validation):
    for score, changed in ((1.0, None), (2.0, change)):
        store(changed)
        sets = (X, Y), FORMS[form]()
        seed = 0 if form == "stream" else int(score)  # a stream's changes may be its augmentation
        found = run(*(sets if is_validation else sets[::-1]), score, seed)
    assert found == {"best.pt": 2.0, "best.earlier-1.pt": 1.0}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_rows_in_other_batches_are_the_same_run(form):
    store()
    for seed, score in enumerate((2.0, 1.0, 3.0)):
        options = {} if form == "loader" else {"batch_size": 30 + seed}
        found = run(FORMS[form](), FORMS[form](), score, seed, **options)
    assert found == {"best.pt": 1.0}


def padded(rows):
    return nn.utils.rnn.pad_sequence([x for x, _ in rows], True), torch.tensor([y for _, y in rows])


@pytest.mark.parametrize(
    "training",
    [
        lambda: OnDisk(noise=0.1),
        lambda: data.DataLoader(OnDisk(), 32, shuffle=True, drop_last=True),
        lambda: data.DataLoader(OnDisk(), 32, sampler=data.RandomSampler(range(100), True)),
        lambda: lambda: iter([(X + torch.randn(5), Y)]),
    ],
)
def test_rows_that_vary_with_the_seed_compete_but_cost_no_file(training):
    store()
    assert run(training(), (X, Y), 2.0, seed=0) == {"best.pt": 2.0}
    assert run(training(), (X, Y), 3.0, seed=1) == {"best.pt": 2.0}
    assert run(training(), (X, Y), 1.0, seed=2) == {"best.pt": 1.0, "best.earlier-1.pt": 2.0}


def test_batches_that_are_padded_to_their_longest_row_compete():
    rows = [(X[row, : 1 + row % 5], int(Y[row])) for row in range(100)]
    for seed, score in enumerate((1.0, 2.0)):
        module = nn.Sequential(nn.AdaptiveAvgPool1d(5), mlp())
        loader = data.DataLoader(rows, 2, shuffle=True, collate_fn=padded)
        given = [scoring(score), best()]
        fit(compiled(module, seed=seed), loader, validation_data=(X, Y), callbacks=given)
    assert os.listdir() == ["best.pt"] and torch.load("best.pt")["score"]["value"] == 1.0


def test_augmented_rows_are_told_apart_under_one_seed():
    for score, change in ((3.0, None), (1.0, None), (2.0, "swap")):
        store(change)
        found = run(OnDisk(noise=0.1), (X, Y), score, seed=0)
    assert found == {"best.pt": 2.0, "best.earlier-1.pt": 1.0}


@pytest.mark.parametrize("change", ["workers", "numpy"])
def test_other_random_numbers_under_one_seed_are_no_other_rows(change):
    store()
    for score in (0, 1):
        np.random.seed(score * (change == "numpy"))
        loader = data.DataLoader(OnDisk(noise=0.1), 32, num_workers=score)
        forms = {"workers": loader, "numpy": lambda: iter([(X + np.random.rand(), Y)])}
        assert run(forms[change], (X, Y), float(score), seed=0) == {"best.pt": 0.0}


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize(
    ("start", "files"), [(0, ["best.pt"]), (40, ["best.earlier-1.pt", "best.pt"])]
)
def test_a_crash_in_the_first_epoch_does_not_hide_which_rows_are_used(validates, start, files):
    def crash(batch, logs):
        if batch == 3:
            raise PowerCut

    def fold(start, score, *more):
        rows = functools.partial(
            iter, [(X[n : n + 8], Y[n : n + 8]) for n in range(start, 90, 8)][:6]
        )
        given = [scoring(score, key="score"), best("score"), callbacks.BackupAndRestore("b", 2)]
        fit(
            compiled(mlp(), seed=0),
            rows,
            validation_data=rows if validates else None,
            callbacks=[*given, *more],
        )

    fold(0, 2.0)
    with pytest.raises(PowerCut):
        fold(start, 1.0, callbacks.LambdaCallback(on_train_batch_begin=crash))
    fold(start, 1.0)
    assert sorted(file.name for file in Path().glob("*.pt")) == files


def test_a_job_that_goes_on_from_the_last_file_replaces_it():
    store()
    model = compiled(mlp())
    for epoch in range(3):
        given = [callbacks.ModelCheckpoint("last.pt")]
        fit(model, OnDisk(noise=0.1), initial_epoch=epoch, epochs=epoch + 1, callbacks=given)
        model = ik.load_model("last.pt", mlp())
    assert sorted(os.listdir()) == ["last.pt", "rows.npz"]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_graphs_edges_are_hashed_once_and_as_they_are(is_sparse, monkeypatch):
    nodes, hashed, crc32 = 2000, [], zlib.crc32
    edges = torch.randint(nodes, (2, 5 * nodes))
    if is_sparse:
        edges = torch.sparse_coo_tensor(edges, torch.ones(5 * nodes), (nodes, nodes))
    monkeypatch.setattr(
        zlib, "crc32", lambda d, *a: hashed.append(memoryview(d).nbytes) or crc32(d, *a)
    )

    class Network(nn.Linear):
        def forward(self, features, edges):
            return super().forward(features)

    batch = (torch.randn(nodes, 5), edges), torch.zeros(nodes).long()
    fit(compiled(Network(5, 3)), lambda: iter([batch]), callbacks=[callbacks.ModelCheckpoint("a")])
    assert 160_000 < sum(hashed) < 1_000_000


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_module_with_a_sparse_weight_knows_its_own_checkpoint(layout):
    model = compiled(nn.Linear(5, 3))
    model.module.edges = nn.Parameter(torch.eye(3).to_sparse(layout=layout), requires_grad=False)
    for _ in range(2):
        fit(model, X, Y, callbacks=[callbacks.ModelCheckpoint("a.pt")])
    assert os.listdir() == ["a.pt"]


def test_a_part_of_a_pass_proves_nothing():
    for score in (2.0, 1.0):
        found = run((X, Y), (X, Y), score, seed=0, batch_size=8, steps_per_epoch=1)
    assert found == {"best.pt": 1.0, "best.earlier-1.pt": 2.0}


def test_updates_that_run_together_are_hashed_as_those_that_do_not(captures):
    for options in ({"jit_compile": False}, {"jit_compile": True, "steps_per_execution": 8}):
        model = compiled(mlp(), seed=0, **options)
        model.fit(X, Y, 4, verbose=0)  # so that the next first epoch finds a program
        fit(model, X, Y, batch_size=4, callbacks=[scoring(1.0, key="score"), best("score")])
    assert os.listdir() == ["best.pt"]


@pytest.mark.parametrize("options", [{}, {"save_weights_only": True}, {"save_pretrained": True}])
def test_a_last_file_outlives_any_run_that_does_not_make_it_again(options):
    def run(factor):
        torch.manual_seed(0)
        random.seed()  # which such a script need not seed
        model = compiled(Shared(5, 3), seed=0)
        hook = callbacks.LambdaCallback(on_epoch_begin=lambda *_: module.bias.data.mul_(factor))
        module, saving = model.module, callbacks.ModelCheckpoint("last", **options)
        with notices() as said:
            fit(model, data.DataLoader(ROWS, 5, shuffle=True), epochs=2, callbacks=[hook, saving])
        return sorted(os.listdir()), len(said)

    assert run(1.0) == run(1.0) == (["last"], 0)
    assert run(0.5) == (["last", "last.earlier-1"], 1)


def test_a_resumed_run_replaces_what_it_saved_after_its_backup_but_not_a_twins_file():
    def run(folder, rate, *more):
        torch.manual_seed(0)
        model = compiled(mlp(), learning_rate=ik.schedules.CosineDecay(rate), seed=0)
        given = [callbacks.ModelCheckpoint("last.pt", save_freq=1), *more]
        fit(model, X, Y, epochs=3, callbacks=[*given, callbacks.BackupAndRestore(folder, 7)])
        return len(list(Path().glob("*.pt")))

    for files, twin in ((1, None), (4, 0.2)):
        with pytest.raises(PowerCut):
            run("backup", 0.1, cut_in(2))
        if twin:
            run("twin", twin)
        assert run("backup", 0.1) == files


@pytest.mark.parametrize("name", ["last.pt", "saved/{epoch}/[a].pt"])
def test_a_resumed_run_spares_the_files_of_a_script_that_differs_only_in_its_code(name):
    def run(activation, *more):
        torch.manual_seed(0)
        model = compiled(nn.Sequential(nn.Linear(5, 3), activation), seed=0)
        given = [*more, callbacks.ModelCheckpoint(name), callbacks.BackupAndRestore("backup", 1)]
        fit(model, X, Y, epochs=3, callbacks=given)
        return {file.read_bytes() for file in Path().rglob("*.pt")}

    earlier = run(nn.ReLU())
    with pytest.raises(PowerCut):
        run(nn.Tanh(), cut_in(0))
    now = run(nn.Tanh())
    assert earlier < now and len(now) == 2 * len(earlier)


def test_a_reset_is_seen_in_an_embedding_whose_first_rows_never_train():
    model, given = compiled(nn.Embedding(102, 3)), [callbacks.ModelCheckpoint("a.pt")]
    start = {"weight": model.module.weight.detach().clone()}
    for rows in (slice(50), slice(50, 100)):
        model.module.load_state_dict(start)
        fit(model, torch.arange(2, 102)[rows], Y[rows], callbacks=given)
    assert sorted(os.listdir()) == ["a.earlier-1.pt", "a.pt"]


@pytest.mark.parametrize(("starts", "files"), [((0, 1, 2), 1), ((0, 1, 1), 2)])
def test_a_fit_that_starts_at_the_last_ones_epoch_goes_on_from_it(starts, files):
    model = compiled(mlp())
    for start in starts:
        given = [callbacks.ModelCheckpoint("a.pt")]
        fit(model, X, Y, initial_epoch=start, epochs=start + 1, callbacks=given)
        next(model.module.parameters()).data.mul_(0.9)
    assert len(os.listdir()) == files


@pytest.mark.parametrize("options", [{}, {"monitor": "val_loss", "save_best_only": True}])
def test_a_model_that_is_reset_for_other_rows_keeps_its_earlier_file(options):
    model = ik.Model(nn.Linear(5, 3))
    model.compile("sgd", "crossentropy")
    for score, rows in ((2.0, slice(50)), (1.0, slice(50, 100))):
        model.module.reset_parameters()
        given = [scoring(score), callbacks.ModelCheckpoint("a.pt", **options)]
        fit(model, X[rows], Y[rows], validation_data=(X, Y), callbacks=given)
    assert sorted(os.listdir()) == ["a.earlier-1.pt", "a.pt"]
