"""Keeps rank 0's split steps: one for each shape of micro-batch and state of the module."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.distributed.state_sync import fingerprint
from ipukeras.compiler_core.distributed.topology import recomputed_within_stages
from ipukeras.compiler_core.jit.guards import Guards, describe
from ipukeras.compiler_core.micro_batch import StepContext
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.pipeline import tracing
from ipukeras.compiler_core.pipeline.splitting import Split, StageSplitter
from ipukeras.compiler_core.step import Step
from ipukeras.compiler_core.utils import trees
from ipukeras.compiler_core.utils.log import say

_MOST_SPLITS = 64
_MANY_TRACES = 16


class Entry(NamedTuple):
    key: int
    split: Split
    guards: Guards
    constants: Callable[[], list[Tensor]]  # as they are now; the stages have copies
    prints: list[Any]

    def is_current(self) -> bool:
        return self.guards.hold() and list(map(fingerprint, self.constants())) == self.prints


class SplitCache:
    def __init__(self) -> None:
        self._entries: list[tuple[Any, Entry]] = []  # the longest unused first
        self._traces = 0  # so far, which gives each entry its key

    def keys(self) -> set[int]:
        return {entry.key for _, entry in self._entries}

    def clear(self) -> None:
        self._entries = []

    def finder(
        self, objective: Objective, whole: Step, trained: Sequence[int] | None
    ) -> Callable[[Any], Entry]:
        """Returns a function that finds the entry for the arguments of one micro-batch."""
        options = dataclasses.replace(whole.plan, seed=None), whole.kernels.traits()
        state, checked = (objective, options, trained, describe(whole.tensors)), set()

        def find(arguments: Any) -> Entry:
            tensors, structure = trees.flatten(arguments)
            key = structure, [(t.shape, t.dtype) for t in tensors], state
            try:
                hash(structure)
            except TypeError:
                raise tracing.unsplittable("the batch holds objects that are not tensors") from None
            for at, (known, entry) in reversed(list(enumerate(self._entries))):
                if known == key and (entry.key in checked or entry.is_current()):
                    del self._entries[at]
                    break
            else:
                entry = self._trace(objective, whole, arguments, trained)
            checked.add(entry.key)
            self._entries = [*self._entries[1 - _MOST_SPLITS :], (key, entry)]
            return entry

        return find

    def _trace(
        self, objective: Objective, whole: Step, arguments: Any, trained: Sequence[int] | None
    ) -> Entry:
        slots, plan = whole.tensors, whole.plan
        # A trace needs no values, so those that another replica holds are not fetched.
        arguments = trees.map_tensors(
            lambda t: torch.zeros_like(t, device=plan.device) if t.is_meta else t.to(plan.device),
            arguments,
        )
        within = dataclasses.replace(plan, recompute=recomputed_within_stages(slots.module, plan))
        within = dataclasses.replace(within, device=plan.sharded_on or plan.device)
        context = StepContext(slots, within, whole.kernels)
        captured, guards = tracing.trace(objective, context, arguments, trained)
        length = len(trees.flatten(arguments[0])[0])
        splitter = StageSplitter(captured, slots, length, plan.stages, trained is not None)
        split = splitter.split(trained or ())
        constants = guards.follower(captured.constants)
        self._count_trace()
        prints = list(map(fingerprint, constants()))
        return Entry(self._traces, split, guards, constants, prints)

    def _count_trace(self) -> None:
        self._traces += 1
        if self._traces == _MANY_TRACES:
            say(
                f"the pipeline has been traced {self._traces} times, once for each shape of "
                "micro-batch and state of the module; padding to a few lengths saves that time"
            )
