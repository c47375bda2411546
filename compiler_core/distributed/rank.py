"""One rank: the tensors that it holds, and its share of each step."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.distributed import pipeline_stage, serialization
from ipukeras.compiler_core.distributed.gradient_sync import Catalogue, GradientSync, StepStatus
from ipukeras.compiler_core.distributed.messages import (
    OPTIMIZER,
    OPTIMIZER_STATE,
    Changes,
    Failure,
    Reply,
    Settings,
    StepRequest,
)
from ipukeras.compiler_core.distributed.process_groups import ProcessGroups, WorkerLost
from ipukeras.compiler_core.distributed.remote_batches import Held, Reader
from ipukeras.compiler_core.distributed.topology import Grid
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.jit.compiled_step import Binding
from ipukeras.compiler_core.objective import Numbers, Objective, Report
from ipukeras.compiler_core.pipeline.stage_program import StageProgram
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.runners.local import LocalRunner
from ipukeras.compiler_core.updater import Gradients
from ipukeras.compiler_core.utils import trees


class _BrokenOff(BaseException):
    """A stage stopped with transfers outstanding, which its neighbours would wait for."""


class _CalledOff(Exception):
    """Some rank failed in this step, so none may update."""


def _recoverable(method: Callable[..., Any]) -> Callable[..., Any]:
    """For requests that involve no other rank. Any other exception ends the grid."""

    @functools.wraps(method)
    def guarded(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            return Failure(error)

    return guarded


class Rank(LocalRunner):
    """A runner whose accumulation spans the grid. Its public methods are rank 0's requests.

    A replica has the whole module. A stage has none: `module` only holds the stage's tensors.
    """

    fuses_update = False

    def __init__(self, groups: ProcessGroups) -> None:
        super().__init__(nn.Module(), Objective(nn.Module()), None, Plan())
        self._groups = groups
        self._held: dict[int, Tensor] = {}
        self._programs: dict[int, pipeline_stage.Loaded] = {}
        self._objectives: dict[str, tuple[bytes, Objective]] = {}
        self._unreported: set[int] = set()  # changed since rank 0 last asked
        self._readers: dict[int, Reader] = {}
        self._read: dict[int, Sequence[Tensor]] = {}  # the last of each reader

    def hold(self, grid: Grid, catalogue: Catalogue, held: dict[int, Tensor]) -> None:
        self._grid, self._catalogue, self._held = grid, catalogue, held
        self._replica, self._stage = grid.place(self._groups.rank)
        self._exchange = GradientSync(self._groups, grid, catalogue, held)
        self._links = pipeline_stage.connect(self._groups, grid)
        self._indices = {id(tensor): index for index, tensor in held.items()}
        self._objectives.clear()
        self._unreported.clear()
        self.module, self.optimizer = nn.Module(), None
        for index, tensor in held.items():
            if index in catalogue.buffers:
                self.module.register_buffer(str(index), tensor)
            elif isinstance(tensor, nn.Parameter):
                self.module.register_parameter(str(index), tensor)
        self.refresh()

    @_recoverable
    def adopt_optimizer(self, kind: bytes, attributes: bytes) -> None:
        made_of = serialization.thaw(kind, self._held.get)
        optimizer = made_of.__new__(made_of)
        ours: dict[Any, Any] = dict(self._held)
        ours |= {OPTIMIZER: optimizer, OPTIMIZER_STATE: collections.defaultdict(dict)}
        optimizer.__setstate__(
            serialization.thaw(attributes, lambda key: ours.get(key, torch.empty(0)))
        )
        for group in optimizer.param_groups:
            indices = [self._indices.get(id(weight), -1) for weight in group["params"]]
            group["params"][:] = [self._held[i] for i in indices if self._exchange.updates(i)]
        self.optimizer = optimizer
        self.refresh()

    @_recoverable
    def adopt_objective(self, kind: str, objective: bytes | Objective) -> None:
        """It holds the module, which is built around the tensors that we have."""
        frozen = b""
        if isinstance(objective, bytes):
            # Thawing also resets the globals of classes from the script, so it is never skipped.
            frozen, objective = objective, serialization.thaw(objective, self._held.__getitem__)
        if not frozen or self._objectives.get(kind, (None,))[0] != frozen:
            self._objectives[kind] = frozen, objective
        self.objective = self._objectives[kind][1]
        self.module = self.objective.module
        self.refresh()

    @_recoverable
    def adopt_programs(self, programs: dict[int, StageProgram], kept: set[int]) -> None:
        self._programs = {key: each for key, each in self._programs.items() if key in kept}
        self._programs |= {key: pipeline_stage.Loaded(program) for key, program in programs.items()}

    @_recoverable
    def configure(self, plan: Plan, settings: Settings, trainable: set[int]) -> None:
        recompute = plan.recompute if self._grid.stages == 1 else None
        self.plan = dataclasses.replace(
            plan, replicas=1, pipeline=None, recompute=recompute, device=self._groups.device
        )
        settings.apply()
        for index, tensor in self._held.items():
            if tensor.requires_grad != (index in trainable):
                tensor.requires_grad_(index in trainable)
        self.refresh()

    def restore_choices(self, choices: dict[str, Any]) -> None:
        self.kernels.choices = dict(choices["kernels"])
        self.tiers.load_state_dict(choices["tiers"])
        self.refresh()

    def take(self, changes: Changes) -> None:
        for index, value in changes.values.items():
            self._held[index].detach().copy_(value)
        if self.optimizer is not None:
            for index, state in changes.states.items():
                self.optimizer.state[self._held[index]] = state
        self.refresh()

    def give(self) -> Changes:
        indices = sorted(index for index in self._unreported if self._exchange.updates(index))
        self._unreported.clear()
        states = self.optimizer.state if self.optimizer else {}
        return Changes(
            {index: self._held[index].detach() for index in indices},
            {i: states[self._held[i]] for i in indices if self._held[i] in states},
        )

    @_recoverable
    def adopt_reader(self, reading: int, frozen_data: bytes, frozen_reader: bytes) -> None:
        data = serialization.thaw(frozen_data, lambda key: None)
        self._readers[reading] = serialization.thaw(frozen_reader, lambda key: data)

    @_recoverable
    def read(self, reading: int) -> Any:
        self._read[reading], told = next(self._readers[reading])
        return told

    def drop_readers(self, readings: list[int]) -> None:
        for reading in readings:
            self._readers.pop(reading, None)
            self._read.pop(reading, None)

    def _kept(self, leaf: Any) -> Any:
        return self._read[leaf.reading][leaf.leaf][leaf.rows] if isinstance(leaf, Held) else leaf

    def holdings(self) -> list[int]:
        return sorted(self._held)

    def step(self, order: StepRequest) -> Reply:
        self._begin(order)
        reply = self._reply
        parts: list[Any] = [None] * order.count
        if order.parts:
            parts[order.numbers.start : order.numbers.stop] = trees.map_leaves(
                self._kept, order.parts
            )
        try:
            if order.action == "train":
                self._make_update(parts)
            elif order.action == "infer":
                self.infer(parts, self.objective, order.kind)
            elif (gradients := self.gradients(parts)) and self._replica == 0:
                reply.gradients = gradients
        except _CalledOff:
            pass
        except _BrokenOff as error:
            raise error.__cause__ or error from None
        finally:
            del self._order, self._reply
        self._unreported.update(i for i in self._held if i in self._catalogue.buffers)
        reply.choices = {"tiers": self.tiers.state_dict(), "kernels": dict(self.kernels.choices)}
        return reply

    def _begin(self, order: StepRequest) -> None:
        self._order, self._reply = order, Reply({})
        self._status: StepStatus | None = None
        self._has_reduced = False
        self.batches_trained, self.batches_inferred = order.batches_done
        self.scale.value = order.scale or 1.0
        self.kernels.choices = order.kernels | self.kernels.choices
        for kind, count in order.expected.items():
            self.tiers.expect(kind, count)
        if self._groups.rank and self.optimizer is not None:
            for group, numbers in zip(self.optimizer.param_groups, order.groups, strict=False):
                group.update(numbers)

    def _make_update(self, parts: Sequence[Any]) -> None:
        try:
            report = self.train(parts)
        except Exception as error:
            if not self._has_reduced:
                raise
            self._reply.failure = Failure(error)  # the optimizer's
        else:
            assert self._reply.report is not None
            self._reply.report.applied = report.applied
            self._reply.report.gradient_norm = report.gradient_norm
        assert self._status is not None
        self._exchange.share_tied_weights(self._status)
        self._unreported |= self._status.touched

    def norm_of(self, gradients: Gradients) -> Tensor:
        norm = self._exchange.norm(super().norm_of(gradients))
        self._has_reduced = True
        return norm

    def _scales(self) -> bool:
        return self._order.scale is not None

    def _denominators(self, objective: Objective, parts: Sequence[Any]) -> Numbers:
        return {name: self._scalar(total) for name, total in self._order.denominators.items()}

    def _turns(self, slots: ModuleTensors, count: int) -> Iterator[int]:
        return iter(self._order.numbers)

    def _accumulate(
        self, bound: Binding, parts: Sequence[Any], objective: Objective, kind: str, compiles: bool
    ) -> tuple[Report, Gradients]:
        trains = self._order.action != "infer"
        joins_buffers = self._order.action == "train" and self._grid.replicas > 1
        buffers = [i for i in self._held if joins_buffers and i in self._catalogue.buffers]
        before = {index: self._held[index].clone() for index in buffers}
        weights = bound.updater.weights if trains and bound.updater else []
        indices = [self._indices.get(id(weight), -1) for weight in weights]
        gradients: dict[int, Tensor] = {}
        try:
            if self._grid.stages > 1:
                self._reply.report, gradients = self._run_stage(parts, kind)
            else:
                report, found = super()._accumulate(bound, parts, objective, kind, compiles)
                gradients = {i: g for i, g in zip(indices, found, strict=False) if g is not None}
                self._reply.outputs = {n: report.outputs[n] for n in self._order.numbers}
                self._reply.report = dataclasses.replace(report, outputs=[])
                del found
        except WorkerLost:
            raise
        except Exception as error:
            self._reply.failure = Failure(error)
        own = self._reply.report or Report(0.0, {}, {}, [])
        if not trains:
            return own, []
        changed = [index for index in buffers if not _are_same(before[index], self._held[index])]
        has_failed = self._reply.failure is not None
        status = self._status = self._exchange.agree(has_failed, own.loss, gradients, changed)
        if status.has_failed:
            raise _CalledOff
        self._exchange.join_buffers(before, status)
        totals = self._exchange.reduce(gradients, status)
        return Report(status.loss, {}, {}, []), [totals.get(index) for index in indices]

    def _run_stage(self, parts: Sequence[Any], kind: str) -> tuple[Report, dict[int, Tensor]]:
        order = self._order
        numbers = [*order.denominators.values(), *([] if order.scale is None else [order.scale])]
        flow = pipeline_stage.Flow(
            self._links, self._held, list(map(self._scalar, numbers)), self._stage, self.plan
        )
        batches = [
            pipeline_stage.MicroBatch(
                number, self._programs[key], parts[number], self.part_seed(kind, number)
            )
            for number, key in zip(order.numbers, order.programs, strict=True)
        ]
        try:
            flow.run(batches, order.passes, kind, self.tiers, self.kernels)
        except WorkerLost:
            raise
        except Exception as error:
            raise _BrokenOff from error
        if flow.error is not None:
            raise flow.error
        self._reply.outputs = flow.outputs
        return flow.report, flow.gradients


def _are_same(before: Tensor, after: Tensor) -> bool:
    return before.layout is not torch.strided or torch.equal(before, after)
