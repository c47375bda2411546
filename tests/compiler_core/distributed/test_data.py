"""Replicas read their own rows of a data set, and are sent those of anything else."""

import collections
import os
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import ipukeras as ik
from ipukeras.compiler_core.utils.log import logger
from tests.support.meshes import (
    BOTH,
    REPLICAS,
    SGD,
    Skips,
    assert_same,
    compiled,
    fit,
    plain_loop,
    rows,
)


class Logged(torch.utils.data.Dataset):
    """Notes which process reads each row."""

    def __init__(self, count, path, **attributes):
        (self.x, self.y), self.path = rows(count), path
        vars(self).update(attributes)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        with open(self.path, "a") as log:
            print(row, os.getpid(), file=log)
        return self.x[row], self.y[row]

    def readers(self):
        """The processes that have read each row since the last call."""
        found = collections.defaultdict(list)
        for line in self.path.read_text().splitlines():
            found[int(line.split()[0])].append(int(line.split()[1]))
        self.path.unlink()
        return found


@pytest.mark.parametrize("options", [REPLICAS, BOTH], ids=str)
def test_each_row_is_read_once_by_the_replica_that_uses_it(options, tmp_path):
    module, data = Skips(), Logged(27, tmp_path / "log")
    model = compiled(module, **options)
    fit(model, data)
    expected = plain_loop(module, data.x, data.y).eval()
    assert_same(model.module, expected)
    readers = data.readers()
    assert sorted(readers) == list(range(27)) and {len(each) for each in readers.values()} == {1}
    theirs = [row for row in range(27) if readers[row] != [os.getpid()]]
    assert theirs == [8, 9, 10, 11, 20, 21, 22, 23]

    loss = functional.cross_entropy(expected(data.x), data.y).item()
    assert model.evaluate(data, batch_size=12, verbose=0) == pytest.approx(loss, abs=1e-6)
    assert data.readers() == readers

    found = model.predict(Inputs(data), 12, verbose=0)
    torch.testing.assert_close(torch.from_numpy(found), expected(data.x).detach())
    assert len({each[0] for each in data.readers().values()}) == 2


class Inputs:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, row):
        return self.data[row][0]


def test_loader_processes_of_the_replicas(tmp_path):
    module, data = Skips(), Logged(36, tmp_path / "log", num_workers=2)
    model = compiled(module, **REPLICAS)
    fit(model, data)
    assert_same(model.module, plain_loop(module, data.x, data.y))
    assert os.getpid() not in {reader for each in data.readers().values() for reader in each}


class PositivesOnly(nn.Module):
    def loss_denominators(self, x, y):
        return {"loss": (x[:, 0] > 0).sum()}

    def forward(self, output, target):
        return {"loss": functional.cross_entropy(output, target, reduction="sum")}


def test_a_denominator_may_depend_on_inputs_that_another_rank_read(tmp_path):
    module, data = Skips(), Logged(36, tmp_path / "log")
    models = [compiled(module, loss=PositivesOnly(), **each) for each in (REPLICAS, {})]
    for model in models:
        fit(model, data)
    assert_same(models[0].module, models[1].module)


