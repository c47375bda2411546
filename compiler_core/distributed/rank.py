"""Holds one rank's tensors, and does its part of each step."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.distributed import namespaces, pipeline_stage, settings
from ipukeras.compiler_core.distributed.cursor import Cursor
from ipukeras.compiler_core.distributed.gradient_sync import Catalogue, GradientSync
from ipukeras.compiler_core.distributed.messages import (
    MOST_BYTES,
    OPTIMIZER,
    OPTIMIZER_STATE,
    Blank,
    Changes,
    Failure,
    Reply,
    StepRequest,
)
from ipukeras.compiler_core.distributed.peers import BrokenOff, CalledOff, MeshPeers
from ipukeras.compiler_core.distributed.process_groups import ProcessGroups
from ipukeras.compiler_core.distributed.sharded_module import ShardedModule
from ipukeras.compiler_core.distributed.topology import Mesh
from ipukeras.compiler_core.jit.compiled_step import CompiledStep
from ipukeras.compiler_core.jit.policy import JitPolicy
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.loss_scaling import LossScale
from ipukeras.compiler_core.micro_batch import MicroBatchResult
from ipukeras.compiler_core.objective import Objective, Report
from ipukeras.compiler_core.pipeline.stage_program import StageProgram
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.runners.base import HeldPart
from ipukeras.compiler_core.step import Passes, Progress, Step
from ipukeras.compiler_core.utils import allocator, trees


def _recoverable(method: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a request that involves no other rank. An error in any other ends the mesh."""

    @functools.wraps(method)
    def guarded(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            return Failure(error)

    return guarded


def _copy_on(tensor: Tensor, device: torch.device) -> Tensor:
    copy = tensor.detach().to(device, copy=True)
    return nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy


class Rank:
    """Answers rank 0, whose requests are calls of these public methods.

    A replica has the whole module. For a stage, and where the weights are divided, `module` only
    holds this rank's tensors.
    """

    def __init__(self, groups: ProcessGroups) -> None:
        self.module, self.plan = nn.Module(), Plan()
        self.objective = Objective(self.module)
        self.optimizer: torch.optim.Optimizer | None = None
        self.kernels, self.jit = Kernels(), JitPolicy(self.plan.jit_compile)
        self._progress = Progress(LossScale())
        self._compiled: CompiledStep | None = None
        self.groups = groups
        self.settings = settings.current()
        self._held: dict[int, Tensor] = {}
        self._programs: dict[int, pipeline_stage.Loaded] = {}
        self._objectives: dict[tuple[str, str], tuple[bytes, Objective]] = {}
        self._sharded: ShardedModule | None = None
        self._make_objective: Any = None  # for that
        self._unreported: set[int] = set()  # changed since rank 0 last asked
        self.own_data: Any = None  # what this rank's script has passed, under torchrun
        self._cursors: dict[str, Cursor] = {}  # by the kind of step
        self._parts: list[Any] = []  # of the share that was split last

    def refresh(self) -> None:
        self._compiled = None

    def hold(self, mesh: Mesh, catalogue: Catalogue, given: dict[int, Tensor | Blank]) -> None:
        device, self._sharded = self.groups.device, None
        held = {i: t.made_on(device) if isinstance(t, Blank) else t for i, t in given.items()}
        if catalogue.is_apart:
            held |= {i: _copy_on(t, device) for i, t in given.items() if not isinstance(t, Blank)}
        self._mesh, self._catalogue, self._held = mesh, catalogue, held
        self._sync = GradientSync(self.groups, mesh, catalogue, held)
        self._links = pipeline_stage.connect(self.groups, mesh)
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
        made_of = namespaces.loads(kind, self._held.get)
        optimizer = made_of.__new__(made_of)
        ours: dict[Any, Any] = dict(self._held)
        ours |= {OPTIMIZER: optimizer, OPTIMIZER_STATE: collections.defaultdict(dict)}
        optimizer.__setstate__(
            namespaces.loads(attributes, lambda key: ours.get(key, torch.empty(0)))
        )
        for group in optimizer.param_groups:
            indices = [self._indices.get(id(weight), -1) for weight in group["params"]]
            group["params"][:] = [self._held[i] for i in indices if self._sync.updates(i)]
        self.optimizer = optimizer
        self.refresh()

    @_recoverable
    def adopt_objective(self, kind: str, objective: bytes | Objective) -> None:
        """Takes the objective, whose module is built round the tensors that this rank holds.

        A stage lacks the other stages' tensors, and uses the objective only to count with.
        """
        pickled = b""
        if isinstance(objective, bytes):
            # Unpickling also resets the globals of classes from the script, so it is never skipped.
            pickled, objective = objective, namespaces.loads(objective, self._held.get)
            assert isinstance(objective, Objective)
        key = kind, objective.name
        if not pickled or self._objectives.get(key, (None,))[0] != pickled:
            self._objectives[key] = pickled, objective
        self.objective = self._objectives[key][1]
        if self._mesh.stages == 1:
            self.module = self.objective.module
            self.refresh()

    def adopt_sharded(self, make_objective: Callable[..., Objective]) -> None:
        """Takes a function that makes a copy of the objective, under shard="weights"."""
        self._make_objective, self._sharded = make_objective, None

    @_recoverable
    def adopt_programs(self, programs: dict[int, StageProgram], kept: set[int]) -> None:
        self._programs = {key: each for key, each in self._programs.items() if key in kept}
        self._programs |= {key: pipeline_stage.Loaded(program) for key, program in programs.items()}

    @_recoverable
    def configure(
        self,
        plan: Plan,
        of_torch: settings.Settings,
        variables: dict[str, str] | None,
        trainable: set[int],
    ) -> None:
        """Takes rank 0's settings. A launcher's ranks keep their own environment `variables`."""
        self._sharded, device = None, self.groups.device
        self._replicas_plan = dataclasses.replace(plan, replicas=1)  # it splits a share
        self._own_plan = self.plan = dataclasses.replace(
            plan, replicas=1, pipeline=None, device=device
        )
        if self._mesh.stages > 1 or self._catalogue.cut:
            self.plan = dataclasses.replace(self.plan, recompute=None)
        self.settings = of_torch
        settings.apply(of_torch)
        if variables is not None and self.groups.rank:
            for name in os.environ.keys() - variables.keys():
                del os.environ[name]
            os.environ.update(variables)
        for index, tensor in self._held.items():
            if tensor.requires_grad != (index in trainable):
                tensor.requires_grad_(index in trainable)
        self.refresh()

    def restore_choices(self, choices: dict[str, Any]) -> None:
        self.kernels.choices = dict(choices["kernels"])
        if "jit" in choices:
            self.jit.load_state_dict(choices["jit"])
        self.refresh()

    def take(self, changes: Changes) -> None:
        for index, value in changes.values.items():
            self._held[index].detach().copy_(value)
        if self.optimizer is not None:
            for index, state in changes.states.items():
                own = trees.map_tensors(Tensor.clone, state) if self._catalogue.is_apart else state
                self.optimizer.state[self._held[index]] = own
        self.refresh()

    def give(self) -> Changes:
        """Returns some of what has changed here. Ask until there is nothing."""
        changes, size = Changes({}, {}), 0
        states = self.optimizer.state if self.optimizer else {}
        while self._unreported and size < MOST_BYTES:
            if self._sync.stands_for(index := self._unreported.pop()):
                changes.values[index] = (weight := self._held[index]).detach()
                changes.states.update({index: states[weight]} if weight in states else {})
                size += weight.nbytes * 3
        return changes

    @_recoverable
    def adopt_reader(self, kind: str, pickled: bytes) -> None:
        reader = namespaces.loads(pickled, lambda key: None)
        if kind in self._cursors:
            self._cursors[kind].close()
        self._cursors[kind] = Cursor(reader, self.own_data, self._sync.replica)

    def split_share(
        self, kind: str, position: int, describe: Callable[..., Any], share: Any = None
    ) -> list[HeldPart] | Failure:
        """Reads the share, unless it is given. Its micro-batches stay here for the next step."""
        # This may involve the other ranks, so a failure in it is not one to recover from.
        objective = self._sharded_module().objective if self._catalogue.cut else self.objective
        try:
            share = self._cursors[kind].at(position) if share is None else share
            self._parts = [] if share is None else self._replicas_plan.split(share)
            counts = [objective.count([part], self.plan.device) for part in self._parts]
            return [
                HeldPart(self._sync.replica, denominators, *describe(objective, part))
                for part, denominators in zip(self._parts, counts, strict=True)
            ]
        except Exception as error:
            return Failure(error)

    def held_parts(self) -> list[Any]:
        return self._parts

    def read_ahead(self) -> None:
        for cursor in self._cursors.values():
            cursor.read_ahead()

    def stop_reading(self) -> None:
        for cursor in self._cursors.values():
            cursor.close()
        self.own_data, self._cursors, self._parts = None, {}, []

    def _sharded_module(self) -> ShardedModule:
        if self._sharded is None:
            given = self._sync, self._own_plan, self.kernels
            self._sharded = ShardedModule(self._make_objective, *given)
        return self._sharded

    def step(self, request: StepRequest) -> Reply | Failure | None:
        """Returns None if the step is called off because another rank has failed."""
        compiled, report = self._begin(request), None
        step = compiled.step
        weights = step.updater.weights if request.trains and step.updater else []
        indices = [self._indices.get(id(weight), -1) for weight in weights]
        peers = MeshPeers(self._sync, indices, request.trains)
        results = peers.guarded(self._results(request, compiled, peers))
        passes = Passes(results, request.count + len(request.fillers), peers.overlap.combine)
        try:
            if request.trains:
                report = self._train(step, passes, peers)
            else:
                report = step.infer(passes, request.kind)
        except CalledOff:
            pass
        except BrokenOff as error:
            raise error.__cause__ or error from None
        self._unreported.update(self._held.keys() & self._catalogue.buffers)
        choices = {"jit": self.jit.state_dict(), "kernels": dict(self.kernels.choices)}
        return peers.failure or (Reply(report, choices) if report else None)

    def _begin(self, request: StepRequest) -> CompiledStep:
        progress = self._progress
        if self.groups.rank:
            allocator.tune(is_limited=self.plan.shard is not None)
        progress.batches_trained, progress.batches_inferred = request.batches_done
        progress.scale.value = request.scale or 1.0
        self.kernels.choices = request.kernels | self.kernels.choices
        for kind, count in request.expected.items():
            self.jit.expect(kind, count)
        if (self.groups.rank or self._catalogue.is_apart) and self.optimizer is not None:
            for group, numbers in zip(self.optimizer.param_groups, request.groups, strict=False):
                group.update(numbers)
        if self._compiled is None or self._compiled.is_stale:
            step = Step(self.module, self.optimizer, self.plan, self.kernels, progress)
            self._compiled = CompiledStep(step, self.jit, fuses_update=False)
        return self._compiled

    def _train(self, step: Step, passes: Passes, peers: MeshPeers) -> Report | None:
        report = None
        try:
            report = step.train(passes, peers)
        except Exception as error:
            if not peers.has_finished:
                raise
            peers.failure = Failure(error)  # the optimizer's
        assert peers.status is not None
        self._sync.spread_weights(peers.status)
        self._unreported |= peers.status.touched
        return report

    def _results(
        self, request: StepRequest, compiled: CompiledStep, peers: MeshPeers
    ) -> Iterator[tuple[int, MicroBatchResult]]:
        step, kind = compiled.step, request.kind
        parts = self._parts if request.parts is None else request.parts
        if self._catalogue.cut:
            yield from self._sharded_results(request, step, parts, peers)
        elif self._mesh.stages > 1:
            flow = pipeline_stage.Flow(self._sync, self._links, step, self.jit, request)
            yield from flow.run([self._programs[key] for key in request.programs], parts)
            # A stage also has gradients of the tied weights that another stage updates.
            peers.stage_gradients = flow.gradients
        else:
            try:
                for number, part in zip(request.numbers, parts, strict=True):
                    if number == request.numbers[-1] and request.trains:
                        step.watching = peers.overlap.watching
                    arguments = step.arguments(part, request.denominators, kind)
                    seed = step.seed(kind, number)
                    yield number, compiled.run_micro_batch(self.objective, kind, arguments, seed)
            finally:
                step.watching = None

    def _sharded_results(
        self, request: StepRequest, step: Step, parts: Sequence[Any], peers: MeshPeers
    ) -> Iterator[tuple[int, MicroBatchResult]]:
        kind, counts = request.kind, request.denominators
        trained = list(peers.indices) if request.trains else None
        # It is kept only if no pass fails, since that leaves FSDP in mid-step.
        sharded, self._sharded = self._sharded_module(), None

        def run(part: Any, number: int, *scale: Tensor) -> MicroBatchResult:
            batch, denominators, own_scale = step.arguments(part, counts, kind)
            arguments = batch, denominators, *(scale or [own_scale])
            return sharded.run_micro_batch(arguments, step.seed(kind, number), trained)

        for number, part in zip(request.numbers, parts, strict=True):
            yield number, run(part, number)
            peers.used_shards |= sharded.used
        for filler in request.fillers:
            buffers = step.tensors.copy_buffers()
            shards = run(filler, 0, step.scalar(0)).gradients  # of the other ranks' rows
            step.tensors.set_buffers(buffers)
            pairs = zip(peers.indices, shards, strict=False)
            shards = [each if index in self._catalogue.cut else None for index, each in pairs]
            yield -1, MicroBatchResult(0.0, {}, {}, None, shards)
        self._sharded = sharded
