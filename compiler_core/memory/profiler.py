"""Runs one micro-batch on tensors without values, to see what each block keeps and costs."""

import contextlib
import dataclasses
import functools
import gc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.introspection.copies import disposable
from ipukeras.compiler_core.memory.op_counter import Account, OpCounter, size_of
from ipukeras.compiler_core.micro_batch import StepContext, micro_step
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.utils import torch_private, trees

BEFORE, AFTER = "(inputs)", "(loss)"


@dataclasses.dataclass(frozen=True)
class Segment:
    """One call of a block, with whatever follows it before the next. Sizes are in bytes.

    The levels are what is alive at each operator, above what the earlier segments keep.
    """

    name: str
    inputs: int
    kept: int  # for the backward pass
    flops: int  # of both passes, with any recomputation
    forward_cost: float
    backward_cost: float
    forward_levels: list[int]
    backward_levels: list[int]

    @functools.cached_property
    def forward_rise(self) -> int:
        return max([0, *self.forward_levels])

    @functools.cached_property
    def backward_rise(self) -> int:
        return max([0, *self.backward_levels])


@dataclasses.dataclass(frozen=True)
class Profile:
    segments: tuple[Segment, ...]
    learning: frozenset[int]  # positions of the parameters that got a gradient
    outputs: int  # bytes handed back, for metrics


@contextlib.contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Draws the same random numbers, and frees tensors at the same moments, each time."""
    collects = gc.isenabled()
    try:
        gc.disable()
        with rng.seeded(0, device):
            yield
    finally:
        if collects:
            gc.enable()


def like(tensor: Tensor, device: torch.device) -> Tensor:
    """Under a fake mode, a stand-in with no values."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


@dataclasses.dataclass
class _Stretch:
    name: str
    inputs: int = 0
    forward: Account = dataclasses.field(default_factory=Account)
    backward: Account = dataclasses.field(default_factory=Account)


class _Ledger:
    """Books the operators of `objective`'s passes to the block that is at work."""

    def __init__(self, objective: Objective) -> None:
        self.module, self.counter = objective.module, OpCounter()
        self._own_context = objective.backward_context or contextlib.nullcontext
        self.stretches = [_Stretch(BEFORE, forward=self.counter.account)]
        self.kept: list[int] = []
        self._depth = 0
        self._position: int | None = None  # of the backward pass

    def backward_context(self) -> contextlib.AbstractContextManager[Any]:
        """Takes the place of the objective's own."""
        self._depth = 1  # recomputation calls the blocks again
        self.kept = [stretch.forward.alive for stretch in self.stretches]
        self._reach(len(self.stretches) - 1)
        return self._own_context()

    def _reach(self, position: int) -> None:
        self._position = position if self._position is None else min(position, self._position)
        self.counter.account = self.stretches[self._position].backward

    def _begin(self, name: str, crossing: Any) -> None:
        tensors = trees.flatten(crossing)[0]
        position = len(self.stretches) - 1
        for tensor in tensors:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: self._reach(position))
        self.stretches.append(_Stretch(name, size_of(tensors)))
        self.counter.account = self.stretches[-1].forward

    def _enter(self, name: str, layer: nn.Module, *arguments: Any) -> None:
        if self._depth == 0:
            self._begin(name, arguments)
        self._depth += 1

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._begin(AFTER, output)

    @contextlib.contextmanager
    def following(self, units: Sequence[str]) -> Iterator[None]:
        layers = {self.module.get_submodule(name): name for name in reversed(units)}
        with contextlib.ExitStack() as stack:
            for layer, name in layers.items():
                enter = functools.partial(self._enter, name)
                stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            with self.counter:
                yield

    def segments(self) -> tuple[Segment, ...]:
        last = len(self.stretches) - 1
        starts = [at for at, each in enumerate(self.stretches) if each.name != AFTER or at == last]
        segments = []
        for start, stop in itertools.pairwise([*starts, last + 1]):
            parts, earlier = self.stretches[start:stop], sum(self.kept[:start])
            segments.append(
                Segment(
                    parts[0].name,
                    parts[0].inputs,
                    sum(self.kept[start:stop]),
                    sum(part.forward.flops + part.backward.flops for part in parts),
                    sum(part.forward.cost for part in parts),
                    sum(part.backward.cost for part in parts),
                    [level - earlier for part in parts for level in part.forward.levels],
                    [level - earlier for part in parts for level in part.backward.levels],
                )
            )
        return tuple(segments)


def profile_step(
    objective: Objective,
    context: StepContext,
    batch: Any,
    trained: Sequence[int],
    units: Sequence[str],
    is_real: bool,
) -> Profile:
    """Follows the modules `units`, and differentiates by the parameters at positions `trained`.

    It runs a copy. With `is_real` the tensors have values, for a module that needs them.
    """
    device = context.plan.device

    def of_module(tensor: Tensor) -> Tensor:
        if is_real and vars(tensor) and tensor.device == device:  # its layer may read those
            return tensor
        return tensor.detach().to(device) if is_real else like(tensor, device)

    def of_batch(tensor: Tensor) -> Tensor:
        if is_real:
            return tensor.to(device, copy=True)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    mode = contextlib.nullcontext() if is_real else torch_private.fake_mode()
    with disposable(objective, context, has_values=is_real) as copies, repeatable(device), mode:
        objective, context = copies.of(objective), copies.of(context)
        ledger, slots = _Ledger(objective), context.tensors
        objective.backward_context = ledger.backward_context
        weights = [of_module(w).requires_grad_(w.requires_grad) for w in slots.parameters]
        buffers, batch = list(map(of_module, slots.buffers)), trees.map_tensors(of_batch, batch)
        with slots.substituted(weights, buffers), ledger.following(units):
            result = micro_step(objective, context, batch, None, [weights[at] for at in trained])
    pairs = zip(trained, result.gradients, strict=True)
    learning = frozenset(at for at, gradient in pairs if gradient is not None)
    return Profile(ledger.segments(), learning, size_of(trees.flatten(result.outputs)[0]))


def _continued(start: Any, end: Any, steps: float) -> Any:
    """With no `start`, all of `end` is taken to grow with the rows, which errs high."""
    if not isinstance(end, list):
        return round(end + (end / 2 if start is None else max(end - start, 0)) * steps)
    if start is not None and len(start) == len(end):
        return [round(b + (b - a) * steps) for a, b in zip(start, end, strict=True)]
    return [_continued(max(start) if start else None, max(end), steps)] if end else []


def extended(few: Profile, more: Profile, steps: float) -> Profile:
    """Continues the line from `few` rows to twice as many, by `steps` times that difference."""
    took_one_path = [s.name for s in few.segments] == [s.name for s in more.segments]
    fields = [field.name for field in dataclasses.fields(Segment)][1:]
    segments = []
    for at, end in enumerate(more.segments):
        start = few.segments[at] if took_one_path else None
        values = [_continued(getattr(start, f, None), getattr(end, f), steps) for f in fields]
        segments.append(Segment(end.name, *values))
    outputs = _continued(few.outputs, more.outputs, steps)
    return Profile(tuple(segments), few.learning | more.learning, outputs)
