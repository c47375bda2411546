"""Runs one stage's pieces for the micro-batches of a step.

torch's `PipelineStage` is not used, because it needs micro-batches of one shape, the default
process group, and a receive buffer for each micro-batch of the step.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.distributed.gradient_sync import GradientSync
from ipukeras.compiler_core.distributed.messages import StepRequest
from ipukeras.compiler_core.distributed.peers import BrokenOff
from ipukeras.compiler_core.distributed.process_groups import Group, ProcessGroups, wait
from ipukeras.compiler_core.distributed.topology import Mesh
from ipukeras.compiler_core.gradients import added
from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.jit.build import Build, IndexOutOfRange
from ipukeras.compiler_core.jit.capture import Trace, capture
from ipukeras.compiler_core.jit.cost import Work
from ipukeras.compiler_core.jit.policy import JitPolicy, ShapeRecord
from ipukeras.compiler_core.kernels import eager
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.memory.op_counter import FLOPS_PER_BYTE, OpCounter
from ipukeras.compiler_core.micro_batch import MicroBatchResult, StepContext
from ipukeras.compiler_core.objective import Numbers, Objective
from ipukeras.compiler_core.pipeline.stage_program import Piece, StageProgram, Values, as_function
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.step import Step
from ipukeras.compiler_core.utils import trees
from ipukeras.compiler_core.utils.errors import CompileError
from ipukeras.compiler_core.utils.tensor_layout import TensorLayout, as_bytes

FORWARD, BACKWARD, POSTPONED = 0, 1, 2
_OPERATIONS_PER_LAYER = 10  # the policy reckons the cost of a capture by layers
_OPERATIONS_PER_CALL = 3


def schedule(name: str, stages: int, stage: int, count: int) -> list[int]:
    """Returns the order of one stage's forward and backward passes over `count` micro-batches."""
    # 1F1B needs as many micro-batches as stages, and with fewer GPipe keeps no more in flight.
    ahead = stages - stage if name == "1f1b" and count >= stages else count
    return [FORWARD] * ahead + [BACKWARD, FORWARD] * (count - ahead) + [BACKWARD] * ahead


class _Builds(Build):
    """Builds the pieces of a stage, which are compiled together or not at all."""

    def __init__(self, pieces: Sequence[Piece], plan: Plan, kernels: Kernels) -> None:
        self._builds = [Build(self._capture(piece, plan), plan, kernels) for piece in pieces]
        self.size = sum(build.size for build in self._builds)
        self.digest = "".join(build.digest for build in self._builds)

    @staticmethod
    def _capture(piece: Piece, plan: Plan) -> Any:
        def function(trace: Trace) -> tuple[Any, Any]:
            values = dict(zip(piece.inputs, trace.held, strict=True))
            try:
                as_function(piece.instructions)(values)
            except KeyError:
                raise CompileError("it keeps a value that is not a dense tensor") from None
            return (), [values[name] for name in piece.outputs]

        if any("rnn" in instruction.operator for instruction in piece.instructions):
            raise CompileError("it has a recurrent layer, whose workspace has no known size")
        examples = [layout.empty(plan.device) for layout in piece.inputs.values()]
        nothing = Objective(nn.Module())
        bare = Plan(precision=None, device=plan.device)
        context = StepContext(ModuleTensors(nothing.module), bare, Kernels())
        return capture(function, nothing, context, examples, ())

    @property
    def is_cached(self) -> bool:
        return all(build.is_cached for build in self._builds)

    def finish(self) -> Any:
        """Returns a program for each piece."""
        return [build.finish() for build in self._builds]


class Loaded:
    """Runs a stage's program on its own rank, where it may come to be compiled."""

    def __init__(self, program: StageProgram) -> None:
        self.program = program
        self._compiled: Any = None  # a program for each piece
        self._eager = [as_function(piece.instructions) for piece in program.pieces]
        forward = program.pieces[FORWARD]
        given = [*forward.receives.values(), *forward.sends.values()]
        self._signature = [layout.empty("meta") for layout in given]
        self._layers = sum(len(p.instructions) for p in program.pieces) // _OPERATIONS_PER_LAYER

    def choose_tier(self, kind: str, jit: JitPolicy, step: Step) -> ShapeRecord | None:
        """Returns the shape's record if the work of this micro-batch is to be counted for it."""
        device = step.plan.device
        if not jit.is_on(device) or not self.program.pieces[FORWARD].outputs:
            return None

        def start() -> tuple[Build, str]:
            builds = _Builds(self.program.pieces, step.plan, step.kernels)
            return builds, builds.digest

        shape = jit.meet(kind, self._signature, (None, None, None))
        if shape and not self._compiled and jit.is_candidate(shape, self._layers, device):
            self._compiled = jit.compile(shape, "the stage is new", start)
        return shape if shape and shape.needs_counting else None

    def run(self, direction: int, values: Values, seed: int | None, step: Step) -> None:
        piece, device, kernels = self.program.pieces[direction], step.plan.device, step.kernels
        if self._compiled and piece.instructions:
            inputs = [layout.conform(values[name]) for name, layout in piece.inputs.items()]
            values.update(
                zip(piece.outputs, self._compiled[direction](inputs, [], seed)[1], strict=True)
            )
        else:
            # No input needs a gradient, but oneDNN's LSTM only keeps its workspace in this mode.
            with (
                rng.seeded(seed, device),
                torch.set_grad_enabled(len(self.program.pieces) > 1),
                eager.using(kernels, True) if device.type == "cpu" else contextlib.nullcontext(),
            ):
                self._eager[direction](values)
        for name in values.keys() - piece.lasting:
            del values[name]


