"""Rank 0's store of split steps: one for each shape of micro-batch and state of the module."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ipukeras.compiler_core.distributed.state_sync import fingerprint
from ipukeras.compiler_core.distributed.topology import recomputed_within_stages
from ipukeras.compiler_core.introspection.python_state import Snapshot
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels.autotune import Kernels
from ipukeras.compiler_core.micro_batch import StepContext
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.pipeline import splitting, tracing
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.utils import trees
from ipukeras.compiler_core.utils.log import say

_MOST_SPLITS = 64
_MOST_STATES = 8
_MANY_TRACES = 16


class Entry(NamedTuple):
    key: int
    split: splitting.Split
    prints: list[Any]  # of its constants, which the stages have copies of


def _prints(split: splitting.Split) -> list[Any]:
    return [fingerprint(each) for program in split.programs for each in program.constants.values()]


class SplitCache:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._entries: dict[Any, Entry] = {}  # the longest unused first
        self._states: list[tuple[Any, int]] = []
        self._current: dict[tuple[int, bool], int] = {}
        self._numbers = itertools.count()
        self._traces = 0

    def keys(self) -> set[int]:
        return {entry.key for entry in self._entries.values()}

    def refresh(self) -> None:
        self._current = {}
        self._entries = {k: e for k, e in self._entries.items() if _prints(e.split) == e.prints}

    def clear(self) -> None:
        self._entries, self._current = {}, {}

    def _state(
        self, objective: Objective, slots: ModuleTensors, plan: Plan, trained: Sequence[int] | None
    ) -> int:
        """A number for all that a trace bakes in."""
        key = id(objective), trained is None
        if key not in self._current:
            entries = Snapshot(objective.module, objective.watched()).entries
            options = (
                dataclasses.replace(plan, seed=None),
                StepContext(slots, plan, self._kernels).widened,
            )
            state = objective, options, trained, entries
            number = next((n for known, n in self._states if known == state), None)
            if number is None:
                number = next(self._numbers)
                self._states = [*self._states[1 - _MOST_STATES :], (state, number)]
            self._current[key] = number
        return self._current[key]

    def find(
        self,
        objective: Objective,
        slots: ModuleTensors,
        plan: Plan,
        arguments: Any,
        trained: Sequence[int] | None,
    ) -> Entry:
        """`arguments` and `trained` are as for `tracing.trace`."""
        tensors, structure = trees.flatten(arguments)
        key = (
            self._state(objective, slots, plan, trained),
            structure,
            *((t.shape, t.dtype) for t in tensors),
        )
        try:
            entry = self._entries.pop(key, None)
        except TypeError:
            raise tracing.unsplittable("the batch holds objects that are not tensors") from None
        if entry is None:
            within = dataclasses.replace(
                plan, recompute=recomputed_within_stages(slots.module, plan)
            )
            captured = tracing.trace(
                objective, StepContext(slots, within, self._kernels), arguments, trained
            )
            length = len(trees.flatten(arguments[0])[0])
            split = splitting.split(captured, slots, length, plan.stages, trained)
            entry = Entry(next(self._numbers), split, _prints(split))
            self._count_trace()
        self._entries[key] = entry
        while len(self._entries) > _MOST_SPLITS:
            del self._entries[next(iter(self._entries))]
        return entry

    def _count_trace(self) -> None:
        self._traces += 1
        if self._traces == _MANY_TRACES:
            say(
                f"the pipeline has been traced {self._traces} times, once for each shape of "
                "micro-batch and state of the module; padding to a few lengths saves that time"
            )
