"""The forward and backward pass of one micro-batch.

It runs eagerly or under a trace, so nothing here may read a tensor's value.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core import precision
from ipukeras.compiler_core.gradients import Gradients
from ipukeras.compiler_core.introspection import chains
from ipukeras.compiler_core.introspection.reach import Reach
from ipukeras.compiler_core.introspection.snapshot import Snapshot
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.logits import lazy
from ipukeras.compiler_core.objective import Number, Numbers, Objective, Result
from ipukeras.compiler_core.plan import HALF_TYPES, Plan
from ipukeras.compiler_core.recompute import blocks, recomputing
from ipukeras.compiler_core.utils import indices, openmp, torch_private, trees
from ipukeras.compiler_core.utils.attributes import NO_CONTEXT
from ipukeras.compiler_core.utils.errors import CompileError

Forward = Callable[[Any, Numbers], Result]  # stands in for a call of the objective
_is_trainable = operator.attrgetter("requires_grad")


class MicroBatchResult(NamedTuple):
    """What one micro-batch adds to an update. Gradients are scaled, and at least float32."""

    loss: Number
    sums: Numbers
    denominators: Numbers
    outputs: Any
    gradients: Gradients


class StepContext:
    """A plan as it applies to one module: what surrounds the forward and backward passes."""

    def __init__(self, tensors: ModuleTensors, plan: Plan, kernels: Kernels) -> None:
        self.tensors, self.plan = tensors, plan
        self.is_on_gpu = plan.device.type == "cuda"
        self.recomputed = blocks(tensors.module, plan.recompute)
        # Without a precision, a module may turn to 16 bits anywhere in its forward pass.
        in_use = {plan.compute_dtype} if plan.precision else {w.dtype for w in tensors.parameters}
        halves = [dtype for dtype in HALF_TYPES if dtype in in_use]
        self.widened = tuple(d for d in halves if kernels.widens(d, plan.device))
        has_halves = plan.precision and any(map(precision.is_half, tensors.parameters))
        self._has_half_weights = bool(has_halves) or plan.weight_dtype in HALF_TYPES
        self.widens_weights = self._has_half_weights and plan.compute_dtype not in HALF_TYPES
        self.has_halves = bool(halves)
        self.is_plain = not (self.recomputed or halves or has_halves)
        self.heads, self._choices = lazy.find_heads(tensors.module), kernels.choices

    @functools.cached_property
    def is_chain(self) -> bool:
        return self.plan.device.type == "cpu" and chains.is_chain(self.tensors.module)

    def call(self, objective: Objective, batch: Any, denominators: Numbers) -> Result:
        """Calls `objective`, with lazy logits until a pass of its kind has needed them whole."""
        choice = f"lazy logits in {objective.name!r}, gradients {torch.is_grad_enabled()}"
        if not (self.heads and objective.defers_logits and self._choices.get(choice, 1)):
            return objective(batch, denominators)
        is_first = torch.is_grad_enabled() and choice not in self._choices
        has_values = all(map(torch_private.has_values, trees.flatten(batch)[0]))
        snapshot = Snapshot(Reach(objective), objective.module) if is_first and has_values else None
        if snapshot:
            self._choices[choice] = 1
        give_up = functools.partial(self._choices.update, {choice: 0})
        with contextlib.suppress(lazy.GradientNeeded), lazy.lazily(self.heads, give_up):
            return objective(batch, denominators)
        give_up()
        if not has_values:
            raise CompileError("the pass reads the gradient of its logits")
        if snapshot:
            snapshot.restore()
        return objective(batch, denominators)

    @contextlib.contextmanager
    def around(self, objective: Objective) -> Iterator[None]:
        """Spans both passes."""
        with contextlib.ExitStack() as stack:
            if self.widened:
                stack.enter_context(precision.Float32Products(self.widened))
            if self._has_half_weights and not self.widens_weights:
                stack.enter_context(precision.float32_views(self.tensors))
            if self.recomputed:
                again = functools.partial(self._again, objective)
                stack.enter_context(recomputing(self.recomputed, again))
            yield

    def casting(self) -> contextlib.AbstractContextManager[Any]:
        """Spans the forward pass."""
        if self.widens_weights:
            frozen = filter(precision.is_frozen_half, self.tensors.parameters)
            return precision.WidenedWeights(list(frozen))
        return precision.autocast(self.plan)

    @contextlib.contextmanager
    def _again(self, objective: Objective) -> Iterator[None]:
        """`checkpoint` itself brings back autocast."""
        casting = self.casting() if self.widens_weights else contextlib.nullcontext()
        with objective.forward_context(), casting, openmp.keeping_denormals():
            yield


def micro_step(
    objective: Objective,
    context: StepContext,
    batch: Any,
    denominators: Numbers | None,
    weights: list[Tensor] | None = None,
    scale: Number | None = None,
    forward: Forward | None = None,
) -> MicroBatchResult:
    """The forward pass and the loss terms and, given `weights`, their gradients.

    `denominators` are the whole update's; None means that this micro-batch is the whole update.
    """
    if forward is None:
        forward = functools.partial(context.call, objective) if context.heads else objective
    gradients: Gradients = []
    with indices.checked(context.plan.device) if context.is_on_gpu else NO_CONTEXT:
        if denominators is None:
            denominators = objective.denominators(batch)
        with (
            torch.set_grad_enabled(weights is not None),
            NO_CONTEXT if context.is_plain else context.around(objective),
        ):
            # The user's code may count on a number such as 1e-38 to keep a logarithm finite.
            is_ours = weights is None or (context.is_chain and not objective.may_draw)
            with (
                NO_CONTEXT if is_ours else openmp.keeping_denormals(),
                NO_CONTEXT if context.is_plain else context.casting(),
            ):
                loss, sums, outputs = forward(batch, denominators)
            if weights is not None:
                with objective.backward_context() if objective.backward_context else NO_CONTEXT:
                    gradients = _backward(loss, weights, scale, context.tensors)
    outputs = outputs if outputs is None else trees.map_tensors(Tensor.detach, outputs)
    total = 0.0 if loss is None else loss.detach()
    return MicroBatchResult(total, sums, denominators, outputs, gradients)


def plain_pass(
    objective: Objective,
    plan: Plan,
    kernels: Kernels,
    batch: Any,
    weights: list[Tensor] | None = None,
    scale: float | None = None,
) -> MicroBatchResult:
    """One eager `micro_step` in this process. `weights` may be any tensors that it reads."""
    context = StepContext(ModuleTensors(objective.module), plan, kernels)
    result = micro_step(objective, context, batch, None, weights, scale)
    context.tensors.write_back_buffers()
    return result


def _backward(
    loss: Tensor | None, weights: list[Tensor], scale: Number | None, tensors: ModuleTensors
) -> Gradients:
    if loss is None or not (loss.requires_grad and weights):
        return [None] * len(weights)
    if scale is not None:
        loss = precision.widen(loss) * scale
    # Naming the inputs would break a module's own reentrant checkpoints, so only do so to spare
    # parameters that the optimizer does not hold.
    trainable = filter(_is_trainable, tensors.parameters)
    others = not set(map(id, weights)).issuperset(map(id, trainable))
    gradients: Gradients = []
    try:
        for weight in weights:
            weight.grad = None
        torch_private.backward(loss, weights if others else None)
        for weight in weights:
            found = weight.grad
            gradients.append(
                found.float() if found is not None and found.dtype in HALF_TYPES else found
            )
        return gradients
    finally:
        for weight in weights:
            weight.grad = None
