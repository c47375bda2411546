"""Hashes the rows of a run's first epoch as they go by, to tell whether two scores compare.

A fingerprint is taken before the run, and so reads only a part of the data.
"""

import functools
import numbers
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ipukeras.compiler_core import Rows, as_bytes, log, rng, trees
from ipukeras.data import Batch, sources
from ipukeras.data.batches import has_rows
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.engine.validation import prefix
from ipukeras.saving import fingerprints
from ipukeras.saving.data_copies import copy_of

_ROWS_PROBED = 32


class Record(NamedTuple):
    """Checkpoints store it as a list."""

    rows: int  # a hash that is the same in any order, and in any batches
    is_whole: bool  # whether the epoch reached the end of the data
    draws: int  # a hash of all that decides the order, the batches and the random numbers


class _Regularity(NamedTuple):
    follows_seed: bool  # one seed always gives the same rows
    is_constant: bool  # so does any other seed, in any batches


def _bytes_of(value: Any) -> Any:
    if isinstance(value, Tensor) and value.layout is not torch.strided:
        entries = value.detach().to_sparse_coo().coalesce()
        return _bytes_of([entries.indices(), entries.values()])
    if isinstance(value, Tensor):
        return as_bytes(value.detach().contiguous()).cpu().numpy()
    if value is None or isinstance(value, (*fingerprints.AS_TEXT, numbers.Number)):
        return ascii(value).encode()
    if isinstance(value, Rows):
        value = list(value)
    if (leaves := trees.leaves(value)) and leaves[0] is value:
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise TypeError(f"A {type(value).__name__} shows no values.")
        return array.tobytes()
    return repr([zlib.crc32(_bytes_of(leaf)) for leaf in leaves]).encode()


