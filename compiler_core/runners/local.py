"""Runs steps in this process. Replicas and stages are folded: they take their turns."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ipukeras.compiler_core import step
from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.jit.build import IndexOutOfRange
from ipukeras.compiler_core.jit.compiled_step import Binding, WholeUpdate, as_floats
from ipukeras.compiler_core.jit.policy import ShapeRecord
from ipukeras.compiler_core.loss_scaling import LossScale
from ipukeras.compiler_core.objective import Numbers, Objective, Report
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.rules import Rule
from ipukeras.compiler_core.runners.base import TRAINING, Runner
from ipukeras.compiler_core.updater import Gradients, Updater
from ipukeras.compiler_core.utils import trees
from ipukeras.compiler_core.utils.allocator import pinned

_UPDATE = -1  # stands for the update among the micro-batches' numbers, in a seed
_INFERENCE = -2
# Each adds a kernel to build. With more, that takes minutes, and saves a CPU only microseconds.
_MOST_FUSED_WEIGHTS = 100
# The limits of one native call: short enough for Ctrl-C, and for its batches to stay in the cache.
_MOST_SECONDS = 0.05
_MOST_BYTES = {"cpu": 2**22, "cuda": 2**28}


class _Steady(NamedTuple):
    """The last update, if it ran as a program that can be repeated."""

    call: WholeUpdate
    shape: ShapeRecord
    tensors: list[Tensor]
    seconds: float


class LocalRunner(Runner):
    """`rule` replaces the optimizer's own formula. Part i belongs to replica i % replicas."""

    fuses_update = True  # False where a subclass's `combine` must see every gradient

    def __init__(
        self,
        module: nn.Module,
        objective: Objective,
        optimizer: torch.optim.Optimizer | None,
        plan: Plan,
        scale: LossScale | None = None,
        rule: Rule | None = None,
    ) -> None:
        super().__init__(module, objective, optimizer, plan, scale)
        self.rule = rule
        self.replica_buffers: dict[int, list[Tensor]] = {}  # from replica 1 on, if "separate"
        self._binding: Binding | None = None
        self._steady: _Steady | None = None

    def refresh(self) -> None:
        self._binding = self._steady = None

    def _bound(self) -> Binding:
        if self._binding is None:
            plan = self.plan
            self.tiers.jit_compile = plan.jit_compile
            rounds = plan.stochastic_rounding is not False
            updater = Updater(self.optimizer, self.rule, rounds) if self.optimizer else None
            setting = step.StepContext(ModuleTensors(self.module), plan, self.kernels)
            self._binding = Binding(setting, updater, self.tiers, self.kernels)
        return self._binding

    def train(self, parts: Sequence[Any]) -> Report:
        bound = self._bound()
        slots = bound.slots
        if slots.buffers:
            slots.save_buffers()
        others, self._steady = self.replica_buffers, None
        try:
            report = self._train(bound, parts)
        except BaseException:
            slots.restore_buffers()
            self.replica_buffers = others
            raise
        if not report.applied:
            slots.restore_buffers()
            self.replica_buffers = others
        self.batches_trained += 1
        self.scale.observe(report)
        return report

    def _scales(self) -> bool:
        return self.scale.is_dynamic or self.scale.value != 1

    def _is_one_program(self, bound: Binding, parts: Sequence[Any]) -> bool:
        assert bound.updater is not None, "training needs an optimizer"
        plan = self.plan
        can_fuse = len(parts) == 1 and bound.updater.rule is not None and not plan.keep_gradients
        is_small = plan.device.type != "cpu" or len(bound.updater.weights) <= _MOST_FUSED_WEIGHTS
        return can_fuse and is_small and self.fuses_update and plan.jit_compile is not False

    def _train(self, bound: Binding, parts: Sequence[Any]) -> Report:
        if not self._is_one_program(bound, parts):
            return self._accumulate_and_update(bound, parts, self.plan.jit_compile is not False)
        batch = self._on_device(parts[0])
        tensors, structure = trees.flatten(batch)
        shape = self.tiers.meet(TRAINING, tensors, structure)
        call = shape and bound.find(
            shape,
            self.objective,
            lambda: bound.whole_update(shape, self.objective, batch, self._scales()),
        )
        began = time.perf_counter()
        if isinstance(call, WholeUpdate) and shape:
            with contextlib.suppress(IndexOutOfRange):
                report = call(tensors, self.seed(self.batches_trained, 0), self.scale.value)
                if call.can_repeat and not self.scale.is_dynamic:
                    self._steady = _Steady(call, shape, tensors, time.perf_counter() - began)
                return report
        report = self._accumulate_and_update(bound, [batch], compiles=False)
        _note_time(shape, began)
        return report

    def most_at_once(self, batch: Any) -> int:
        if (steady := self._steady) is None:
            return 1
        if [t.shape for t in trees.flatten(batch)[0]] != [t.shape for t in steady.tensors]:
            return 1
        size = sum(tensor.nbytes for tensor in steady.tensors) or 1
        return int(min(_MOST_SECONDS / steady.seconds, _MOST_BYTES[self.plan.device.type] / size))

    def train_many(self, block: Any, set_rate: Callable[[int], None]) -> list[Report]:
        assert self._steady is not None
        call, shape, examples, _ = self._steady
        pairs = zip(trees.flatten(self._on_device(block))[0], examples, strict=True)
        stacks = [tensor.unflatten(0, (-1, len(example))) for tensor, example in pairs]
        scale, tables, seeds = self.scale.value, [], []
        for ahead in range(len(stacks[0])):
            set_rate(ahead)
            tables.append(call.numbers(scale, ahead))
            seeds.append(self.seed(self.batches_trained + ahead, 0))
        began = time.perf_counter()
        reports = call.repeat(stacks, tables, seeds, scale)
        seconds = (time.perf_counter() - began) / len(seeds)
        self._steady = (
            self._steady._replace(seconds=seconds) if len(reports) == len(seeds) else None
        )
        self.batches_trained += len(reports)
        self.tiers.count_more(shape, len(reports))
        return reports

    def _accumulate_and_update(
        self, bound: Binding, parts: Sequence[Any], compiles: bool
    ) -> Report:
        updater = bound.updater
        assert updater is not None
        report, gradients = self._accumulate(bound, parts, self.objective, TRAINING, compiles)
        unscale = self._unscale(parts)
        if self.plan.keep_gradients:
            report.gradients = self._named(bound, gradients, unscale)

        def apply(gradients: Gradients, gate: Tensor | None) -> None:
            seed = self.seed(self.batches_trained, _UPDATE) if updater.may_draw else None
            with rng.seeded(seed, self.plan.device):
                updater.step(gradients)
            bound.forget_updates()

        applied, norm = step.update(gradients, report.loss, unscale, self.plan, apply, self.norm_of)
        report.applied, report.gradient_norm = bool(applied), float(norm)
        report.loss_scale = self.scale.value
        return report

    def norm_of(self, gradients: Gradients) -> Tensor:
        return step.joint_norm(gradients)

    def part_seed(self, kind: str, number: int) -> int | None:
        if kind == TRAINING:
            return self.seed(self.batches_trained, number)
        return self.seed(_INFERENCE, self.batches_inferred, number)

    def _unscale(self, parts: Sequence[Any]) -> float:
        return 1 / (self.scale.value * (len(parts) if self.plan.reduction == "mean" else 1))

    def _named(self, bound: Binding, gradients: Gradients, factor: float) -> dict[str, Tensor]:
        assert bound.updater is not None
        names = dict(zip(map(id, bound.slots.parameters), bound.slots.parameter_names, strict=True))
        pairs = zip(bound.updater.weights, gradients, strict=True)
        return {names[id(w)]: g * factor for w, g in pairs if g is not None and id(w) in names}

    def infer(
        self, parts: Sequence[Any], objective: Objective | None = None, kind: str = "inference"
    ) -> Report:
        compiles = self.plan.jit_compile is not False
        report, _ = self._accumulate(
            self._bound(), parts, objective or self.objective, kind, compiles
        )
        self.batches_inferred += 1
        return report

    def gradients(self, parts: Sequence[Any]) -> dict[str, Tensor]:
        bound, others = self._bound(), self.replica_buffers
        bound.slots.save_buffers()
        try:
            _, gradients = self._accumulate(bound, parts, self.objective, TRAINING, compiles=False)
        finally:
            bound.slots.restore_buffers()
            self.replica_buffers = others
        return self._named(bound, gradients, self._unscale(parts))

    def compile_now(self, parts: Sequence[Any], kind: str = TRAINING) -> None:
        """Builds the program for these parts without running it, or raises `CompileError`."""
        bound, batch = self._bound(), self._on_device(parts[0])
        self.tiers.jit_compile = True
        try:
            if kind == TRAINING and self._is_one_program(bound, parts):
                if shape := self.tiers.meet(kind, *trees.flatten(batch)):
                    bound.whole_update(shape, self.objective, batch, self._scales())
                return
            arguments = self._arguments(batch, self._denominators(self.objective, parts), kind)
            if shape := self.tiers.meet(kind, *trees.flatten(arguments)):
                bound.micro_step(shape, self.objective, arguments, kind == TRAINING)
        finally:
            self.tiers.jit_compile = self.plan.jit_compile

    def _on_device(self, batch: Any) -> Any:
        device = self.plan.device
        if device.type == "cpu":
            return batch
        return trees.map_tensors(lambda each: pinned(each).to(device, non_blocking=True), batch)

    def _scalar(self, value: float) -> Tensor:
        return torch.tensor(value, dtype=torch.float64, device=self.plan.device)

    def _denominators(self, objective: Objective, parts: Sequence[Any]) -> Numbers | None:
        if len(parts) == 1:
            return None
        totals: dict[str, float] = {}
        for part in parts:
            _add(totals, as_floats(objective.denominators(self._on_device(part))))
        return {name: self._scalar(total) for name, total in totals.items()}

    def _arguments(self, batch: Any, denominators: Numbers | None, kind: str) -> Any:
        scales = kind == TRAINING and self._scales()
        return batch, denominators, self._scalar(self.scale.value) if scales else None

    def _accumulate(
        self, bound: Binding, parts: Sequence[Any], objective: Objective, kind: str, compiles: bool
    ) -> tuple[Report, Gradients]:
        denominators = self._denominators(objective, parts)
        report = Report(0.0, {}, {}, [None] * len(parts))
        total: Gradients | None = None
        for done, number in enumerate(self._turns(bound.slots, len(parts))):
            arguments = self._arguments(self._on_device(parts[number]), denominators, kind)
            share = self._micro_step(
                bound, objective, kind, arguments, self.part_seed(kind, number), compiles
            )
            report.loss += float(share.loss)
            _add(report.sums, as_floats(share.sums))
            report.denominators = as_floats(share.denominators)
            report.outputs[number] = share.outputs
            total = self.combine(total, share.gradients, done, len(parts))
            del share  # or its gradients would outlive the next backward pass
        return report, total or []

    def combine(
        self, total: Gradients | None, gradients: Gradients, done: int, count: int
    ) -> Gradients:
        """Takes in the gradients of one of `count` micro-batches, after `done` others."""
        return gradients if total is None else step.reduce(total, gradients)

    def _micro_step(
        self,
        bound: Binding,
        objective: Objective,
        kind: str,
        arguments: Any,
        seed: int | None,
        compiles: bool,
    ) -> step.MicroBatchResult:
        trains, shape = kind == TRAINING, None
        if compiles:
            tensors, structure = trees.flatten(arguments)
            shape = self.tiers.meet(kind, tensors, structure)
            call = shape and bound.find(
                shape, objective, lambda: bound.micro_step(shape, objective, arguments, trains)
            )
            if call:
                try:
                    return call(tensors, seed)
                except IndexOutOfRange:
                    pass
        began = time.perf_counter()
        weights = bound.updater.weights if trains and bound.updater else None
        batch, denominators, scale = arguments
        with rng.seeded(seed, self.plan.device):
            share = step.micro_step(objective, bound.setting, batch, denominators, weights, scale)
        if not bound.slots.settle_buffers():
            self.refresh()
        _note_time(shape, began)
        return share

    def _turns(self, slots: ModuleTensors, count: int) -> Iterator[int]:
        """The parts' numbers, yielded while the module holds their replica's buffers."""
        replicas, mode = self.plan.replicas, self.plan.replica_buffers
        if mode == "shared" or replicas == 1 or not slots.buffers:
            yield from range(count)
            return
        start = slots.copy_buffers()
        ends = {}
        for replica in range(replicas):
            slots.set_buffers(self.replica_buffers.get(replica, start))
            yield from range(replica, count, replicas)
            ends[replica] = slots.copy_buffers()
        slots.set_buffers(ends.pop(0))
        self.replica_buffers = ends if mode == "separate" else {}


def _add(totals: dict[str, float], numbers: dict[str, float]) -> None:
    for name, number in numbers.items():
        totals[name] = totals.get(name, 0.0) + number


def _note_time(shape: ShapeRecord | None, began: float) -> None:
    if shape is not None:
        shape.fastest = min(shape.fastest, time.perf_counter() - began)
