"""The compiled tier. It wraps a `Step`, which does whatever has no program."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.jit import cost
from ipukeras.compiler_core.jit.build import Build, IndexOutOfRange, Program, obstacle
from ipukeras.compiler_core.jit.capture import Function, Trace, refuse_recurrent_layers
from ipukeras.compiler_core.jit.executables import make_room
from ipukeras.compiler_core.jit.guards import Guards, describe, guarded
from ipukeras.compiler_core.jit.policy import MOST_STATES, JitPolicy, ShapeRecord
from ipukeras.compiler_core.jit.whole_update import TracedUpdate, WholeUpdate
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.micro_batch import MicroBatchResult, StepContext, micro_step
from ipukeras.compiler_core.objective import Objective, Report
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.step import TRAINING, Step, on_device
from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.attributes import assigned
from ipukeras.compiler_core.utils.errors import CompileError, FirstStepDiffers

Call = Callable[..., Any]

# Each adds a kernel to build. With more, that doubles the build, and saves a CPU only microseconds.
_MOST_FUSED_WEIGHTS = 32
# The limits of one native call: short enough for Ctrl-C, and for its batches to stay in the cache.
_MOST_SECONDS = 0.05
_MOST_BYTES = {"cpu": 2**22, "cuda": 2**28}
_LEAST_UPDATES = {"cpu": 0, "cuda": 8}
_MUCH_PADDING = 0.2  # a program would work on it, and so be slower than the eager step


class _Steady(NamedTuple):
    """The last update, if it ran as a program that can be repeated."""

    call: WholeUpdate
    shape: ShapeRecord
    tensors: list[Tensor]
    seconds: float


class CompiledStep:
    """Finds or builds programs for the module as it stands. Make a new one once it `is_stale`.

    With `fuses_update`, a batch of one micro-batch is one program, optimizer included.
    """

    def __init__(self, step: Step, policy: JitPolicy, fuses_update: bool = True) -> None:
        self.step, self.policy, self.plan = step, policy, step.plan
        policy.jit_compile = step.plan.jit_compile
        self._passes: dict[tuple[int, int], Call | None] = {}
        self._updates: dict[tuple[int, int], Call | None] = {}
        self.guards: list[Guards] = []  # of the programs in use
        self.steady: _Steady | None = None
        # Where the module holds each weight of the optimizer.
        positions = {id(weight): at for at, weight in enumerate(step.tensors.parameters)}
        weights = step.updater.weights if step.updater else []
        self._positions = [positions.get(id(weight)) for weight in weights]
        updater, self._is_on = step.updater, policy.is_on(step.plan.device)
        self._fuses_update = (
            fuses_update
            and self._is_on
            and updater is not None
            and updater.rule is not None
            and (self.plan.device.type != "cpu" or len(updater.weights) <= _MOST_FUSED_WEIGHTS)
        )

    @property
    def is_stale(self) -> bool:
        """Ask before each use: a data source or a schedule is the user's code too."""
        return self.step.is_stale or not all(guards.hold() for guards in self.guards)

    @contextlib.contextmanager
    def _eagerly(self, shape: ShapeRecord | None) -> Iterator[None]:
        """Spans an eager step, and counts its work if the policy has yet to learn that."""
        if not (shape and shape.needs_counting):
            yield
            return
        with cost.counted(self.step.tensors.module, shape.kind == TRAINING) as work:
            yield
        if shortcuts := self.step.shortcuts:
            work.leave_out_kernels(shape.kind == TRAINING)
        shape.seconds = work.seconds(self.plan.device)
        shape.on_host = work.on_host(self.plan.device.type)
        is_padded = shortcuts and shortcuts.unpadded.left_out > _MUCH_PADDING
        if is_padded and self.plan.jit_compile == "auto":
            shape.tier = "never"

    def train(self, parts: Sequence[Any], objective: Objective) -> Report:
        step, self.steady = self.step, None
        if not (self._fuses_update and len(parts) == 1):
            self._updates.clear()  # an eager update may replace the optimizer's state
            return step.train(step.passes(parts, objective, TRAINING, self.run_micro_batch))
        batch, scale = on_device(parts[0], self.plan.device), step.progress.scale
        tensors, structure = trees.flatten(batch)
        shape = self.policy.meet(TRAINING, tensors, structure)
        call = shape and self._find(self._updates, self._update_program, shape, objective, batch)
        began = time.perf_counter()
        if isinstance(call, WholeUpdate) and shape:
            with contextlib.suppress(IndexOutOfRange):  # the eager step names the bad index
                report = call(tensors, step.seed(TRAINING, 0), scale.value)
                if call.program.can_repeat and not scale.is_dynamic:
                    self.steady = _Steady(call, shape, tensors, time.perf_counter() - began)
                step.advance(report)
                return report
        self._updates.clear()
        make_room(self.plan.device)
        with self._eagerly(shape):
            return step.train(step.passes([batch], objective, TRAINING))

    def most_at_once(self, batch: Any) -> int:
        if (steady := self.steady) is None:
            return 1
        if [t.shape for t in trees.flatten(batch)[0]] != [t.shape for t in steady.tensors]:
            return 1
        size = sum(tensor.nbytes for tensor in steady.tensors) or 1
        device = self.plan.device.type
        by_time = max(_MOST_SECONDS / steady.seconds, _LEAST_UPDATES[device])
        return int(min(by_time, _MOST_BYTES[device] / size))

    def train_many(self, block: Any) -> list[Report]:
        if self.steady is None:
            return []
        (call, shape, examples, _), progress = self.steady, self.step.progress
        pairs = zip(trees.flatten(on_device(block, self.plan.device))[0], examples, strict=True)
        stacks = [tensor.unflatten(0, (-1, len(example))) for tensor, example in pairs]
        scale, tables, seeds, reports = progress.scale.value, [], [], []
        try:
            for ahead in range(len(stacks[0])):
                if progress.schedule is not None:
                    progress.schedule(progress.updates + ahead)
                tables.append(call.numbers(scale, ahead))
                seeds.append(self.step.seed(TRAINING, 0, ahead))
            began = time.perf_counter()
            reports = call.repeat(stacks, tables, seeds, scale)
        finally:
            progress.advance_by(len(reports))
        seconds, is_whole = (time.perf_counter() - began) / len(seeds), len(reports) == len(seeds)
        self.steady = self.steady._replace(seconds=seconds) if is_whole else None
        self.policy.count_more(shape, len(reports))
        return reports

    def run_micro_batch(
        self, objective: Objective, kind: str, arguments: Any, seed: int | None
    ) -> MicroBatchResult:
        """Does what `Step.run_micro_batch` does, by a program if there is one."""
        shape = None
        if self._is_on:
            tensors, structure = trees.flatten(arguments)
            shape = self.policy.meet(kind, tensors, structure)
            make = self._pass_program
            if call := shape and self._find(self._passes, make, shape, objective, arguments):
                with contextlib.suppress(IndexOutOfRange):
                    return call(tensors, seed)
        with self._eagerly(shape):
            return self.step.run_micro_batch(objective, kind, arguments, seed)

    def compile_now(self, parts: Sequence[Any], objective: Objective, kind: str) -> None:
        """Builds the program for these parts without running it, or raises `CompileError`."""
        step, arguments = self.step, on_device(parts[0], self.plan.device)
        is_whole = kind == TRAINING and self._fuses_update and len(parts) == 1
        if not is_whole:
            denominators = step.denominators(objective, parts) if len(parts) > 1 else None
            arguments = step.arguments(arguments, denominators, kind)
        make = self._update_program if is_whole else self._pass_program
        with assigned(self.policy, jit_compile=True):
            if shape := self.policy.meet(kind, *trees.flatten(arguments)):
                make(shape, objective, arguments)

    @functools.cached_property
    def _layers(self) -> int:
        return sum(1 for _ in self.step.tensors.module.modules())

    @functools.cached_property
    def _state(self) -> list[Tensor]:
        tensors = self.step.tensors
        return [tensor.detach() for tensor in tensors.parameters + tensors.buffers]

    def _find(
        self,
        calls: dict[tuple[int, int], Call | None],
        make: Callable[[ShapeRecord, Objective, Any], Call | None],
        shape: ShapeRecord,
        objective: Objective,
        arguments: Any,
    ) -> Call | None:
        key, device = (id(shape), id(objective)), self.plan.device
        # On a GPU the tiers draw other masks, and "auto" might give each pass another tier.
        if objective.is_rehearsed and device.type != "cpu" and self.plan.jit_compile == "auto":
            return None
        if calls.get(key) is None and self.policy.is_candidate(shape, self._layers, device):
            with torch_private.tracing_alone():  # guards may fail while another thread traces
                calls[key] = make(shape, objective, arguments)
        return calls.get(key)

    def _program(
        self,
        shape: ShapeRecord,
        objective: Objective,
        details: Any,
        function: Function,
        held: list[Tensor],
        arguments: Any,
        fits: Callable[[Program], bool] = lambda program: True,
    ) -> Program | None:
        """Finds or makes a program for this state of the module."""
        tensors = self.step.tensors
        plan = dataclasses.replace(self.plan, seed=None)  # the seed is an input
        threads = torch.get_num_threads()
        details = (objective, plan, self._positions, threads, describe(tensors), details)
        cause = "first use"
        for guards, their_details, program in shape.programs:
            if not guards.hold():
                cause = f"{guards.failure()} changed"
            elif their_details != details or not fits(program):
                cause = "the optimizer or an option changed"
            else:
                self.guards.append(guards)
                return program

        def start() -> tuple[Build, str]:
            nonlocal guards
            refuse_recurrent_layers(tensors.module)
            context, trains = self.step.context, shape.kind == TRAINING
            captured, guards = guarded(function, objective, context, held, arguments, trains)
            build = Build(captured, self.plan, self.step.kernels)
            return build, guards.digest + build.digest

        made = self.policy.compile(shape, cause, start)
        if made is not None:
            made.constants = guards.follower(made.constants())
            shape.programs = [*shape.programs[1 - MOST_STATES :], (guards, details, made)]
            self.guards.append(guards)
            self.step.keeps_buffers = True
        return made

    def _pass_program(
        self, shape: ShapeRecord, objective: Objective, arguments: Any
    ) -> Call | None:
        positions = self._positions if shape.kind == TRAINING else None
        function = functools.partial(_traced_passes, positions)
        program = self._program(shape, objective, None, function, [], arguments)
        if program is None:
            return None

        def call(tensors: list[Tensor], seed: int | None) -> MicroBatchResult:
            scalars, results = program(self._state, tensors, seed, may_wait=False)
            return MicroBatchResult(*scalars, *results)

        return call

    def _update_program(self, shape: ShapeRecord, objective: Objective, batch: Any) -> Call | None:
        host = WholeUpdate(self.step)
        traced = TracedUpdate(host, self._positions)
        kinds = [(tensor.dtype, tensor.stride()) for tensor in host.held]
        details = (host.is_scaled, traced.options, host.updater.group_numbers, host.layout, kinds)
        arguments = batch, None, host.new_table()
        program = self._program(shape, objective, details, traced, host.held, arguments, host.adopt)
        if program is None:
            return None
        if program.notes is None:  # it has been captured just now
            program.notes = traced.cohorts_in_use
            host.adopt(program)
        host.state = self._state + host.held
        program.record(host.state, len(trees.flatten(batch)[0]) + 1)
        return host


