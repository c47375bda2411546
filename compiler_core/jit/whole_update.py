"""`step.update` as one program: forward, backward and the optimizer's formula."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.gradients import Gradients
from ipukeras.compiler_core.jit.build import Program
from ipukeras.compiler_core.jit.capture import Trace
from ipukeras.compiler_core.micro_batch import micro_step
from ipukeras.compiler_core.objective import Number, Report
from ipukeras.compiler_core.step import Passes, Step, update
from ipukeras.compiler_core.updater import CapturedUpdate
from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.allocator import uploaded

_LEADING_NUMBERS = 3  # of the table: whether the update may be applied, the scale and its inverse


class TracedUpdate:
    """The `step.Tier` of a trace. A gate takes the place of each branch on a value.

    Numbers that change from update to update come in a table: the leading ones, and then the
    scalars of each cohort.
    """

    def __init__(self, step: Step, weights: Callable[[Trace], list[Tensor]]) -> None:
        assert step.updater is not None
        self.plan, self.host = step.plan, CapturedUpdate(step.updater)
        self._step, self._find_weights = step, weights
        self.held, self.layout = trees.flatten(self.host.states)
        self._names = [list(self.host.scalars(cohort)) for cohort in self.host.cohorts]
        self._used: set[int] = set()
        # Read now, since a group may hold tensors.
        self.options = list(map(self.host.rule.options, step.updater.optimizer.param_groups))

    @property
    def widths(self) -> list[int]:
        return [len(row) for row in self._names]

    @property
    def cohorts_in_use(self) -> list[list[int]]:
        return [[at for at in cohort if at in self._used] for cohort in self.host.cohorts]

    def table(self, widths: list[int]) -> Tensor:
        is_double = any(weight.dtype is torch.float64 for weight in self.host.updater.weights)
        dtype = torch.float64 if is_double else torch.float32
        return torch.zeros(_LEADING_NUMBERS + sum(widths), dtype=dtype, device=self.plan.device)

    def __call__(self, trace: Trace) -> tuple[Any, Any]:
        (batch, table), self._trace = trace.arguments, trace
        column = iter(table.unbind())
        self._alive, scale, self._unscale = next(column), next(column), next(column)
        self._scalars = [{name: next(column) for name in row} for row in self._names]
        self._states = trees.unflatten(iter(trace.held), self.layout)
        buffers = trace.context.tensors.buffers
        self._before = [(each.clone(), torch_private.tensor_version(each)) for each in buffers]
        scale = scale if self._step.progress.scale.is_used else None
        weights = self._find_weights(trace)
        result = micro_step(trace.objective, trace.context, batch, None, weights, scale)
        report = update(self, Passes([(0, result)], 1))
        numbers = report.loss, report.sums, report.denominators, report.gradient_norm
        return (*numbers, report.applied), result.outputs

    def unscale(self, micro_batches: int) -> Number:
        return self._unscale if self._step.progress.scale.is_used else 1

    def apply(self, gradients: Gradients, is_finite: Any) -> Tensor:
        flags = self._alive != 0, is_finite, self._trace.in_range()
        gate = functools.reduce(torch.logical_and, filter(torch.is_tensor, flags))
        updater, weights = self.host.updater, self._find_weights(self._trace)
        self._gate_buffers(gate)
        for cohort, scalars in zip(self.host.cohorts, self._scalars, strict=True):
            for at in cohort:
                if (gradient := gradients[at]) is not None:
                    self._used.add(at)
                    state = self._states[at]
                    options = self.options[updater.group_numbers[at]]
                    updater.write(at, weights[at], gradient, state, scalars, gate, options)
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


class WholeUpdate:
    """Calls the program of a whole update, which changes nothing unless it is applied."""

    def __init__(
        self, program: Program, host: CapturedUpdate, state: list[Tensor], table: Tensor
    ) -> None:
        self._program, self._host, self._state, self._table = program, host, state, table
        self._numbers = table.numpy() if table.is_cpu else None
        self.can_repeat = program.can_repeat

    def numbers(self, scale: float, ahead: int = 0) -> list[float]:
        """The table of the update that follows `ahead` others, at the optimizer's present rates."""
        host, numbers = self._host, [1.0, scale, 1 / scale]
        for cohort, width in zip(host.cohorts, self._program.notes[1], strict=True):
            numbers += host.scalars(cohort, ahead).values() if cohort else [0.0] * width
        return numbers

    def _tables(self, numbers: Any) -> Tensor:
        return uploaded(self._table.new_tensor(numbers, device="cpu"), self._table.device)

    def __call__(self, tensors: list[Tensor], seed: int | None, scale: float) -> Report:
        if self._numbers is not None:
            self._numbers[:] = self.numbers(scale)
        table = self._table if self._numbers is not None else self._tables(self.numbers(scale))
        scalars, outputs = self._program(self._state, [*tensors, table], seed)
        loss, sums, counts, norm, applied = scalars
        if applied:
            self._host.note_applied(1)
        return Report(loss, sums, counts, [outputs], bool(applied), norm, scale)

    def repeat(
        self, stacks: list[Tensor], tables: list[list[float]], seeds: list[int | None], scale: float
    ) -> list[Report]:
        stacks = [*stacks, self._tables(tables)]
        rows = self._program.repeat(self._state, stacks, seeds)
        reports = [
            Report(loss, sums, counts, [None], True, norm, scale)
            for loss, sums, counts, norm, _ in rows
        ]
        if reports:
            self._host.note_applied(len(reports))
        return reports
