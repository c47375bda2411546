"""Extra passes that show a model to TensorBoard, and change nothing."""

import contextlib
from typing import Any

from torch import Tensor

from ipukeras.compiler_core import probe, trees
from ipukeras.data import Batch
from ipukeras.engine.survey import look
from ipukeras.engine.training_setup import TrainingSetup


def gradients(setup: TrainingSetup, batch: Batch) -> dict[str, Tensor]:
    with probe.unchanged(setup.module, setup.training.watched()):
        return setup.runner.gradients(setup.runner.split(batch))


def call_module(
    setup: TrainingSetup, batch: Batch, watcher: contextlib.AbstractContextManager[Any]
) -> None:
    rows = trees.take_rows(batch, 0, min(batch.rows, 2))
    with setup.modes.evaluating(), watcher:
        look(setup.runner, setup.evaluation, [rows])
