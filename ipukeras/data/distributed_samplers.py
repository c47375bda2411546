"""A loader with a `DistributedSampler` gives one rank's rows, and an update needs them all."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from ipukeras.data.sources import LoaderSource, Source, wrapped_in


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


def for_all_ranks(source: Source) -> Source:
    """As under DDP, an update then has the loader's `batch_size` from each rank."""
    if not isinstance(source, LoaderSource):
        return source
    found = (each for each in wrapped_in(source.loader) if isinstance(each, DistributedSampler))
    if (sampler := next(found, None)) is None or sampler.num_replicas == 1:
        return source
    batches = source.loader.batch_sampler
    if not (isinstance(batches, BatchSampler) and batches.sampler is sampler):
        raise ValueError(
            "The loader has a DistributedSampler inside a batch sampler of its own, so it would "
            "give only one rank's rows. Give that an ordinary sampler: fit divides each batch."
        )
    loader, everyone = copy.copy(source.loader), _AllRanks(sampler)
    size = batches.batch_size * sampler.num_replicas
    joined = BatchSampler(everyone, size, batches.drop_last)
    vars(loader).update(sampler=everyone, batch_sampler=joined, batch_size=size, _iterator=None)
    return LoaderSource(loader, len(joined), source.seed, source.normaliser)
