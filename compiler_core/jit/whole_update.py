"""`step.update` as one program: forward, backward and the optimizer's formula."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.jit.build import Program
from ipukeras.compiler_core.jit.capture import Trace
from ipukeras.compiler_core.micro_batch import micro_step
from ipukeras.compiler_core.objective import Number, Report
from ipukeras.compiler_core.step import Passes, Step, update
from ipukeras.compiler_core.utils import openmp, torch_private, trees
from ipukeras.compiler_core.utils.allocator import uploaded

# The number of an optimizer's group, and those of its weights that have had equally many steps.
Cohort = tuple[int, list[int]]


class WholeUpdate:
    """The host's side of an update whose program changes nothing unless it is applied.

    Numbers that change from update to update go in a table: whether the update may be applied, the
    loss scale and its inverse, and then the scalars of each cohort.
    """

    state: list[Tensor]  # all that the program works on

    def __init__(self, step: Step) -> None:
        assert step.updater is not None and step.updater.rule is not None
        self.plan, self.updater, self.rule = step.plan, step.updater, step.updater.rule
        self.is_scaled = step.progress.scale.is_used
        self._states = list(map(self.updater.state, range(len(self.updater.weights))))
        self.held, self.layout = trees.flatten(self._states)
        # Fused optimizers count on the device, so the counts are read once and then kept here.
        self._done, self._applied = self.updater.steps_done(), 0
        cohorts: dict[tuple[int, int], list[int]] = {}
        for position, key in enumerate(zip(self.updater.group_numbers, self._done, strict=True)):
            cohorts.setdefault(key, []).append(position)
        self.cohorts: list[Cohort] = [(group, members) for (group, _), members in cohorts.items()]
        self._counters: list[Tensor] | None = None

    def adopt(self, program: Program) -> bool:
        """Takes the program, if the cohorts of its capture still hold."""
        if any(len({self._done[at] for at in members}) > 1 for _, members in program.notes):
            return False
        self.program, self.cohorts = program, program.notes
        self._table = self.new_table()
        self._numbers = self._table.numpy() if self._table.is_cpu else None
        return True

    def scalars(self, cohort: Cohort, ahead: int = 0) -> dict[str, float]:
        group, members = cohort
        done = self._done[members[0]] + self._applied if members else 0
        return self.rule.scalars(self.updater.optimizer.param_groups[group], done + ahead + 1)

    def numbers(self, scale: float, ahead: int = 0) -> list[float]:
        """The table of the update that follows `ahead` others, at the optimizer's present rates."""
        numbers = [1.0, scale, 1 / scale]
        for cohort in self.cohorts:
            numbers += self.scalars(cohort, ahead).values()
        return numbers

    def new_table(self) -> Tensor:
        is_double = any(weight.dtype is torch.float64 for weight in self.updater.weights)
        dtype = torch.float64 if is_double else torch.float32
        return torch.zeros(len(self.numbers(1.0)), dtype=dtype, device=self.plan.device)

    def _tables(self, numbers: Any) -> Tensor:
        return uploaded(self._table.new_tensor(numbers, device="cpu"), self._table.device)

    def _run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        is_on_gpu = self._numbers is None
        if is_on_gpu or self.updater.needs_denormals or self.program.needs_denormals:
            return work(self.state, *arguments)
        return openmp.flushed(work, self.state, *arguments)

    def __call__(self, tensors: list[Tensor], seed: int | None, scale: float) -> Report:
        if self._numbers is not None:
            self._numbers[:] = self.numbers(scale)
        table = self._table if self._numbers is not None else self._tables(self.numbers(scale))
        scalars, outputs = self._run(self.program, [*tensors, table], seed)
        loss, sums, counts, norm, applied = scalars
        if applied:
            self._note_applied(1)
        return Report(loss, sums, counts, [outputs], bool(applied), norm, scale)

    def repeat(
        self, stacks: list[Tensor], tables: list[list[float]], seeds: list[int | None], scale: float
    ) -> list[Report]:
        rows = self._run(self.program.repeat, [*stacks, self._tables(tables)], seeds)
        reports = [
            Report(loss, sums, counts, [None], True, norm, scale)
            for loss, sums, counts, norm, _ in rows
        ]
        if reports:
            self._note_applied(len(reports))
        return reports

    def _note_applied(self, updates: int) -> None:
        if self._counters is None:
            positions = (at for _, members in self.cohorts for at in members)
            stored = [self.updater.store(at, self._states[at]) for at in positions]
            self._counters = [counter for counter in stored if counter is not None]
            torch_private.note_optimizer_step(self.updater.optimizer)
        torch_private.add_to_each(self._counters, updates)
        self._applied += updates


class TracedUpdate:
    """The `step.Tier` of a trace. A gate takes the place of each branch on a value."""

    def __init__(self, host: WholeUpdate, positions: Sequence[int | None]) -> None:
        self.plan, self._host, self._positions = host.plan, host, positions
        # Read now, since a group may hold tensors.
        self._names = [list(host.scalars(cohort)) for cohort in host.cohorts]
        self.options = list(map(host.rule.options, host.updater.optimizer.param_groups))

    def __call__(self, trace: Trace) -> tuple[Any, Any]:
        (batch, _, table), self._trace = trace.arguments, trace
        column = iter(table.unbind())
        self._alive, scale, self._unscale = next(column), next(column), next(column)
        self._scalars = [{name: next(column) for name in row} for row in self._names]
        self._states = trees.unflatten(iter(trace.held), self._host.layout)
        buffers = trace.context.tensors.buffers
        self._before = [(each.clone(), torch_private.tensor_version(each)) for each in buffers]
        scale = scale if self._host.is_scaled else None
        weights = trace.weights(self._positions)
        result = micro_step(trace.objective, trace.context, batch, None, weights, scale)
        report = update(self, Passes([(0, result)], 1))
        numbers = report.loss, report.sums, report.denominators, report.gradient_norm
        return (*numbers, report.applied), result.outputs

    def unscale(self, micro_batches: int) -> Number:
        return self._unscale if self._host.is_scaled else 1

    def apply(self, gradients: list[Any], is_finite: Any) -> Tensor:
        flags = self._alive != 0, is_finite, self._trace.in_range()
        gate = functools.reduce(torch.logical_and, filter(torch.is_tensor, flags))
        updater, weights = self._host.updater, self._trace.weights(self._positions)
        self._gate_buffers(gate)
        self.cohorts_in_use = [
            (group, [at for at in members if gradients[at] is not None])
            for group, members in self._host.cohorts
        ]
        for (group, members), scalars in zip(self.cohorts_in_use, self._scalars, strict=True):
            for at in members:
                state, options = self._states[at], self.options[group]
                updater.write(weights[at], gradients[at], state, scalars, options, gate)
        return gate

    def advance(self, report: Report) -> None:
        """The host does this, after each run of the program."""

    def _gate_buffers(self, gate: Tensor) -> None:
        tensors = self._trace.context.tensors
        tensors.write_back_buffers()
        for buffer, (old, version) in zip(tensors.buffers, self._before, strict=True):
            # Batch norm changes its statistics without raising their version.
            may_be_statistics = buffer.is_floating_point() and buffer.stride() == (1,)
            if may_be_statistics or torch_private.tensor_version(buffer) != version:
                buffer.copy_(torch.where(gate, buffer, old))
