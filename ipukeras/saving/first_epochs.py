"""Hashes the rows of a run's first epoch as they go by, which proves two runs' data the same.

A fingerprint is taken before the run, and reads only a part. It can show that data differs, but
never that it is the same.
"""

import functools
import numbers
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ipukeras.compiler_core import Rows, as_bytes, log, trees
from ipukeras.data import Batch, sources
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.engine.validation import prefix
from ipukeras.saving import fingerprints
from ipukeras.saving.data_copies import copy_of

_ROWS_PROBED = 8


class Record(NamedTuple):
    """Checkpoints store it as a list."""

    rows: int  # a hash that is the same in any order, and in any batches
    is_whole: bool  # whether the epoch reached the end of the data
    draws: int  # a hash of all that decides the order, the batches and the random numbers


class _Regularity(NamedTuple):
    follows_seed: bool  # one seed always gives the same rows
    is_constant: bool  # so does any other seed, in any batches


def _bytes_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return as_bytes(value.detach().to_dense().contiguous()).cpu().numpy()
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
        if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == len(hashes):
            rows = _bytes_of(leaf).reshape(len(leaf), leaf.numel() * leaf.itemsize // len(leaf))
        elif isinstance(leaf, Rows) and len(leaf) == len(hashes):
            rows = map(_bytes_of, leaf)
        else:
            rows = [_bytes_of(leaf)] * len(hashes)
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


class FirstEpoch:
    """A `sources.Watcher`. It has no record until the epoch ends, or if it missed any rows."""

    def __init__(self, source: sources.Source, seed: int, is_scored: bool) -> None:
        self.record: Record | None = None
        self._source, self._seed, self._is_scored = source, seed, is_scored
        self._sum = 0
        source.watcher = self

    def add(self, batch: Batch) -> None:
        self._source.watcher = None
        with log.tolerating("a batch cannot be hashed"):
            self._sum += _hash(batch)
            self._source.watcher = self

    def finish(self, pass_number: int, batches: int, is_whole: bool) -> None:
        draws = repr([self._seed, self._source.batch_size, pass_number, batches])
        self.adopt([self._sum % 2**63, is_whole, zlib.crc32(draws.encode())])

    def adopt(self, record: list[Any] | None) -> None:
        self.record, self._source.watcher = Record(*record) if record else None, None

    def proves(self, stored: list[Any] | None, needs_whole: bool) -> bool:
        """Whether another run's record is of the same rows."""
        if not (self.record and stored) or self.record.rows != (other := Record(*stored)).rows:
            return False
        return not needs_whole or (self.record.is_whole and other.is_whole)

    def refutes(self, stored: list[Any] | None) -> bool:
        """Whether its rows differ for another reason than augmentation, padding or sampling."""
        if not (self.record and stored) or self.record.rows == (other := Record(*stored)).rows:
            return False
        if self.record.draws == other.draws:
            return self._regularity.follows_seed
        are_whole = self.record.is_whole and other.is_whole
        return (self._is_scored or are_whole) and self._regularity.is_constant

    @functools.cached_property
    def _regularity(self) -> _Regularity:
        if isinstance(self._source, sources.ArraySource):
            with copy_of(self._source) as (copied, _):
                return _probe(lambda index, _: copied.read(index), copied.rows)
        if (dataset := fingerprints.indexed_dataset(self._source)) is None:
            # A stream cannot be probed, and only training data is usually augmented.
            return _Regularity(follows_seed=True, is_constant=self._is_scored)
        with log.tolerating("the data set cannot be read again"):
            return _probe_dataset(self._source, dataset)
        return _Regularity(follows_seed=False, is_constant=False)


def watch(fit: FitLoop) -> dict[str, FirstEpoch]:
    """Returns one for each set of rows, by the prefix of its scores."""
    held_out, seed = fit.validation.sources if fit.validation else {}, fit.setup.seed
    found = {prefix(name): FirstEpoch(each, seed, True) for name, each in held_out.items()}
    return {"": FirstEpoch(fit.feed.source, seed, is_scored=not held_out), **found}
