"""The passes of a batch up to the optimizer, with all their numbers left on the GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.gradients import Gradients
from ipukeras.compiler_core.micro_batch import MicroBatchResult
from ipukeras.compiler_core.objective import Number, Report
from ipukeras.compiler_core.step import Passes, Step, accumulate, update
from ipukeras.compiler_core.utils import indices, trees, waits


class Outcome(NamedTuple):
    """The scalars of a tree are joined in `vector`, so that one copy can fetch them."""

    vector: Tensor | None
    layout: trees.Structure
    outputs: Any
    gradients: Gradients

    @classmethod
    def of(cls, numbers: Any, outputs: Any, gradients: Gradients) -> "Outcome":
        scalars, layout = trees.flatten(trees.map_tensors(waits.read_if_free, numbers))
        if not scalars:
            return cls(None, layout, outputs, gradients)
        vector = scalars[0].new_empty(len(scalars), dtype=torch.float64)
        torch.stack([each.detach().reshape(()) for each in scalars], out=vector)
        return cls(vector, layout, outputs, gradients)

    def mapped(self, function: Callable[[Tensor], Any]) -> "Outcome":
        vector, *others = trees.map_tensors(function, (self.vector, self.outputs, self.gradients))
        return Outcome(vector, self.layout, *others)

    def tensors(self) -> list[Tensor]:
        return trees.flatten((self.vector, self.outputs, self.gradients))[0]


class Verdict(NamedTuple):
    """The numbers of a whole batch."""

    is_right: Any  # whether it has passed all checks
    is_shut: Any
    loss: Any
    sums: dict[str, Any]
    denominators: dict[str, Any]
    gradient_norm: Any

    def fill(self, report: Report) -> None:
        """Call it once the numbers are on the host."""
        report.loss, report.gradient_norm = self.loss, self.gradient_norm
        report.sums, report.denominators = self.sums, self.denominators
        report.applied = not self.is_shut


def _all_pass(checks: Sequence[waits.Check]) -> Tensor | bool:
    flags = [is_right for is_right, _ in checks]
    return torch.stack(flags).all() if len(flags) > 1 else next(iter(flags), True)


def of_micro_batch(run: Callable[[], MicroBatchResult]) -> Outcome:
    """Makes the passes of one part of a batch."""
    checks: list[waits.Check] = []
    with waits.deferring(checks):
        result = run()
    return Outcome.of((_all_pass(checks), result[:3]), result.outputs, result.gradients)


def as_result(outcome: Outcome) -> MicroBatchResult:
    """Undoes `of_micro_batch`. All but the gradients are copies."""
    vector, outputs = trees.map_tensors(Tensor.clone, (outcome.vector, outcome.outputs))
    scalars = () if vector is None else vector.unbind()
    is_right, (loss, sums, denominators) = trees.unflatten(iter(scalars), outcome.layout)
    if isinstance(is_right, Tensor):
        waits.require(is_right != 0, indices.bad_index)
    return MicroBatchResult(loss, sums, denominators, outputs, outcome.gradients)


class _UpToTheOptimizer:
    """The `step.Tier` of a GPU. A graph would freeze a loss scale that is not its input."""

    def __init__(self, step: Step, scale: Tensor | None) -> None:
        self.plan, self._step, self._scale = step.plan, step, scale
        self.gradients: Gradients = []

    def unscale(self, micro_batches: int) -> Number:
        return self._step.unscale(micro_batches) if self._scale is None else 1 / self._scale

    def apply(self, gradients: Gradients, is_finite: Any) -> Any:
        self.gradients = gradients
        return is_finite

    def advance(self, report: Report) -> None:
        """The runner does this."""


def of_batch(
    step: Step, passes: Callable[[], Passes], is_shut: Tensor | None, scale: Tensor | None = None
) -> Outcome:
    """Makes the passes of a batch. With `is_shut` they train, and set that to 1 if they fail."""
    checks: list[waits.Check] = []
    tier = _UpToTheOptimizer(step, scale)
    with waits.deferring(checks):
        given = passes()._replace(defers_checks=False, may_wait=False)
        report = accumulate(given)[0] if is_shut is None else update(tier, given)
    is_right = _all_pass(checks)
    if is_shut is not None:
        is_good: Any = report.applied if is_right is True else is_right & report.applied
        if is_good is not True:
            is_shut.masked_fill_(~is_good, 1) if torch.is_tensor(is_good) else is_shut.fill_(1)
    numbers = report.loss, report.sums, report.denominators, report.gradient_norm
    verdict = Verdict(is_right, True if is_shut is None else is_shut, *numbers)
    return Outcome.of(verdict, report.outputs, tier.gradients)
