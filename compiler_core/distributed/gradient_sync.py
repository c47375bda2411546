"""Exchanges what the ranks need of each other between the backward passes and the update."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.distributed.process_groups import ProcessGroups, Transfer, wait
from ipukeras.compiler_core.distributed.topology import Mesh
from ipukeras.compiler_core.precision import widen
from ipukeras.compiler_core.utils import torch_private
from ipukeras.compiler_core.utils.tensor_layout import TensorLayout, as_bytes

# A gradient this large is reduced where it lies. Smaller ones share a message.
_BYTES_ALONE = 2**20
_BYTES_PER_BUCKET = 2**25
_LEAST_TABLE_BYTES = 2**22


class Norm(NamedTuple):
    """Holds the indices of a batch norm's buffers. Without `momentum` they keep a plain mean."""

    mean: int
    variance: int
    batches: int
    momentum: float | None


class Catalogue(NamedTuple):
    """Describes the parameters, the buffers and the optimizer's other weights, by index."""

    size: int
    buffers: range
    holders: dict[int, tuple[int, ...]]  # the stages that use it; the first of them updates it
    tables: frozenset[int]  # of embeddings
    norms: list[Norm]
    owners: dict[int, int]  # the one replica that updates it, under shard="optimizer"
    cut: dict[int, torch.Size]  # the whole shape, if each replica holds only some rows
    is_apart: bool  # the caller's tensors are on its CPU, and rank 0 holds copies like any other


class StepStatus(NamedTuple):
    """Holds what all ranks have agreed on about one step."""

    has_failed: bool
    loss: float
    touched: set[int]  # weights that have a gradient on some rank, and buffers that changed
    sparse: set[int]
    unsent: set[int]  # gradients that have yet to be added up


