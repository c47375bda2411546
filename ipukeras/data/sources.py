"""Sources of batches: arrays, map-style data sets, and streams."""

import contextlib
import copy
import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from ipukeras import integrations
from ipukeras.compiler_core import Rows, pinned, rng, torch_private, trees
from ipukeras.data.batches import Batch, Normaliser, has_rows, is_array, take

_CPU = torch.device("cpu")
# These keep apart the streams of random numbers that come from one seed.
_ORDER, _READING = 101, 102


class RowTrial(Protocol):
    """Tells whether a last batch of one row must join the batch before it."""

    def is_worthwhile(self) -> bool: ...

    def fails(self, row: Batch) -> bool: ...


class Watcher(Protocol):
    """Is shown the batches of a source's first epoch."""

    def add(self, rows: Batch, start: int, stop: int) -> None:
        """They are those of the batches from `start` to `stop`."""

    def finish(self, pass_number: int, batches: int, is_whole: bool) -> None: ...


class Source:
    """Yields the batches of one pass over the data, from any position."""

    normaliser: Normaliser
    steps: int | None = None  # batches in the newest pass, where known
    rows: int | None = None
    batch_size: int | None = None
    seed = 0
    is_repeatable = True
    has_blocks = False
    has_default_size = False  # nobody has asked for its batches to be as they are
    is_for_gpu = False  # set by the loop that reads it
    makes_copies = False  # no later batch can overwrite the tensors of an earlier one
    can_seek = True  # False: reaching a position means reading the batches before it
    must_repeat = False  # after a resume; set by a run that makes backups
    trial: RowTrial | None = None
    watcher: Watcher | None = None
    told: Any = None  # the data set or loader whose `set_epoch` is called

    def begin_pass(self, pass_number: int) -> None:
        """Tells the data which pass it is, and only then takes its length."""
        tell_epoch(self.told, pass_number)
        self.measure()

    def measure(self) -> None:
        """Sets `steps` and `rows`."""
        raise NotImplementedError

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        raise NotImplementedError

    def generators(self) -> list[torch.Generator]:
        """Those of its own that its order depends on."""
        return []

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

    def __init__(self, batch_size: int, shuffle: bool, seed: int, normaliser: Normaliser) -> None:
        self.batch_size, self.shuffle = batch_size, shuffle
        self.seed, self.normaliser = seed, normaliser
        self.measure()

    def _count(self, rows: int) -> None:
        if rows == 0:
            raise ValueError("The data is empty: it has no rows.")
        self.rows, self.steps = rows, math.ceil(rows / self.batch_size)
        self._joins = False  # whether a batch of one row becomes a part of its neighbour

    def _fails_alone(self, read_row: Callable[[], Batch]) -> bool:
        trial = self.trial if 1 < self.batch_size < self.rows else None
        return trial is not None and trial.is_worthwhile() and trial.fails(read_row())

    def order(self, pass_number: int) -> tuple[np.ndarray, np.random.Generator]:
        generator = np.random.default_rng(rng.mix(self.seed, _ORDER, pass_number))
        return generator.permutation(self.rows) if self.shuffle else np.arange(self.rows), generator

    def groups(self, pass_number: int) -> Sequence[Any]:
        """The rows of each batch, before any are joined."""
        order, _ = self.order(pass_number)
        return [order[at : at + self.batch_size] for at in range(0, self.rows, self.batch_size)]

    def _joined(self, groups: Sequence[Any]) -> Sequence[Any]:
        if not self._joins:
            return groups
        joined = [groups[0]]
        for group in groups[1:]:
            is_joined = 1 in (len(group), len(joined[-1]))
            joined.append(np.concatenate([joined.pop(), group]) if is_joined else group)
        return joined

    def locate(self, pass_number: int, position: int, row: int) -> int | None:
        group = self._joined(self.groups(pass_number))[position]
        return int(group[row]) if row < len(group) else None


def common_length(data: Batch) -> int:
    lengths: dict[int, str] = {}
    for name, part in zip(("x", "y", "sample_weight"), data, strict=True):
        for leaf in (part,) if part is None or is_array(part) else trees.leaves(part):
            if has_rows(leaf):
                lengths.setdefault(len(leaf), name)
    if len(lengths) > 1:
        found = " but ".join(f"{name} has {length} rows" for length, name in lengths.items())
        raise ValueError(f"The arrays differ in length: {found}. All need the same first axis.")
    return next(iter(lengths), 0)


