"""A loader with a `DistributedSampler` gives one rank's rows, and a step needs them all."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ipukeras.compiler_core import Outline, Plan, WideReach, rng, say
from ipukeras.data.batches import Batch, Normaliser
from ipukeras.data.shares import Share, SharedSource
from ipukeras.data.sources import (
    LoaderSource,
    Source,
    all_generators_seeded,
    tell_epoch,
    wrapped_in,
)

# A list or an array with more members is only sampled for changes.
_MOST_WATCHED_BETWEEN_EPOCHS, _MOST_WATCHED_BETWEEN_BATCHES = 2**22, 2**8


class _AllRanks:
    """Yields the ranks' rows in turn, without the repeats that make their shares equal."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)

    def __len__(self) -> int:
        sampler = self._sampler
        total = len(sampler) * sampler.num_replicas
        is_stock = type(sampler).__iter__ is DistributedSampler.__iter__
        return min(total, len(sampler.dataset)) if is_stock else total

    def __iter__(self) -> Iterator[int]:
        samplers = [copy.copy(self._sampler) for _ in range(self._sampler.num_replicas)]
        for rank, sampler in enumerate(samplers):
            sampler.rank = rank
        rows = itertools.chain.from_iterable(zip(*samplers, strict=False))
        return itertools.islice(rows, len(self))


def _sampler_in(loader: Any) -> Any:
    return next((each for each in wrapped_in(loader) if isinstance(each, DistributedSampler)), None)


def for_all_ranks(source: Source) -> Source:
    """Returns a source of whole batches, which have the loader's `batch_size` from each rank."""
    if not isinstance(source, LoaderSource):
        return source
    if (sampler := _sampler_in(source.loader)) is None or sampler.num_replicas == 1:
        return source
    batches, ranks = source.loader.batch_sampler, sampler.num_replicas
    if not (isinstance(batches, BatchSampler) and batches.sampler is sampler):
        raise ValueError(
            "The loader has a DistributedSampler inside a batch sampler of its own, so it would "
            "give only one rank's rows. Give that an ordinary sampler: fit divides each batch."
        )
    loader, everyone = copy.copy(source.loader), _AllRanks(sampler)
    size = batches.batch_size * ranks
    joined = BatchSampler(everyone, size, batches.drop_last)
    vars(loader).update(sampler=everyone, batch_sampler=joined, batch_size=size, _iterator=None)
    return LoaderSource(loader, source.seed, source.normaliser)


def _seeded(batches: Iterator[Batch], seed: int, first: int = 0) -> Iterator[Batch]:
    """Reads each batch under a seed of its own, so that a resume draws the same numbers."""
    for position in itertools.count(first):
        with all_generators_seeded(rng.mix(seed, position)):
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


class _LoaderReader(NamedTuple):
    """Reads one pass over the loader that a rank's own script has made."""

    number: int
    seed: int
    shape: tuple[int, int | None]  # the loader's batches and their size, the same on every rank
    normaliser: Normaliser
    must_repeat: bool
    uses_own_data: bool = True

    def shares(self, loader: Any, rank: int, start: int) -> Iterator[Batch]:
        sampler = _sampler_in(loader) if isinstance(loader, DataLoader) else None
        tell_epoch(loader, self.number)
        if sampler is None or (sampler.rank, len(loader), loader.batch_size) != (rank, *self.shape):
            raise ValueError(
                f"Rank 0's loader has a DistributedSampler, so rank {rank} must give fit such a "
                f"loader too: for rank {rank}, with {self.shape[0]} batches of {self.shape[1]}."
            )
        if loader.generator is not None and self.must_repeat:  # no backup would hold its state
            loader = copy.copy(loader)
            vars(loader)["generator"] = None
        source = LoaderSource(loader, rng.mix(self.seed, rank), self.normaliser)
        source.must_repeat = self.must_repeat
        batches = _seeded(source.batches(self.number), rng.mix(source.seed, self.number))
        yield from itertools.islice(batches, start, None)


