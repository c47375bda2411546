"""Extra passes that show a model to TensorBoard, and change nothing."""

import contextlib
import dataclasses
from typing import Any

from torch import Tensor

from ipukeras.compiler_core import LocalRunner, probe, trees
from ipukeras.data import Batch
from ipukeras.engine.training_setup import TrainingSetup


def gradients(setup: TrainingSetup, batch: Batch) -> dict[str, Tensor]:
    with probe.unchanged(setup.module, setup.training.watched()):
        return setup.runner.gradients(setup.runner.split(batch))


def call_module(
    setup: TrainingSetup, batch: Batch, watcher: contextlib.AbstractContextManager[Any]
) -> None:
    alone: dict[str, Any] = {"replicas": 1, "pipeline": None, "recompute": None}
    plan = dataclasses.replace(setup.plan, jit_compile=False, **alone)
    runner = LocalRunner(setup.module, setup.evaluation, None, plan)
    rows = trees.take_rows(batch, 0, min(batch.rows, 2))
    with (
        setup.modes.evaluating(),
        probe.unchanged(setup.module, setup.evaluation.watched()),
        watcher,
    ):
        runner.infer([rows])
