"""The training step. `update` is the whole of it, and `Step` runs that eagerly.

The compiled tier traces the same `update`, and each rank of a grid calls it with its peers.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.gradients import Gradients, added, clipped, joint_norm, scaled
from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.micro_batch import MicroBatchResult, StepContext
from ipukeras.compiler_core.objective import Number, Objective, Report, plain
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.progress import Progress
from ipukeras.compiler_core.rules import Rule
from ipukeras.compiler_core.shortcuts import Shortcuts
from ipukeras.compiler_core.updater import Updater
from ipukeras.compiler_core.utils import trees, waits
from ipukeras.compiler_core.utils.allocator import uploaded

TRAINING = "training"  # a kind of step. Any other name is a kind of inference
REHEARSAL = "rehearsal"  # the next update's forward passes, with its random numbers
_UPDATE, _INFERENCE = -1, -2  # in a seed, these stand in for a micro-batch's or an update's number

# (objective, kind, (batch, denominators, loss scale), seed)
MicroStep = Callable[[Objective, str, Any, int | None], MicroBatchResult]
# (the sum so far, one more micro-batch's gradients, how many came before it, how many there are)
Combine = Callable[[Gradients | None, Gradients, int, int], Gradients]


def summed(total: Gradients | None, gradients: Gradients, done: int, count: int) -> Gradients:
    return gradients if total is None else added(total, gradients)


class Passes(NamedTuple):
    """The micro-batches of one batch, each with its number. They run as they are asked for."""

    results: Iterable[tuple[int, MicroBatchResult]]
    size: int  # how many the batch has, on all ranks together
    combine: Combine = summed
    defers_checks: bool = False  # of values on a GPU, until the last micro-batch has run


class Peers:
    """The other processes that work on an update. This base class stands for none."""

    def all_reduce(self, report: Report, gradients: Gradients) -> tuple[Number, Gradients]:
        """The loss and the gradients of the whole batch."""
        return report.loss, gradients

    def norm(self, gradients: Gradients) -> Tensor:
        return joint_norm(gradients)


ALONE = Peers()


class Tier(Protocol):
    """The parts of an update that take plain numbers when eager, and tensors in a trace."""

    plan: Plan

    def unscale(self, micro_batches: int) -> Number: ...

    def apply(self, gradients: Gradients, is_finite: Any) -> Any:
        """Changes nothing unless `is_finite`. Returns whether the update was applied."""

    def advance(self, report: Report) -> None: ...


def update(tier: Tier, passes: Passes, peers: Peers = ALONE) -> Report:
    """One whole update, in order. The loss scale and the schedule move on in `advance`."""
    plan = tier.plan
    report, gradients = accumulate(passes)  # forward and backward, for each micro-batch
    with torch.no_grad():
        loss, gradients = peers.all_reduce(report, gradients)
        gradients = scaled(gradients, tier.unscale(passes.size))
        norm = report.gradient_norm = plain(peers.norm(gradients))
        is_finite = _is_finite(norm + loss) if plan.check_finite else True
        if plan.clip_norm is not None:
            gradients = clipped(gradients, norm, plan.clip_norm)
        report.applied = tier.apply(gradients, is_finite)
    tier.advance(report)
    return report


def accumulate(passes: Passes) -> tuple[Report, Gradients]:
    report = Report(0.0, {}, {}, [None] * passes.size)
    total, done = None, 0
    numbers: list[tuple[dict[str, Any], str, Number]] = []  # each with where it is added
    losses: dict[str, Any] = {}
    checks: list[waits.Check] = []
    counts: Mapping[str, Number] = {}
    with waits.deferring(checks) if passes.defers_checks else contextlib.nullcontext():
        for number, result in passes.results:
            numbers += [
                (losses, "", result.loss),
                *((report.sums, *s) for s in result.sums.items()),
            ]
            report.outputs[number], counts = result.outputs, result.denominators
            total = passes.combine(total, result.gradients, done, passes.size)
            done += 1
            del result  # or its gradients would outlive the next backward pass
    numbers += [(report.denominators, *each) for each in counts.items()]
    values = waits.read([each for *_, each in numbers], checks)
    for (totals, name, _), value in zip(numbers, values, strict=True):
        totals[name] = totals[name] + plain(value) if name in totals else plain(value)
    report.loss = losses.get("", 0.0)
    return report, total or []


def _is_finite(number: Number) -> Any:
    return number.isfinite() if isinstance(number, Tensor) else math.isfinite(number)


def on_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return trees.map_tensors(lambda each: uploaded(each, device), batch)


class Step:
    """The eager tier, for the module and the optimizer as they stand now.

    Replicas and stages are folded: they take their turns. Part i belongs to replica i % replicas,
    and `replica_buffers` keeps the buffers of those from 1 on, where they are "separate".
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        plan: Plan,
        kernels: Kernels,
        progress: Progress,
        rule: Rule | None = None,
        seed: Callable[..., int | None] | None = None,
        combine: Combine = summed,
        replica_buffers: dict[int, list[Tensor]] | None = None,
    ) -> None:
        self.plan, self.kernels, self.progress = plan, kernels, progress
        self.tensors = ModuleTensors(module)
        self.context = StepContext(self.tensors, plan, kernels)
        self.shortcuts = Shortcuts(self.context, kernels)
        rounds = plan.stochastic_rounding is not False
        self.updater = Updater(optimizer, rule, rounds) if optimizer else None
        self.is_stale = False  # a forward pass has replaced a buffer by one of another shape
        self.watching: Callable[[], Any] = contextlib.nullcontext  # spans each eager micro-batch
        self._seed = seed or functools.partial(rng.derived, self.plan.seed)
        self._combine = combine
        self._replica_buffers = {} if replica_buffers is None else replica_buffers

    def train(self, passes: Passes, peers: Peers = ALONE) -> Report:
        """`update`. Unless that is applied, the buffers go back to what they were."""
        updates, others = self.progress.updates, self._save_buffers()
        try:
            return update(self, passes, peers)
        finally:
            if self.progress.updates == updates:
                self._restore_buffers(others)

    def gradients(self, passes: Passes, peers: Peers = ALONE) -> dict[str, Tensor]:
        """The unscaled gradients of the module's parameters, by name. Nothing is changed."""
        assert self.updater is not None
        others, tensors = self._save_buffers(), self.tensors
        try:
            _, gradients = peers.all_reduce(*accumulate(passes))
        finally:
            self._restore_buffers(others)
        names = dict(zip(map(id, tensors.parameters), tensors.parameter_names, strict=True))
        return {
            names[id(weight)]: gradient * self.unscale(passes.size)
            for weight, gradient in zip(self.updater.weights, gradients, strict=True)
            if gradient is not None and id(weight) in names
        }

    def infer(self, passes: Passes, kind: str) -> Report:
        """A rehearsal leaves the buffers and the generators as the update itself must find them."""
        with contextlib.ExitStack() as stack:
            if kind == REHEARSAL:
                stack.callback(self._restore_buffers, self._save_buffers())
                stack.enter_context(rng.Bookmark(self.tensors.module).rewound())
            return accumulate(passes._replace(combine=summed))[0]

    def passes(
        self,
        parts: Sequence[Any],
        objective: Objective,
        kind: str,
        run: MicroStep | None = None,
        numbers: range | None = None,
        denominators: Mapping[str, Number] | None = None,
    ) -> Passes:
        """A rank runs only the parts with these `numbers`, and is told the `denominators`."""
        if denominators is None and len(parts) > 1:
            parts = on_device(parts, self.plan.device)
            denominators = self.denominators(objective, parts)
        run = run or self.micro_step

        def results() -> Iterator[tuple[int, MicroBatchResult]]:
            for number in self._turns(len(parts)) if numbers is None else numbers:
                arguments = self.arguments(parts[number], denominators, kind)
                yield number, run(objective, kind, arguments, self.seed(kind, number))

        return Passes(results(), len(parts), self._combine, self.plan.device.type != "cpu")

    def denominators(self, objective: Objective, parts: Sequence[Any]) -> dict[str, Number]:
        totals: dict[str, Number] = {}
        for part in on_device(parts, self.plan.device):
            for name, count in objective.denominators(part).items():
                count = self.scalar(count) if waits.would_wait(count) else plain(count)
                totals[name] = totals.get(name, 0.0) + count
        return totals

    def arguments(self, part: Any, denominators: Mapping[str, Number] | None, kind: str) -> Any:
        """A micro-batch with its denominators and its loss scale, as tensors on the device."""
        scale = self.progress.scale
        return (
            on_device(part, self.plan.device),
            None if denominators is None else {k: self.scalar(n) for k, n in denominators.items()},
            self.scalar(scale.value) if kind == TRAINING and scale.is_used else None,
        )

    def scalar(self, value: Number) -> Tensor:
        device, dtype = self.plan.device, waits.widest(self.plan.device)
        if isinstance(value, Tensor):
            return value.reshape(()).to(device, dtype)
        return torch.full((), value, dtype=dtype, device=device)

    def seed(self, kind: str, number: int, ahead: int = 0) -> int | None:
        """Of a micro-batch, in the batch that follows `ahead` others."""
        if kind in (TRAINING, REHEARSAL):
            return self._seed(self.progress.batches_trained + ahead, number)
        return self._seed(_INFERENCE, self.progress.batches_inferred + ahead, number)

    def micro_step(
        self, objective: Objective, kind: str, arguments: Any, seed: int | None
    ) -> MicroBatchResult:
        weights = self.updater.weights if kind == TRAINING and self.updater else None
        batch, denominators, scale = arguments
        with rng.eagerly_keyed(seed, self.plan.device), self.watching():
            result = self.shortcuts.micro_step(kind, objective, batch, denominators, weights, scale)
        self.is_stale |= not self.tensors.settle_buffers()
        return result

    def unscale(self, micro_batches: int) -> float:
        divisor = micro_batches if self.plan.reduction == "mean" else 1
        return 1 / (self.progress.scale.value * divisor)

    def apply(self, gradients: Gradients, is_finite: bool) -> bool:
        assert self.updater is not None, "training needs an optimizer"
        if is_finite:
            seed = self.seed(TRAINING, _UPDATE) if self.updater.may_draw else None
            with rng.seeded(seed, self.plan.device):
                self.updater.step(gradients)
        return is_finite

    def advance(self, report: Report) -> None:
        self.progress.advance(report)

    def _save_buffers(self) -> dict[int, list[Tensor]]:
        self.tensors.save_buffers()
        return dict(self._replica_buffers)

    def _restore_buffers(self, others: dict[int, list[Tensor]]) -> None:
        self.tensors.restore_buffers()
        self._replica_buffers.clear()
        self._replica_buffers.update(others)

    def _turns(self, count: int) -> Iterator[int]:
        """The parts' numbers, yielded while the module holds their replica's buffers."""
        replicas, mode, tensors = self.plan.replicas, self.plan.replica_buffers, self.tensors
        if mode == "shared" or replicas == 1 or not tensors.buffers:
            yield from range(count)
            return
        start = tensors.copy_buffers()
        ends = {}
        for replica in range(replicas):
            tensors.set_buffers(self._replica_buffers.get(replica, start))
            yield from range(replica, count, replicas)
            ends[replica] = tensors.copy_buffers()
        tensors.set_buffers(ends.pop(0))
        if mode == "separate":
            self._replica_buffers.update(ends)
