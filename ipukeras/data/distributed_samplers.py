"""A loader with a `DistributedSampler` gives one rank's rows, and a step needs them all."""

import copy
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ipukeras.compiler_core import Plan, pickled_setting, rng
from ipukeras.data.batches import Batch, Normaliser
from ipukeras.data.sources import (
    LoaderSource,
    Source,
    all_generators_seeded,
    tell_epoch,
    wrapped_in,
)


class _AllRanks:
    """The ranks' rows in turn, without the repeats that make their shares equal."""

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
    """As under DDP, a step then has the loader's `batch_size` from each rank."""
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
    return LoaderSource(loader, len(joined), source.seed, source.normaliser)


Settings = dict[tuple[int, str], bytes]  # by the place in `_readers`, and the attribute


def _readers(loader: Any) -> list[Any]:
    return [loader.collate_fn, *wrapped_in(loader.dataset)]


def _settings(loader: Any) -> Settings:
    return {
        (place, name): data
        for place, reader in enumerate(_readers(loader))
        for name, value in getattr(reader, "__dict__", {}).items()
        if name not in ("dataset", "datasets") and (data := pickled_setting(value)) is not None
    }


class OwnPass(NamedTuple):
    """How any rank reads its own loader. Each batch has its seed, so a resume draws the same."""

    key: int
    number: int
    seed: int
    shape: tuple[int, int | None]  # the loader's batches and their size, the same on every rank
    normaliser: Normaliser
    must_repeat: bool
    changes: Settings  # that callbacks, which run only on rank 0, have made there

    def batches(self, loader: Any, rank: int) -> Iterator[Batch]:
        sampler = _sampler_in(loader) if isinstance(loader, DataLoader) else None
        if sampler is None or (sampler.rank, len(loader), loader.batch_size) != (rank, *self.shape):
            raise ValueError(
                f"Rank 0's loader has a DistributedSampler, so rank {rank} must give fit such a "
                f"loader too: for rank {rank}, with {self.shape[0]} batches of {self.shape[1]}."
            )
        for (place, name), data in self.changes.items() if rank else ():
            setattr(_readers(loader)[place], name, pickle.loads(data))
        if loader.generator is not None and self.must_repeat:  # no backup would hold its state
            loader = copy.copy(loader)
            vars(loader)["generator"] = None
        source = LoaderSource(loader, None, rng.mix(self.seed, rank), self.normaliser)
        source.must_repeat = self.must_repeat
        batches = source.batches(self.number)
        for position in itertools.count():
            with all_generators_seeded(rng.mix(source.seed, self.number, position)):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch


class OwnRows(LoaderSource):
    """Rank 0's batches, while the other ranks read theirs. A short last batch comes whole."""

    _keys = itertools.count()

    def __init__(self, own: LoaderSource, everyone: LoaderSource) -> None:
        super().__init__(own.loader, everyone.steps, own.seed, own.normaliser)
        self._everyone, self.batch_size = everyone.loader, everyone.batch_size
        self.ranks = _sampler_in(own.loader).num_replicas
        self._settled, self._changes = _settings(own.loader), Settings()
        self.full_batches = len(self._everyone.sampler) // self._everyone.batch_size

    def batches(self, pass_number: int, start: int = 0) -> Iterator[Batch]:
        shape = len(self.loader), self.loader.batch_size
        self._changes |= _settings(self.loader).items() - self._settled.items()
        reading = self.seed, shape, self.normaliser, self.must_repeat, dict(self._changes)
        self.own_pass = OwnPass(next(self._keys), pass_number, *reading)
        yield from itertools.islice(self.own_pass.batches(self.loader, 0), start, self.full_batches)
        for position in range(max(start, self.full_batches), len(self._everyone)):
            yield self.whole(pass_number, position)
        self._settled = _settings(self.loader)  # what reading has changed stays each rank's own

    def whole(self, pass_number: int, position: int) -> Batch:
        """Every rank's rows, read here."""
        tell_epoch(self._everyone, pass_number)
        rows = next(itertools.islice(self._everyone.batch_sampler, position, None))
        loader = copy.copy(self._everyone)
        by_rank = [row for rank in range(self.ranks) for row in rows[rank :: self.ranks]]
        # A data set may need its `worker_init_fn`, and so a worker.
        workers = int(bool(loader.num_workers and loader.worker_init_fn))
        vars(loader).update(batch_sampler=[by_rank], num_workers=workers, generator=None)
        vars(loader).update(persistent_workers=False, prefetch_factor=workers or None, timeout=0)
        with all_generators_seeded(rng.mix(self.seed, self.ranks, pass_number, position)):
            return self.normaliser(next(iter(loader)))


class Share(NamedTuple):
    """The place of a batch that holds only rank 0's rows."""

    source: OwnRows
    pass_number: int
    position: int

    def whole(self) -> Batch:
        return self.source.whole(self.pass_number, self.position)


def on_each_rank(source: Source, plan: Plan) -> Source:
    """For training. Each rank reads its own loader, where that has just its replica's rows."""
    everyone = for_all_ranks(source)
    if everyone is source:
        return source
    assert isinstance(source, LoaderSource) and isinstance(everyone, LoaderSource)
    sampler, size = _sampler_in(source.loader), source.loader.batch_size
    fits = (sampler.num_replicas, sampler.rank, plan.stages) == (plan.replicas, 0, 1)
    if fits and size and not (size % (plan.micro_batch_size or size) or source.is_stateful):
        return OwnRows(source, everyone)
    return everyone
