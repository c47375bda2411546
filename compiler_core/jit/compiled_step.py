"""The compiled tier: the functions of `step` composed for a trace, and their programs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core import step
from ipukeras.compiler_core.introspection.python_state import Snapshot
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.jit.build import Build, Program
from ipukeras.compiler_core.jit.capture import Function, capture
from ipukeras.compiler_core.jit.policy import MOST_CAPTURES, JitPolicy, ShapeRecord
from ipukeras.compiler_core.kernels.autotune import Kernels
from ipukeras.compiler_core.objective import Numbers, Objective, Report
from ipukeras.compiler_core.updater import CapturedUpdate, Gradients, Updater
from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.errors import CompileError

Call = Callable[..., Any]
InRange = Callable[[], Tensor | None]


class Binding:
    """Finds or builds programs for the module as it stands. Make a new one when that may change."""

    def __init__(
        self, setting: step.StepContext, updater: Updater | None, tiers: JitPolicy, kernels: Kernels
    ) -> None:
        self.setting, self.updater, self.tiers, self.kernels = setting, updater, tiers, kernels
        self.slots, self.plan = setting.slots, setting.plan
        self._calls: dict[tuple[int, int], Call | None] = {}
        self._positions = self._find_weights()
        self._snapshots: dict[int, Snapshot] = {}

    @functools.cached_property
    def _layers(self) -> int:
        return sum(1 for _ in self.slots.module.modules())

    @functools.cached_property
    def _state(self) -> list[Tensor]:
        return [tensor.detach() for tensor in self.slots.parameters + self.slots.buffers]

    def _find_weights(self) -> list[int | None]:
        """Where the module holds each weight of the optimizer."""
        positions = {id(weight): number for number, weight in enumerate(self.slots.parameters)}
        return (
            [positions.get(id(weight)) for weight in self.updater.weights] if self.updater else []
        )

    def _weights(self) -> list[Tensor]:
        """The optimizer's weights, or in a trace their stand-ins."""
        if None in self._positions:
            raise CompileError("the optimizer holds a tensor that is not a parameter of the module")
        return [self.slots.parameters[number] for number in self._positions if number is not None]

    def forget_updates(self) -> None:
        """An eager update may have replaced the optimizer's state."""
        self._calls = {k: c for k, c in self._calls.items() if not isinstance(c, WholeUpdate)}

    def find(
        self, shape: ShapeRecord, objective: Objective, make: Callable[[], Call | None]
    ) -> Call | None:
        key = (id(shape), id(objective))
        if (call := self._calls.get(key)) is None and self.tiers.is_candidate(shape, self._layers):
            call = self._calls[key] = make()
        return call

    def _program(
        self,
        shape: ShapeRecord,
        objective: Objective,
        details: Any,
        function: Function,
        held: list[Tensor],
        arguments: Any,
        fits: Callable[[Program], bool] = lambda program: True,
    ) -> tuple[Program | None, bool]:
        """A program for this state of the module, and whether it was captured just now."""
        watched = objective.watched()
        if id(objective) not in self._snapshots:
            self._snapshots[id(objective)] = Snapshot(self.slots.module, watched)
        snapshot = self._snapshots[id(objective)]
        plan = dataclasses.replace(self.plan, seed=None)  # the seed is an input
        details = (objective, plan, self._positions, torch.get_num_threads(), details)
        for (their_snapshot, their_details), program in shape.programs:
            if their_details == details and their_snapshot.entries == snapshot.entries:  # noqa: SIM102
                if fits(program):
                    return program, False
        cause = "first use"
        if shape.programs:
            changes = snapshot.differences(shape.programs[-1][0][0])
            cause = f"{changes[0] if changes else 'the optimizer or an option'} changed"

        def start() -> Build:
            captured = capture(function, self.slots, held, arguments, watched, self.plan.device)
            return Build(captured, self.plan, self.kernels)

        made = self.tiers.compile(shape, cause, start)
        if made is not None:
            shape.programs = [*shape.programs[1 - MOST_CAPTURES :], ((snapshot, details), made)]
        return made, True

    def micro_step(
        self, shape: ShapeRecord, objective: Objective, arguments: Any, trains: bool
    ) -> Call | None:
        """`step.micro_step` on (batch, denominators, scale), called with tensors and a seed."""

        def function(held: list[Tensor], given: Any, in_range: InRange) -> tuple[Any, Any]:
            batch, denominators, scale = given
            weights = self._weights() if trains else None
            share = step.micro_step(objective, self.setting, batch, denominators, weights, scale)
            return share[:3], share[3:]

        program, _ = self._program(shape, objective, None, function, [], arguments)
        if program is None:
            return None

        def call(tensors: list[Tensor], seed: int | None) -> step.MicroBatchResult:
            scalars, results = program(self._state, tensors, seed)
            return step.MicroBatchResult(*scalars, *results)

        return call

    def whole_update(
        self, shape: ShapeRecord, objective: Objective, batch: Any, scales: bool
    ) -> Call | None:
        """Forward, backward and update as one function of tensors, a seed and the loss scale."""
        assert self.updater is not None
        host = CapturedUpdate(self.updater)
        held, layout = trees.flatten(host.states)
        names = [list(host.scalars(cohort)) for cohort in host.cohorts]
        used: set[int] = set()

        def function(held: list[Tensor], given: Any, in_range: InRange) -> tuple[Any, Any]:
            batch, table = given
            states, weights = trees.unflatten(iter(held), layout), self._weights()
            column = iter(table.unbind())
            alive, scale, unscale = next(column), next(column), next(column)
            before = [(b.clone(), torch_private.tensor_version(b)) for b in self.slots.buffers]
            gates: list[Tensor] = []
            rows = [{name: next(column) for name in row} for row in names]
            share = step.micro_step(
                objective, self.setting, batch, None, weights, scale if scales else None
            )

            def apply(gradients: Gradients, gate: Tensor | None) -> None:
                flags = [flag for flag in (alive != 0, gate, in_range()) if flag is not None]
                gate = functools.reduce(torch.logical_and, flags)
                gates.append(gate)
                _gate_buffers(self.slots, before, gate)
                for cohort, scalars in zip(host.cohorts, rows, strict=True):
                    for at in cohort:
                        if (gradient := gradients[at]) is not None:
                            used.add(at)
                            host.updater.write(at, weights[at], gradient, states[at], scalars, gate)

            loss = torch.as_tensor(share.loss)
            _, norm = step.update(share.gradients, loss, unscale if scales else 1, self.plan, apply)
            return (*share[:3], norm, gates[0]), share.outputs

        dtype = _widest(self.updater.weights)
        table = torch.zeros(3 + sum(map(len, names)), dtype=dtype, device=self.plan.device)
        options = [host.rule.options(group) for group in self.updater.optimizer.param_groups]
        kinds = [(tensor.dtype, tensor.stride()) for tensor in held]
        details = (scales, options, self.updater.group_numbers, layout, kinds)
        program, is_new = self._program(
            shape,
            objective,
            details,
            function,
            held,
            (batch, table),
            lambda p: host.adopt(p.notes[0]),
        )
        if program is None:
            return None
        if is_new:
            cohorts = [[at for at in cohort if at in used] for cohort in host.cohorts]
            program.notes = (cohorts, [len(row) for row in names])
            host.adopt(cohorts)
        table = table.new_zeros(3 + sum(program.notes[1]))
        program.record(self._state + held, len(trees.flatten(batch)[0]) + 1)
        return WholeUpdate(program, host, self._state + held, table)


