"""A map-style data set of which each replica reads its own rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core import Remote, RemoteReplicas, Runner, can_be_sent, rng, say, trees
from ipukeras.data.batches import Batch
from ipukeras.data.sources import BatchReader, DatasetSource, Source

Shard = tuple[list[Tensor], Batch]  # the bulky inputs, and the batch with stand-ins for them


@dataclasses.dataclass(frozen=True, slots=True)
class _StandIn:
    leaf: int
    row_shape: tuple[int, ...]
    dtype: torch.dtype


def _hollowed(batch: Batch) -> Shard:
    """Token ids and masks are small, and may be what a loss is divided by, so they all travel."""
    bulky: list[Tensor] = []

    def hollow(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.ndim < (2 if leaf.is_floating_point() else 3):
            return leaf
        bulky.append(leaf)
        return _StandIn(len(bulky) - 1, tuple(leaf.shape[1:]), leaf.dtype)

    return bulky, batch._replace(x=trees.map_leaves(hollow, batch.x))


def _joined(shards: Sequence[Batch], stand_for: Callable[[_StandIn], Tensor]) -> Batch | None:
    """None where the shards were collated into different shapes."""

    def join(first: Any, *others: Any) -> Any:
        if len({_form(leaf) for leaf in (first, *others)}) > 1:
            raise ValueError
        if isinstance(first, trees.Rows):
            return trees.Rows(row for rows in (first, *others) for row in rows)
        if isinstance(first, Tensor) and first.ndim:
            return torch.cat((first, *others))
        return stand_for(first) if isinstance(first, _StandIn) else first

    try:
        return trees.map_leaves(join, *shards)
    except ValueError:
        return None


def _form(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape[1:], leaf.dtype
    return leaf if isinstance(leaf, _StandIn) else type(leaf)


class _Reader:
    """One replica's rows of each batch, from `start` on."""

    def __init__(self, source: DatasetSource, rows: BatchReader, start: int, loaders: int) -> None:
        self.normaliser, self.rows, self.loaders = source.normaliser, rows, loaders
        self.position = start
        self._items: Iterator[Any] | None = None

    def at(self, position: int) -> Shard | None:
        has_rows = len(self.rows.groups[position])
        return _hollowed(self.normaliser(self.rows[position])) if has_rows else None

    def __next__(self) -> tuple[list[Tensor], Batch | None]:
        groups = self.rows.groups
        if self._items is None:
            filled = [at for at in range(self.position, len(groups)) if len(groups[at])]
            self._items = iter(self.rows.items(filled, self.loaders))
        self.position += 1
        if not len(groups[self.position - 1]):
            return [], None
        return _hollowed(self.normaliser(next(self._items)))


class _Dispersed:
    """A batch whose bulky inputs are on the replicas. It can be read again here if need be."""

    def __init__(
        self, readers: list[_Reader], position: int, spans: list[tuple[int, int]], reading: int
    ) -> None:
        self._readers, self._position = readers, position
        self.spans: Sequence[tuple[int, int]] = spans
        self.reading, self.is_held = reading, True

    @functools.cached_property
    def shards(self) -> list[Shard]:
        return [shard for reader in self._readers if (shard := reader.at(self._position))]

    @functools.cached_property
    def _values(self) -> list[Tensor]:
        return [torch.cat(leaf) for leaf in zip(*(bulky for bulky, _ in self.shards), strict=True)]

    def values(self, leaf: int) -> Tensor:
        return self._values[leaf]

    def remote(self, stand_in: _StandIn) -> Tensor:
        like = torch.empty(0, *stand_in.row_shape, dtype=stand_in.dtype)
        return Remote.of(self, stand_in.leaf, like, range(self.spans[-1][1]), "cpu")


class ShardedSource(DatasetSource):
    """Each shard of a batch has a seed of its own, so it is the same on whichever rank reads it."""

    def __init__(self, source: DatasetSource, runner: RemoteReplicas) -> None:
        vars(self).update(vars(source))
        self._runner = runner
        self._replicas_read = True

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        whole, runner = self.reader(pass_number), self._runner
        spans = [runner.rows_of_replicas(len(group)) for group in whole.groups]
        readers = [self._reader(whole, spans, n, start) for n in range(runner.plan.replicas)]
        reading = None
        for position in range(start, self.steps):
            # The workers start with the first step, once the module has been found fit for them.
            if self._replicas_read and runner.is_running and not (reading and reading.is_open):
                for reader in readers:
                    reader.position = position
                reading = runner.start_reading(readers, self.dataset)
            told = reading.read() if reading and self._replicas_read else None
            if reading and reading.problem and self._replicas_read:
                self._replicas_read = False
                whole[position]  # if the data is at fault, this raises
                say(f"rank 0 reads the data for all replicas, as {reading.problem}")
            dispersed = _Dispersed(
                readers, position, spans[position], reading.number if reading else 0
            )
            if told is None:
                shards = [batch for _, batch in dispersed.shards]
                batch = _joined(shards, lambda each, found=dispersed: found.values(each.leaf))  # type: ignore[misc]
            else:
                batch = _joined([each for each in told if each is not None], dispersed.remote)
            yield self.normaliser(whole[position]) if batch is None else batch
            dispersed.is_held = False

    def _reader(
        self, whole: BatchReader, spans: list[list[tuple[int, int]]], replica: int, start: int
    ) -> _Reader:
        groups = [
            group[slice(*each[replica])] for group, each in zip(whole.groups, spans, strict=True)
        ]
        rows = BatchReader(whole.dataset, whole.collate, groups, rng.mix(whole.seed, replica))
        loaders = getattr(self.dataset, "num_workers", 0)
        if self._runner.share_this_machine:
            loaders = -(-loaders // self._runner.plan.replicas)
        return _Reader(self, rows, start, loaders)


def spread(source: Source, runner: Runner) -> Source:
    """A data set's own `collate` must see whole batches, unless it has `collate_by_replica`."""
    if not (isinstance(source, DatasetSource) and (replicas := runner.remote_replicas)):
        return source
    dataset = source.dataset
    is_coupled = hasattr(dataset, "collate") and not getattr(dataset, "collate_by_replica", False)
    if is_coupled or isinstance(dataset, list) or not can_be_sent(dataset):
        return source
    return ShardedSource(source, replicas)