class SharedLoader(LoaderSource, SharedSource):
    """Reads rank 0's loader, while each other rank reads its own.

    A short last batch comes whole, and so does every batch from `whole_from` on.
    """

    has_diverged = False  # whether this process's data differs from the others', for any later fit

    def __init__(self, own: LoaderSource, everyone: LoaderSource) -> None:
        self._everyone = everyone.loader
        super().__init__(own.loader, own.seed, own.normaliser)
        self.batch_size, self._ranks = everyone.batch_size, _sampler_in(own.loader).num_replicas
        self.whole_from = (0, 0) if self.has_diverged else None  # a pass, and a position in it
        self._unread = 0, 0
        self._watched: WideReach | None = None

    def measure(self) -> None:
        self.steps = len(self._everyone)
        self._full_batches = len(self._everyone.sampler) // self._everyone.batch_size

    def _is_shared(self, pass_number: int, position: int) -> bool:
        is_early = self.whole_from is None or (pass_number, position) < self.whole_from
        return is_early and position < self._full_batches

    def read_for_all(self) -> None:
        self.whole_from = self.whole_from or self._unread

    @contextlib.contextmanager
    def watching(self, hook: str) -> Iterator[None]:
        """Spans a hook of the user's. It runs only here, so no other rank's data would follow."""
        if self.whole_from is not None:
            yield
            return
        loader, is_frequent = self.loader, "batch" in hook
        functions = loader.collate_fn, loader.worker_init_fn
        if self._watched is None or not is_frequent:
            self._watched = WideReach(loader.dataset, *functions)
        most = _MOST_WATCHED_BETWEEN_BATCHES if is_frequent else _MOST_WATCHED_BETWEEN_EPOCHS
        before = Outline.of(self._watched, most)
        yield
        is_replaced = functions != (loader.collate_fn, loader.worker_init_fn)
        if is_replaced or not before.matches(Outline.of(self._watched, most)):
            say(f"a callback has changed the data in {hook}, so rank 0 now reads for all ranks")
            SharedLoader.has_diverged = True
            number, position = self._unread
            # A loader's workers keep their copy until the pass ends.
            self.whole_from = (number + 1, 0) if position and loader.num_workers else self._unread

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Any]:
        self.begin_pass(pass_number)
        shape, rows = (len(self.loader), self.loader.batch_size), self._everyone.batch_size
        reader = _LoaderReader(pass_number, self.seed, shape, self.normaliser, self.must_repeat)
        own, position = reader.shares(self.loader, 0, start), start
        while self._is_shared(pass_number, position):
            if (batch := next(own, None)) is None:
                return
            self._unread = pass_number, position + 1
            read = functools.partial(self._whole, pass_number, position)
            yield Share(batch, rows, read, self, reader, position)
            position += 1
        del own  # with its workers
        self._unread = pass_number + 1, 0
        # Workers draw from one stream, so they must always start at the same batch.
        first = position
        while first and self.loader.num_workers and not self._is_shared(pass_number, first - 1):
            first -= 1
        yield from itertools.islice(self._wholes(pass_number, first), position - first, None)

    def _whole(self, pass_number: int, position: int) -> Batch:
        return next(self._wholes(pass_number, position, position + 1))

    def _wholes(self, pass_number: int, start: int, stop: int | None = None) -> Iterator[Batch]:
        """Reads every rank's rows in this process."""
        tell_epoch(self._everyone, pass_number)
        loader, groups = copy.copy(self._everyone), self._everyone.batch_sampler
        by_rank = [
            [row for rank in range(self._ranks) for row in rows[rank :: self._ranks]]
            for rows in itertools.islice(groups, start, stop)
        ]
        workers = min(loader.num_workers, len(by_rank))
        vars(loader).update(batch_sampler=by_rank, num_workers=workers)
        vars(loader).update(generator=None, persistent_workers=False)

        def read() -> Iterator[Batch]:
            yield from map(self.normaliser, loader if by_rank else ())

        return _seeded(read(), rng.mix(self.seed, self._ranks, pass_number), start)


def on_each_rank(source: Source, plan: Plan) -> Source:
    """Lets each rank read its own loader, if that has just its replica's rows."""
    everyone = for_all_ranks(source)
    if everyone is source:
        return source
    assert isinstance(source, LoaderSource) and isinstance(everyone, LoaderSource)
    sampler, size = _sampler_in(source.loader), source.loader.batch_size
    fits = (sampler.num_replicas, sampler.rank, plan.stages) == (plan.replicas, 0, 1)
    if fits and size and not (size % (plan.micro_batch_size or size) or source.is_stateful):
        return SharedLoader(source, everyone)
    return everyone