class Pairs(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


def without_class_0(output, target):
    return functional.cross_entropy(output, target, ignore_index=0)


def contrastive(output, target):
    return functional.cross_entropy(output @ output.T, torch.arange(len(output)))


def spread(output, target):
    assert len(output) > 4  # it never gets a micro-batch
    return (output[:, 0] * target).std()


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (without_class_0, REPLICAS),
        (without_class_0, BOTH),
        (without_class_0, REPLICAS | {"shard": "weights"}),
        (without_class_0, REPLICAS | {"memory_limit": "1GiB", "micro_batch_size": None}),
        (contrastive, REPLICAS),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_loss_and_a_metric_of_ones_own_are_those_of_whole_batches(loss, options):
    """Class 0 first occurs in the other replica's share of the third batch."""
    module, (x, y) = Skips(nn.LayerNorm), rows(66)
    y[:32], y[33] = y[:32].clamp_min(1), 0
    model = compiled(module, loss=loss, metrics=[spread], **options)
    logs = fit(model, Pairs(x, y), validation_data=Pairs(x[:36], y[:36])).history
    optimizer, outputs = SGD(module.parameters()), []
    for inputs, labels in zip(x.split(12), y.split(12), strict=True):
        outputs.append(module(inputs))
        loss(outputs[-1], labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(model.module, module)
    assert logs["spread"] == pytest.approx([spread(torch.cat(outputs), y).item()], abs=1e-5)
    assert logs["val_spread"] == pytest.approx([spread(module(x[:36]), y[:36]).item()], abs=1e-5)
    if loss is without_class_0:
        assert logs["val_loss"] == pytest.approx([loss(module(x[:36]), y[:36]).item()], abs=1e-5)


class Means(nn.Linear):
    def forward(self, x):
        assert isinstance(x, list)
        return super().forward(torch.stack([row.mean(0) for row in x]))


def test_rows_that_differ_in_shape_only_between_the_shares_come_as_a_list():
    module, (x, y) = Means(6, 5), rows(24)
    ragged = [row.expand(1 + (number % 12 >= 8), 6) for number, row in enumerate(x)]
    model = compiled(module, **REPLICAS)
    fit(model, Pairs(ragged, y))
    twin = nn.Linear(6, 5)
    twin.load_state_dict(module.state_dict())
    assert_same(model.module, plain_loop(twin, x, y))


def test_a_bad_row_of_another_replica_is_named():
    model, (x, y) = compiled(Skips(nn.LayerNorm), **REPLICAS), rows(24)
    x[22, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="Row 22 of the data"):
        fit(model, Pairs(x, y))
    with pytest.raises(FloatingPointError, match=r"batch 2 .* its row 10"):
        model.evaluate(Pairs(x, y), batch_size=12, verbose=0)


OFFSETS = [0.0]


class Offset(Pairs):
    def __getitem__(self, row):
        return self.x[row] + getattr(sys.modules[__name__], "OFFSETS")[0], self.y[row]  # noqa: B009


def test_a_global_that_a_callback_sets_reaches_the_replicas_data_set(monkeypatch):
    module, (x, y) = Skips(), rows(24)
    model = compiled(module, **REPLICAS)
    shift = ik.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: monkeypatch.setitem(globals(), "OFFSETS", [epoch + 1.0])
    )
    fit(model, Offset(x, y), epochs=2, callbacks=[shift])
    expected = plain_loop(module, torch.cat([x + 1, x + 2]), y.repeat(2))
    assert_same(model.module, expected)


def centred(pairs):
    x, y = torch.utils.data.default_collate(pairs)
    return x - x.mean(0), y


@pytest.mark.parametrize(
    "attributes", [{"collate": centred}, {"lock": threading.Lock()}], ids=" ".join
)
def test_rank_0_reads_what_needs_whole_batches_or_cannot_be_sent(attributes, tmp_path):
    module, data = Skips(), Logged(24, tmp_path / "log", **attributes)
    models = [compiled(module, **each) for each in (REPLICAS, {})]
    for model in models:
        fit(model, data)
    assert_same(models[0].module, models[1].module)
    assert {reader for each in data.readers().values() for reader in each} == {os.getpid()}


class Local(Logged):
    """As if its files were only on the first machine."""

    def __getitem__(self, row):
        if os.getpid() != self.home or row == self.broken:
            raise FileNotFoundError(f"row {row}")
        return super().__getitem__(row)


def test_rank_0_takes_over_from_a_replica_that_cannot_read(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(logger, "info", said.append)
    module, data = Skips(), Local(36, tmp_path / "log", home=os.getpid(), broken=None)
    model = compiled(module, **REPLICAS)
    fit(model, data)
    assert_same(model.module, plain_loop(module, data.x, data.y))
    assert len(said) == 1 and "rank 0 reads the data" in said[0]
    data.broken = 22
    with pytest.raises(FileNotFoundError, match="row 22"):
        fit(model, data)


def test_a_loader_is_read_by_rank_0_and_scattered():
    module, (x, y) = Skips(), rows(28)
    model = compiled(module, **BOTH)
    model.fit(DataLoader(TensorDataset(x, y), 12), verbose=0)
    assert_same(model.module, plain_loop(module, x, y))


def test_workers_follow_the_callers_folder_and_take_code_that_they_cannot_import(
    tmp_path, monkeypatch
):
    module = Skips()
    model, data = compiled(module, **REPLICAS), Logged(24, Path("log"))
    loaded = types.ModuleType("loaded_by_path")
    monkeypatch.setitem(sys.modules, loaded.__name__, loaded)
    exec("def unchanged(layer, inputs): pass", vars(loaded))
    model.module.register_forward_pre_hook(loaded.unchanged)
    monkeypatch.chdir(tmp_path)
    fit(model, data)
    assert_same(model.module, plain_loop(module, data.x, data.y))
    assert len({each[0] for each in data.readers().values()}) == 2
