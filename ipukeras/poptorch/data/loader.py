"""`DataLoader` makes batches of the size that one call of an executor takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from ipukeras.poptorch._errors import require, require_int, require_type
from ipukeras.poptorch._logging import logger
from ipukeras.poptorch.data.prefetch import AsynchronousDataAccessor
from ipukeras.poptorch.enums import DataLoaderMode
from ipukeras.poptorch.executor.arguments import concatenated
from ipukeras.poptorch.executor.batching import Layout
from ipukeras.poptorch.options import Options


class _ProcessRows(data.Sampler[int]):
    """Yields this process's slice of the rows, or of a permutation that all processes agree on."""

    def __init__(self, rows: int, options: Options, batch: int, shuffle: bool, drop_last: bool):
        count, index = options.Distributed.numProcesses, options.Distributed.processId
        if drop_last:
            sizes = [rows // (count * batch) * batch] * count
        else:
            sizes = [rows // count + (process < rows % count) for process in range(count)]
        self._rows = rows
        self._own = range(sum(sizes[:index]), sum(sizes[: index + 1]))
        self._seed = options.random_seed if shuffle else None
        self._epoch = 0

    def __iter__(self) -> Iterator[int]:
        if self._seed is None:
            yield from self._own
            return
        generator = torch.Generator().manual_seed((self._seed + self._epoch) % 2**63)
        self._epoch += 1
        order = torch.randperm(self._rows, generator=generator)
        yield from order[self._own.start : self._own.stop].tolist()

    def __len__(self) -> int:
        return len(self._own)


class _JoinedBatches(data.BatchSampler):
    """Yields a batch sampler's micro-batches, joined `batch_size` at a time."""

    sampler: Any

    def __iter__(self) -> Iterator[list[Any]]:
        # Copied as they come: some samplers yield the same list again and again.
        copies: Any = map(list, self.sampler)
        return iter(data.BatchSampler(copies, self.batch_size, self.drop_last))


class _MicroBatches:
    """The items of this data set are micro-batches, each collated by itself."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self._dataset, self._collate = dataset, collate or data.default_collate

    def __getattr__(self, name: str) -> Any:  # for a worker_init_fn
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __getitem__(self, rows: list[int]) -> Any:
        fetch = getattr(self._dataset, "__getitems__", None)
        return self._collate(fetch(rows) if fetch else [self._dataset[row] for row in rows])


def _worker_size(given: int | None, combined: int) -> int:
    size = combined if given is None else require_int("rebatched_worker_size", given)
    require(
        size <= combined,
        f"The rebatched_worker_size ({size}) must be <= to the combined batch size ({combined}).",
    )
    return size


class DataLoader(data.DataLoader):
    """This is PyTorch's loader, with `batch_size` as the rows of one micro-batch.

    Each batch has `combinedBatchSize` rows: `batch_size` x device iterations x gradient
    accumulation x replicas. `mode` moves loading to another process, which `async_options`
    configure; see `AsynchronousDataAccessor`. Other keywords go to PyTorch.
    """

    def __init__(
        self,
        options: Options,
        dataset: data.Dataset,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Mapping[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._joining: data.DataLoader | None = None
        self._accessor: AsynchronousDataAccessor | None = None
        self._options = require_type("options", options, Options)
        require_type("mode", mode, DataLoaderMode)
        pieces = Layout.of(options).input_chunks
        self._combined = (
            None if batch_size is None else require_int("batch_size", batch_size) * pieces
        )
        is_partitioned = options.Distributed.numProcesses > 1 and auto_distributed_partitioning

        if batch_sampler is not None:
            if batch_size not in (1, None) or shuffle:
                raise ValueError("batch_sampler is mutually exclusive with batch_size and shuffle.")
            require(
                not is_partitioned, "With a batch_sampler, set auto_distributed_partitioning=False."
            )
            self._combined = None
            kwargs["batch_sampler"] = _JoinedBatches(batch_sampler, pieces, bool(drop_last))
        else:
            if is_partitioned:
                require(
                    kwargs.get("sampler") is None,
                    "With a sampler, set auto_distributed_partitioning=False.",
                )
                kwargs["sampler"] = self._process_rows(dataset, bool(shuffle), drop_last)
                shuffle = None
            kwargs |= {"batch_size": self._combined, "shuffle": shuffle}
            kwargs["drop_last"] = drop_last and self._combined is not None
        kwargs["num_workers"] = num_workers
        kwargs["persistent_workers"] = num_workers > 0 and persistent_workers in (None, True)
        super().__init__(dataset, **kwargs)
        options._freeze()
        source: Any = dataset
        if batch_sampler is not None:
            source = _MicroBatches(dataset, kwargs.get("collate_fn"))
            kwargs["collate_fn"] = concatenated
            self._joining = data.DataLoader(source, **kwargs)
        if self._combined is not None:
            self._warn_of_remainder(self._combined, drop_last)
        async_options = dict(async_options or {})
        if mode == DataLoaderMode.AsyncRebatched and self._combined is not None:
            async_options |= {"rebatched_size": self._combined, "drop_last": kwargs["drop_last"]}
            size = _worker_size(rebatched_worker_size, self._combined)
            kwargs |= {"batch_size": size, "drop_last": False}
        if mode != DataLoaderMode.Sync:
            loader = data.DataLoader(source, **kwargs)
            self._accessor = AsynchronousDataAccessor(loader, **async_options)

    def _process_rows(self, dataset: Any, shuffle: bool, drop_last: bool) -> _ProcessRows:
        require(
            not isinstance(dataset, data.IterableDataset),
            "auto_distributed_partitioning is not supported for an IterableDataset: turn it off, "
            "and give each process its own part.",
        )
        require(self._combined, "batch_size=None is not allowed in distributed execution.")
        require(
            not shuffle or self._options.exists("random_seed"),
            "When using distributed execution you must set poptorch.Options.randomSeed(), so that "
            "all processes shuffle alike.",
        )
        return _ProcessRows(len(dataset), self._options, self._combined or 1, shuffle, drop_last)

    def _warn_of_remainder(self, size: int, drop_last: bool) -> None:
        rows = self.dataset if isinstance(self.dataset, data.IterableDataset) else self.sampler
        try:
            count = len(rows)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):  # a stream of unknown length
            return
        if drop_last and count < size:
            logger.warning(
                "The DataLoader is empty: a batch takes %d rows (batch_size x device iterations x "
                "gradient accumulation x replicas), and there are too few.",
                size,
            )
        elif not drop_last and count % size:
            logger.warning(
                "The number of elements in the dataset (%d) is not divisible by the number of "
                "elements processed per step (%d) and drop_last=False. The last tensor will have a "
                "batch size of %d, which an executor compiled for full batches refuses.",
                count,
                size,
                count % size,
            )

    @property
    def combinedBatchSize(self) -> int | None:
        """Returns the rows of one batch, or None where the data set or a batch sampler decides."""
        return self._combined

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        """Stops the process of an asynchronous loader."""
        if self._accessor is not None:
            self._accessor.terminate()

    def __iter__(self) -> Any:
        if self._accessor is None:
            return super().__iter__() if self._joining is None else iter(self._joining)
        return (batch for batch in self._accessor)
