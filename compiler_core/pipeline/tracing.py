"""Traces `micro_step` with a marker wherever the work passes to another stage.

The trace holds both passes, so whatever a step does in one process (autocast, recomputation, a
module's own autograd functions) it does in a pipeline too.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ipukeras.compiler_core.jit.capture import Captured, Trace
from ipukeras.compiler_core.jit.guards import Guards, guarded
from ipukeras.compiler_core.micro_batch import StepContext, micro_step
from ipukeras.compiler_core.objective import Numbers, Objective, Result
from ipukeras.compiler_core.utils import trees
from ipukeras.compiler_core.utils.errors import CompileError


class _Boundary(torch.autograd.Function):
    """Touches the beacon in both passes.

    Autograd runs its nodes in the reverse order of their making, so the second touch comes just
    when the backward pass has finished with everything after the first.
    """

    @staticmethod
    def forward(context: Any, anchor: Tensor, beacon: Tensor) -> Tensor:
        context.beacon = beacon
        return beacon.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None]:
        context.beacon.clone()
        return None, None


class _Joined(torch.autograd.Function):
    """The loss, made to depend on the boundaries so that the backward pass visits them."""

    @staticmethod
    def forward(context: Any, loss: Tensor, *boundaries: Tensor) -> Tensor:
        context.count = len(boundaries)
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * context.count


class _Uploading(TorchFunctionMode):
    """Moves what stayed on the host with the module, such as a loss's class weights."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def uploaded(tensor: Tensor) -> Tensor:
            return tensor.to(self._device) if tensor.is_cpu and tensor.ndim else tensor

        given = args, kwargs or {}
        if not all(tensor.is_cpu for tensor in trees.flatten(given)[0]):
            given = trees.map_tensors(uploaded, given)
        return call(*given[0], **given[1])


def _entrances(module: nn.Module) -> list[nn.Module]:
    """A list or dict of modules is never called itself."""
    if not isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return [module]
    return [entrance for child in module.children() for entrance in _entrances(child)]


class _Marked(Objective):
    def __init__(
        self, inner: Objective, starts: Sequence[str], beacon: Tensor, trains: bool
    ) -> None:
        super().__init__(inner.module)
        self.inner, self.starts, self.beacon, self.trains = inner, starts, beacon, trains
        self.anchor = torch.zeros((), device=beacon.device, requires_grad=trains)
        self.defers_logits, self.backward_context = inner.defers_logits, inner.backward_context
        self.met: list[str] = []
        self.boundaries: list[Tensor] = []

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return self.inner.forward_context()

    def _advance_to(self, stage: int) -> None:
        with torch.enable_grad():
            while len(self.boundaries) < stage:
                self.boundaries.append(_Boundary.apply(self.anchor, self.beacon))

    def _enter(self, name: str, *_: Any) -> None:
        if name not in self.met:
            self.met.append(name)
            self._advance_to(self.starts.index(name) + 1)

    def __call__(self, batch: Any, denominators: Numbers) -> Result:
        with contextlib.ExitStack() as hooks:
            for name in self.starts:
                enter = functools.partial(self._enter, name)
                for entrance in _entrances(self.module.get_submodule(name)):
                    hooks.enter_context(entrance.register_forward_pre_hook(enter))
            result = self.inner(batch, denominators)
        self._advance_to(len(self.starts))
        if not self.trains:
            return result
        self.beacon.clone()
        loss = self.anchor.detach() if result.loss is None else result.loss
        return result._replace(loss=_Joined.apply(loss, *self.boundaries))


def _check_order(starts: Sequence[str], met: list[str], trains: bool) -> None:
    # A module that only training calls, such as an auxiliary head, leaves its stage empty.
    if trains and (unused := [name for name in starts if name not in met]):
        raise ValueError(
            f"pipeline: the forward pass never calls {unused[0]!r}, so it cannot begin a stage."
        )
    if met != [name for name in starts if name in met]:
        raise ValueError(
            f"pipeline={list(starts)} is out of order: the forward pass calls them as {met}."
        )


def trace(
    objective: Objective, context: StepContext, arguments: Any, trained: Sequence[int] | None
) -> tuple[Captured, Guards]:
    """`arguments` are (batch, denominators, scale), and `trained` the weights' positions.

    The one held input is the beacon. Each use of it ends a piece: the forward pass of each stage,
    then their backward passes from the last to the first.
    """
    plan, trains = context.plan, trained is not None
    starts = plan.pipeline
    assert isinstance(starts, tuple)
    met: list[str] = []
    moves = plan.sharded_on is not None

    def function(trace: Trace) -> tuple[Any, Any]:
        marked = _Marked(trace.objective, starts, trace.held[0], trains)
        weights = [trace.context.tensors.parameters[position] for position in trained or ()]
        batch, denominators, scale = trace.arguments
        learners = [*weights, marked.anchor] if trains else None
        with _Uploading(plan.device) if moves else contextlib.nullcontext():
            result = micro_step(marked, trace.context, batch, denominators, learners, scale)
        trace.held[0].clone()
        met.extend(marked.met)
        return (result.loss, result.sums), (result.outputs, result.gradients[:-1])

    beacon = torch.zeros((), device=plan.device)
    try:
        captured = guarded(function, objective, context, [beacon], arguments, trains, moves)
    except CompileError as error:
        raise unsplittable(str(error)) from error
    _check_order(starts, met, trains)
    return captured


class Unsplittable(ValueError):
    """The module cannot run as a pipeline, though it may well run in one process."""


def unsplittable(reason: str) -> Unsplittable:
    return Unsplittable(
        f"pipeline: the module cannot be split into stages: {reason}. Replicas, micro_batch_size "
        "and recompute work with any module."
    )