class GradientSync:
    def __init__(
        self, groups: ProcessGroups, mesh: Mesh, catalogue: Catalogue, held: Mapping[int, Tensor]
    ) -> None:
        self.groups, self.mesh, self.catalogue, self.held = groups, mesh, catalogue, held
        self.replica, self.stage = mesh.place(groups.rank)
        peers = [mesh.rank(replica, self.stage) for replica in range(mesh.replicas)]
        stages = [mesh.rank(self.replica, stage) for stage in range(mesh.stages)]
        self.early: list[int] = []  # what to send during the next backward pass, in order
        if len(peers) > 1:
            self._replicas = groups.group("replicas", peers, adds=True)
        if len(stages) > 1:
            self._stages = groups.group("stages", stages)

    def updates(self, index: int) -> bool:
        return index in self.held and self.catalogue.holders[index][0] == self.stage

    def steps(self, index: int) -> bool:
        """Returns whether this rank's optimizer updates it. `updates` speaks of the whole stage."""
        return (
            self.updates(index) and self.catalogue.owners.get(index, self.replica) == self.replica
        )

    def stands_for(self, index: int) -> bool:
        """Returns whether this rank's copy is the one that counts for the caller."""
        is_first = self.catalogue.owners.get(index, 0) == self.replica
        return self.updates(index) and (is_first or index in self.catalogue.cut)

    def measures(self, index: int) -> bool:
        """Returns whether this rank's gradient goes into the norm. Replicas divide that work."""
        if index in self.catalogue.owners or index in self.catalogue.cut:
            return self.stands_for(index)
        return self.updates(index) and index % self.mesh.replicas == self.replica

    def agree(
        self, has_failed: bool, loss: float, gradients: Mapping[int, Tensor], others: Iterable[int]
    ) -> StepStatus:
        """Pools the ranks' news. `others` are changed buffers, and weights already summed."""
        votes = torch.zeros(3, self.catalogue.size + 1, dtype=torch.float64, device="cpu")
        numbers = votes.numpy()
        numbers[:2, -1] = has_failed, loss
        numbers[0, [*gradients, *others]] = numbers[2, list(gradients)] = 1
        numbers[1, [index for index, gradient in gradients.items() if gradient.is_sparse]] = 1
        wait(self.groups.everyone.all_reduce(votes))
        found = (set(row[:-1].nonzero()[0].tolist()) for row in numbers)
        status = StepStatus(bool(numbers[0, -1]), float(numbers[1, -1]), *found)
        if self.mesh.stages == 1 and not status.has_failed:
            catalogue, held = self.catalogue, self.held
            dense = status.touched - status.sparse - catalogue.tables - catalogue.cut.keys()
            large = (
                i for i in dense if held[i].nbytes >= _BYTES_ALONE and held[i].is_floating_point()
            )
            self.early = sorted((i for i in large if i not in catalogue.buffers), reverse=True)
        return status

    def start(self, index: int, gradient: Tensor | None) -> tuple[Tensor, Transfer]:
        """Starts a sum over the replicas, and returns the tensor that will hold it."""
        total = self._dense(index, gradient)
        return total, self._replicas.all_reduce(TensorLayout.of(total).flat(total))

    def all_reduce(
        self, gradients: dict[int, Tensor], status: StepStatus, sums: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """Returns the whole gradients of the weights that this stage updates, with `sums` added."""
        totals = {}
        for index in sorted(status.unsent & self.held.keys()):
            gradient = gradients.pop(index, None)
            if self.mesh.replicas > 1 or len(self.catalogue.holders[index]) > 1:
                gradient = self._sum_over_stages(index, self._dense(index, gradient))
            if gradient is not None and self.updates(index):
                totals[index] = gradient
        if self.mesh.replicas > 1:
            self._sum_over_replicas(totals)
        for index in status.touched & sums.keys():
            totals[index] = totals[index].add_(sums[index]) if index in totals else sums[index]
        return {
            i: g.to_sparse(1) if i in status.sparse and not g.is_sparse else g
            for i, g in totals.items()
        }

    def _dense(self, index: int, gradient: Tensor | None) -> Tensor:
        """Lays the gradient out like the weight, so that the ranks' memories agree."""
        weight = self.held[index]
        if gradient is not None and not gradient.is_sparse and gradient.stride() == weight.stride():
            return gradient
        if gradient is None:
            return widen(TensorLayout.of(weight).empty(weight.device).zero_())
        return TensorLayout.of(weight)._replace(dtype=gradient.dtype).conform(gradient.to_dense())

    def _sum_over_stages(self, index: int, gradient: Tensor) -> Tensor:
        first, *others = (self._rank_of(stage) for stage in self.catalogue.holders[index])
        flat = TensorLayout.of(gradient).flat(gradient)
        if first != self.groups.rank:
            wait(self._stages.send(as_bytes(flat), first))
            return gradient
        for rank in others:
            theirs = torch.empty_like(flat)
            wait(self._stages.receive(as_bytes(theirs), rank))
            flat += theirs
        return gradient

    def _rank_of(self, stage: int) -> int:
        return self.mesh.rank(self.replica, stage)

    def _sum_over_replicas(self, gradients: dict[int, Tensor]) -> None:
        rows = {i: self._rows_in_use(g) for i, g in gradients.items() if self._is_table(i, g)}
        rows = {i: at for i, at in rows.items() if 2 * len(at) < len(gradients[i])}
        picked = {i: gradients[i].index_select(0, at) for i, at in rows.items()}
        flats = [TensorLayout.of(g).flat(g) for g in (gradients | picked).values()]
        flats = [torch.view_as_real(f).flatten() if f.is_complex() else f for f in flats]
        transfers = [self._replicas.all_reduce(f) for f in flats if f.nbytes >= _BYTES_ALONE]
        for bucket in _buckets([f for f in flats if 0 < f.nbytes < _BYTES_ALONE]):
            joined = torch.cat(bucket)
            wait(self._replicas.all_reduce(joined))
            torch_private.copy_each(bucket, joined.split([flat.numel() for flat in bucket]))
        wait(*transfers)
        for index, total in picked.items():
            gradients[index].index_copy_(0, rows[index], total)

    def _is_table(self, index: int, gradient: Tensor) -> bool:
        return index in self.catalogue.tables and gradient.nbytes >= _LEAST_TABLE_BYTES

    def _rows_in_use(self, gradient: Tensor) -> Tensor:
        """Returns the rows of an embedding that some replica has used. No other need travel."""
        uses = gradient.contiguous().view(torch.uint8).amax(1).int()  # as bytes, in one pass
        wait(self._replicas.all_reduce(uses))
        return uses.nonzero()[:, 0]

    def norm(self, own: Tensor) -> Tensor:
        """Returns the joint norm, from that of the gradients that each rank `measures`."""
        square = own.detach().double().cpu().square().reshape(1)
        wait(self.groups.everyone.all_reduce(square))
        return square.sqrt()[0]

    def spread_weights(self, status: StepStatus) -> None:
        """Sends each updated weight from the rank that made the update to its other holders."""
        owned = filter(self.updates, sorted(status.touched & self.catalogue.owners.keys()))
        owners = self.catalogue.owners
        wait(*[self._replicas.broadcast(as_bytes(self.held[i]), owners[i]) for i in owned])
        for index in sorted(i for i in status.touched if i in self.held):
            first, *others = (self._rank_of(stage) for stage in self.catalogue.holders[index])
            if others and first == self.groups.rank:
                wait(*[self._stages.send(as_bytes(self.held[index]), rank) for rank in others])
            elif others:
                wait(self._stages.receive(as_bytes(self.held[index]), first))

    @torch.no_grad()
    def join_buffers(self, before: Mapping[int, Tensor], status: StepStatus) -> None:
        """Batch norms end as if one process had seen every micro-batch in turn.

        Any other buffer that changed takes the first replica's value.
        """
        norms = [n for n in self.catalogue.norms if n.batches in status.touched & before.keys()]
        statistics = [index for norm in norms for index in norm[:3]]
        for index in sorted(status.touched & before.keys() - set(statistics)):
            wait(self._replicas.broadcast(as_bytes(self.held[index])))
        if not norms:
            return
        ours = torch.cat([self.held[index].double().flatten() for index in statistics])
        everyones = torch.stack(self._replicas.gather(ours))
        sizes = [before[index].numel() for index in statistics]
        ends = dict(zip(statistics, everyones.split(sizes, dim=1), strict=True))
        for norm in norms:
            start = int(before[norm.batches])
            counts = [int(end) - start for end in ends[norm.batches].flatten().tolist()]
            factors = ours.new_tensor(_factors(start, counts, norm.momentum))
            for index in (norm.mean, norm.variance):
                self.held[index].copy_(before[index] + factors @ (ends[index] - before[index]))
            self.held[norm.batches].fill_(start + sum(counts))


def _factors(start: int, counts: Sequence[int], momentum: float | None) -> list[float]:
    """Returns how much of each replica's change to a running statistic is left at the end."""
    if momentum is None:
        return [(start + count) / (start + sum(counts)) for count in counts]
    return [(1 - momentum) ** sum(counts[after:]) for after in range(1, len(counts) + 1)]


def _buckets(flats: Sequence[Tensor]) -> list[list[Tensor]]:
    buckets = collections.defaultdict(list)
    filled: collections.Counter[torch.dtype] = collections.Counter()
    for flat in flats:
        filled[flat.dtype] += flat.nbytes
        buckets[flat.dtype, filled[flat.dtype] // _BYTES_PER_BUCKET].append(flat)
    return list(buckets.values())
