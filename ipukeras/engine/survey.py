"""One look at a few rows, before the first step, to learn what the module's outputs are."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core import (
    LocalRunner,
    Numbers,
    Objective,
    Report,
    Result,
    Runner,
    probe,
    trees,
)
from ipukeras.data import Batch
from ipukeras.engine import language_models
from ipukeras.engine.objectives import Prediction, Scoring, scores
from ipukeras.engine.train_mode import TrainMode


def look(runner: Runner, objective: Objective, parts: Sequence[Batch], **options: Any) -> Report:
    """Eager forward passes in this process, which change nothing. `options` alter the plan."""
    alone: dict[str, Any] = {"replicas": 1, "pipeline": None, "recompute": None}
    plan = dataclasses.replace(runner.plan, jit_compile=False, **alone, **options)
    local = LocalRunner(objective.module, objective, None, plan)
    local.kernels = runner.kernels
    with probe.unchanged(objective.module, objective.watched()):
        return local.infer(parts)


class Survey(Objective):
    """Its fields are the findings, once `take` has returned True."""

    def __init__(self, objective: Prediction, batch: Batch) -> None:
        super().__init__(objective.module)
        self._objective, self._batch = objective, batch
        self.reads_cache = self.is_causal = False

    def watched(self) -> list[Any]:
        return self._objective.watched()

    def _has_tokens(self) -> bool:
        target = self._batch.target
        is_sequence = isinstance(target, Tensor) and target.ndim == 2 and target.shape[1] > 1
        return isinstance(self._objective, Scoring) and is_sequence and target.dtype is torch.int64

    def take(self, runner: Runner, modes: TrainMode) -> bool:
        """False if the module fails on the batch. The step itself will then say how."""
        if not (modes.caches.turned_off or self._has_tokens()):
            return True
        batch = self._batch
        for rows in (min(batch.rows, 2), None):  # some modules need their batches whole
            with contextlib.suppress(Exception), modes.evaluating(), modes.caches.on():
                part = trees.take_rows(batch, 0, rows) if rows else runner.split(batch)[0]
                look(runner, self, [part])
                modes.caches.are_read = self.reads_cache
                return True
        return False

    def __call__(self, batch: Batch, denominators: Numbers) -> Result:
        with language_models.recorded_calls(self.module) as calls:
            output = self._objective.forward(batch)
        self.reads_cache = language_models.passes_a_cache(calls)
        if self._has_tokens() and (classes := language_models.next_token_classes(calls)):
            # A head of the wrapper's own, on a decoder's states, has labels of its own too.
            scored = scores(output, None)
            has_rows = isinstance(scored, Tensor) and scored.ndim > 1
            self.is_causal = not has_rows or classes in scored.shape[1:]
        return Result(None, {})