class ArraySource(IndexedSource):
    """Gathers each batch by index, so that a memory-mapped array is never read whole."""

    makes_copies = True

    def __init__(self, data: Batch, *arguments: Any) -> None:
        self.data = data
        super().__init__(*arguments)
        self._is_flat = all(part is None or is_array(part) for part in data)
        leaves = trees.leaves(data)
        self.has_blocks = all(each is None or (is_array(each) and each.ndim) for each in leaves)
        self._shuffled: tuple[tuple[int, int], np.ndarray] | None = None

    def measure(self) -> None:
        self._count(common_length(self.data))

    def _rows_of(self, pass_number: int, position: int, count: int = 1) -> np.ndarray:
        if self._shuffled is None or self._shuffled[0] != (self.seed, pass_number):
            self._shuffled = (self.seed, pass_number), self.order(pass_number)[0]
        stop = (position + count) * self.batch_size if position + count < self.steps else None
        return self._shuffled[1][position * self.batch_size : stop]

    def block(self, pass_number: int, position: int, most: int) -> Batch | None:
        count = min(most, self.rows // self.batch_size - self._joins - position)
        if count < 2 or not self.has_blocks:
            return None
        return self.read(self._rows_of(pass_number, position, count))

    def read(self, index: np.ndarray) -> Batch:
        if self._is_flat:
            x, y, weight = self.data
            weight = None if weight is None else take(weight, index)
            return self.normaliser.convert(Batch(take(x, index), take(y, index), weight))
        return self.normaliser.convert(trees.map_leaves(lambda leaf: take(leaf, index), self.data))

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        self.measure()
        if self.rows % self.batch_size == 1:
            last = self._rows_of(pass_number, self.steps - 1)
            self._joins = self._fails_alone(lambda: self.read(last))
            self.steps -= self._joins
        for position in range(start, self.steps):
            yield self.read(self._rows_of(pass_number, position))


def _registered_types() -> tuple[Any, ...]:
    """Those that the user or a library has taught `default_collate`."""
    functions = torch_private.collate_functions().items()
    return tuple(
        kind for kind, function in functions if not function.__module__.startswith("torch.")
    )


class Collator:
    """torch's collation, except that what cannot be stacked becomes a list of rows."""

    def __init__(self) -> None:
        self._ragged: set[tuple[Any, ...]] = set()

    def _are_parts(self, rows: Sequence[Any], path: tuple[Any, ...]) -> bool:
        """A list of tensors holds several inputs, such as two views, unless its length varies."""
        if len(set(map(len, rows))) > 1 and path:
            self._ragged.add(path)
        return not path or (path not in self._ragged and any(map(is_array, rows[0][:1])))

    def __call__(self, rows: Sequence[Any], path: tuple[Any, ...] = ()) -> Any:
        first = rows[0]
        if isinstance(first, Mapping):
            return {key: self([row[key] for row in rows], (*path, key)) for key in first}
        if isinstance(first, tuple) or (isinstance(first, list) and self._are_parts(rows, path)):
            columns = enumerate(zip(*rows, strict=True))
            parts = [self(column, (*path, number)) for number, column in columns]
            if path and hasattr(first, "_fields"):
                return type(first)(*parts)
            return parts if path and isinstance(first, list) else tuple(parts)
        if not is_array(first) and isinstance(first, _registered_types()):
            return default_collate(list(rows))
        if not is_array(first) and hasattr(first, "__array__") and integrations.is_container(first):
            return self(list(map(np.asarray, rows)), path)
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
        if isinstance(first, Tensor) and first.is_sparse:  # which torch refuses to collate
            return torch.stack(list(rows))
        return np.stack(rows) if isinstance(first, np.ndarray) else default_collate(list(rows))


@contextlib.contextmanager
def all_generators_seeded(seed: int) -> Iterator[None]:
    with rng.preserved([_CPU]):
        rng.seed_all(seed, _CPU)
        yield


class BatchReader:
    """A data set of whole batches, each read under random generators of its own."""

    def __init__(self, dataset: Any, collate: Any, groups: Sequence[Any], seed: int) -> None:
        self.dataset, self.collate, self.groups, self.seed = dataset, collate, groups, seed

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, position: int) -> Any:
        index = [int(row) for row in self.groups[position]]
        with all_generators_seeded(rng.mix(self.seed, position)):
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


