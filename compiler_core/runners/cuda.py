"""Runs steps on one GPU, without waiting for it, and replays those that recur as CUDA graphs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.cuda import outcome
from ipukeras.compiler_core.cuda.flights import Flight, Updates
from ipukeras.compiler_core.cuda.graph import Pass
from ipukeras.compiler_core.cuda.outcome import Outcome
from ipukeras.compiler_core.cuda.replayer import Replayer
from ipukeras.compiler_core.gradients import Gradients, copied
from ipukeras.compiler_core.introspection.copies import disposable
from ipukeras.compiler_core.micro_batch import MicroBatchResult, plain_pass
from ipukeras.compiler_core.objective import Objective, Report
from ipukeras.compiler_core.runners.base import Runner
from ipukeras.compiler_core.step import TRAINING, Passes, Step, on_device, summed
from ipukeras.compiler_core.utils import indices, log, torch_private, trees, waits

_MOST_OUTPUTS = 2**20  # numbers that a late report brings to the host. More are scored on the GPU
_MOST_BYTES = 2**24  # of the buffers, of which each update in flight holds a copy


def _size(tree: Any) -> int:
    """Returns its bytes. A sparse tensor counts as if it were dense."""
    return sum(each.numel() * each.itemsize for each in trees.flatten(tree)[0])


def _summed_apart(total: Gradients | None, gradients: Gradients, *place: int) -> Gradients:
    """The next pass overwrites the graphs' memory, so the sum must not lie there."""
    pairs = list(zip(summed(total, gradients, *place), gradients, strict=True))
    fresh = copied([ours if ours is theirs else None for ours, theirs in pairs])
    return [ours if new is None else new for (ours, _), new in zip(pairs, fresh, strict=True)]


def _micro_batch(
    run: Callable[[Pass], Outcome],
    step: Step,
    objective: Objective,
    kind: str,
    arguments: Any,
    seed: int | None,
) -> MicroBatchResult:
    def part(arguments: Any) -> Outcome:
        return outcome.of_micro_batch(lambda: step.micro_batch(objective, kind, arguments))

    return outcome.as_result(run(Pass(step, objective, kind, part, arguments, seed)))


