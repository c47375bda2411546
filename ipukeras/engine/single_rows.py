"""Keeps a single row from a module whose batch norm would fail on it, and from no other."""

import dataclasses
import inspect
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from ipukeras.compiler_core import log, trees
from ipukeras.data import Batch
from ipukeras.engine.trainer import Trainer
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.inspection.trial import on_copy
from ipukeras.scoring.objectives import Prediction, Scoring

_calls_norms: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def _calls_a_norm(kind: type) -> bool:
    if kind not in _calls_norms:
        methods = (each for base in kind.__mro__ for each in vars(base).values())
        names = (n for each in filter(inspect.isfunction, methods) for n in each.__code__.co_names)
        _calls_norms[kind] = any("batch_norm" in name or "group_norm" in name for name in names)
    return _calls_norms[kind]


def _norms(modules: Iterable[nn.Module]) -> tuple[int, ...]:
    """Numbers the layers that may take statistics over a batch. Only they are worth a trial."""

    def may_take(layer: nn.Module) -> bool:
        has_stored = getattr(layer, "running_mean", None) is not None
        return layer.training if has_stored else _calls_a_norm(type(layer))

    layers = (layer for module in modules for layer in module.modules())
    return tuple(number for number, layer in enumerate(layers) if may_take(layer))


def _fails(trainer: Trainer, objective: Prediction, row: Batch) -> bool:
    def run(copy: Prediction, batch: Batch) -> None:
        output = copy.forward(batch)
        if isinstance(copy, Scoring):  # a loss may have layers too
            copy.loss_of(output, batch)

    with log.tolerating("a copy of the module fails on one row"):
        try:
            on_copy(trainer.runner, objective, row, run)
        except Exception as error:
            if "more than 1 value per channel" not in str(error):
                raise
            return True
    return False


class LastRow(NamedTuple):
    """A `data.sources.RowTrial`, for the module as it is when a pass begins."""

    setup: TrainingSetup
    objective: Prediction

    def is_worthwhile(self) -> bool:
        return bool(_norms(self.setup.parts.modules().values()))

    def fails(self, row: Batch) -> bool:
        return _fails(self.setup.main, self.objective, row)


def spare_micro_batch(
    setup: TrainingSetup, trainer: Trainer, objective: Prediction, batch: Batch, rows: int
) -> bool:
    """Has the plan leave no last micro-batch of one among `rows`, if that would fail.

    Returns whether it splits them otherwise for that.
    """
    requested = trainer.planner.requested
    size = requested.micro_batch_size
    if not (size and rows > size and rows % size == 1):
        return False
    if not requested.avoids_single_rows:
        case = type(objective), objective.name, _norms(setup.parts.modules().values())
        if not case[-1] or case in trainer.takes_single_rows:
            return False
        if not _fails(trainer, objective, trees.take_rows(batch, batch.rows - 1, batch.rows)):
            trainer.takes_single_rows.add(case)
            return False
        trainer.planner.requested = dataclasses.replace(requested, avoids_single_rows=True)
        trainer.runner.plan = dataclasses.replace(trainer.runner.plan, avoids_single_rows=True)
    return True
