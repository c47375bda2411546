"""Stands for the other ranks, as `step.update` meets them in one step."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ipukeras.compiler_core.distributed.gradient_sync import GradientSync, StepStatus
from ipukeras.compiler_core.distributed.messages import Failure
from ipukeras.compiler_core.distributed.overlap import Overlap
from ipukeras.compiler_core.distributed.process_groups import WorkerLost
from ipukeras.compiler_core.gradients import Gradients
from ipukeras.compiler_core.objective import Number, Report
from ipukeras.compiler_core.step import Peers

Item = TypeVar("Item")


class BrokenOff(BaseException):
    """A stage stopped with transfers outstanding, which its neighbours would wait for."""


class CalledOff(Exception):
    """Some rank failed in this step, so none may update."""


class MeshPeers(Peers):
    """`indices` are those of the optimizer's weights."""

    def __init__(self, sync: GradientSync, indices: Sequence[int], trains: bool) -> None:
        self._sync, self.indices = sync, indices
        joined = sync.catalogue.buffers if trains and sync.mesh.replicas > 1 else ()
        self._before = {index: sync.held[index].clone() for index in joined if index in sync.held}
        self.overlap = Overlap(sync, indices)
        self.stage_gradients: dict[int, Tensor] = {}
        self.used_shards: set[int] = set()  # whose gradients FSDP has added up
        self.failure: Failure | None = None
        self.status: StepStatus | None = None
        self.has_finished = False  # talking, so that an error leaves the ranks in step

    def guarded(self, results: Iterator[Item]) -> Iterator[Item]:
        """A rank whose passes fail must still tell the others, who wait for it."""
        try:
            yield from results
        except WorkerLost:
            raise
        except CalledOff:
            pass
        except Exception as error:
            self.failure = Failure(error)

    def all_reduce(self, report: Report, gradients: Gradients) -> tuple[Number, Gradients]:
        own = self.stage_gradients
        own |= {i: g for i, g in zip(self.indices, gradients, strict=False) if g is not None}
        gradients.clear()  # so that each is freed as soon as its sum is there
        self.overlap.finish(own)
        sums = self.overlap.sums | {
            i: own.pop(i) for i in list(own) if i in self._sync.catalogue.cut
        }
        changed = [i for i, old in self._before.items() if not _are_same(old, self._sync.held[i])]
        others = *changed, *self.overlap.own, *self.used_shards
        status = self.status = self._sync.agree(self.failure is not None, report.loss, own, others)
        if status.has_failed:
            raise CalledOff
        self._sync.join_buffers(self._before, status)
        totals = self._sync.all_reduce(own, status, sums)
        self.overlap.sums.clear()
        return status.loss, [totals.get(i) if self._sync.steps(i) else None for i in self.indices]

    def norm(self, gradients: Gradients) -> Tensor:
        pairs = zip(self.indices, gradients, strict=True)
        own = super().norm([g for i, g in pairs if self._sync.measures(i)])
        norm = self._sync.norm(torch.as_tensor(own, dtype=torch.float64))
        self.has_finished = True
        return norm


def _are_same(before: Tensor, after: Tensor) -> bool:
    return before.layout is not torch.strided or torch.equal(before, after)
