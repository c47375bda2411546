"""Runs steps in this process."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ipukeras.compiler_core.jit.compiled_step import CompiledStep
from ipukeras.compiler_core.objective import Objective, Report
from ipukeras.compiler_core.rules import Rule
from ipukeras.compiler_core.runners.base import Runner
from ipukeras.compiler_core.step import TRAINING, Step, summed


class LocalRunner(Runner):
    """Holds a step until `refresh`."""

    rule: Rule | None = None  # in place of the optimizer's own formula
    fuses_update = True  # False where a subclass's `combine` must see every gradient
    rebinds_buffers = False  # as torch does; the IPU's front ends know a buffer by its memory
    # A subclass may have these methods, in place of the step's own seeds and sum of gradients.
    seed: Any = None
    combine: Any = None
    _compiled: CompiledStep | None = None
    _reviewed: object = None  # the state of the module that the step is for, if it is known

    def refresh(self) -> None:
        self._compiled = self._reviewed = None

    def review(self, state: object, kind: str | None = None) -> None:
        """Keeps only an eager step, since programs depend on more than `state`."""
        if (compiled := self._compiled) is not None:
            step, updater = compiled.step, compiled.step.updater
            is_eager = step.is_on_cpu and not self.jit.compilations
            is_same = state is self._reviewed and step.plan is self.plan
            if not (is_eager and is_same) or (kind == TRAINING and updater and updater.is_stale):
                self.refresh()
            elif kind:  # finding a program again for each call would take as long as it saves
                self.jit.pass_over(kind)
                if step.shortcuts:
                    step.shortcuts.unpadded.doubt_reaches()
        self._reviewed = state

    def starts_eagerly(self, kind: str) -> bool:
        is_off = self.plan.jit_compile is False
        return is_off or (self.plan.jit_compile == "auto" and kind not in self.jit.calls)

    def _current(self) -> CompiledStep:
        compiled = self._compiled
        if compiled is None or compiled.step.is_stale or (compiled.guards and compiled.is_stale):
            # A cycle would keep a dropped model's weights until the next full collection.
            kind, runner = type(self), weakref.proxy(self)
            seed = kind.seed and functools.partial(kind.seed, runner)
            combine = functools.partial(kind.combine, runner) if kind.combine else summed
            state = (self.module, self.optimizer, self.plan, self.kernels, self.progress)
            step = Step(*state, self.rule, seed, combine)
            compiled = self._compiled = CompiledStep(step, self.jit, self.fuses_update)
        compiled.step.keeps_buffers = not self.rebinds_buffers or bool(self.jit.compilations)
        return compiled

    def _stays_eager(self, kind: str, calls: int) -> bool:
        """Whether these calls can pass the compiled tier by. If so, they are counted here."""
        if self.plan.jit_compile is False:
            return True
        if (done := self.jit.calls.get(kind, 0)) >= self.jit.eager_until.get(kind, 0):
            return False
        self.jit.calls[kind] = done + calls
        return True

    def train(self, parts: Sequence[Any]) -> Report:
        compiled = self._current()
        if self._stays_eager(TRAINING, len(parts)):
            return compiled.step.train(compiled.step.passes(parts, self.objective, TRAINING))
        return compiled.train(parts, self.objective)

    def most_at_once(self, batch: Any) -> int:
        if self._compiled is None or self._compiled.steady is None:
            return 1
        return self._current().most_at_once(batch)

    def train_many(self, block: Any) -> list[Report]:
        return self._current().train_many(block)

    def infer(
        self, parts: Sequence[Any], objective: Objective | None = None, kind: str = "inference"
    ) -> Report:
        compiled = self._current()
        run = None if self._stays_eager(kind, len(parts)) else compiled.run_micro_batch
        passes = compiled.step.passes(parts, objective or self.objective, kind, run)
        report = compiled.step.infer(passes, kind)
        self.progress.batches_inferred += 1
        return report

    def gradients(self, parts: Sequence[Any]) -> dict[str, Tensor]:
        """Returns the unscaled gradients that `train` would apply, by name. It is for a copy."""
        step = self._current().step
        return step.gradients(step.passes(parts, self.objective, TRAINING))

    def compile_now(self, parts: Sequence[Any], kind: str = TRAINING) -> None:
        """Builds the program for these parts without running it, or raises `CompileError`."""
        self._current().compile_now(parts, self.objective, kind)