class Link:
    """Carries one direction of traffic through a stage. Each pair of ranks has a group for each."""

    def __init__(self, source: tuple[Group, int] | None, target: tuple[Group, int] | None) -> None:
        self._source, self._target = source, target
        self._arriving: collections.deque[tuple[Values, list[Any]]] = collections.deque()
        self._leaving: collections.deque[list[Any]] = collections.deque()

    def expect(self, layouts: Mapping[str, TensorLayout], device: torch.device) -> None:
        values = {name: layout.empty(device) for name, layout in layouts.items()}
        transfers = []
        if self._source is not None:
            group, rank = self._source
            flats = [layouts[name].flat(value) for name, value in values.items() if value.numel()]
            transfers = [group.receive(as_bytes(flat), rank) for flat in flats]
        self._arriving.append((values, transfers))

    def take(self, layouts: Mapping[str, TensorLayout], device: torch.device) -> Values:
        if not self._arriving:
            self.expect(layouts, device)
        values, transfers = self._arriving.popleft()
        wait(*transfers)
        return values

    def send(self, flats: Sequence[Tensor]) -> None:
        if self._target is not None:
            group, rank = self._target
            self._leaving.append([group.send(as_bytes(f), rank) for f in flats if f.numel()])

    def wait_for_sends(self, leaving: int = 0) -> None:
        """Waits until no more than `leaving` micro-batches are on their way out."""
        while len(self._leaving) > leaving:
            wait(*self._leaving.popleft())


def connect(groups: ProcessGroups, mesh: Mesh) -> list[Link]:
    """Returns the links of this rank, for the forward and the backward pass."""
    _, stage = mesh.place(groups.rank)

    def towards(offset: int) -> list[Any]:
        if not 0 <= stage + offset < mesh.stages:
            return [None, None]
        pair = sorted((groups.rank, groups.rank + offset))
        links = [(groups.group(way, pair), groups.rank + offset) for way in ("forward", "backward")]
        # NCCL connects a pair at its first send, which blocks. Here all do so in one order.
        for group, other in links if groups.device.type == "cuda" else ():
            greeting = torch.zeros(1, device=groups.device)
            wait((group.send if offset > 0 else group.receive)(greeting, other))
        return links

    before, after = towards(-1), towards(1)
    return [Link(before[FORWARD], after[FORWARD]), Link(after[BACKWARD], before[BACKWARD])]


@dataclasses.dataclass
class _MicroBatch:
    number: int
    loaded: Loaded
    part: Any  # only on the first stage
    seed: int | None
    values: Values = dataclasses.field(default_factory=dict)  # while it is in flight
    counted: tuple[ShapeRecord, OpCounter] | None = None


