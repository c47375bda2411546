"""Extra passes that show a model to TensorBoard, and change nothing."""

import contextlib
from typing import Any

from torch import Tensor

from ipukeras.compiler_core import probe, trees
from ipukeras.data import Batch
from ipukeras.engine.survey import look
from ipukeras.engine.training_setup import TrainingSetup


def gradients(setup: TrainingSetup, batch: Batch) -> dict[str, Tensor]:
    """Under a step of the user's own, those of each optimizer's newest update."""
    found: dict[str, Tensor] = {}
    for member in setup.members.values():
        if newest := member.newest():
            member.runner.refresh()
            with probe.unchanged(setup.module, newest[0].watched()):
                found |= member.gradients(None if setup.own_steps else batch)
        if setup.own_steps:
            member.runner.give_back_threads()
    return found


def call_module(
    setup: TrainingSetup, batch: Batch, watcher: contextlib.AbstractContextManager[Any]
) -> None:
    updates = filter(None, (member.newest() for member in setup.members.values()))
    objective = setup.evaluation
    if setup.own_steps:
        objective, batch = next(updates, (objective, batch))
    rows = trees.take_rows(batch, 0, min(batch.rows, 2))
    with setup.modes.evaluating(), watcher:
        look(setup.runner, objective, [rows])
