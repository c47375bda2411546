"""Passes whose length changes, batches of one row, and what a loader must survive."""

import copy
import gc
import itertools
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import ipukeras as ik
from tests.support.training import assert_same, compiled, fit, mlp, normed, sgd

X, Y = torch.randn(17, 5, generator=torch.Generator().manual_seed(0)), torch.arange(17) % 3
LENGTHS = [12, 4, 16, 7, 3, 3, 3]


def trained(module, batches, x=X):
    """A plain loop on a copy. Each batch is a list of micro-batches, which are ranges of rows."""
    module = copy.deepcopy(module)
    optimizer = sgd(module.parameters())
    for parts in batches:
        optimizer.zero_grad()
        for rows in map(list, parts):
            loss = F.cross_entropy(module(x[rows]), Y[rows], reduction="sum")
            (loss / sum(map(len, parts))).backward()
        optimizer.step()
    return module


def cut_at(*edges):
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def whole(*edges):
    return [[rows] for rows in cut_at(*edges)]


class Changing:
    length = 0

    def set_epoch(self, epoch):
        self.length = LENGTHS[epoch]

    def __len__(self):
        return self.length


class ChangingRows(Changing, Dataset):
    def __getitem__(self, row):
        assert row < self.length
        return X[row], Y[row]


class ChangingStream(Changing, IterableDataset):
    def __iter__(self):
        return zip(X[: self.length], Y, strict=False)


class ChangingSampler(Changing, Sampler):
    def __iter__(self):
        return iter(range(self.length))


CHANGING = {
    "data set": lambda: {"x": ChangingRows(), "batch_size": 4},
    "collated": lambda: {
        "x": ChangingRows(),
        "batch_size": 4,
        "collate_fn": torch.utils.data.default_collate,
    },
    "stream": lambda: {"x": ChangingStream(), "batch_size": 4},
    "loader": lambda: {"x": DataLoader(ChangingRows(), 4)},
    "sampler": lambda: {"x": DataLoader(TensorDataset(X, Y), 4, sampler=ChangingSampler())},
}
BATCHES = [batch for length in LENGTHS for batch in whole(*range(0, length, 4), length)]


def crash_after(updates):
    counter = itertools.count(1)

    def crash(batch, logs):
        if next(counter) == updates:
            raise OSError("power cut")

    return ik.callbacks.LambdaCallback(on_train_batch_end=crash)


@pytest.mark.parametrize("form", CHANGING)
@pytest.mark.parametrize(
    ("length", "updates"),
    [
        ({"epochs": 4}, 10),
        ({"max_updates": 6}, 6),
        ({"max_updates": 12}, 12),
        ({"epochs": 3, "steps_per_epoch": 3}, 9),
        ({"epochs": 4, "validate_every": 3, "validation_data": (X, Y)}, 10),
    ],
)
def test_each_pass_has_the_length_that_set_epoch_gives_it(form, length, updates, tmp_path):
    module, data = mlp(), CHANGING[form]()
    data |= {"validation_data": ChangingRows()} if "validate_every" in length else {}
    expected, options = trained(module, BATCHES[:updates]), length | data
    keepers = [ik.callbacks.ModelCheckpoint(tmp_path / "model.pt")]
    keepers += [ik.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=1)]
    broken = compiled(copy.deepcopy(module), sgd)
    with pytest.raises(OSError, match="power cut"):
        fit(broken, **options, callbacks=[crash_after(updates), *keepers])
    fit(compiled(module, sgd), **options, callbacks=keepers)
    assert_same(module, expected)


@pytest.mark.parametrize("data", [lambda: {"x": X, "y": Y}, lambda: {"x": ChangingRows()}])
def test_a_schedule_ends_with_the_run_however_many_updates_that_has(data):
    model = compiled(normed(), learning_rate=ik.schedules.LinearDecay(0.1))
    rates = []
    note = ik.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_: rates.append(model.learning_rate)
    )
    fit(model, **data(), batch_size=4, epochs=3, callbacks=[note])
    assert rates[-1] == pytest.approx(0.1 / len(rates))


def test_validation_split_refuses_rows_that_come_and_go():
    rows = ChangingRows()
    with pytest.raises(ValueError, match="of 12 rows, but the data set now has 4"):
        fit(compiled(mlp()), rows, epochs=2, validation_split=0.5)


def test_validation_does_not_turn_back_a_pass_that_it_interrupts():
    module, rows = mlp(), ChangingRows()
    expected = trained(module, BATCHES[:8])
    fit(
        compiled(module, sgd), rows, batch_size=4, epochs=8, steps_per_epoch=1, validation_data=rows
    )
    assert_same(module, expected)