class Flow:
    """Runs one step of one stage.

    After an error it goes on sending zeros, so that the other stages finish and the mesh lives on.
    """

    def __init__(
        self,
        sync: GradientSync,
        links: list[Link],
        step: Step,
        jit: JitPolicy,
        request: StepRequest,
    ) -> None:
        self._links, self._step, self._jit, self._request = links, step, jit, request
        self._stage, self._stages, self._device = sync.stage, sync.mesh.stages, step.plan.device
        self._held = {index: tensor.detach() for index, tensor in sync.held.items()}
        scale = [] if request.scale is None else [request.scale]
        self._numbers = [step.scalar(number) for number in (*request.denominators.values(), *scale)]
        self._results: list[tuple[int, MicroBatchResult]] = []
        self._error: Exception | None = None
        self.gradients: dict[int, Tensor] = {}

    def run(self, programs: Sequence[Loaded], parts: Any) -> list[tuple[int, MicroBatchResult]]:
        """Returns the result of each of the request's micro-batches, with its number."""
        numbers = self._request.numbers
        seeds = [self._step.seed(self._request.kind, number) for number in numbers]
        given = itertools.zip_longest(numbers, programs, parts, seeds)
        try:
            self._follow_schedule([_MicroBatch(*each) for each in given])
        except Exception as error:
            raise BrokenOff from error
        if self._error is not None:
            raise self._error
        return self._results

    def _follow_schedule(self, batches: Sequence[_MicroBatch]) -> None:
        device, trains = self._device, self._request.trains
        order = schedule(self._step.plan.pipeline_schedule, self._stages, self._stage, len(batches))
        waiting = [collections.deque(batches), collections.deque(batches)]
        for direction in order if trains else [FORWARD] * len(batches):
            batch, link = waiting[direction].popleft(), self._links[direction]
            piece, values = batch.loaded.program.pieces[direction], batch.values
            if direction == FORWARD:
                self._guarded(self._begin, batch)
            values.update(link.take(piece.receives, device))
            # Gloo moves nothing until it is expected. NCCL would block the GPU while it waits.
            if waiting[direction] and device.type == "cpu":
                link.expect(waiting[direction][0].loaded.program.pieces[direction].receives, device)
            if direction == BACKWARD:  # so the next stage has this micro-batch's activations
                self._links[FORWARD].wait_for_sends(len(waiting[BACKWARD]) - len(waiting[FORWARD]))
            self._guarded(self._compute, batch, direction)
            link.send(self._leaving(piece, values))
            if direction == BACKWARD and len(batch.loaded.program.pieces) > POSTPONED:
                self._guarded(self._compute, batch, POSTPONED)
            if direction == BACKWARD or not trains:
                self._guarded(self._finish, batch)
                values.clear()
                link.wait_for_sends(leaving=2)
        for link in self._links:
            link.wait_for_sends()

    def _guarded(self, work: Any, *arguments: Any) -> None:
        if self._error is None:
            try:
                work(*arguments)
            except Exception as error:
                self._error = error

    def _leaving(self, piece: Piece, values: Values) -> list[Tensor]:
        if self._error is not None:
            values = {n: layout.empty(self._device).zero_() for n, layout in piece.sends.items()}
        return [layout.flat(values[name]) for name, layout in piece.sends.items()]

    def _begin(self, batch: _MicroBatch) -> None:
        program, values, device = batch.loaded.program, batch.values, self._device
        if shape := batch.loaded.choose_tier(self._request.kind, self._jit, self._step):
            batch.counted = shape, OpCounter()
        tensors = trees.flatten(batch.part)[0]
        values |= {name: self._held[index] for name, index in program.held.items()}
        values |= program.constants
        values |= {name: self._numbers[at] for name, at in program.numbers.items()}
        values |= {name: tensors[at].to(device).contiguous() for name, at in program.batch.items()}
        if program.key is not None:
            values[program.key] = rng.keys([batch.seed], device)[0]

    def _compute(self, batch: _MicroBatch, direction: int) -> None:
        seed = batch.seed and rng.mix(batch.seed, self._stage, direction)
        with batch.counted[1] if batch.counted else contextlib.nullcontext():
            batch.loaded.run(direction, batch.values, seed, self._step)

    def _finish(self, batch: _MicroBatch) -> None:
        program, values = batch.loaded.program, batch.values
        if batch.counted:
            shape, counter = batch.counted
            account = counter.account
            traffic = (account.cost - account.flops) / FLOPS_PER_BYTE
            work = Work(len(account.levels) / _OPERATIONS_PER_CALL, account.flops, traffic)
            shape.seconds = work.seconds(self._device)
            shape.on_host = work.on_host(self._device.type)
        if program.in_range is not None and not values[program.in_range]:
            raise IndexOutOfRange
        loss = 0.0 if program.loss is None else float(values[program.loss])
        sums: Numbers = {
            term: float(values[source] if isinstance(source, str) else source)
            for term, source in program.sums.items()
        }
        outputs = {at: values[name] for at, name in program.outputs.items()}
        self._results.append((batch.number, MicroBatchResult(loss, sums, {}, outputs, [])))
        dense: dict[int, Tensor] = {}
        for index, name, rows, ignored_row in program.terms:
            if rows is not None:
                self._add_rows(index, values[name], values[rows].reshape(-1), ignored_row)
            else:
                dense[index] = dense[index] + values[name] if index in dense else values[name]
        totals = [self.gradients.get(index) for index in dense]
        # A first term is copied, since it may share its memory with one that is being sent.
        terms = [
            t.clone() if total is None else t
            for t, total in zip(dense.values(), totals, strict=True)
        ]
        self.gradients.update(zip(dense, added(totals, terms), strict=True))  # type: ignore[arg-type]

    def _add_rows(self, index: int, term: Tensor, rows: Tensor, ignored_row: int) -> None:
        if index not in self.gradients:
            self.gradients[index] = torch.zeros_like(self._held[index], dtype=term.dtype)
        term = term.reshape(len(rows), -1)
        if (is_ignored := rows == ignored_row).any():
            term = torch.where(is_ignored[:, None], 0, term)
        self.gradients[index].index_add_(0, rows, term)
