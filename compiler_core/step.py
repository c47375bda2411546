"""The training step, written once: `micro_step`, `reduce` and `update`.

Runners call these eagerly or under a trace, so nothing here may read a tensor's value, except
where `update` is told that it runs eagerly.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core import precision
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels.autotune import Kernels
from ipukeras.compiler_core.objective import Number, Numbers, Objective
from ipukeras.compiler_core.plan import HALF_TYPES, Plan
from ipukeras.compiler_core.recompute import blocks, recomputing
from ipukeras.compiler_core.updater import Gradients
from ipukeras.compiler_core.utils import torch_private, trees


class MicroBatchResult(NamedTuple):
    """What one micro-batch adds to an update. Gradients are scaled, and at least float32."""

    loss: Number
    sums: Numbers
    denominators: Numbers
    outputs: Any
    gradients: Gradients


class StepContext:
    """A plan as it applies to one module: what surrounds the forward and backward passes."""

    def __init__(self, slots: ModuleTensors, plan: Plan, kernels: Kernels) -> None:
        self.slots, self.plan = slots, plan
        self.recomputed = blocks(slots.module, plan.recompute)
        # Without a precision, a module may turn to 16 bits anywhere in its forward pass.
        in_use = {plan.compute_dtype} if plan.precision else {w.dtype for w in slots.parameters}
        halves = [dtype for dtype in HALF_TYPES if dtype in in_use]
        self.widened = tuple(d for d in halves if kernels.widens(d, plan.device))
        self.is_plain = not (self.recomputed or halves)

    @contextlib.contextmanager
    def around(self, objective: Objective) -> Iterator[None]:
        """Spans both passes."""
        with contextlib.ExitStack() as stack:
            if self.widened:
                stack.enter_context(precision.Float32Products(self.widened))
            if self.plan.weight_dtype in HALF_TYPES:
                stack.enter_context(precision.float32_views(self.slots))
            if self.recomputed:
                stack.enter_context(recomputing(self.recomputed, objective.forward_context))
            yield


def micro_step(
    objective: Objective,
    setting: StepContext,
    batch: Any,
    denominators: Numbers | None,
    weights: list[Tensor] | None = None,
    scale: Number | None = None,
) -> MicroBatchResult:
    """The forward pass and the loss terms and, given `weights`, their gradients.

    `denominators` are the whole update's; None means that this micro-batch is the whole update.
    """
    if denominators is None:
        denominators = objective.denominators(batch)
    around = contextlib.nullcontext() if setting.is_plain else setting.around(objective)
    gradients: Gradients = []
    with torch.set_grad_enabled(weights is not None), around:
        with precision.autocast(setting.plan):
            loss, sums, outputs = objective(batch, denominators)
        if weights is not None:
            with objective.backward_context():
                gradients = _backward(loss, weights, scale, setting.slots)
    total = 0.0 if loss is None else loss.detach()
    return MicroBatchResult(
        total, sums, denominators, trees.map_tensors(Tensor.detach, outputs), gradients
    )


def _backward(
    loss: Tensor | None, weights: list[Tensor], scale: Number | None, slots: ModuleTensors
) -> Gradients:
    if loss is None or not (loss.requires_grad and weights):
        return [None] * len(weights)
    if scale is not None:
        loss = precision.widen(loss) * scale
    # Naming the inputs would break a module's own reentrant checkpoints, so only do so to spare
    # parameters that the optimizer does not hold.
    holds_all = len(weights) >= sum(weight.requires_grad for weight in slots.parameters)
    try:
        for weight in weights:
            weight.grad = None
        loss.backward(inputs=None if holds_all else weights)
        return [None if w.grad is None else precision.widen(w.grad) for w in weights]
    finally:
        for weight in weights:
            weight.grad = None


def reduce(total: Gradients, gradients: Gradients) -> Gradients:
    """Adds a micro-batch's gradients to `total`, in place. None stands for an unused weight."""
    pairs = list(zip(total, gradients, strict=True))
    both = [(ours, new) for ours, new in pairs if ours is not None and new is not None]
    torch_private.add_to_each([ours for ours, _ in both], [new for _, new in both])
    return [new if ours is None else ours for ours, new in pairs]


def joint_norm(gradients: Gradients) -> Tensor:
    values = [g.coalesce().values() if g.is_sparse else g for g in gradients if g is not None]
    if not values:
        return torch.zeros(())
    if torch_private.has_values(values[0]):
        return torch.linalg.vector_norm(torch.stack(list(torch_private.norm_of_each(values))))
    return torch.stack([value.square().sum() for value in values]).sum().sqrt()


def scaled(gradients: Gradients, factor: Number) -> Gradients:
    """In place for a plain number, which only eager steps pass."""
    if isinstance(factor, Tensor):
        return [None if g is None else g * factor.to(g.dtype) for g in gradients]
    if factor != 1:
        torch_private.scale_each([g for g in gradients if g is not None], factor)
    return gradients


@torch.no_grad()
def update(
    gradients: Gradients,
    loss: Number,
    unscale: Number,
    plan: Plan,
    apply: Callable[[Gradients, Tensor | None], None],
    norm_of: Callable[[Gradients], Tensor] = joint_norm,
) -> tuple[Number, Number]:
    """Unscales, checks finiteness, clips and applies. Returns the flag and the gradient norm.

    A `loss` that is a plain number means an eager step, which skips `apply` on a bad flag. In a
    trace, `apply` gets the flag as its gate. `norm_of` may span processes.
    """
    gradients = scaled(gradients, unscale)
    if isinstance(loss, Tensor):
        norm = norm_of(gradients)
        gate = (norm + loss).isfinite() if plan.check_finite else None
        if plan.clip_norm is not None:
            gradients = scaled(gradients, (plan.clip_norm / (norm + 1e-6)).clamp(max=1))
        apply(gradients, gate)
        return (True if gate is None else gate), norm
    size = float(norm_of(gradients))
    if plan.check_finite and not math.isfinite(size + loss):
        return False, size
    if plan.clip_norm is not None:
        gradients = scaled(gradients, min(plan.clip_norm / (size + 1e-6), 1.0))
    apply(gradients, None)
    return True, size
