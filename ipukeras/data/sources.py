"""Sources of batches: arrays, map-style data sets, and streams."""

import contextlib
import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ipukeras.compiler_core import Rows, pinned, rng, trees
from ipukeras.data.batches import Batch, Normaliser, is_array

_CPU = torch.device("cpu")
# These keep apart the streams of random numbers that come from one seed.
_ORDER, _READING = 101, 102


class Source:
    """Yields the batches of one pass over the data, from any position."""

    steps: int | None = None  # batches in a pass, where known
    rows: int | None = None
    batch_size: int | None = None
    seed = 0
    is_repeatable = True
    can_seek = True  # False: reaching a position means reading the batches before it

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        raise NotImplementedError

    def locate(self, pass_number: int, position: int, row: int) -> int | None:
        """Which row of the data a row of a batch is, if that can be told."""
        return None

    def block(self, pass_number: int, position: int, most: int) -> Batch | None:
        """From two to `most` full batches as one, where reading them together is cheap."""
        return None


class IndexedSource(Source):
    """Its batches are functions of (seed, pass, position), which makes a resume exact."""

    rows: int
    steps: int
    batch_size: int

    def __init__(
        self, rows: int, batch_size: int, shuffle: bool, seed: int, normaliser: Normaliser
    ) -> None:
        if rows == 0:
            raise ValueError("The data is empty: it has no rows.")
        self.rows, self.batch_size, self.steps = rows, batch_size, math.ceil(rows / batch_size)
        self.shuffle, self.seed, self.normaliser = shuffle, seed, normaliser

    def order(self, pass_number: int) -> tuple[np.ndarray, np.random.Generator]:
        generator = np.random.default_rng(rng.mix(self.seed, _ORDER, pass_number))
        return generator.permutation(self.rows) if self.shuffle else np.arange(self.rows), generator

    def groups(self, pass_number: int) -> Sequence[Any]:
        """The rows of each batch."""
        order, _ = self.order(pass_number)
        return [order[at : at + self.batch_size] for at in range(0, self.rows, self.batch_size)]

    def locate(self, pass_number: int, position: int, row: int) -> int | None:
        group = self.groups(pass_number)[position]
        return int(group[row]) if row < len(group) else None


def _take(leaf: Any, index: np.ndarray) -> Any:
    """Always a copy, so that a module which works in place cannot change the user's data."""
    if isinstance(leaf, Tensor) and leaf.ndim:
        return leaf.index_select(0, torch.from_numpy(index).to(leaf.device))
    if isinstance(leaf, np.ndarray) and leaf.ndim:
        return np.asarray(leaf[index])
    return Rows(leaf[row] for row in index) if isinstance(leaf, Rows) else leaf


def common_length(data: Batch) -> int:
    lengths: dict[int, str] = {}
    for name, part in zip(("x", "y", "sample_weight"), data, strict=True):

        def note(leaf: Any, name: str = name) -> None:
            if isinstance(leaf, Rows) or (is_array(leaf) and leaf.ndim):
                lengths.setdefault(len(leaf), name)

        trees.map_leaves(note, part)
    if len(lengths) > 1:
        found = " but ".join(f"{name} has {length} rows" for length, name in lengths.items())
        raise ValueError(f"The arrays differ in length: {found}. All need the same first axis.")
    return next(iter(lengths), 0)