class Stream(IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return zip(self.x, Y, strict=True)


class Functional(nn.Linear):
    def forward(self, x):
        return super().forward(F.batch_norm(x, None, None, training=True))


def images(norm, side):
    layers = nn.Unflatten(1, (5, 1, 1)), nn.Upsample(side), nn.Conv2d(5, 3, 3, padding=1), norm
    return nn.Sequential(*layers, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def with_frozen_norm():
    module = normed()
    module[1].eval()
    return module


MODULES = {  # and whether it fails on one row
    "1d": (normed, True),
    "2d at 1x1": (lambda: images(nn.BatchNorm2d(3), 1), True),
    "functional": (lambda: Functional(5, 3), True),
    "2d at 2x2": (lambda: images(nn.BatchNorm2d(3), 2), False),
    "instance": (lambda: images(nn.InstanceNorm2d(3, track_running_stats=True), 3), False),
    "frozen": (with_frozen_norm, False),
}
BATCHED_BY_US = {
    "arrays": lambda: (X, Y),
    "data set": lambda: (list(zip(X, Y, strict=True)),),
    "stream": lambda: (Stream(X),),
}


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("form", BATCHED_BY_US)
def test_a_last_row_joins_the_batch_before_only_if_it_would_fail(kind, form):
    make, fails = MODULES[kind]
    module = make()
    expected = trained(module, whole(0, 8, *([17] if fails else [16, 17])) * 2)
    fit(compiled(module, sgd), *BATCHED_BY_US[form](), batch_size=8, epochs=2)
    assert_same(module, expected, 1e-4)


@pytest.mark.parametrize("kind", MODULES)
def test_a_last_micro_batch_gets_a_second_row_only_if_it_would_fail(kind):
    make, fails = MODULES[kind]
    module = make()
    expected = trained(module, [cut_at(0, 8, 15 if fails else 16, 17)] * 2)
    model = compiled(module, sgd, micro_batch_size=8)
    model.train_on_batch(X, Y)
    fit(model, DataLoader(TensorDataset(X, Y), 17))
    assert_same(module, expected, 1e-4)


def test_a_norm_that_thaws_later_is_spared_from_then_on():
    module, sizes = normed(), []
    model = compiled(module)
    model.freeze("1")
    module.register_forward_hook(lambda _, args, output: sizes.append(len(output)))
    thaw = ik.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.unfreeze())
    fit(model, X, Y, batch_size=8, epochs=2, callbacks=[thaw])
    assert sizes == [8, 8, 1, 8, 9]


def test_a_norm_without_stored_statistics_predicts_a_last_row():
    module = Functional(5, 3)
    expected = torch.cat([module(X[:8]), module(X[8:])]).detach()
    model = compiled(module)
    torch.testing.assert_close(torch.tensor(model.predict(X, 8, verbose=0)), expected)
    assert model.evaluate(X, Y, 8, verbose=0) == pytest.approx(F.cross_entropy(expected, Y).item())


class Jittered(Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, row):
        return X[row] + torch.randn(5), Y[row]


def endless():
    for row in itertools.cycle(range(17)):
        yield X[row : row + 1], Y[row : row + 1]


def own_generator():
    return DataLoader(Jittered(), 3, shuffle=True, generator=torch.Generator().manual_seed(1))


HELD_OUT = {
    "persistent": lambda: DataLoader(Jittered(), 3, num_workers=1, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(Jittered(), 3, num_workers=1, persistent_workers=True),
    "in this process": lambda: DataLoader(Jittered(), 3),
    "own generator": own_generator,
    "endless": endless,
}


@pytest.mark.parametrize("form", HELD_OUT)
def test_a_run_that_is_stopped_in_mid_validation_resumes_exactly(form, tmp_path):
    def run(folder, stops_at=None):
        def stop(batch, logs):
            if next(counter) == stops_at:
                raise KeyboardInterrupt

        ik.set_random_seed(0)
        counter, model = itertools.count(), compiled(normed(), sgd)
        callbacks = [ik.callbacks.LambdaCallback(on_test_batch_end=stop)]
        callbacks += [ik.callbacks.BackupAndRestore(tmp_path / folder)]
        held_out = {"validation_data": HELD_OUT[form](), "validation_steps": 2}
        return fit(model, Jittered(), batch_size=4, epochs=3, callbacks=callbacks, **held_out)

    with pytest.raises(KeyboardInterrupt):
        run("broken", stops_at=3)
    assert run("broken") == run("whole")


class Yielding(Jittered):
    def __getitem__(self, row):
        time.sleep(1e-4)  # so that another thread runs
        return super().__getitem__(row)


@pytest.mark.parametrize("data", [Yielding, lambda: DataLoader(Yielding(), 2, shuffle=True)])
def test_seeded_fits_in_threads_read_the_rows_that_they_read_alone(data):
    module = mlp()

    def job(seed):
        return fit(compiled(copy.deepcopy(module), seed=seed), data(), epochs=4, shuffle=True)

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(job, range(3)))
    assert together == list(map(job, range(3)))


SIGNALLED = """
import os, signal, sys, torch, ipukeras as ik
from torch.utils.data import DataLoader, TensorDataset
number, place = int(sys.argv[1]), sys.argv[2]
signal.signal(signal.SIGINT, signal.default_int_handler)
class Rows(TensorDataset):
    def __getitem__(self, row):
        if row == 6 and torch.utils.data.get_worker_info():
            os.killpg(0, number)
            os._exit(0)
        return super().__getitem__(row)
x = torch.zeros(8, 1)
data = {"x": TensorDataset(x, x), place: DataLoader(Rows(x, x), 2, num_workers=1)}
model = ik.Model(torch.nn.Linear(1, 1))
model.compile("sgd", "mse")
model.fit(**data, verbose=0, callbacks=[ik.callbacks.BackupAndRestore("backup")])
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["x", "validation_data"])
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, -2)])
def test_a_signal_that_also_ends_the_workers_ends_the_job_as_itself(place, number, code, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SIGNALLED, str(int(number)), place],
        cwd=tmp_path,
        start_new_session=True,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "backed up" in done.stderr) == (code, True), done.stderr


def failing(where, error=OSError):
    def fail(*_):
        raise error("as planned")

    return ik.callbacks.LambdaCallback(**{where: fail})


def on_bad_rows(method):
    def call(model, loader):
        loader.dataset.tensors = X[:, :4], Y
        getattr(model, method)(loader, verbose=0)

    return call


def on_nan(model, loader):
    loader.dataset.tensors = X / 0, Y
    fit(model, loader)


def on_unreadable_rows(model, loader):
    loader.dataset.tensors = X, Y[:5]
    fit(model, loader)


CALLS = {
    "fit": lambda model, loader: fit(model, loader, epochs=2, validation_data=loader),
    "short fit": lambda model, loader: fit(model, loader, steps_per_epoch=1),
    "backed up": lambda model, loader: fit(
        model,
        loader,
        validation_data=loader,
        callbacks=[ik.callbacks.BackupAndRestore("b"), ik.callbacks.ModelCheckpoint("m.pt")],
    ),
    "evaluate": lambda model, loader: model.evaluate(loader, steps=1, verbose=0),
    "predict": lambda model, loader: model.predict(loader, verbose=0),
    "plan": lambda model, loader: model.plan(loader),
    "bad callback": lambda m, loader: fit(m, loader, callbacks=[failing("on_train_batch_end")]),
    "bad validation": lambda model, loader: fit(
        model, X, Y, validation_data=loader, callbacks=[failing("on_test_batch_end")]
    ),
    **{f"bad {method}": on_bad_rows(method) for method in ("fit", "evaluate", "predict")},
    "bad luck": lambda model, loader: fit(
        model,
        loader,
        callbacks=[failing("on_epoch_end", SystemExit), ik.callbacks.BackupAndRestore("b")],
    ),
    "bad worker": lambda model, loader: on_unreadable_rows(
        model, DataLoader(loader.dataset, 4, num_workers=1, persistent_workers=True)
    ),
    "bad values": on_nan,
    "bad reading": on_unreadable_rows,
}


@pytest.mark.parametrize("call", CALLS)
def test_dropped_data_and_models_are_freed_without_the_collector(call, in_own_folder):
    model, loader = compiled(mlp()), DataLoader(TensorDataset(X, Y), 4)
    references, has_failed = [weakref.ref(each) for each in (loader.dataset, model.module)], False
    gc.disable()
    try:
        try:
            CALLS[call](model, loader)
        except (OSError, RuntimeError, IndexError, SystemExit):
            has_failed = True
        del loader
        assert (references[0](), has_failed) == (None, call.startswith("bad"))
        del model
        assert references[1]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("method", ["train_on_batch", "test_on_batch", "fit", "evaluate"])
def test_a_model_keeps_none_of_the_tensors_that_it_was_given(method):
    model, x = compiled(mlp()), X.clone()
    reference = weakref.ref(x)
    getattr(model, method)(x, Y)
    del x
    assert reference() is None