def _hash(batch: Batch) -> int:
    """Adds up the hashes of its rows. Squares keep two changes from cancelling each other."""
    hashes = [0] * batch.rows
    for leaf in trees.leaves(batch):
        rows: Iterable[Any]
        if leaf is None:
            continue
        is_by_row = has_rows(leaf) and len(leaf) == len(hashes)
        if is_by_row and isinstance(leaf, Rows):
            rows = map(_bytes_of, leaf)
        elif is_by_row and isinstance(leaf, Tensor) and leaf.layout is torch.strided:
            rows = _bytes_of(leaf).reshape(len(leaf), leaf.nbytes // len(leaf))
        else:  # such as a graph's edges
            rows = [zlib.crc32(_bytes_of(leaf)).to_bytes(4)] * len(hashes)
        hashes = list(map(zlib.crc32, rows, hashes))
    return sum((each + 1) ** 2 for each in hashes)


def _probe(read: Callable[[np.ndarray, int], Batch], rows: int) -> _Regularity:
    """Reads a few rows twice as one batch, and then one by one under another seed."""
    index = np.linspace(0, rows - 1, _ROWS_PROBED).astype(np.int64)
    first, again = _hash(read(index, 0)), _hash(read(index, 0))
    apart = sum(_hash(read(row, 1)) for row in index[:, None])
    return _Regularity(follows_seed=first == again, is_constant=first == apart)


def _probe_dataset(source: Any, dataset: Any) -> _Regularity:
    loader = getattr(source, "loader", None)
    collate = source.collate if loader is None else loader.collate_fn
    parts = types.SimpleNamespace(dataset=dataset, collate=collate, normaliser=source.normaliser)
    with copy_of(parts) as (copied, is_readable):
        if not is_readable:
            return _Regularity(follows_seed=False, is_constant=False)

        def read(index: np.ndarray, seed: int) -> Batch:
            reader = sources.BatchReader(copied.dataset, copied.collate, [index], seed)
            return copied.normaliser(reader[0])

        found = _probe(read, len(copied.dataset))
    varies = bool(sources.epoch_takers(dataset))
    if loader is not None:
        varies |= any(getattr(each, "drop_last", False) for each in sources.wrapped_in(loader))
        varies |= fingerprints.of_sampler(loader, second_seed=1).get("drawn", [None]) == [None]
    return found._replace(is_constant=False) if varies else found


def _generators(source: sources.Source) -> list[int]:
    """Hashes the state of each that its rows may draw on, and that `fit` does not seed."""
    if not isinstance(source, sources.StreamSource):
        return []
    with rng.exclusive():
        states = [*rng.host_state(), *map(torch.Generator.get_state, source.generators())]
    return [zlib.crc32(_bytes_of(state)) for state in states]


class FirstEpoch:
    """A `sources.Watcher`. It has no record until the epoch ends, or if it missed any rows."""

    def __init__(self, source: sources.Source, setup: TrainingSetup, is_scored: bool) -> None:
        self.record: Record | None = None
        self.source, self._setup, self._is_scored = source, setup, is_scored
        self._sum, self._batches, self._generators = 0, 0, _generators(source)
        source.watcher = self

    def add(self, rows: Batch, start: int, stop: int) -> None:
        if start < self._batches:  # it was read before the backup too
            return
        self.source.watcher = None
        with log.tolerating("a batch cannot be hashed"):
            if start == self._batches:
                self._sum, self._batches = (self._sum + _hash(rows)) % 2**63, stop
                self.source.watcher = self

    def finish(self, pass_number: int, batches: int, is_whole: bool) -> None:
        source = self.source
        pairs = zip(self._generators, _generators(source), strict=False)
        used = [before for before, now in pairs if before != now]
        workers = getattr(source.told, "num_workers", 0)
        draws = repr([self._setup.seed, used, workers, source.batch_size, pass_number, batches])
        if batches == self._batches:
            self.record = Record(self._sum, is_whole, zlib.crc32(draws.encode()))
        self.source.watcher = None

    def state_dict(self) -> dict[str, Any]:
        so_far = [self._sum, self._batches, self._generators]
        is_open = self.source.watcher is not None
        return {"record": self.record and list(self.record), "so_far": so_far if is_open else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record = state["record"] and Record(*state["record"])
        self.source.watcher = self if state["so_far"] else None
        self._sum, self._batches, self._generators = state["so_far"] or (0, 0, [])

    def proves(self, stored: list[Any] | None, needs_whole: bool) -> bool:
        """Whether another run's record is of the same rows."""
        if not (self.record and stored) or self.record.rows != (other := Record(*stored)).rows:
            return False
        return not needs_whole or (self.record.is_whole and other.is_whole)

    def refutes(self, stored: list[Any] | None) -> bool:
        """Whether its rows are others, which augmentation, padding or sampling cannot explain."""
        if not (self.record and stored) or self.record.rows == (other := Record(*stored)).rows:
            return False
        if self.record.draws == other.draws:
            return self._regularity.follows_seed
        are_whole = self.record.is_whole and other.is_whole
        return (self._is_scored or are_whole) and self._regularity.is_constant

    @functools.cached_property
    def _regularity(self) -> _Regularity:
        if isinstance(self.source, sources.ArraySource):
            with copy_of(self.source) as (copied, _):
                return _probe(lambda index, _: copied.read(index), copied.rows)
        if (dataset := fingerprints.indexed_dataset(self.source)) is None:
            # A stream cannot be probed, and only training data is usually augmented.
            return _Regularity(follows_seed=True, is_constant=self._is_scored)
        with log.tolerating("the data set cannot be read again"):
            return _probe_dataset(self.source, dataset)
        return _Regularity(follows_seed=False, is_constant=False)


def watch(fit: FitLoop) -> dict[str, FirstEpoch]:
    """Returns one for each set of rows, by the prefix of its scores."""
    held_out = fit.validation.sources if fit.validation else {}
    found = {prefix(name): FirstEpoch(each, fit.setup, True) for name, each in held_out.items()}
    return {"": FirstEpoch(fit.feed.source, fit.setup, is_scored=not held_out), **found}