def _gate_buffers(slots: ModuleTensors, before: list[tuple[Tensor, int]], gate: Tensor) -> None:
    slots.settle_buffers()
    for buffer, (old, version) in zip(slots.buffers, before, strict=True):
        # Batch norm changes its statistics without raising their version.
        may_be_statistics = buffer.is_floating_point() and buffer.stride() == (1,)
        if may_be_statistics or torch_private.tensor_version(buffer) != version:
            buffer.copy_(torch.where(gate, buffer, old))


def _widest(weights: list[Tensor]) -> torch.dtype:
    is_double = any(weight.dtype is torch.float64 for weight in weights)
    return torch.float64 if is_double else torch.float32


class WholeUpdate:
    """Calls the program of a whole update, which changes nothing unless it is applied."""

    def __init__(
        self, program: Program, host: CapturedUpdate, state: list[Tensor], table: Tensor
    ) -> None:
        self._program, self._host, self._state, self._table = program, host, state, table
        self._staging = table if table.is_cpu else torch.zeros_like(table, device="cpu")
        self._numbers = self._staging.numpy()
        self.can_repeat = program.can_repeat

    def numbers(self, scale: float, ahead: int = 0) -> list[float]:
        """The table of the update that follows `ahead` others, at the optimizer's present rates."""
        host, numbers = self._host, [1.0, scale, 1 / scale]
        for cohort, width in zip(host.cohorts, self._program.notes[1], strict=True):
            numbers += host.scalars(cohort, ahead).values() if cohort else [0.0] * width
        return numbers

    def __call__(self, tensors: list[Tensor], seed: int | None, scale: float) -> Report:
        self._numbers[:] = self.numbers(scale)
        if self._staging is not self._table:
            self._table.copy_(self._staging)
        scalars, outputs = self._program(self._state, [*tensors, self._table], seed)
        loss, sums, counts, norm, applied = scalars
        if applied:
            self._host.note_applied(1)
        return Report(loss, sums, counts, [outputs], bool(applied), norm, scale)

    def repeat(
        self, stacks: list[Tensor], tables: list[list[float]], seeds: list[int | None], scale: float
    ) -> list[Report]:
        stacks = [*stacks, self._table.new_tensor(tables)]
        rows = self._program.repeat(self._state, stacks, seeds)
        reports = [
            Report(loss, sums, counts, [None], True, norm, scale)
            for loss, sums, counts, norm, _ in rows
        ]
        if reports:
            self._host.note_applied(len(reports))
        return reports


def as_floats(numbers: Numbers) -> dict[str, float]:
    return {name: float(n.detach() if isinstance(n, Tensor) else n) for name, n in numbers.items()}
