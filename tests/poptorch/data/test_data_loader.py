import multiprocessing
import os

import pytest
import torch
from torch.utils import data

from ipukeras import poptorch
from ipukeras.poptorch import DataLoaderMode, SharingStrategy
from tests.poptorch.support import Regression, batching, rows

# Forking starts at once. The tests of the script runner cover processes that start afresh.
FORK = {"sharing_strategy": SharingStrategy.Fork}


class Stream(data.IterableDataset):
    """Each worker yields its share of the numbers below `count`."""

    def __init__(self, count, fails_at=None):
        self.count, self.fails_at = count, fails_at

    def __iter__(self):
        worker = data.get_worker_info()
        for number in range(
            worker.id if worker else 0, self.count, worker.num_workers if worker else 1
        ):
            if number == self.fails_at:
                raise KeyError("no such row")
            yield {"number": number, "pair": (torch.full((2,), number), f"row {number}")}


def as_lists(loader):
    return [batch.tolist() for batch in loader]


def test_a_batch_is_what_one_call_takes():
    options, (x, y) = batching(2, 3, 2), rows(50)
    loader = poptorch.DataLoader(options, data.TensorDataset(x, y), batch_size=2)
    assert isinstance(loader, data.DataLoader) and loader.options is options
    assert (loader.combinedBatchSize, len(loader)) == (24, 2)
    executor = poptorch.trainingModel(Regression(), options)
    assert [executor(*batch)[0].shape for batch in loader] == [(4, 2)] * 2
    assert torch.equal(torch.cat([batch[0] for batch in loader]), x[:48])


def test_replicas_that_share_inputs_take_fewer_rows():
    options = batching(replicas=4).inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive)
    assert poptorch.DataLoader(options, range(12), 3).combinedBatchSize == 6


def test_batching_can_be_left_to_the_data_set():
    loader = poptorch.DataLoader(batching(2), torch.arange(6).view(3, 2), batch_size=None)
    assert loader.combinedBatchSize is None and as_lists(loader) == [[0, 1], [2, 3], [4, 5]]


def test_a_short_batch_and_an_empty_loader_warn(capsys):
    loader = poptorch.DataLoader(batching(2), range(7), 2, drop_last=False)
    assert as_lists(loader) == [[0, 1, 2, 3], [4, 5, 6]]
    assert "The last tensor will have a batch size of 3" in capsys.readouterr().err
    assert not list(poptorch.DataLoader(batching(4), range(7), 2))
    assert "is empty: a batch takes 8 rows" in capsys.readouterr().err


@pytest.mark.parametrize(("drop_last", "rest"), [(True, []), (False, [[4, 5]])])
def test_a_batch_sampler_s_batches_are_joined(drop_last, rest):
    sampler = [[3, 2], [1, 0], [4, 5]]
    loader = poptorch.DataLoader(batching(2), range(6), batch_sampler=sampler, drop_last=drop_last)
    assert as_lists(loader) == [[3, 2, 1, 0], *rest] and len(loader) == 1 + len(rest)
    with pytest.raises(ValueError, match="mutually exclusive"):
        poptorch.DataLoader(batching(), range(6), 2, batch_sampler=sampler)


def shared(process, dataset=range(14), seed=None, **settings):
    options = poptorch.Options()
    options.Distributed.configureProcessId(process, 3)
    if seed is not None:
        options.randomSeed(seed)
    return poptorch.DataLoader(options, dataset, batch_size=2, **settings)


def test_processes_take_equal_contiguous_slices():
    assert as_lists(shared(1)) == [[4, 5], [6, 7]]
    every = [batch for process in range(3) for batch in shared(process, drop_last=False)]
    assert torch.cat(every).tolist() == list(range(14))
    assert len(shared(1, auto_distributed_partitioning=False)) == 7
    with pytest.raises(AssertionError, match="IterableDataset"):
        shared(0, Stream(6))


def test_processes_share_one_permutation_for_each_epoch():
    with pytest.raises(AssertionError, match="randomSeed"):
        shared(0, shuffle=True)
    loaders = [shared(process, range(12), seed=5, shuffle=True) for process in range(3)]
    epochs = [torch.cat([batch for each in loaders for batch in each]).tolist() for _ in range(2)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(12))