def wrapped_in(outer: Any) -> Iterator[Any]:
    """A loader, sampler or data set, and those that it wraps, as `Subset` and `BatchSampler` do."""
    yield outer
    attributes = getattr(outer, "__dict__", {})
    inner = [attributes.get(name) for name in ("dataset", "sampler", "batch_sampler")]
    for each in (*inner, *(outer.datasets if isinstance(outer, ConcatDataset) else ())):
        if each is not None and each is not outer:
            yield from wrapped_in(each)


def epoch_takers(outer: Any) -> dict[int, Any]:
    """Those in `outer` that have `set_epoch`, by identity."""
    return {id(each): each for each in wrapped_in(outer) if hasattr(each, "set_epoch")}


def tell_epoch(outer: Any, pass_number: int) -> None:
    for each in epoch_takers(outer).values():
        each.set_epoch(pass_number)


class DatasetSource(IndexedSource):
    """A map-style data set, with its optional `collate`, `group_rows`, `set_epoch` and workers."""

    def __init__(self, dataset: Any, keeps_order: bool, *arguments: Any) -> None:
        self.dataset = self.told = dataset
        super().__init__(*arguments)
        self.collate = getattr(dataset, "collate", None) or Collator()
        self.makes_copies = bool(getattr(dataset, "num_workers", 0))
        self._group_rows = None if keeps_order else getattr(dataset, "group_rows", None)

    def measure(self) -> None:
        self._count(len(self.dataset))

    def groups(self, pass_number: int) -> Sequence[Any]:
        if self._group_rows is None:
            return super().groups(pass_number)
        order, generator = self.order(pass_number)
        groups = self._group_rows(order, self.batch_size, generator)
        steps = math.ceil(self.rows / self.batch_size)
        if len(groups) != steps or sum(map(len, groups)) != self.rows:
            raise ValueError(f"group_rows must put all {self.rows} rows in {steps} batches.")
        return groups

    def reader(self, pass_number: int) -> BatchReader:
        """Begins a pass."""
        self.begin_pass(pass_number)
        seed = rng.mix(self.seed, _READING, pass_number)
        reader = BatchReader(self.dataset, self.collate, self.groups(pass_number), seed)
        if single := [at for at, group in enumerate(reader.groups) if len(group) == 1]:
            self._joins = self._fails_alone(lambda: self.normaliser(reader[single[-1]]))
        reader.groups = self._joined(reader.groups)
        self.steps = len(reader.groups)
        return reader

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        reader, workers = self.reader(pass_number), getattr(self.dataset, "num_workers", 0)
        for item in reader.items(range(start, len(reader)), workers):
            yield self.normaliser(item)


class StreamSource(Source):
    """Anything that yields batches, or a function that returns such a thing."""

    can_seek = False

    def __init__(self, stream: Any, normaliser: Normaliser) -> None:
        self.stream, self.normaliser = stream, normaliser
        self.is_repeatable = not isinstance(stream, Iterator)
        self.measure()

    def measure(self) -> None:
        try:
            self.steps = len(self.stream)
        except TypeError:
            self.steps = None

    def _items(self, pass_number: int) -> Iterable[Any]:
        return self.stream if isinstance(self.stream, Iterable) else self.stream()

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        self.begin_pass(pass_number)
        for item in itertools.islice(self._items(pass_number), start, None):
            yield self.normaliser(item)


class RowSource(StreamSource):
    """Batches the rows of an iterable data set."""

    def __init__(self, dataset: Any, size: int, normaliser: Normaliser) -> None:
        self.told, self._size = dataset, size
        super().__init__(dataset, normaliser)
        self.is_repeatable = True

    def measure(self) -> None:
        is_sized = isinstance(self.stream, Sized)
        self.steps = math.ceil(len(self.stream) / self._size) if is_sized else None

    def _fails_alone(self, row: Any, collate: Any) -> bool:
        if self._size == 1 or self.trial is None or not self.trial.is_worthwhile():
            return False
        with all_generators_seeded(0):
            batch = self.normaliser(collate([copy.deepcopy(row)]))
        return self.trial.fails(batch)

    def _items(self, pass_number: int) -> Iterator[Any]:
        collate, rows = getattr(self.stream, "collate", None) or Collator(), iter(self.stream)
        ahead = list(itertools.islice(rows, 1))
        # The end shows only two rows ahead, so the first row says whether to read that far.
        may_join = not self.steps or (self.steps > 1 and len(self.stream) % self._size == 1)
        may_join = may_join and bool(ahead) and self._fails_alone(ahead[0], collate)
        self.steps = self.steps and self.steps - may_join
        while group := [*ahead, *itertools.islice(rows, self._size - len(ahead))]:
            ahead = list(itertools.islice(rows, 2 * may_join))
            if len(ahead) == 1 and self._fails_alone(ahead[0], collate):
                group.append(ahead.pop())
            yield collate(group)


