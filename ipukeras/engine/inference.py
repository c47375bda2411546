"""Holds what `evaluate`, `predict` and their one-batch forms do with each batch."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from ipukeras import diagnosis
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import Report, log, torch_private, trees
from ipukeras.data import Batch
from ipukeras.data.batches import RowLists
from ipukeras.data.shares import Share
from ipukeras.engine import custom_step, preparation
from ipukeras.engine.built_in_step import Scope
from ipukeras.engine.generation import Examination
from ipukeras.engine.predictions import Predictions, Shapes, shapes_in
from ipukeras.engine.preparation import EVALUATION, PREDICTION
from ipukeras.engine.single_rows import spare_micro_batch
from ipukeras.engine.survey import Survey
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.inspection.trial import on_copy
from ipukeras.scoring import losses
from ipukeras.scoring.objectives import Prediction

# A batch's report, and what takes it in once it is there.
Started = tuple[Report, Callable[[], None]]


def take_in(report: Report, conclude: Callable[[], None]) -> None:
    if report.arrival is not None:
        report.arrival.land()
    conclude()


class Inference:
    """Runs the batches of one call, and gathers what they give."""

    kind: str
    mode: str  # in the names of its hooks and its step
    can_lag = True  # a batch may be taken in after later ones have started
    _survey: Survey | None = None

    def __init__(self, setup: TrainingSetup, objective: Prediction) -> None:
        self.setup, self.objective = setup, objective
        self.has_own_step = setup.owner.own(f"{self.mode}_step") is not None

    def receive(self, batch: Batch) -> Batch:
        """Is shown each batch once, and returns what the module should get of it."""
        return batch

    def prepare(self, batch: Batch, survey: Survey | None) -> None:
        """Makes ready for the first batch. With a survey, an earlier call's step may serve."""
        self._survey = survey
        preparation.prepare_inference(self.setup, self.objective, batch, survey)

    def leave_runner(self) -> None:
        """Has the runner let go of what cannot serve another call."""
        if self._survey is None:
            self.setup.runner.refresh()
        else:
            self.setup.runner.review(self._survey)

    @property
    def runs_users_code(self) -> bool:
        """Whether any runs on a batch, besides the module's own."""
        return self.has_own_step

    def start(self, batch: Batch, share: Share | None, number: int) -> Started | None:
        """Runs the batch again with autograd on, if it asks for that as a gradient penalty does."""
        setup, objective = self.setup, self.objective
        if share is None and setup.main.planner.requested.micro_batch_size:
            spare_micro_batch(setup, setup.main, objective, batch, batch.rows)
        try:
            return self._start(batch, share, number)
        except RuntimeError as error:
            if objective.differentiates or "does not require grad" not in str(error):
                raise
            log.logger.debug("the module needs gradients outside training", exc_info=True)
        objective.differentiates = True
        setup.runner.refresh()
        return self._start(batch, share, number)

    def _start(self, batch: Batch, share: Share | None, number: int) -> Started | None:
        raise NotImplementedError

    def result(self) -> Any:
        raise NotImplementedError

    def explained(self, batch: Batch, number: int, work: Callable[..., Any], *given: Any) -> Any:
        try:
            return work(*given)
        except Exception as error:
            self._explain(error, batch, number)

    def _explain(self, error: Exception, batch: Batch, number: int) -> None:
        diagnosis.explain(error, self.setup.module, f"batch {number + 1} of the {self.kind}", batch)

    def run_whole(self, batch: Batch, number: int) -> None:
        if started := self.start(batch, None, number):
            take_in(*started)

    def of_batch(self, batch: Batch, survey: Survey) -> Any:
        """Returns the result of a call that has this batch alone."""
        batch = self.receive(batch)
        with self.setup.modes.evaluating(survey), self.setup.memory_for(batch, survey):
            try:
                self.prepare(batch, survey)
                self.run_whole(batch, 0)
            except Exception as error:
                self._explain(error, batch, 0)
            finally:
                self.leave_runner()
            return self.result()