class CudaRunner(Runner):
    """Serves every plan but one with `jit_compile=True`, which is a `LocalRunner`'s."""

    can_run_ahead = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._replayer = Replayer(self.module, self.plan.device, self.jit)
        self._updates = Updates(self.plan.device)
        self._step: Step | None = None

    def refresh(self) -> None:
        self._step = None

    def starts_eagerly(self, kind: str) -> bool:
        return True  # as far as an objective can tell: it is replayed only while nothing changes

    def expect(self, kind: str, micro_batches: int | None) -> None:
        super().expect(kind, micro_batches)
        self._replayer.reconsider(kind)

    def synchronise(self) -> None:
        self._updates.land()

    def release_memory(self) -> None:
        self._replayer.release()

    def close(self) -> None:
        self._replayer.release(even_if_small=True)

    def _current(self) -> Step:
        if self._step is None or self._step.is_stale:
            state = self.module, self.optimizer, self.plan, self.kernels, self.progress
            self._step = Step(*state, combine=_summed_apart)
        self._step.keeps_buffers = self._replayer.needs_buffers_in_place
        return self._step

    def train(self, parts: Sequence[Any]) -> Report:
        step, updates = self._current(), self._updates
        assert step.updater is not None, "training needs an optimizer"
        restore_buffers = step.save_buffers(for_long=True)
        try:
            found = self._passes(step, self.objective, TRAINING, parts)
            is_late = self._may_be_late(self.objective, found, step.tensors.buffers)
            flight = self._flight(self.objective, parts, found, is_late)
            counters = step.updater.step_unless(found.gradients, updates.is_shut)
        except BaseException:
            restore_buffers()
            updates.forget_failed_start()
            raise
        flight.undo = [restore_buffers, lambda: torch_private.add_to_each(counters or [], -1)]
        if counters is None:
            flight.apply = functools.partial(self._apply, step, found.gradients)
        # The next pass needs the next loss scale.
        is_late &= counters is not None and not self.scale.is_dynamic
        updates.add(flight, self.progress, counts_now=is_late)
        return self._report(flight, is_late)

    @torch.no_grad()
    def _apply(self, step: Step, gradients: Gradients) -> None:
        assert step.updater is not None
        may_keep_them = self._replayer.pool is not None and not step.updater.is_known
        step.apply(copied(gradients) if may_keep_them else gradients, True)

    def infer(
        self, parts: Sequence[Any], objective: Objective | None = None, kind: str = "inference"
    ) -> Report:
        step, objective = self._current(), objective or self.objective
        with step.inferring(kind):
            found = self._passes(step, objective, kind, parts)
        is_late = self._may_be_late(objective, found, [])
        report = self._report(self._flight(objective, parts, found, is_late), is_late)
        self.progress.batches_inferred += 1
        return report

    def _may_be_late(self, objective: Objective, found: Outcome, saved: list[Tensor]) -> bool:
        if not self.runs_ahead or objective.is_rehearsed:
            return False
        outputs = trees.flatten(found.outputs)[0]
        if any(each.layout is not torch.strided or each.is_nested for each in outputs):
            return False
        is_small = sum(each.numel() for each in outputs) < _MOST_OUTPUTS
        return is_small and _size(saved) <= _MOST_BYTES

    def _flight(
        self, objective: Objective, parts: Sequence[Any], found: Outcome, is_late: bool
    ) -> Flight:
        outputs = None if is_late else found.outputs
        if outputs and self._replayer.pool is not None and len(parts) == 1:
            outputs = trees.map_tensors(Tensor.clone, outputs)
        explain = functools.partial(self._explain, objective, parts)
        return Flight(found, outputs, explain, _size(parts))

    @staticmethod
    def _report(flight: Flight, is_late: bool) -> Report:
        if is_late:
            flight.report.arrival = flight
        else:
            flight.land()
        return flight.report

    def _explain(self, objective: Objective, parts: Sequence[Any]) -> Exception:
        """Runs a copy, since the values that would name the fault have been overwritten."""
        for part in parts:
            checks: list[waits.Check] = []
            with (
                log.tolerating("a copy of the module fails on the bad batch"),
                disposable(objective, self.kernels) as copies,
                waits.deferring(checks),
            ):
                batch = trees.map_tensors(Tensor.clone, on_device(part, self.plan.device))
                plain_pass(copies.of(objective), self.plan, copies.of(self.kernels), batch)
            if error := next((error for is_right, error in checks if not is_right), None):
                return error()
        return indices.bad_index()

    def _passes(self, step: Step, objective: Objective, kind: str, parts: Sequence[Any]) -> Outcome:
        is_shut = self._updates.is_shut if kind == TRAINING else None
        with objective.previewing(parts) as may_replay:
            run = self._replayer.run if may_replay else self._replayer.run_eagerly
            if len(parts) == 1:
                return run(self._whole_batch(step, objective, kind, parts[0], is_shut))
            each = functools.partial(_micro_batch, run, step)
            return outcome.of_batch(
                step, lambda: step.passes(parts, objective, kind, each), is_shut
            )

    def _whole_batch(
        self, step: Step, objective: Objective, kind: str, batch: Any, is_shut: Tensor | None
    ) -> Pass:
        def whole(arguments: Any) -> Outcome:
            def results() -> Iterator[tuple[int, MicroBatchResult]]:
                yield 0, step.micro_batch(objective, kind, arguments)

            return outcome.of_batch(step, lambda: Passes(results(), 1), is_shut, arguments[2])

        arguments, held = step.arguments(batch, None, kind), (self._updates.is_shut,)
        return Pass(step, objective, kind, whole, arguments, step.seed(kind, 0), held)
