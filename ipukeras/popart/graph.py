"""A program becomes a torch module, cut into the segments that the core can recompute."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core import Numbers, Objective, Result
from ipukeras.popart.dataflow import GRADIENT
from ipukeras.popart.lowering import IPU_NUMBER, PIPELINE_STAGE, Program, Step
from ipukeras.popart.options import RecomputationType

NORMS = {"BatchNormalization", "GroupNormalization", "LayerNormalization"}
PRODUCTS = {"Conv", "Gemm", "MatMul"}


class Segment(nn.Module):
    """Runs consecutive steps. Each value is let go as soon as nothing more reads it."""

    def __init__(self, steps: Sequence[Step], read_later: set[str]) -> None:
        super().__init__()
        made = [name for step in steps for name in step.outputs if name]
        self.outputs = [name for name in made if name in read_later]
        live = set(self.outputs)
        self.schedule: list[tuple[Step, set[str]]] = []
        for step in reversed(steps):
            self.schedule.append((step, {*step.inputs, *step.outputs} - live - {""}))
            live = (live - set(step.outputs)) | set(step.inputs)
        self.schedule.reverse()
        self.inputs = sorted(live - {""})
        self.last_reader_of = set(self.inputs) - read_later

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        values = dict(zip(self.inputs, tensors, strict=True))
        for step, finished in self.schedule:
            values |= step(values)
            for name in finished:
                del values[name]
        return tuple(values[name] for name in self.outputs)


class GraphModule(nn.Module):
    """Computes the tensors named in `fetched`, and records the gradients of those in `tapped`."""

    def __init__(
        self,
        program: Program,
        fetched: Sequence[str],
        tapped: Collection[str] = (),
        trained: Collection[str] = (),
        recomputation: RecomputationType = RecomputationType.NoRecompute,
    ) -> None:
        super().__init__()
        steps = program.steps_for(fetched)
        self.fetched, self.tapped = list(fetched), set(tapped)
        self.statistics = _running_statistics(steps, program)
        read = {*fetched, *(name for step in steps for name in step.inputs)}
        self.inputs = [name for name in program.inputs if name in read]
        # Ids may hold dots, which a torch module's names may not.
        self.attributes: dict[str, str] = {}
        for name, tensor in (program.initializers | program.constants).items():
            if name in read:
                attribute = self.attributes[name] = f"tensor{len(self.attributes)}"
                if name in program.constants:
                    # It may be a view of another, and the core compiles only over distinct memory.
                    tensor = tensor.clone(memory_format=torch.contiguous_format)
                if name in self.statistics:
                    self.register_buffer(attribute, tensor)
                else:
                    self.register_parameter(attribute, nn.Parameter(tensor, name in trained))
        self._cut(steps, _recomputed_spans(steps, recomputation))

    def _cut(self, steps: list[Step], spans: list[range]) -> None:
        after_taps = (i + 1 for i, step in enumerate(steps) if self.tapped & set(step.outputs))
        edges = (edge for span in spans for edge in (span.start, span.stop))
        bounds = list(itertools.pairwise(sorted({0, len(steps), *after_taps, *edges})))
        read_later, segments = {*self.fetched, *self.statistics.values()}, []
        for start, stop in reversed(bounds):
            segments.append(Segment(steps[start:stop], read_later))
            read_later |= set(segments[-1].inputs)
        self.segments = nn.ModuleList(reversed(segments))
        self.recomputed = tuple(
            f"segments.{number}"
            for number, (start, _) in enumerate(bounds)
            if any(start in span for span in spans)
        )

    def tensors(self) -> dict[str, Tensor]:
        """Returns the initializers and constants in use, by id."""
        return {name: getattr(self, attribute) for name, attribute in self.attributes.items()}

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        stored, gradients = self.tensors(), {}
        values: dict[str, Tensor] = {}

        def keep(new: dict[str, Tensor]) -> None:
            values.update(new)
            for name in sorted(self.tapped & new.keys()):
                values[name], gradients[GRADIENT + name] = _tap(new[name])

        # A recomputed segment must see the statistics as they were before this pass.
        keep(stored | inputs | {name: stored[name].clone() for name in self.statistics})
        for segment in self.segments:
            assert isinstance(segment, Segment)
            arguments = (values[name] for name in segment.inputs)
            keep(dict(zip(segment.outputs, segment(*arguments), strict=True)))
            for name in segment.last_reader_of:
                del values[name]
        for name, updated in self.statistics.items():
            stored[name].copy_(values[updated].detach())
        return {name: values[name] for name in self.fetched} | gradients


class GraphObjective(Objective):
    """Hands back the anchored tensors. A loss that is not a scalar is summed."""

    def __init__(self, module: GraphModule, loss: str | None) -> None:
        super().__init__(module)
        self.loss, self.fetched = loss, module.fetched

    def __call__(self, batch: dict[str, Tensor], denominators: Numbers) -> Result:
        values = self.module(batch)
        loss = None if self.loss is None else values[self.loss].sum()
        # An anchor may be a weight, or a view of one, which the update is about to change.
        copies = {name: values[name].detach().clone() for name in self.fetched}
        return Result(loss, {}, values | copies)

    def users_code(self, batch: Any, denominators: Numbers | None) -> None:
        """A graph runs no code of the user's."""


def _tap(value: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a stand-in for `value`, and a tensor that will receive its gradient."""
    gradient = torch.zeros_like(value)
    value = value.view_as(value) if value.requires_grad else value.detach().requires_grad_()

    def record(incoming: Tensor) -> None:
        gradient.copy_(incoming)

    value.register_hook(record)
    return value, gradient


def _running_statistics(steps: list[Step], program: Program) -> dict[str, str]:
    """Maps each running statistic to the output that holds its next value."""
    return {
        name: updated
        for step in steps
        if step.operator == "BatchNormalization" and program.training
        for name, updated in zip(step.inputs[3:], step.outputs[1:], strict=False)
        if updated and name in program.weights
    }


def _recomputed_spans(steps: list[Step], kind: RecomputationType) -> list[range]:
    """Returns the runs of steps whose activations are dropped. The inputs of each run are kept."""
    if kind == RecomputationType.NoRecompute or not steps:
        return []
    if kind == RecomputationType.NormOnly:
        # A norm's result is stored by the next product, so the run must include that.
        spans, start = [], None
        for index, step in enumerate(steps):
            if start is None and step.operator in NORMS:
                start = index
            elif start is not None and step.operator in PRODUCTS:
                spans.append(range(start, index + 1))
                start = None
        return spans
    starts = _stage_starts(steps)
    if kind == RecomputationType.Standard or len(starts) == 1:
        starts = list(range(0, len(steps), math.ceil(math.sqrt(len(steps)))))
    spans = [range(*bounds) for bounds in itertools.pairwise([*starts, len(steps)])]
    # The last run's activations are needed at once, so dropping them saves nothing.
    return spans if kind == RecomputationType.RecomputeAll else spans[:-1]


def _stage_starts(steps: list[Step]) -> list[int]:
    key = PIPELINE_STAGE if any(PIPELINE_STAGE in s.annotations for s in steps) else IPU_NUMBER
    placed = [(i, step.annotations[key]) for i, step in enumerate(steps) if key in step.annotations]
    pairs = itertools.pairwise(placed)
    return [0, *(index for (_, before), (index, stage) in pairs if stage != before)]