class Evaluation(Inference):
    kind, mode = EVALUATION, "test"

    def __init__(
        self,
        setup: TrainingSetup,
        batches: int | None = None,
        name: str = "data",
        between_batches: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(setup, setup.evaluation)
        self.metrics, self._name = setup.running_metrics(False, batches), name
        self._examination = Examination(setup, between_batches) if setup.text_metrics else None

    def receive(self, batch: Batch) -> Batch:
        return self._examination.add(batch) if self._examination else batch

    @property
    def can_lag(self) -> bool:  # type: ignore[override]
        return self.metrics.can_lag

    @property
    def runs_users_code(self) -> bool:
        scoring = self.setup.evaluation
        given = [head.loss for head in scoring.heads]
        modules = [loss.module for loss in given if isinstance(loss, losses.TorchLoss)]
        if any(torch_private.has_hooks(each) or "forward" in vars(each) for each in modules):
            return True
        is_ours = not scoring.computed and all(loss.is_builtin for loss in given)
        return self.has_own_step or not (is_ours and self.metrics.can_lag)

    def _start(self, batch: Batch, share: Share | None, number: int) -> Started | None:
        setup, runner = self.setup, self.setup.runner
        if self.has_own_step:
            custom_step.test(setup, Scope(batch, self.metrics, f"batch {number + 1}"))
            return None
        splitter = setup.main.splitter(setup.evaluation)
        if split := share and splitter.split_shares(runner, share, EVALUATION):
            report, parts = runner.infer(split.parts, setup.evaluation, EVALUATION), split.outlines
        else:
            batch = share.whole() if share else batch
            report, parts = splitter.infer(runner, batch, EVALUATION)
        if share and split and not math.isfinite(report.loss):  # the bad row may be any replica's
            batch = share.whole()
        if setup.evaluation.facts.probabilities:
            preparation.require_logits_in_training(setup, batch)

        def conclude() -> None:
            if not math.isfinite(report.loss):
                place = f"batch {number + 1} of the {self._name}"
                diagnosis.require_finite_rows(place, report.loss, batch)
            self.metrics.add(report, batch, parts, split.outline if split else None)

        return report, conclude

    def result(self) -> Logs:
        logs = self.metrics.logs()
        self.metrics.release()
        if self._examination is None:
            return logs
        logs |= self._examination.scores()
        # In the order in which `compile` was given them, as `evaluate` returns a list.
        order = {name: at for at, name in enumerate(self.setup.metric_names)}
        names = iter(sorted(logs.keys() & order.keys(), key=order.__getitem__))
        return {name: logs[name] for name in (next(names) if n in order else n for n in logs)}


def _without_loss(output: Any) -> Any:
    """A batch's loss is no prediction, though models that are given labels return one."""
    if not isinstance(output, dict):
        return output
    loss = output.get("loss")
    terms = loss.values() if isinstance(loss, dict) else [loss]
    if not all(isinstance(term, Tensor) and not term.ndim for term in terms):
        return output
    return type(output)(**{name: value for name, value in output.items() if name != "loss"})


def _shapes_for_other_rows(setup: TrainingSetup, part: Batch) -> tuple[int, Shapes]:
    """Runs a copy of the module on another number of rows than `part` has."""
    count = 3 if part.rows == 2 else 2

    def shapes(copy: Prediction, batch: Batch) -> Shapes:
        data = custom_step.as_data(batch, setup.plan.device)
        step = getattr(copy, "custom_step", None)
        output = step(data) if step else _without_loss(copy.forward(batch))
        return shapes_in(RowLists().mark(output, count, ()))

    objective = copy.copy(setup.prediction)
    vars(objective)["custom_step"] = setup.owner.own("predict_step")
    with log.tolerating(f"a copy of the module fails on {count} rows"):
        rows = trees.select_rows(part, [0] * count)
        return count, on_copy(setup.runner, objective, rows, shapes)
    return count, []


def _as_array(tensor: Tensor) -> Any:
    return (tensor if tensor.is_cpu else tensor.cpu()).numpy()


def _as_own_array(tensor: Tensor) -> Any:
    """A late report's outputs are in pinned memory, which is too scarce for a result to keep."""
    return tensor.numpy().copy()


class Predicting(Inference):
    kind, mode = PREDICTION, "predict"

    def __init__(self, setup: TrainingSetup, rows: int | None = None) -> None:
        super().__init__(setup, setup.prediction)
        self._lists = RowLists()
        parts: list[Batch] = []  # of the newest batch
        self._parts = parts
        self._predictions = Predictions(rows, lambda: _shapes_for_other_rows(setup, parts[0]))

    def _keep(self, parts: list[Batch], outputs: Iterable[Any], is_late: bool = False) -> None:
        self._parts[:] = parts
        for part, output in zip(parts, outputs, strict=True):
            arrays = trees.map_tensors(_as_own_array if is_late else _as_array, output)
            rows = part.rows
            self._predictions.add(self._lists.mark(arrays, rows, ()), rows)

    def _start(self, batch: Batch, share: Share | None, number: int) -> Started | None:
        setup, runner, held = self.setup, self.setup.runner, None
        if self.has_own_step:
            self._keep([batch], [custom_step.predict(setup, batch)])
            return None
        if split := share and share.split(runner, setup.prediction, PREDICTION):
            # The first part keeps its values, for `_shapes_for_other_rows`.
            first, *others = split.outlines
            parts, held = [trees.take_rows(batch, 0, first.rows), *others], split.parts
        else:
            parts = runner.plan.split(share.whole() if share else batch)
        report = runner.infer(held or parts, setup.prediction, PREDICTION)
        is_late = report.arrival is not None
        return report, lambda: self._keep(parts, map(_without_loss, report.outputs), is_late)

    def newest(self) -> Any:
        return self._predictions.joined(last=len(self._parts))

    def result(self) -> Any:
        """Returns NumPy arrays in the nesting of the module's output. Ragged ones are lists."""
        return self._predictions.joined()
