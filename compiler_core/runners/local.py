"""Runs steps in this process."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.gradients import Gradients
from ipukeras.compiler_core.introspection import rng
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
        self._compiled: CompiledStep | None = None

    def seed(self, *position: int) -> int | None:
        return rng.derived(self.plan.seed, *position)

    def combine(
        self, total: Gradients | None, gradients: Gradients, done: int, count: int
    ) -> Gradients:
        """Takes in the gradients of one of `count` micro-batches, after `done` others."""
        return summed(total, gradients, done, count)

    def refresh(self) -> None:
        self._compiled = None

    def _current(self) -> CompiledStep:
        if self._compiled is None or self._compiled.is_stale:
            # A cycle would keep a dropped model's weights until the next full collection.
            kind, runner = type(self), weakref.proxy(self)
            seed = functools.partial(kind.seed, runner)
            combine = functools.partial(kind.combine, runner)
            state = (self.module, self.optimizer, self.plan, self.kernels, self.progress)
            step = Step(*state, self.rule, seed, combine, self.replica_buffers)
            self._compiled = CompiledStep(step, self.jit, self.fuses_update)
        return self._compiled

    def train(self, parts: Sequence[Any]) -> Report:
        return self._current().train(parts, self.objective)

    def most_at_once(self, batch: Any) -> int:
        return self._current().most_at_once(batch)

    def train_many(self, block: Any) -> list[Report]:
        return self._current().train_many(block)

    def infer(
        self, parts: Sequence[Any], objective: Objective | None = None, kind: str = "inference"
    ) -> Report:
        compiled = self._current()
        passes = compiled.step.passes(parts, objective or self.objective, kind, compiled.micro_step)
        report = compiled.step.infer(passes, kind)
        self.progress.batches_inferred += 1
        return report

    def gradients(self, parts: Sequence[Any]) -> dict[str, Tensor]:
        step = self._current().step
        return step.gradients(step.passes(parts, self.objective, TRAINING))

    def compile_now(self, parts: Sequence[Any], kind: str = TRAINING) -> None:
        """Builds the program for these parts without running it, or raises `CompileError`."""
        self._current().compile_now(parts, self.objective, kind)
