"""Runs the steps that a subclass of `Model` overrides, and does what they ask of us."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ipukeras import logged
from ipukeras.compiler_core import (
    HALF_TYPES,
    Numbers,
    Report,
    Result,
    add_numbers,
    assigned,
    indices,
    lazy_layers,
    meta,
    on_device,
    plain_pass,
    precision,
    rng,
    say,
    trees,
)
from ipukeras.data import Batch
from ipukeras.data.batches import ClassWeights, unpack
from ipukeras.engine import preparation
from ipukeras.engine.built_in_step import BuiltInStep, Scope
from ipukeras.engine.running_metrics import RunningMetrics
from ipukeras.engine.survey import Survey
from ipukeras.engine.trainer import Trainer
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.inspection.trial import FunctionPass, graph_behind
from ipukeras.scoring.function_loss import FunctionLoss, name_of
from ipukeras.scoring.objectives import Prediction, Scoring

_OPTIONS_OF_UPDATES = ("micro_batch_size", "recompute", "clip_norm", "pipeline", "memory_limit")
_OWN_STEP = "train_step", "", False


class Scored(float):
    """A value of the built-in step, which the epoch's logs already hold exactly."""

    name: str


def as_data(batch: Batch, device: torch.device) -> Any:
    """`x`, `(x, y)` or `(x, y, sample_weight)`, as in Keras."""
    x, y, weight = on_device(batch, device)
    if isinstance(weight, ClassWeights):
        weight = weight.choose(None, batch.target, is_binary=False)
    if y is None and weight is None:
        return (x,) if type(x) in (tuple, list) else x
    return (x, y) if weight is None else (x, y, weight)


@contextlib.contextmanager
def _within(setup: TrainingSetup, scope: Scope) -> Iterator[list[logged.Entry]]:
    entries: list[logged.Entry] = []
    with assigned(setup, scope=scope), logged.collected_in(entries):
        yield entries
    sums: dict[str, float] = {}
    add_numbers(sums, logged.as_sums(entries, scope.batch.rows))
    scope.logs = logged.means(sums)
    if scope.counts:
        scope.metrics.add_logged(dict(sums))


def _log_results(results: Any, method: str) -> None:
    if isinstance(results, (Tensor, float)):
        results = {"loss": results}
    if not (results is None or isinstance(results, Mapping)):
        raise TypeError(
            f"{method} must return a dict of numbers to log, but returned a "
            f"{type(results).__name__}."
        )
    for name, value in (results or {}).items():
        if not (isinstance(value, Scored) and value.name == name):
            logged.log(name, value)


class CustomStep(BuiltInStep):
    """Calls the model's own `train_step`, which may make any number of updates."""

    runs_users_code, can_repeat = True, False

    @property
    def count(self) -> int:
        return self.setup.custom_steps

    def begin_fit(self, done: int, length: int | None) -> None:
        for trainer in self.setup.trainers.values():
            trainer.rate.span(self.count - done, length)
            trainer.rate.place(trainer.progress.updates, self.count)

    def prepare(self, batch: Batch, survey: Survey | None = None) -> None:
        """The step may reach the given loss and metrics, which must know what the outputs are."""
        setup = self.setup
        setup.follow_changes()
        meta.require_filled(setup.module)
        has_scores = setup.arguments["loss"] is not None or setup.metrics
        if has_scores and not lazy_layers.is_lazy(setup.module):
            preparation.inspect(setup, setup.runner, setup.training, batch)

    def run(self, scope: Scope) -> None:
        setup, plan = self.setup, self.setup.plan
        step, data = setup.owner.model.train_step, as_data(scope.batch, plan.device)
        setup.runner.give_back_threads()
        casts = precision.autocast(plan) if plan.weight_dtype in HALF_TYPES else torch.enable_grad()
        # It has no seed of ours, but its draws must not fall into another thread's pass.
        borrower = setup.main.progress.borrowers.setdefault(
            _OWN_STEP, rng.Borrower(is_patient=True)
        )
        checks = indices.checked(plan.device)
        with _within(setup, scope), casts, borrower.keyed(None, plan.device), checks:
            _log_results(step(data), "train_step")
        if scope.report is None:
            _require_no_option_is_lost(setup)
        if not self.count and scope.metrics.measured and not scope.metrics.has_scores:
            say("train_step does not call compute_metrics, so the metrics are left out of its logs")
        self._count_step()

    def _count_step(self) -> None:
        setup, trainers = self.setup, self.setup.trainers.values()
        setup.custom_steps += 1
        for trainer in trainers:
            trainer.rate.place(trainer.progress.updates, self.count)
        if setup.main not in trainers:
            setup.main.progress.updates += 1
            # `memory_limit` has chosen micro-batches for training, which evaluation should keep to.
            sizes = [trainer.runner.plan.micro_batch_size for trainer in trainers]
            if (size := min(filter(None, sizes), default=None)) != setup.plan.micro_batch_size:
                setup.runner.plan = dataclasses.replace(setup.plan, micro_batch_size=size)

    def newest_updates(self, batch: Batch) -> list[tuple[Trainer, Scoring, Batch]]:
        return [(each, *each.newest) for each in self.setup.trainers.values() if each.newest]