class ArraySource(IndexedSource):
    """Gathers each batch by index, so that a memory-mapped array is never read whole."""

    def __init__(self, data: Batch, *arguments: Any) -> None:
        super().__init__(common_length(data), *arguments)
        self.data = data
        self._is_flat = all(part is None or is_array(part) for part in data)
        leaves: list[Any] = []
        trees.map_leaves(leaves.append, data)
        self._has_only_arrays = all(
            each is None or (is_array(each) and each.ndim) for each in leaves
        )
        self._shuffled: tuple[tuple[int, int], np.ndarray] | None = None

    def _rows_of(self, pass_number: int, position: int, count: int = 1) -> np.ndarray:
        if self._shuffled is None or self._shuffled[0] != (self.seed, pass_number):
            self._shuffled = (self.seed, pass_number), self.order(pass_number)[0]
        return self._shuffled[1][position * self.batch_size : (position + count) * self.batch_size]

    def block(self, pass_number: int, position: int, most: int) -> Batch | None:
        count = min(most, self.rows // self.batch_size - position)
        if count < 2 or not self._has_only_arrays:
            return None
        return self.read(self._rows_of(pass_number, position, count))

    def read(self, index: np.ndarray) -> Batch:
        if self._is_flat:
            x, y, weight = self.data
            return self.normaliser.convert(
                Batch(_take(x, index), _take(y, index), _take(weight, index))
            )
        return self.normaliser.convert(trees.map_leaves(lambda leaf: _take(leaf, index), self.data))

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        for position in range(start, self.steps):
            yield self.read(self._rows_of(pass_number, position))


class Collator:
    """torch's collation, except that what cannot be stacked becomes a list of rows."""

    def __init__(self) -> None:
        self._ragged: set[tuple[Any, ...]] = set()

    def __call__(self, rows: Sequence[Any], path: tuple[Any, ...] = ()) -> Any:
        first = rows[0]
        if isinstance(first, Mapping):
            return {key: self([row[key] for row in rows], (*path, key)) for key in first}
        if isinstance(first, tuple) or (isinstance(first, list) and not path):
            return tuple(
                self(column, (*path, n)) for n, column in enumerate(zip(*rows, strict=True))
            )
        if isinstance(first, list):
            try:
                arrays = [np.asarray(row) for row in rows]
            except ValueError:  # ragged within a row
                return Rows(rows)
            is_numeric = all(array.dtype.kind in "biuf" for array in arrays)
            return self(arrays, path) if is_numeric else Rows(rows)
        if is_array(first) and len({row.shape for row in rows}) > 1:
            self._ragged.add(path)
        if path in self._ragged or not isinstance(
            first, (Tensor, np.ndarray, np.number, np.bool_, int, float)
        ):
            return None if first is None else Rows(rows)
        return np.stack(rows) if isinstance(first, np.ndarray) else default_collate(list(rows))


@contextlib.contextmanager
def _all_generators_seeded(seed: int) -> Iterator[None]:
    before = rng.host_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with rng.seeded(seed, _CPU):
            yield
    finally:
        rng.set_host_state(before)


class BatchReader:
    """A data set of whole batches, each read under random generators of its own."""

    def __init__(self, dataset: Any, collate: Any, groups: Sequence[Any], seed: int) -> None:
        self.dataset, self.collate, self.groups, self.seed = dataset, collate, groups, seed

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, position: int) -> Any:
        index = [int(row) for row in self.groups[position]]
        with _all_generators_seeded(rng.mix(self.seed, position)):
            if fetch := getattr(self.dataset, "__getitems__", None):
                return self.collate(fetch(index))
            return self.collate([self.dataset[row] for row in index])

    def items(self, positions: Sequence[int], workers: int) -> Iterable[Any]:
        if not workers:
            return map(self.__getitem__, positions)
        loader: DataLoader[Any] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=positions,
            num_workers=workers,
            collate_fn=_Parcel,
            pin_memory=torch.cuda.is_initialized(),  # in a thread, while the GPU works
            generator=torch.Generator(),  # or it would draw from the user's
        )
        return map(operator.attrgetter("batch"), loader)


class _Parcel:
    """Keeps a batch's nesting from the loader, which would turn its tuples into lists."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def pin_memory(self) -> "_Parcel":
        return _Parcel(trees.map_tensors(pinned, self.batch))


class DatasetSource(IndexedSource):
    """A map-style data set, with its optional `collate`, `group_rows`, `set_epoch` and workers."""

    def __init__(self, dataset: Any, keeps_order: bool, *arguments: Any) -> None:
        super().__init__(len(dataset), *arguments)
        self.dataset = dataset
        self._collate = getattr(dataset, "collate", None) or Collator()
        self._group_rows = None if keeps_order else getattr(dataset, "group_rows", None)

    def groups(self, pass_number: int) -> Sequence[Any]:
        if self._group_rows is None:
            return super().groups(pass_number)
        order, generator = self.order(pass_number)
        groups = self._group_rows(order, self.batch_size, generator)
        if len(groups) != self.steps or sum(map(len, groups)) != self.rows:
            raise ValueError(f"group_rows must put all {self.rows} rows in {self.steps} batches.")
        return groups

    def reader(self, pass_number: int) -> BatchReader:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(pass_number)
        seed = rng.mix(self.seed, _READING, pass_number)
        return BatchReader(self.dataset, self._collate, self.groups(pass_number), seed)

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        reader = self.reader(pass_number)
        for item in reader.items(range(start, self.steps), getattr(self.dataset, "num_workers", 0)):
            yield self.normaliser(item)


class StreamSource(Source):
    """Anything that yields batches. `open_pass` is given the pass's number."""

    can_seek = False

    def __init__(
        self,
        open_pass: Callable[[int], Iterable[Any]],
        steps: int | None,
        is_repeatable: bool,
        normaliser: Normaliser,
    ) -> None:
        self._open, self.steps, self.is_repeatable = open_pass, steps, is_repeatable
        self.normaliser = normaliser

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        for item in itertools.islice(self._open(pass_number), start, None):
            yield self.normaliser(item)


class LoaderSource(StreamSource):
    def __init__(self, loader: Any, steps: int | None, seed: int, normaliser: Normaliser) -> None:
        super().__init__(self._open_loader, steps, True, normaliser)
        self.loader, self.seed, self.batch_size = loader, seed, loader.batch_size

    def _open_loader(self, pass_number: int) -> Iterator[Any]:
        for owner in (self.loader.sampler, self.loader.batch_sampler, self.loader.dataset):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(pass_number)
        # A loader draws its order as it starts, so that part runs under our seed.
        with rng.seeded(rng.mix(self.seed, _ORDER, pass_number), _CPU):
            items = iter(self.loader)
            first = list(itertools.islice(items, 1))
        yield from first
        yield from items


def rows_pass(dataset: Any, batch_size: int, pass_number: int) -> Iterator[Any]:
    """Batches the rows of an iterable data set."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(pass_number)
    collate, rows = getattr(dataset, "collate", None) or Collator(), iter(dataset)
    while group := list(itertools.islice(rows, batch_size)):
        yield collate(group)
