"""Runs a subclass's own steps, and does what they ask of us."""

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
    Objective,
    Report,
    Result,
    add_numbers,
    on_device,
    plain_pass,
    precision,
    rng,
    say,
    trees,
)
from ipukeras.data import Batch
from ipukeras.data.batches import ClassWeights, unpack
from ipukeras.engine.objectives import Prediction
from ipukeras.engine.running_metrics import RunningMetrics
from ipukeras.engine.training_setup import TrainingSetup

_OPTIONS_OF_UPDATES = ("micro_batch_size", "recompute", "clip_norm", "pipeline", "memory_limit")


class Scored(float):
    """A value of the built-in step, which the epoch's logs already hold exactly."""

    name: str


@dataclasses.dataclass
class Scope:
    """One call of a step of the user's own."""

    batch: Batch
    metrics: RunningMetrics
    place: str
    locate: Callable[[int], int | None] = lambda row: None
    report: Report | None = None  # of the newest update
    counts: bool = True  # in the epoch's logs
    is_updating: bool = False
    logs: dict[str, float] = dataclasses.field(default_factory=dict)  # of this batch alone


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
    outer, setup.scope = setup.scope, scope
    try:
        with logged.collected_in(entries):
            yield entries
    finally:
        setup.scope = outer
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


def train(setup: TrainingSetup, scope: Scope) -> None:
    """Calls the model's own `train_step`."""
    plan, step = setup.plan, setup.owner.own("train_step")
    assert step is not None
    setup.runner.give_back_threads()
    casts = precision.autocast(plan) if plan.weight_dtype in HALF_TYPES else torch.enable_grad()
    with _within(setup, scope), casts:
        _log_results(step(as_data(scope.batch, plan.device)), "train_step")
    if scope.report is None:
        _require_no_option_is_lost(setup)
    if not setup.own_steps and scope.metrics.measured and not scope.metrics.has_scores:
        say("train_step does not call compute_metrics, so the metrics are left out of its logs")
    setup.count_own_step()


def _require_no_option_is_lost(setup: TrainingSetup) -> None:
    """A step may call `backward` and the optimizer itself, but then no option can reach those."""
    plan, given = setup.plan, setup.arguments
    lost = [name for name in _OPTIONS_OF_UPDATES if given[name] is not None]
    lost += ["replicas"] * (plan.replicas > 1) + ["precision"] * (plan.precision != "float32")
    lost += ["jit_compile"] * (plan.jit_compile is True)
    rates = [member.rate for member in setup.members.values()]
    lost += ["learning_rate"] * any(rate.function or rate.scheduler for rate in rates)
    if lost and any(weight.grad is not None for weight in setup.module.parameters()):
        raise ValueError(
            f"train_step calls backward itself, so {' and '.join(lost)} would be ignored. Give "
            "the loss to self.minimize(function, data), which makes the whole update."
        )


def _has_graph_to(data: Any, weights: set[Tensor]) -> bool:
    pending = [tensor.grad_fn for tensor in trees.flatten(data)[0]]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if getattr(node, "variable", None) in weights:
                return True
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return False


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


def _update(
    member: TrainingSetup, scope: Scope, batch: Batch, function: Callable[[Any], Any] | None
) -> tuple[Report, list[Batch]]:
    if any(tensor.requires_grad for tensor in trees.flatten(batch)[0]):
        weights = {weight for group in member.optimizer.param_groups for weight in group["params"]}
        if _has_graph_to(batch, weights):
            raise ValueError(
                "The data was computed from weights that this update trains, and no gradient "
                "would reach them through it. Compute it inside the function, or detach it."
            )
        batch = trees.map_tensors(Tensor.detach, batch)
    objective = member.objective_of(function) if function else member.training
    try:
        member.prepare(batch, objective)
        report, parts = member.update(batch, objective)
        member.runner.synchronise()  # for the Python that follows
        if not report.applied and (
            refusal := member.refusal(report, scope.batch, scope.place, scope.locate)
        ):
            raise refusal
    except RuntimeError as error:
        if function and "size" in str(error) and len(member.runner.split(batch)) > 1:
            error.add_note("minimize calls its function on parts of data, so put all rows in data.")
        raise
    finally:
        member.runner.give_back_threads()
    scope.report, scope.counts = report, scope.counts and report.counts
    return report, parts


def minimize(setup: TrainingSetup, function: Any, data: Any, optimizer: Any) -> Tensor:
    if not callable(function):
        raise TypeError(
            f"minimize takes a function that computes the loss from data, but got a "
            f"{type(function).__name__}. Call self.minimize(self.my_loss, data)."
        )
    member, batch = setup.member(optimizer), Batch(data)
    with _scope_of_update(setup, batch, "minimize") as scope:
        report, _ = _update(member, scope, batch, function)
    if report.counts:
        scope.metrics.add_logged(dict(logged.among(report.sums)))
    return torch.tensor(report.loss, device=setup.plan.device)


def _scored(
    setup: TrainingSetup, scope: Scope | None, report: Report, batch: Batch, parts: list[Batch]
) -> dict[str, float]:
    """Adds the report to the epoch's logs, and returns those of this batch that are cheap."""
    scoring = scope.metrics.scoring if scope else setup.evaluation
    additive = RunningMetrics(scoring, scoring.additive, False, {})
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
        report, parts = _update(setup.member(None), scope, batch, None)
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


class _Step(Objective):
    def __init__(self, objective: Prediction, call: Callable[[], Any]) -> None:
        super().__init__(objective.module)
        self._objective, self._call = objective, call

    def __call__(self, batch: Any, denominators: Numbers) -> Result:
        with torch.set_grad_enabled(self._objective.differentiates):
            return Result(None, {}, self._call())


def _infer(setup: TrainingSetup, objective: Prediction, call: Callable[[], Any]) -> Any:
    """In one eager pass, at the model's precision."""
    plan, progress = dataclasses.replace(setup.plan, recompute=None), setup.progress
    setup.runner.synchronise()
    with rng.seeded(rng.derived(plan.seed, progress.batches_inferred), plan.device):
        result = plain_pass(_Step(objective, call), plan, setup.runner.kernels, None)
    progress.batches_inferred += 1
    return result.outputs


def test(setup: TrainingSetup, scope: Scope) -> None:
    """Calls the model's own `test_step`."""
    step, data = setup.owner.model.test_step, as_data(scope.batch, setup.plan.device)
    with _within(setup, scope):
        _infer(setup, setup.evaluation, lambda: _log_results(step(data), "test_step"))


def predict(setup: TrainingSetup, batch: Batch) -> Any:
    """Calls the model's own `predict_step`."""
    step, data = setup.owner.model.predict_step, as_data(batch, setup.plan.device)
    return trees.map_tensors(precision.widen, _infer(setup, setup.prediction, lambda: step(data)))
