"""The training step. `update` is the whole of it, and `Step` runs that eagerly.

The compiled tier traces the same `update`, and each rank of a mesh calls it with its peers.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.gradients import Gradients, added, clipped, scaled
from ipukeras.compiler_core.introspection import chains, rng
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels import eager
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.loss_scaling import LossScale
from ipukeras.compiler_core.micro_batch import MicroBatchResult, StepContext, micro_step
from ipukeras.compiler_core.objective import Number, Objective, Report, plain
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.rules import Rule
from ipukeras.compiler_core.shortcuts import Shortcuts, least_rows_for_kernels
from ipukeras.compiler_core.updater import Updater
from ipukeras.compiler_core.utils import indices, openmp, torch_private, trees, waits
from ipukeras.compiler_core.utils.allocator import uploaded
from ipukeras.compiler_core.utils.attributes import NO_CONTEXT

TRAINING = "training"  # a kind of step. Any other name is a kind of inference
REHEARSAL = "rehearsal"  # the next update's forward passes, with its random numbers
_UPDATE, _INFERENCE = -1, -2  # in a seed, these stand in for a micro-batch's or an update's number
_PLAIN_NUMBERS = {float, int}
_trains = operator.attrgetter("training")
_TINY = 2**21  # multiplications in a forward pass, which are done before a second thread could help
_LEAST_ROWS = 32  # the optimizer's work on a weight is worth as many

# (objective, kind, (batch, denominators, loss scale), seed)
RunMicroBatch = Callable[[Objective, str, Any, int | None], MicroBatchResult]
# (the sum so far, one more micro-batch's gradients, how many came before it, how many there are)
Combine = Callable[[Gradients | None, Gradients, int, int], Gradients]


def summed(total: Gradients | None, gradients: Gradients, done: int, count: int) -> Gradients:
    return gradients if total is None else added(total, gradients)


@dataclasses.dataclass
class Progress:
    """What moves on with each update, besides the weights and the optimizer's state."""

    scale: LossScale
    # Given the count of applied updates, it sets the optimizer's rates for the next one.
    schedule: Callable[[int], None] | None = None
    updates: int = 0  # applied
    batches_trained: int = 0  # skipped updates included; it keys the random numbers
    batches_inferred: int = 0
    # Those of the replicas from 1 on, where they take turns and their buffers are "separate".
    replica_buffers: dict[int, list[Tensor]] = dataclasses.field(default_factory=dict)
    borrowers: dict[tuple[str, str, bool], rng.Borrower] = dataclasses.field(default_factory=dict)

    def advance_by(self, updates: int) -> None:
        """Counts several applied updates under a fixed loss scale."""
        self.batches_trained += updates
        self.updates += updates
        if self.schedule is not None:
            self.schedule(self.updates)

    def advance(self, report: Report) -> None:
        """Counts one update, whether or not it was applied."""
        report.loss_scale = self.scale.value
        report.skipped = self.scale.is_dynamic and not report.applied
        self.batches_trained += 1
        if self.scale.is_dynamic:
            self.scale.observe(report)
        if report.applied:
            self.updates += 1
            if self.schedule is not None:
                self.schedule(self.updates)


class Passes(NamedTuple):
    """The micro-batches of one batch, each with its number. They run as they are asked for."""

    results: Iterable[tuple[int, MicroBatchResult]]
    size: int  # how many the batch has, on all ranks together
    combine: Combine = summed
    defers_checks: bool = False  # of values on a GPU, until the last micro-batch has run
    may_wait: bool = True  # False leaves a GPU's numbers there, as tensors
    is_tiny: bool = False


class Peers:
    """The other processes that work on an update. This base class stands for none."""

    def all_reduce(self, report: Report, gradients: Gradients) -> tuple[Number, Gradients]:
        """The loss and the gradients of the whole batch."""
        return report.loss, gradients

    def norm(self, gradients: Gradients) -> Number:
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients if g is not None]
        if not values:
            return torch.zeros(())
        if type(values[0]) is Tensor and values[0].is_cpu:  # where reading a number costs nothing
            return math.hypot(*map(Tensor.item, torch_private.norm_of_each(values)))
        if torch_private.has_values(values[0]):
            return torch.linalg.vector_norm(torch.stack(list(torch_private.norm_of_each(values))))
        return torch.stack([value.square().sum() for value in values]).sum().sqrt()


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
    with torch.set_grad_enabled(False):
        loss, gradients = peers.all_reduce(report, gradients)
        if isinstance(factor := tier.unscale(passes.size), Tensor) or factor != 1:
            gradients = scaled(gradients, factor)
        norm = peers.norm(gradients)
        norm = report.gradient_norm = (
            norm if type(norm) is float else _read([norm], (), passes.may_wait)[0]
        )
        is_finite = abs(norm + loss) < math.inf if plan.check_finite else True
        if plan.clip_norm is not None:
            gradients = clipped(gradients, norm, plan.clip_norm)
        report.applied = tier.apply(gradients, is_finite)
    tier.advance(report)
    return report


