"""Lets each replica read its own rows of a batch, which are called its share."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ipukeras.compiler_core import (
    HeldPart,
    Objective,
    Plan,
    Reader,
    Reading,
    ReadingError,
    Runner,
    rng,
    say,
    trees,
)
from ipukeras.data.batches import Batch, Normaliser
from ipukeras.data.categories import LABELS
from ipukeras.data.sources import BatchReader, DatasetSource, Source

Note = Callable[[Any, Batch], Any]  # finds something in a micro-batch, given the objective


class SharedSource(Source):
    """Yields a `Share` in place of each batch that the replicas read together."""

    needs_like_shares = False  # whether shares of different shapes call for the whole batch

    def read_for_all(self) -> None:
        """Makes every later batch whole."""
        raise NotImplementedError

    def take_over(self, error: BaseException) -> None:
        """Raises what a replica has met, unless rank 0 can read that replica's rows itself."""
        raise error


class Split(NamedTuple):
    """Stands for a batch whose micro-batches stay on the replicas."""

    parts: list[HeldPart]
    outline: Batch | None  # those of the parts as one, unless their shapes differ

    @property
    def outlines(self) -> list[Batch]:
        return [part.outline for part in self.parts]


class Share(NamedTuple):
    """Holds rank 0's rows of a batch, and the ways to reach the others."""

    own: Batch
    rows: int  # of the whole batch
    whole: Callable[[], Batch]  # reads all rows in this process
    source: SharedSource
    reader: Reader
    position: int

    def stand_in(self) -> Batch:
        """Returns a batch as large as the whole, made by repeating rank 0's rows."""
        return trees.select_rows(self.own, [row % self.own.rows for row in range(self.rows)])

    def split(
        self, runner: Runner, objective: Objective, kind: str, note: Note | None = None
    ) -> Split | None:
        """Has each replica read and split its share. Returns None if the batch must be whole."""
        keeps_targets = bool(getattr(objective, "shown", None))  # for metrics that run on rank 0
        describe = functools.partial(_described, keeps_targets, note)
        reading = Reading(self.own, self.reader, self.position, describe)
        try:
            parts = runner.split_shares(reading, objective, kind)
        except ReadingError as error:
            self.source.take_over(error.args[0])
            return None
        outline = _joined([part.outline for part in parts])
        return None if outline is None and self.source.needs_like_shares else Split(parts, outline)


def _described(
    keeps_targets: bool, note: Note | None, objective: Objective, part: Batch
) -> tuple[Batch, Any]:
    """Returns the micro-batch with meta tensors in place of all that rank 0 does not need."""

    def without_values(tensor: Tensor) -> Tensor:
        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return meta if tensor.ndim else tensor

    outline = trees.map_tensors(without_values, part)
    if keeps_targets:
        outline = outline._replace(y=part.y)
        if isinstance(part.x, dict):
            outline.x.update({name: part.x[name] for name in LABELS if name in part.x})
    return outline, note and note(objective, part)


def _joined(outlines: list[Batch]) -> Batch | None:
    def form(leaf: Any) -> Any:
        return (leaf.shape[1:], leaf.dtype) if isinstance(leaf, Tensor) else type(leaf)

    def join(*leaves: Any) -> Any:
        if len(set(map(form, leaves))) > 1:
            raise ValueError("The shares were collated into different shapes.")
        if isinstance(first := leaves[0], trees.Rows):
            return trees.Rows(row for rows in leaves for row in rows)
        if not (isinstance(first, Tensor) and first.ndim):
            return first
        if first.is_meta:
            return first.new_empty(sum(map(len, leaves)), *first.shape[1:])
        return torch.cat(leaves)

    try:
        return trees.map_leaves(join, *outlines)
    except ValueError:
        return None


class _DatasetReader(NamedTuple):
    """Reads shares of a map-style data set. Each has a seed of its own."""

    whole: BatchReader
    normaliser: Normaliser
    plan: Plan
    workers: int  # of each replica's loader
    uses_own_data: bool = False

    def shares(self, own_data: Any, replica: int, start: int) -> Iterator[Batch | None]:
        @functools.cache
        def share_of(rows: int) -> slice:
            sizes = [stop - first for first, stop in self.plan.micro_batches(rows)]
            counts = [int(run.sum()) for run in np.array_split(sizes, self.plan.replicas)]
            return slice(sum(counts[:replica]), sum(counts[: replica + 1]))

        whole = self.whole
        groups = [group[share_of(len(group))] for group in whole.groups]
        reader = BatchReader(whole.dataset, whole.collate, groups, rng.mix(whole.seed, replica))
        filled = [at for at in range(start, len(groups)) if len(groups[at])]
        items = iter(reader.items(filled, self.workers) if filled else ())
        for group in groups[start:]:
            yield self.normaliser(next(items)) if len(group) else None


class SharedDataset(DatasetSource, SharedSource):
    """Reads a map-style data set, which is sent to the replicas at the start of each pass."""

    needs_like_shares = True  # since its rows would have been padded or listed together

    def __init__(self, source: DatasetSource, plan: Plan, is_launched: bool) -> None:
        """`plan` divides each batch among the replicas."""
        vars(self).update(vars(source))
        self._plan, self._is_shared = plan, True
        self._machines_replicas = 1 if is_launched else plan.replicas  # which divide the workers

    def read_for_all(self) -> None:
        self._is_shared = False

    def take_over(self, error: BaseException) -> None:
        say(f"rank 0 reads the data for all replicas, since they cannot: {error!r}")
        self.read_for_all()

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Any]:
        whole, workers = self.reader(pass_number), getattr(self.dataset, "num_workers", 0)
        own_workers = -(-workers // self._machines_replicas)
        reader = _DatasetReader(whole, self.normaliser, self._plan, own_workers)
        own, position = reader.shares(None, 0, start), start

        def read_whole(at: int) -> Batch:
            return self.normaliser(whole[at])

        while self._is_shared and (batch := next(own, None)) is not None:
            read, rows = functools.partial(read_whole, position), len(whole.groups[position])
            yield Share(batch, rows, read, self, reader, position)
            position += 1
        del own  # with its workers
        if position < len(whole):
            yield from map(self.normaliser, whole.items(range(position, len(whole)), workers))


def shared_dataset(source: Source, plan: Plan, is_launched: bool) -> Source:
    """Lets the replicas read `source`, if it is a data set whose rows they can collate apart."""
    if not isinstance(source, DatasetSource) or isinstance(source.dataset, list):
        return source
    dataset = source.dataset
    if hasattr(dataset, "collate") and not getattr(dataset, "collate_by_replica", False):
        return source
    return SharedDataset(source, plan, is_launched)