def training_step(setup: TrainingSetup) -> BuiltInStep:
    """Returns the step that trains this model."""
    return CustomStep(setup) if setup.owner.own("train_step") else BuiltInStep(setup)


def _require_no_option_is_lost(setup: TrainingSetup) -> None:
    """A step may call `backward` and the optimizer itself, but then no option can reach those."""
    plan, given = setup.plan, setup.arguments
    lost = [name for name in _OPTIONS_OF_UPDATES if given[name] is not None]
    lost += ["replicas"] * (plan.replicas > 1) + ["precision"] * (plan.precision != "float32")
    lost += ["jit_compile"] * (plan.jit_compile is True)
    rates = [trainer.rate for trainer in setup.trainers.values()]
    lost += ["learning_rate"] * any(rate.function or rate.scheduler for rate in rates)
    if lost and any(weight.grad is not None for weight in setup.module.parameters()):
        raise ValueError(
            f"train_step calls backward itself, so {' and '.join(lost)} would be ignored. Give "
            "the loss to self.minimize(function, data), which makes the whole update."
        )


@contextlib.contextmanager
def _scope_of_update(setup: TrainingSetup, batch: Batch, method: str) -> Iterator[Scope]:
    """The user may also call a step directly."""
    with contextlib.ExitStack() as stack:
        if (scope := setup.scope) is None:
            scope = Scope(batch, setup.running_metrics(is_training=True), method)
            stack.enter_context(setup.modes.training())
        elif scope.is_updating or scope.metrics.scoring is not setup.training:
            raise RuntimeError(f"{method} makes an update, so call it in train_step itself.")
        stack.enter_context(logged.collected_in(None))
        stack.enter_context(torch.autocast(setup.plan.device.type, enabled=False))
        scope.is_updating = True
        stack.callback(setattr, scope, "is_updating", False)
        yield scope


def _objective_of(
    setup: TrainingSetup, trainer: Trainer, function: Callable[[Any], Any]
) -> Scoring:
    """A lambda that is made anew at each step keeps its objective, and so its programs."""
    key = trainer, name_of(function)
    if key not in setup.functions:
        setup.functions[key] = FunctionLoss(setup.owner.model, function, key[1])
    setup.functions[key].function = function
    return setup.functions[key]


def _update(
    setup: TrainingSetup, trainer: Trainer, objective: Scoring, batch: Batch, scope: Scope
) -> tuple[Report, list[Batch]]:
    if any(tensor.requires_grad for tensor in trees.flatten(batch)[0]):
        weights = {weight for group in trainer.optimizer.param_groups for weight in group["params"]}
        if weights & graph_behind(trees.flatten(batch)[0]):
            raise ValueError(
                "The data was computed from weights that this update trains, and no gradient "
                "would reach them through it. Compute it inside the function, or detach it."
            )
        batch = trees.map_tensors(Tensor.detach, batch)
    step = BuiltInStep(setup)
    try:
        preparation.prepare_update(setup, trainer, objective, batch)
        report, parts = step.update(trainer, objective, batch)
        trainer.runner.synchronise()  # for the Python that follows
        if not report.applied:
            step.require_skippable(trainer, report, scope.batch, scope)
    except RuntimeError as error:
        if objective.name and "size" in str(error) and len(trainer.runner.plan.split(batch)) > 1:
            error.add_note("minimize calls its function on parts of data, so put all rows in data.")
        raise
    finally:
        trainer.runner.give_back_threads()
    scope.report, scope.counts = report, scope.counts and report.counts
    return report, parts