def _traced_passes(positions: Sequence[int | None] | None, trace: Trace) -> tuple[Any, Any]:
    """Traces one micro-batch, with the gradients of the parameters at `positions`, if given."""
    batch, denominators, scale = trace.arguments
    weights = None if positions is None else trace.weights(positions)
    result = micro_step(trace.objective, trace.context, batch, denominators, weights, scale)
    return result[:3], result[3:]


def why_eager(objective: Objective, plan: Plan, kernels: Kernels, part: Any) -> str | None:
    """Captures a micro-batch's passes, which builds nothing."""
    if plan.jit_compile is False:
        return "as given"
    if plan.shard == "weights":
        return "FSDP gathers the weights between the blocks"
    if reason := obstacle(plan.device):
        return reason
    context = StepContext(ModuleTensors(objective.module), plan, kernels)
    trained = [at for at, weight in enumerate(context.tensors.parameters) if weight.requires_grad]
    function = functools.partial(_traced_passes, trained)
    try:
        with torch_private.expecting_moved_names():
            if plan.device.type == "cpu" and not torch_private.has_cpp_compiler():
                return "no C++ compiler was found"
            refuse_recurrent_layers(objective.module)
            arguments = on_device(part, plan.device), None, None
            guarded(function, objective, context, [], arguments, trains=True)
    except FirstStepDiffers:
        return None
    except CompileError as error:
        return str(error)
    return None
