"""Holds the step that `fit` and `train_on_batch` call, unless a subclass has its own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from ipukeras.compiler_core import (
    TRAINING,
    DynamicLossScale,
    LocalRunner,
    Report,
    Runner,
    disposable,
)
from ipukeras.data import Batch
from ipukeras.data.shares import Share, Split
from ipukeras.diagnosis import non_finite_error
from ipukeras.engine import preparation
from ipukeras.engine.running_metrics import RunningMetrics
from ipukeras.engine.single_rows import spare_micro_batch
from ipukeras.engine.survey import Survey
from ipukeras.engine.trainer import Trainer
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.scoring.objectives import Scoring

Result = TypeVar("Result")


@dataclasses.dataclass(slots=True)
class Scope:
    """Holds what one call of a step is given, and what it leaves."""

    batch: Batch
    metrics: RunningMetrics
    place: str  # for messages
    locate: Callable[[int], int | None] = lambda row: None  # a row of the batch, in the data
    share: Share | None = None  # set if the batch has only rank 0's rows
    report: Report | None = None  # of the newest update
    logs: dict[str, float] = dataclasses.field(default_factory=dict)  # of this batch alone
    counts: bool = True  # in the epoch's logs
    is_updating: bool = False


def gradients_on_copy(trainer: Trainer, objective: Scoring, batch: Batch) -> dict[str, Tensor]:
    """Returns the gradients that an update on `batch` would apply now, from an eager pass."""
    trainer.runner.synchronise()
    plan = dataclasses.replace(trainer.runner.plan, jit_compile=False, shard=None)
    splitter, kernels = trainer.splitter(objective), trainer.runner.kernels
    with disposable(splitter, trainer.optimizer, kernels) as copies:
        objective = copies.of(objective)
        runner = LocalRunner(objective.module, objective, copies.of(trainer.optimizer), plan)
        runner.progress = dataclasses.replace(trainer.progress, schedule=None)
        runner.kernels = copies.of(kernels)
        return copies.of(splitter).gradients(runner, batch)


def _all_or_nothing(
    layers: list[nn.Module], runner: Runner, train: Callable[..., Result], *arguments: Any
) -> Result:
    """Puts these layers' buffers back unless the update is applied. The step does the module's."""
    updates = runner.progress.updates
    saved = [(m, n, each, each.clone()) for m in layers for n, each in m.named_buffers("", False)]
    try:
        return train(*arguments)
    finally:
        for layer, name, buffer, values in saved if runner.progress.updates == updates else ():
            buffer.data = values
            setattr(layer, name, buffer)


def _may_skip(trainer: Trainer) -> bool:
    scale = trainer.runner.scale
    return isinstance(scale, DynamicLossScale) and not scale.is_exhausted


class BuiltInStep:
    """Makes one update from each batch. `CustomStep` has the same interface."""

    runs_users_code = False  # between updates, where it may change anything
    can_repeat = True  # so that several updates may be made in one native call

    def __init__(self, setup: TrainingSetup) -> None:
        self.setup = setup

    @property
    def count(self) -> int:
        """Counts the calls of this step since `compile`, skipped updates included."""
        return self.setup.main.progress.batches_trained

    def can_run_ahead(self, metrics: RunningMetrics) -> bool:
        """Returns whether all that follows an update could be done late, or be taken back."""
        main = self.setup.main
        is_free = not (self.runs_users_code or self.setup.stateful_layers or main.constrains)
        return main.runner.can_run_ahead and is_free and metrics.can_lag

    def begin_fit(self, done: int, length: int | None) -> None:
        """Tells the schedule of a `fit` of `length` steps, of which `done` are behind."""
        rate, updates = self.setup.rate, self.setup.main.progress.updates
        rate.span(updates - done, length)
        rate.place(updates, None)
        preparation.watch_again(self.setup, self.setup.training)

    def prepare(self, batch: Batch, survey: Survey | None = None) -> None:
        """Makes ready for the first batch, or for one after the user's code has run."""
        preparation.prepare_update(self.setup, self.setup.main, self.setup.training, batch, survey)

    def run(self, scope: Scope) -> Callable[[], None] | None:
        """Makes the update, and adds its scores to the metrics. Raises if it is not finite.

        While the runner runs ahead, this only starts the update, and returns the rest of the work.
        """
        trainer, objective, batch = self.setup.main, self.setup.training, scope.batch
        split = scope.share and self._split_shares(scope.share)
        if split:
            runner, layers, parts = trainer.runner, self.setup.stateful_layers, split.outlines
            runner.objective, trainer.newest = objective, None
            report = _all_or_nothing(layers, runner, runner.train, split.parts)
        else:
            batch = scope.share.whole() if scope.share else batch
            report, parts = self.update(trainer, objective, batch)
        scope.report = report
        if trainer.runner.runs_ahead:
            return functools.partial(self._conclude, scope, report, batch, parts, split)
        self._conclude(scope, report, batch, parts, split)
        return None

    def _conclude(
        self, scope: Scope, report: Report, batch: Batch, parts: list[Batch], split: Split | None
    ) -> None:
        trainer = self.setup.main
        if report.arrival is not None:
            report.arrival.land()
        scope.logs["loss"] = report.loss
        if report.applied or report.counts:
            scope.metrics.add(report, batch, parts, split.outline if split else None)
        if not (report.applied or _may_skip(trainer)):
            batch = scope.share.whole() if scope.share and split else batch
            trainer.newest = self.setup.training, batch
            self.require_skippable(trainer, report, batch, scope)

    def _split_shares(self, share: Share) -> Split | None:
        """Splits the batch on the replicas that have read it. Returns None if it must be whole."""
        trainer = self.setup.main
        if share.reader.uses_own_data and trainer.runner.plan.stages > 1:  # by PopTorch's marks
            share.source.read_for_all()
            return None
        if spare_micro_batch(self.setup, trainer, self.setup.training, share.own, share.rows):
            return None
        split = trainer.splitter(self.setup.training).split_shares(trainer.runner, share, TRAINING)
        is_outgrown = split and split.outline and trainer.planner.is_outgrown(split.outline)
        return None if is_outgrown else split

    def update(
        self, trainer: Trainer, objective: Scoring, batch: Batch
    ) -> tuple[Report, list[Batch]]:
        """Returns the update's report, and the parts of the batch that its outputs belong to."""
        if trainer.planner.limit is not None and trainer.planner.is_outgrown(batch):
            preparation.prepare_update(self.setup, trainer, objective, batch)
        runner, trainer.newest = trainer.runner, (objective, batch)
        plan, layers = runner.plan, self.setup.stateful_layers
        if objective.has_opaque_loss or plan.micro_batch_size or plan.replicas > 1 or plan.pipeline:
            spare_micro_batch(self.setup, trainer, objective, batch, batch.rows)
            return _all_or_nothing(layers, runner, trainer.splitter(objective).train, runner, batch)
        runner.objective, parts = objective, [batch]
        if layers:
            return _all_or_nothing(layers, runner, runner.train, parts), parts
        return runner.train(parts), parts

    @staticmethod
    def require_skippable(trainer: Trainer, report: Report, batch: Batch, scope: Scope) -> None:
        """Raises for an update that was not applied, unless the loss scale expects such."""
        if _may_skip(trainer):
            return
        scale, skips = trainer.runner.scale, 0
        if isinstance(scale, DynamicLossScale):
            skips = scale.skipped_in_a_row
        elif trainer.newest is not None:
            # A compiled step cannot raise, so an eager pass gets the chance to name a bad label.
            gradients_on_copy(trainer, *trainer.newest)
        raise non_finite_error(scope.place, report, batch, scope.locate, skips)

    def newest_updates(self, batch: Batch) -> list[tuple[Trainer, Scoring, Batch]]:
        """Returns what each optimizer's newest update was made from, given the step's `batch`."""
        return [(self.setup.main, self.setup.training, batch)]