def minimize(setup: TrainingSetup, function: Any, data: Any, optimizer: Any) -> Tensor:
    if not callable(function):
        raise TypeError(
            f"minimize takes a function that computes the loss from data, but got a "
            f"{type(function).__name__}. Call self.minimize(self.my_loss, data)."
        )
    trainer, batch = setup.trainer_of(optimizer), Batch(data)
    with _scope_of_update(setup, batch, "minimize") as scope:
        report, _ = _update(setup, trainer, _objective_of(setup, trainer, function), batch, scope)
    if report.counts:
        scope.metrics.add_logged(dict(logged.among(report.sums)))
    return torch.full((), report.loss, device=setup.plan.device)


def _scored(
    setup: TrainingSetup, scope: Scope | None, report: Report, batch: Batch, parts: list[Batch]
) -> dict[str, float]:
    """Adds the report to the epoch's logs, and returns those of this batch that are cheap."""
    scoring = scope.metrics.scoring if scope else setup.evaluation
    additive = RunningMetrics(scoring, scoring.additive, {})
    for metrics in (additive, *([scope.metrics] if scope else ())):
        metrics.add(report, batch, parts)
    logs = {name: Scored(value) for name, value in additive.logs().items()}
    for name, value in logs.items():
        value.name = name
    return dict(logs)


def _as_report(result: Result, denominators: Numbers) -> Report:
    report = Report(0.0, {}, {}, [trees.map_tensors(Tensor.detach, result.outputs)])
    add_numbers(report.sums, result.sums)
    add_numbers(report.denominators, denominators)
    return report


def built_in_train_step(setup: TrainingSetup, data: Any) -> dict[str, float]:
    batch = unpack(data)
    with _scope_of_update(setup, batch, "The built-in train_step") as scope:
        report, parts = _update(setup, setup.trainer_of(None), setup.training, batch, scope)
    return _scored(setup, scope, report, batch, parts) if report.counts else {"loss": report.loss}


def built_in_test_step(setup: TrainingSetup, data: Any) -> dict[str, float]:
    batch, scoring = unpack(data), setup.evaluation
    denominators = scoring.denominators(batch)
    report = _as_report(scoring(batch, denominators), denominators)
    return _scored(setup, setup.scope, report, batch, [batch])


def compute_metrics(setup: TrainingSetup, batch: Batch, output: Any) -> dict[str, float]:
    if setup.scope is not None and setup.scope.is_updating:
        raise RuntimeError(
            "compute_metrics belongs in the step itself, since minimize may call its function on "
            "parts of the data, or twice. In the function, use ipukeras.log(name, value)."
        )
    scoring = setup.scope.metrics.scoring if setup.scope else setup.evaluation
    result = scoring.metrics_of(trees.map_tensors(precision.widen, output), batch)
    return _scored(setup, setup.scope, _as_report(result, {}), batch, [batch])


def _infer(setup: TrainingSetup, objective: Prediction, step: Callable[[], Any]) -> Any:
    """Calls `step` as one eager pass, at the model's precision."""
    plan, progress = dataclasses.replace(setup.plan, recompute=None), setup.main.progress
    call = FunctionPass(
        objective, torch.set_grad_enabled(objective.differentiates)(lambda _: step())
    )
    setup.runner.synchronise()
    with rng.seeded(rng.derived(plan.seed, progress.batches_inferred), plan.device):
        plain_pass(call, plan, setup.runner.kernels, None)
    progress.batches_inferred += 1
    return trees.map_tensors(Tensor.detach, call.returned)


def test(setup: TrainingSetup, scope: Scope) -> None:
    """Calls the model's own `test_step`."""
    step, data = setup.owner.model.test_step, as_data(scope.batch, setup.plan.device)
    with _within(setup, scope):
        _infer(setup, setup.evaluation, lambda: _log_results(step(data), "test_step"))


def predict(setup: TrainingSetup, batch: Batch) -> Any:
    """Calls the model's own `predict_step`."""
    step, data = setup.owner.model.predict_step, as_data(batch, setup.plan.device)
    return trees.map_tensors(precision.widen, _infer(setup, setup.prediction, lambda: step(data)))