def accumulate(passes: Passes) -> tuple[Report, Gradients]:
    """Runs the micro-batches, and adds up their numbers and their gradients."""
    outputs: list[Any] = [None] * passes.size
    total, done = None, 0
    losses: list[Number] = []
    names: list[str] = []
    sums: list[Number] = []
    checks: list[waits.Check] = []
    denominators: Mapping[str, Number] = {}
    with waits.deferring(checks) if passes.defers_checks else NO_CONTEXT:
        for number, result in passes.results:
            losses.append(result.loss)
            names += result.sums
            sums += result.sums.values()
            outputs[number], denominators = result.outputs, result.denominators
            total = passes.combine(total, result.gradients, done, passes.size)
            done += 1
            del result  # or its gradients would outlive the next backward pass
    if done == 1 and type(losses[0]) is float and not (sums or denominators or checks):
        return Report(losses[0], {}, {}, outputs), total or []  # a prediction has nothing to read
    values = _read([*losses, *sums, *denominators.values()], checks, passes.may_wait)
    loss, rest = functools.reduce(operator.add, values[:done] or [0.0]), iter(values[done:])
    totals: dict[str, Any] = {}
    for name, value in zip(names, rest, strict=False):
        totals[name] = totals[name] + value if name in totals else value
    return Report(loss, totals, dict(zip(denominators, rest, strict=True)), outputs), total or []


def _read(
    numbers: Iterable[Number], checks: Sequence[waits.Check] = (), may_wait: bool = True
) -> list[Any]:
    """Returns floats, after at most one wait for a GPU. In a trace, tensors stay tensors."""
    values = [each.item() if type(each) is Tensor and each.is_cpu else each for each in numbers]
    if not may_wait or (not checks and _PLAIN_NUMBERS.issuperset(map(type, values))):
        return values
    return list(map(plain, waits.read(values, checks)))


def on_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return trees.map_tensors(lambda each: uploaded(each, device), batch)


