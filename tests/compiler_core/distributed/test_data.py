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

from ipukeras.compiler_core.utils.log import logger
from tests.support.meshes import BOTH, REPLICAS, Skips, assert_same, compiled, fit, plain_loop, rows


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
    assert [row for row in range(27) if readers[row] != [os.getpid()]] == [20, 21, 22, 23]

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
    assert os.getpid() not in {each[0] for row, each in data.readers().items() if row >= 12}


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
