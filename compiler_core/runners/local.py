"""Runs steps in this process."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.jit.compiled_step import CompiledStep
from ipukeras.compiler_core.loss_scaling import LossScale
from ipukeras.compiler_core.objective import Objective, Report
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.rules import Rule
from ipukeras.compiler_core.runners.base import Runner
from ipukeras.compiler_core.step import TRAINING, Step, summed


class LocalRunner(Runner):
    """Holds a step until `refresh`. `rule` replaces the optimizer's own formula."""

    fuses_update = True  # False where a subclass's `combine` must see every gradient
    rebinds_buffers = False  # as torch does; the IPU's front ends know a buffer by its memory
    # A subclass may have these methods, in place of the step's own seeds and sum of gradients.
    seed: Any = None
    combine: Any = None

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
        self._step: Step | None = None
        self._compiled: CompiledStep | None = None  # wraps that step, once one is needed

    def refresh(self) -> None:
        self._step = self._compiled = None

    def starts_eagerly(self, kind: str) -> bool:
        is_off = self.plan.jit_compile is False
        return is_off or (self.plan.jit_compile == "auto" and kind not in self.jit.calls)

    def _current_step(self) -> Step:
        step, compiled = self._step, self._compiled
        if step is None or step.is_stale or (compiled and compiled.guards and compiled.is_stale):
            # A cycle would keep a dropped model's weights until the next full collection.
            kind, runner = type(self), weakref.proxy(self)
            seed = kind.seed and functools.partial(kind.seed, runner)
            combine = functools.partial(kind.combine, runner) if kind.combine else summed
            state = (self.module, self.optimizer, self.plan, self.kernels, self.progress)
            step = Step(*state, self.rule, seed, combine, self.replica_buffers)
            self._step, self._compiled = step, None
        step.keeps_buffers = not self.rebinds_buffers or bool(self.jit.compilations)
        return step

    def _compiler(self, step: Step) -> CompiledStep:
        if self._compiled is None:
            self._compiled = CompiledStep(step, self.jit, self.fuses_update)
        return self._compiled

    def _stays_eager(self, kind: str, calls: int) -> bool:
        """Whether these calls can pass the compiled tier by. If so, they are counted here."""
        if self.plan.jit_compile is False:
            return True
        if self.jit.calls.get(kind, 0) >= self.jit.eager_until.get(kind, 0):
            return False
        self.jit.calls[kind] += calls
        return True

    def train(self, parts: Sequence[Any]) -> Report:
        step = self._current_step()
        if self._stays_eager(TRAINING, len(parts)):
            return step.train(step.passes(parts, self.objective, TRAINING))
        return self._compiler(step).train(parts, self.objective)

    def most_at_once(self, batch: Any) -> int:
        if self._compiled is None or self._compiled.steady is None:
            return 1
        return self._compiler(self._current_step()).most_at_once(batch)

    def train_many(self, block: Any) -> list[Report]:
        return self._compiler(self._current_step()).train_many(block)

    def infer(
        self, parts: Sequence[Any], objective: Objective | None = None, kind: str = "inference"
    ) -> Report:
        step = self._current_step()
        run = None if self._stays_eager(kind, len(parts)) else self._compiler(step).run_micro_batch
        report = step.infer(step.passes(parts, objective or self.objective, kind, run), kind)
        self.progress.batches_inferred += 1
        return report

    def gradients(self, parts: Sequence[Any]) -> dict[str, Tensor]:
        """Returns the unscaled gradients that `train` would apply, by name, and applies none."""
        step = self._current_step()
        return step.gradients(step.passes(parts, self.objective, TRAINING))

    def compile_now(self, parts: Sequence[Any], kind: str = TRAINING) -> None:
        """Builds the program for these parts without running it, or raises `CompileError`."""
        self._compiler(self._current_step()).compile_now(parts, self.objective, kind)