class Step:
    """The eager tier, for the module and the optimizer as they stand now.

    Replicas and stages are folded: they take their turns. Part i belongs to replica i % replicas.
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
    ) -> None:
        self.plan, self.kernels, self.progress = plan, kernels, progress
        self.is_on_cpu = plan.device.type == "cpu"
        self.tensors = ModuleTensors(module)
        self.context = StepContext(self.tensors, plan, kernels)
        has_shortcuts = Shortcuts.apply_to(self.context)
        self.shortcuts = Shortcuts(self.context, kernels) if has_shortcuts else None
        rounds = plan.stochastic_rounding is not False
        self.updater = Updater(optimizer, rule, rounds) if optimizer else None
        self.is_stale = False  # a forward pass has replaced a buffer
        # A program, or another rank, knows a buffer by its memory, so new values go there.
        self.keeps_buffers = True
        self.watching: Callable[[], Any] | None = None  # spans each eager micro-batch
        self._seed = seed or functools.partial(rng.derived, plan.seed)
        self._combine = combine

    def train(self, passes: Passes, peers: Peers = ALONE) -> Report:
        """`update`. Unless that is applied, the buffers go back to what they were."""
        updates = self.progress.updates
        restore_buffers = self.save_buffers() if self.tensors.buffers else None
        try:
            if passes.is_tiny:
                return openmp.unaided(openmp.flushed, update, self, passes, peers)
            if self.is_on_cpu:
                return openmp.flushed(update, self, passes, peers)
            return update(self, passes, peers)
        finally:
            if restore_buffers and self.progress.updates == updates:
                restore_buffers()

    def gradients(self, passes: Passes) -> dict[str, Tensor]:
        """The unscaled gradients of a disposable module's parameters, by name. None is applied."""
        assert self.updater is not None
        tensors, gradients = self.tensors, accumulate(passes)[1]
        names = dict(zip(map(id, tensors.parameters), tensors.parameter_names, strict=True))
        return {
            names[id(weight)]: gradient * self.unscale(passes.size)
            for weight, gradient in zip(self.updater.weights, gradients, strict=True)
            if gradient is not None and id(weight) in names
        }

    def infer(self, passes: Passes, kind: str) -> Report:
        passes = passes if passes.combine is summed else passes._replace(combine=summed)
        with self.inferring(kind):
            return accumulate(passes)[0]

    def inferring(self, kind: str) -> contextlib.AbstractContextManager[Any]:
        """A rehearsal leaves the buffers and the generators as the update itself must find them."""
        if kind != REHEARSAL:
            return NO_CONTEXT
        stack = contextlib.ExitStack()
        stack.callback(self.save_buffers())
        stack.enter_context(rng.Bookmark(self.tensors.module).rewound())
        return stack

    def passes(
        self,
        parts: Sequence[Any],
        objective: Objective,
        kind: str,
        run: RunMicroBatch | None = None,
    ) -> Passes:
        denominators = None  # a single part counts its own
        if len(parts) > 1:
            parts = on_device(parts, self.plan.device)
            denominators = self.denominators(objective, parts)
        # A program is built for a number of threads, so `run` must see the usual one.
        is_tiny = kind == TRAINING and run is None and len(parts) == 1 and self._is_tiny(parts[0])
        is_unseeded = run is None and not (objective.may_draw or self._may_draw())
        run = run or self.run_micro_batch
        takes_turns = self.plan.replicas > 1 and self.plan.replica_buffers != "shared"
        every = self._turns(len(parts)) if takes_turns else range(len(parts))

        def results() -> Iterator[tuple[int, MicroBatchResult]]:
            for number in every:
                arguments = self.arguments(parts[number], denominators, kind)
                if is_unseeded:
                    yield number, self.micro_batch(objective, kind, arguments)
                else:
                    yield number, run(objective, kind, arguments, self.seed(kind, number))

        return Passes(results(), len(parts), self._combine, not self.is_on_cpu, is_tiny=is_tiny)

    def _may_draw(self) -> bool:
        context = self.context
        return not context.is_chain or bool(context.recomputed) or any(map(_trains, self._dropouts))

    @functools.cached_property
    def _dropouts(self) -> list[nn.Module]:
        return chains.dropouts(self.tensors.module)

    @functools.cached_property
    def _most_tiny_rows(self) -> int:
        """Only of a chain do we know that its work is no more than its weights times its rows."""
        if not self.context.is_chain:
            return 0
        rows = _TINY // (sum(weight.numel() for weight in self.tensors.parameters) or 1)
        return rows if rows >= _LEAST_ROWS else 0

    def _is_tiny(self, batch: Any) -> bool:
        x = batch[0] if isinstance(batch, tuple) and batch else None
        is_table = type(x) is Tensor and x.ndim == 2 and x.is_floating_point()
        return is_table and x.shape[0] <= self._most_tiny_rows  # type: ignore[union-attr]

    @functools.cached_property
    def _least_large_rows(self) -> float:
        return least_rows_for_kernels(self.context, self.kernels)

    def _is_large(self, batch: Any) -> bool:
        x = batch[0] if isinstance(batch, tuple) and batch else batch
        x = x if type(x) is Tensor else next(iter(trees.flatten(x)[0]), None)
        rows = x.shape[0] if x is not None and x.ndim else 0
        return rows > _LEAST_ROWS and rows >= self._least_large_rows

    def denominators(self, objective: Objective, parts: Sequence[Any]) -> dict[str, Number]:
        totals: dict[str, Number] = {}
        for part in on_device(parts, self.plan.device):
            with indices.checked(self.plan.device):
                counts = objective.denominators(part)
            for name, count in counts.items():
                count = self.scalar(count) if waits.would_wait(count) else plain(count)
                totals[name] = totals.get(name, 0.0) + count
        return totals

    def arguments(self, part: Any, denominators: Mapping[str, Number] | None, kind: str) -> Any:
        """A micro-batch with its denominators and its loss scale, as tensors on the device."""
        scale = self.progress.scale
        is_scaled = kind == TRAINING and (scale.is_dynamic or scale.value != 1)
        return (
            part if self.is_on_cpu else on_device(part, self.plan.device),
            None if denominators is None else {k: self.scalar(n) for k, n in denominators.items()},
            self.scalar(scale.value) if is_scaled else None,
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

    def run_micro_batch(
        self, objective: Objective, kind: str, arguments: Any, seed: int | None
    ) -> MicroBatchResult:
        """Makes the eager passes of one micro-batch, with the random numbers of `seed`."""
        with self.drawing(objective, kind, seed):
            return self.micro_batch(objective, kind, arguments)

    def drawing(
        self, objective: Objective, kind: str, seed: int | None
    ) -> contextlib.AbstractContextManager[None]:
        """Spans the passes of one micro-batch, and seeds them."""
        # A recomputed block rewinds the generators, whether or not it draws.
        rewinds = bool(kind == TRAINING and self.context.recomputed)
        if (use := (kind, objective.name, rewinds)) not in (borrowers := self.progress.borrowers):
            borrowers[use] = rng.Borrower(kind in (TRAINING, REHEARSAL), rewinds or None)
        return borrowers[use].keyed(seed, self.plan.device)

    def micro_batch(self, objective: Objective, kind: str, arguments: Any) -> MicroBatchResult:
        """Makes those passes, with whatever shortcuts apply."""
        weights = self.updater.weights if kind == TRAINING and self.updater else None
        batch, denominators, scale = arguments
        if denominators is None and objective.takes_shortcuts and self.is_on_cpu:
            counts = objective.denominators(batch)
            is_read = _PLAIN_NUMBERS.issuperset(map(type, counts.values()))
            denominators = (
                counts if is_read else dict(zip(counts, _read(counts.values()), strict=True))
            )
        given = batch, denominators, weights, scale
        with self.watching() if self.watching else NO_CONTEXT:
            if self.shortcuts is not None and objective.takes_shortcuts:
                result = self.shortcuts.run(kind, objective, *given)
            elif objective.takes_shortcuts and self._is_large(batch):
                with eager.using(self.kernels):
                    result = micro_step(objective, self.context, *given)
            else:
                result = micro_step(objective, self.context, *given)
        if self.tensors.buffers and self.keeps_buffers:
            self.is_stale |= not self.tensors.write_back_buffers()
        elif self.tensors.buffers:
            self.is_stale |= self.tensors.leave_buffers_rebound()
        return result

    def unscale(self, micro_batches: int) -> float:
        divisor = micro_batches if self.plan.reduction == "mean" else 1
        return 1 / (self.progress.scale.value * divisor)

    def apply(self, gradients: Gradients, is_finite: bool) -> bool:
        assert self.updater is not None, "training needs an optimizer"
        if is_finite and not (self.updater.may_draw or self.updater.needs_denormals):
            self.updater.step(gradients)
        elif is_finite:
            with contextlib.ExitStack() as stack:
                if self.updater.may_draw:
                    stack.enter_context(rng.seeded(self.seed(TRAINING, _UPDATE), self.plan.device))
                if self.updater.needs_denormals:
                    stack.enter_context(openmp.keeping_denormals())
                self.updater.step(gradients)
        return is_finite

    def advance(self, report: Report) -> None:
        self.progress.advance(report)

    def save_buffers(self, for_long: bool = False) -> Callable[[], None]:
        """Returns a function that puts back the buffers of every replica."""
        own, others = self.tensors.save_buffers(for_long), self.progress.replica_buffers

        def restore() -> None:
            self.tensors.set_buffers(own)
            self.progress.replica_buffers = others

        return restore

    def _turns(self, count: int) -> Iterator[int]:
        """The parts' numbers, yielded while the module holds their replica's buffers."""
        replicas, mode, tensors = self.plan.replicas, self.plan.replica_buffers, self.tensors
        if not tensors.buffers:
            yield from range(count)
            return
        start = tensors.copy_buffers()
        ends = {}
        for replica in range(replicas):
            tensors.set_buffers(self.progress.replica_buffers.get(replica, start))
            yield from range(replica, count, replicas)
            ends[replica] = tensors.copy_buffers()
        tensors.set_buffers(ends.pop(0))
        if mode == "separate":
            self.progress.replica_buffers = ends
