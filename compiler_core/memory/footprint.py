"""Adds up a device's tensors: weights, gradients, optimizer state and a profile's activations."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ipukeras.compiler_core.introspection import submodules
from ipukeras.compiler_core.memory.op_counter import FLOPS_PER_BYTE
from ipukeras.compiler_core.memory.profiler import Profile
from ipukeras.compiler_core.plan import Plan

_IN_A_LIST = re.compile(r"(^|\.)\d+(\.|$)")
_EXCHANGE_BYTES = 2**25  # the most that replicas copy together to send


class Held(NamedTuple):
    """The bytes that go with some parameters and buffers."""

    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0


@dataclasses.dataclass(frozen=True)
class Inventory:
    """All that does not depend on the batch. Tied weights are one item."""

    items: Sequence[Held]
    owned: Mapping[str, frozenset[int]]  # the items of each block
    tables: frozenset[int]  # the items that are embeddings
    update_scratch: int

    def total(self, positions: Iterable[int]) -> Held:
        return Held(*map(sum, zip(*(self.items[at] for at in positions), strict=True)))

    def scratch(self, positions: Iterable[int]) -> int:
        """What the update needs for a moment, which goes with the largest weight."""
        largest = max((item.gradients for item in self.items), default=0)
        ours = max((self.items[at].gradients for at in positions), default=0)
        return self.update_scratch * ours // (largest or 1)


@dataclasses.dataclass(frozen=True)
class Footprint:
    """One plan on one batch. Stages are spans of the profile's segments."""

    plan: Plan
    profile: Profile
    inventory: Inventory
    micro_batch_size: int  # the largest
    micro_batches: int  # of one replica
    batch_bytes: int

    def items(self, span: range) -> set[int]:
        """Weights outside every block that is called count towards the first segment."""
        owned, segments = self.inventory.owned, self.profile.segments
        found = {item for at in span for item in owned.get(segments[at].name, ())}
        if 0 in span:
            called = {item for segment in segments for item in owned.get(segment.name, ())}
            found |= set(range(len(self.inventory.items))) - called
        return found

    def spans(self) -> list[range]:
        segments, starts = self.profile.segments, [0]
        for name in self.plan.pipeline if isinstance(self.plan.pipeline, tuple) else ():
            calls = [at for at, s in enumerate(segments) if submodules.within(s.name, name)]
            if not calls or calls[0] <= starts[-1]:
                problem = "comes before the previous name" if calls else "is never called"
                raise ValueError(
                    f"pipeline: {name!r} {problem}. Name the modules that begin stages 2, 3 and "
                    "so on, in the order of the forward pass."
                )
            starts.append(calls[0])
        return [range(*ends) for ends in itertools.pairwise([*starts, len(segments)])]

    def in_flight(self, stage: int) -> int:
        """The most micro-batches whose activations the stage holds at once."""
        if self.plan.stages > 1 and self.plan.pipeline_schedule == "gpipe":
            return self.micro_batches
        return min(self.micro_batches, self.plan.stages - stage)

    def _summed_in_place(self, items: set[int]) -> int:
        """A stage adds an embedding's gradient straight to its accumulator."""
        tables = items & self.inventory.tables if self.plan.stages > 1 else ()
        return self.inventory.total(tables).gradients

    def _passes(self, span: range, stage: int, items: set[int]) -> int:
        """The most that the forward and backward passes hold, accumulators apart."""
        segments = self.profile.segments
        later = self.items(range(span.stop, len(segments))) - items
        absent = self.inventory.total(later).gradients + self._summed_in_place(items)
        kept = most = 0
        for segment in segments[span.start : span.stop]:
            most = max(most, kept + segment.forward_rise, kept + segment.backward_rise - absent)
            kept += segment.kept
        return most + (self.in_flight(stage) - 1) * kept

    def stage_peak(self, span: range, stage: int) -> int:
        segments, inventory = self.profile.segments, self.inventory
        items = self.items(span)
        gradients = inventory.total(items).gradients
        passes = self._passes(span, stage, items) + (self.micro_batches - 1) * self.profile.outputs
        accumulated = gradients * (self.micro_batches > 1 or self.plan.stages > 1)
        exchanged = min(gradients, _EXCHANGE_BYTES) if self.plan.replicas > 1 else 0
        cuts = [at for at in (span.start, span.stop) if 0 < at < len(segments)]
        received = (self.in_flight(stage) + 1) * sum(segments[at].inputs for at in cuts)
        held, replicas = inventory.total(items), self.plan.replicas
        # The first stage runs in the caller's process, which has the whole module.
        weights = inventory.total(items if stage else range(len(inventory.items))).parameters
        state, scratch = held.optimizer, inventory.scratch(items)
        if self.plan.shard == "optimizer":  # no weight's state is cut
            loads = [0] * replicas
            for size in sorted((inventory.items[at].optimizer for at in items), reverse=True):
                loads[loads.index(min(loads))] += size
            state = max(loads)
        elif self.plan.shard == "weights":
            passes = self._sharded_passes() + (self.micro_batches - 1) * self.profile.outputs
            sizes = weights, state, gradients, accumulated, scratch
            weights, state, gradients, accumulated, scratch = (n // replicas for n in sizes)
            exchanged = 0
        update = gradients + max(scratch, exchanged)
        return weights + state + self.batch_bytes + received + max(passes + accumulated, update)

    def _sharded_passes(self) -> int:
        """As `_passes`. Only what is outside the repeated blocks, and a block or two, is whole."""
        segments, inventory = self.profile.segments, self.inventory
        blocks = [items for name, items in inventory.owned.items() if _IN_A_LIST.search(name)]
        outside = inventory.total(set(range(len(inventory.items))).difference(*blocks))
        largest = max((inventory.total(items) for items in blocks), default=Held())
        kept = most = 0
        for at, segment in enumerate(segments):
            done = inventory.total(self.items(range(at + 1, len(segments)))).gradients
            rise = segment.backward_rise - done + done // self.plan.replicas
            most = max(most, kept + segment.forward_rise, kept + rise)
            kept += segment.kept
        # A block is gathered ahead of its turn, and each is copied to be sent or received.
        gathered = outside.parameters + 3 * largest.parameters
        return most + gathered + outside.gradients + max(outside.gradients, 2 * largest.gradients)

    def peak(self) -> int:
        """Of the fullest device."""
        return max(self.stage_peak(span, stage) for stage, span in enumerate(self.spans()))

    def cost(self, span: range) -> float:
        """Of one micro-batch, in FLOPs and their worth in memory traffic."""
        segments = self.profile.segments[span.start : span.stop]
        items = self.items(span)
        gradients = self.inventory.total(items).gradients
        # Accumulating moves a gradient's bytes three times, and the update about eight times.
        accumulated = gradients - self._summed_in_place(items)
        traffic = 3 * accumulated + 8 * gradients / self.micro_batches
        return sum(s.forward_cost + s.backward_cost for s in segments) + FLOPS_PER_BYTE * traffic

    def idle_share(self) -> float:
        """Of the devices' time, while the pipeline fills, drains and awaits its slowest stage."""
        costs = [self.cost(span) for span in self.spans()]
        elapsed = sum(costs) + (self.micro_batches - 1) * max(costs)
        return 1 - self.micro_batches * sum(costs) / (len(costs) * elapsed) if elapsed else 0.0