@pytest.mark.parametrize("persistent", [None, False])
def test_workers_persist_by_default(persistent):
    loader = poptorch.DataLoader(
        batching(), range(1), num_workers=1, persistent_workers=persistent, collate_fn=process_id
    )
    assert len({*loader, *loader}) == (1 if persistent is None else 2)


def process_id(_):
    return os.getpid()


@pytest.mark.parametrize("load_indefinitely", [True, False])
@pytest.mark.parametrize("early_preload", [True, False])
def test_an_asynchronous_loader_gives_whole_epochs_even_after_a_break(
    load_indefinitely, early_preload
):
    settings = {"load_indefinitely": load_indefinitely, "early_preload": early_preload}
    others = set(multiprocessing.active_children())
    loader = poptorch.DataLoader(
        batching(2), range(13), mode=DataLoaderMode.Async, async_options=FORK | settings
    )
    expected = as_lists(poptorch.DataLoader(batching(2), range(13)))
    held = list(loader)
    assert next(iter(loader)).tolist() == [0, 1] and len(loader) == 6
    assert as_lists(loader) == as_lists(loader) == as_lists(held) == expected
    loader.terminate()
    assert set(multiprocessing.active_children()) <= others
    with pytest.raises(poptorch.Error, match="terminated"):
        list(loader)


def test_asynchronous_shuffling_follows_the_seed_and_differs_by_epoch():
    def epochs():
        loader = poptorch.DataLoader(
            batching().randomSeed(2),
            range(9),
            9,
            True,
            mode=DataLoaderMode.Async,
            async_options=FORK,
        )
        return as_lists(loader) + as_lists(loader)

    first, second = epochs()
    assert first != second and sorted(first) == list(range(9)) and epochs() == [first, second]


@pytest.mark.parametrize(
    ("mode", "drop_last", "worker_size", "sizes"),
    [
        (DataLoaderMode.Async, True, None, [4, 4]),
        (DataLoaderMode.AsyncRebatched, True, None, [4, 4, 4]),
        (DataLoaderMode.AsyncRebatched, False, 3, [4, 4, 4, 2]),
    ],
)
def test_rebatching_leaves_one_remainder(mode, drop_last, worker_size, sizes):
    settings = {"mode": mode, "async_options": FORK, "rebatched_worker_size": worker_size}
    loader = poptorch.DataLoader(batching(2), Stream(14), 2, None, 2, drop_last, **settings)
    for _ in range(2):
        batches = list(loader)
        assert [len(batch["number"]) for batch in batches] == sizes
        numbers = torch.cat([batch["number"] for batch in batches]).tolist()
        assert len(set(numbers)) == sum(sizes)
        assert [text for batch in batches for text in batch["pair"][1]] == [
            f"row {number}" for number in numbers
        ]
    loader.terminate()


def test_the_accessor_wraps_any_loader_and_knows_its_length():
    loader = data.DataLoader(range(7), batch_size=2)
    accessor = poptorch.AsynchronousDataAccessor(loader, rebatched_size=3, **FORK)
    assert as_lists(accessor) == [[0, 1, 2], [3, 4, 5], [6]] and len(accessor) == 3


def test_a_failure_in_the_other_process_is_reported():
    with pytest.raises(poptorch.Error, match=r"(?s)failed to start.*no such row"):
        poptorch.AsynchronousDataAccessor(Stream(3, fails_at=0), **FORK)
    with pytest.raises(poptorch.Error, match=r"(?s)process failed.*no such row"):
        list(poptorch.AsynchronousDataAccessor(Stream(3, fails_at=2), **FORK))
    with pytest.raises(poptorch.Error, match="ended with code 3"):
        poptorch.AsynchronousDataAccessor(map(os._exit, [3]), **FORK)


def test_a_data_set_that_cannot_be_pickled_is_forked(capsys):
    class Local(Stream):
        pass

    accessor = poptorch.AsynchronousDataAccessor(Local(3))
    assert [row["number"] for row in accessor] == [0, 1, 2]
    assert "cannot be pickled" in capsys.readouterr().err