class SequenceSource(StreamSource):
    """Keras's `PyDataset` and `Sequence`, whose items are whole batches."""

    def __init__(self, sequence: Any, shuffle: bool, seed: int, normaliser: Normaliser) -> None:
        super().__init__(sequence, normaliser)
        self.shuffle, self.seed = shuffle, seed

    def _items(self, pass_number: int) -> Iterator[Any]:
        order = list(range(len(self.stream)))
        if self.shuffle:
            random.Random(rng.mix(self.seed, _ORDER, pass_number)).shuffle(order)
        yield from map(self.stream.__getitem__, order)
        self.stream.on_epoch_end()


class _WholeBatches:
    """A `TensorDataset` that gathers a batch at once, where torch would stack it row by row."""

    def __init__(self, dataset: TensorDataset) -> None:
        self._tensors = dataset.tensors

    def __getitems__(self, rows: Sequence[int]) -> list[Tensor]:
        index = np.array(rows, np.int64)
        index = np.where(index < 0, index + len(self._tensors[0]), index)
        return [take(tensor, index).contiguous() for tensor in self._tensors]

    @classmethod
    def behind(cls, loader: Any) -> Any:
        """A loader of the same batches."""
        is_plain = (type(loader), type(loader.dataset)) == (DataLoader, TensorDataset)
        if not (is_plain and loader.collate_fn is default_collate) or loader.num_workers:
            return loader
        if loader.batch_size is None or any(
            t.layout is not torch.strided for t in loader.dataset.tensors
        ):
            return loader
        faster = copy.copy(loader)
        vars(faster).update(dataset=cls(loader.dataset), collate_fn=list)
        return faster


class LoaderSource(StreamSource):
    def __init__(self, loader: Any, seed: int, normaliser: Normaliser) -> None:
        super().__init__(loader, normaliser)
        self.loader = self.told = loader
        self.seed, self.batch_size, self.is_repeatable = seed, loader.batch_size, True
        self.makes_copies = bool(loader.num_workers)
        self.is_stateful = hasattr(loader, "load_state_dict")  # as torchdata's is
        self._is_placed = False  # by its own state, so that it needs no replay

    def generators(self) -> list[torch.Generator]:
        found = (getattr(each, "generator", None) for each in wrapped_in(self.loader))
        return [each for each in found if isinstance(each, torch.Generator)]

    def place(self, state: dict[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._is_placed = True

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        is_placed, self._is_placed = self._is_placed, False
        if is_placed and start:
            self.begin_pass(pass_number)
            return map(self.normaliser, self._items(pass_number, start))
        return super().batches(pass_number, start)

    def _items(self, pass_number: int, start: int = 0) -> Iterator[Any]:
        loader = self.loader
        # Persistent workers keep their first copy of the data set, and their first seeds.
        needs_new_workers = self.must_repeat or epoch_takers(loader.dataset)
        # A loader draws its order as it starts, so that part runs under our seed.
        seed, reading = rng.mix(self.seed, _ORDER, pass_number), _WholeBatches.behind(loader)
        with rng.seeded(seed, _CPU):
            persists = loader.persistent_workers
            try:
                vars(loader)["persistent_workers"] = persists and not needs_new_workers
                items = iter(reading)
                first = list(itertools.islice(items, int(not start)))
            finally:
                vars(loader)["persistent_workers"] = persists
        yield from first
        # No other thread could borrow the generators while this one waits for workers or a stream.
        if (
            loader.num_workers
            or reading is not loader
            or isinstance(loader.dataset, IterableDataset)
        ):
            yield from items
            return
        for position in itertools.count(start or 1):
            with rng.seeded(rng.mix(seed, position), _CPU):
                found = list(itertools.islice(items, 1))
            if not found:
                return
            yield found.pop()
