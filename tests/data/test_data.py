import copy
import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from ipukeras.data.sources import BatchReader, Collator
from tests.support.training import assert_same, compiled, fit, mlp, plain_loop, sgd, table


class Indexed(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row].numpy(), int(self.y[row])


class Streamed(IterableDataset):
    def __init__(self, x, y):
        self.rows = list(zip(x, y, strict=True))

    def __iter__(self):
        return iter(self.rows)


def generator_function(x, y):
    def batches():
        yield from zip(x.split(4), y.split(4), strict=True)

    return batches


def endless(x, y):
    while True:
        yield from generator_function(x, y)()


FORMS = {
    "float64 and int32": lambda x, y: {
        "x": x.double().numpy(),
        "y": y.int().numpy(),
        "batch_size": 4,
    },
    "lists": lambda x, y: {"x": x.tolist(), "y": y.tolist(), "batch_size": 4},
    "frames": lambda x, y: {
        "x": pd.DataFrame(x.numpy()),
        "y": pd.Series(y.numpy()),
        "batch_size": 4,
    },
    "categorical labels": lambda x, y: {"x": x, "y": pd.Categorical(y.numpy()), "batch_size": 4},
    "nullable columns": lambda x, y: {
        "x": pd.DataFrame(x.numpy()).astype("Float64"),
        "y": pd.Series(y.numpy(), dtype="Int64"),
        "batch_size": 4,
    },
    "column of vectors": lambda x, y: {
        "x": pd.Series(list(x.numpy())),
        "y": tuple(y.tolist()),
        "batch_size": 4,
    },
    "tuples": lambda x, y: {"x": list(map(tuple, x.tolist())), "y": y, "batch_size": 4},
    "list of batches": lambda x, y: {
        "x": DataLoader(list(generator_function(x, y)()), batch_size=None)
    },
    "lambda": lambda x, y: {"x": lambda: zip(x.split(4), y.split(4), strict=True)},
    "column of labels": lambda x, y: {"x": (x,), "y": y[:, None].float(), "batch_size": 4},
    "one-hot": lambda x, y: {
        "x": {"input": x},
        "y": functional.one_hot(y, 3).float(),
        "batch_size": 4,
    },
    "tensor data set": lambda x, y: {"x": TensorDataset(x, y), "batch_size": 4},
    "data set": lambda x, y: {"x": Indexed(x, y), "batch_size": 4},
    "iterable data set": lambda x, y: {"x": Streamed(x, y), "batch_size": 4},
    "loader": lambda x, y: {"x": DataLoader(Indexed(x, y), batch_size=4)},
    "generator function": lambda x, y: {"x": generator_function(x, y)},
    "generator": lambda x, y: {"x": endless(x, y), "steps_per_epoch": 3},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_trains_alike(form):
    (x, y), module = table(11), mlp()
    expected = plain_loop(
        module, sgd, lambda m, r: functional.cross_entropy(m(x[r]), y[r]), 11, 4, 2
    )
    fit(compiled(module, sgd), **FORMS[form](x, y), epochs=2)
    assert_same(module, expected)


def test_a_csv_with_a_flat_target_is_not_broadcast():
    frame = pd.read_csv(io.StringIO("a,b,c,price\n1.5,2,True,3\n0.5,1,False,1\n2,0,True,4\n"))
    x, y = torch.tensor([[1.5, 2, 1], [0.5, 1, 0], [2, 0, 1]]), torch.tensor([[3.0], [1], [4]])
    for loss in ("mse", nn.MSELoss(), functional.mse_loss):
        module = mlp(3, 1)
        expected = plain_loop(
            module, sgd, lambda module, _: functional.mse_loss(module(x), y), 3, 3
        )
        fit(compiled(module, sgd, loss), frame[["a", "b", "c"]], frame["price"])
        assert_same(module, expected)


def test_lists_that_are_not_data_sets():
    (x, y), model = table(4), compiled(mlp(), learning_rate=0)
    assert model.predict(list(map(tuple, x.tolist())), verbose=0).shape == (4, 3)
    history = fit(model, x, y, validation_data=[{"input": x}, y])
    assert history["val_loss"] == pytest.approx(history["loss"])


def test_boolean_labels_suit_torchs_binary_functions():
    (x, y), module = table(5, classes=2), mlp(5, 1)
    loss = functional.binary_cross_entropy_with_logits
    found = compiled(module, loss=loss).evaluate(x, y.bool(), verbose=0)
    assert found == pytest.approx(loss(module(x)[:, 0], y.float()).item())


class Recorder(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = {True: [], False: []}

    def forward(self, x):
        self.seen[self.training] += x[:, 0].long().tolist()
        return super().forward(x) * 0


def rows_seen(seed, **options):
    module, x = Recorder(), np.arange(23.0)[:, None]
    fit(compiled(module, loss="mse", seed=seed), x, x, batch_size=5, shuffle=True, **options)
    return module.seen


def test_shuffling_gives_each_row_once_in_an_order_fixed_by_the_seed():
    rows = rows_seen(1, epochs=2)[True]
    assert sorted(rows[:23]) == sorted(rows[23:]) == list(range(23))
    assert rows[:23] != rows[23:]
    assert rows == rows_seen(1, epochs=2)[True] != rows_seen(2, epochs=2)[True]


def test_short_epochs_go_on_through_the_data():
    assert rows_seen(1, epochs=5, steps_per_epoch=2)[True] == rows_seen(1, epochs=2)[True]


def test_the_validation_split_is_the_tail():
    seen = rows_seen(1, epochs=3, validation_split=0.2, validation_freq=[2])
    assert (set(seen[True]), seen[False]) == (set(range(18)), [18, 19, 20, 21, 22])


def test_a_class_that_only_validation_holds_is_named():
    with pytest.raises(ValueError, match="class 2 occurs only there"):
        fit(
            compiled(mlp()),
            torch.randn(30, 5),
            np.repeat([0, 1, 2], [14, 13, 3]),
            validation_split=0.2,
        )


def test_a_memory_mapped_array_is_not_read_whole(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (20_000, 500)).flush()
    x, y = np.load(tmp_path / "x.npy", mmap_mode="r"), np.zeros(20_000, int)
    model = compiled(mlp(500))
    model.train_on_batch(x[:2], y[:2])
    tracemalloc.start()
    try:
        fit(model, x, y, batch_size=16, steps_per_epoch=3, shuffle=True, validation_split=0.01)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 20


def test_a_module_that_works_in_place_leaves_the_data_alone():
    x, y = table(8)
    before = copy.deepcopy(x)
    model = compiled(nn.Sequential(nn.ReLU(inplace=True), mlp()))
    fit(model, x, y)
    model.predict(x.numpy(), verbose=0)
    assert torch.equal(x, before)


@pytest.mark.gpu
def test_loader_processes_hand_a_gpu_pinned_batches():
    torch.cuda.init()
    rows = [((torch.full((2,), row), torch.ones(3)), row) for row in range(4)]
    batches = list(BatchReader(rows, Collator(), [[0, 1], [2, 3]], 0).items([0, 1], workers=1))
    assert [labels.tolist() for _, labels in batches] == [[0, 1], [2, 3]]
    assert all(type(x) is tuple and x[0].is_pinned() and y.is_pinned() for x, y in batches)


def test_a_loader_of_tensors_gives_its_own_batches():
    data = torch.utils.data.TensorDataset(torch.randn(5, 11).T, torch.randint(3, (11,)))
    loader = torch.utils.data.DataLoader(data, 3, sampler=[7, -1, 0, 7, 2, 10, 4], drop_last=True)
    module, seen = mlp(), []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    fit(compiled(module), loader)
    torch.testing.assert_close(seen[-2:], [x for x, _ in loader], rtol=0, atol=0)
