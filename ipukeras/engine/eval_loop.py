"""Holds the loop of `evaluate` and `predict`, and of validation."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from ipukeras import diagnosis
from ipukeras.callbacks.callback_list import CallbackList
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import Report, assigned, keeping_memory, lazy_layers, log, trees
from ipukeras.data import Batch, Feed
from ipukeras.data.batches import RowLists
from ipukeras.data.sources import ArraySource
from ipukeras.engine import custom_step, preparation, turns
from ipukeras.engine.backlog import Backlog
from ipukeras.engine.built_in_step import Scope
from ipukeras.engine.predictions import Predictions, Shapes, shapes_in
from ipukeras.engine.preparation import EVALUATION, PREDICTION
from ipukeras.engine.single_rows import spare_micro_batch
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.inspection.trial import on_copy
from ipukeras.scoring.objectives import Prediction

# A batch's report, and what takes it in once it is there.
Started = tuple[Report, Callable[[], None]]


def _with_gradients_if_asked(
    setup: TrainingSetup, objective: Prediction, run: Callable[[], Started | None]
) -> Started | None:
    """Calls `run` again with autograd on, if it asks for that, as a gradient penalty does."""
    try:
        return run()
    except RuntimeError as error:
        if objective.differentiates or "does not require grad" not in str(error):
            raise
        log.logger.debug("the module needs gradients outside training", exc_info=True)
    objective.differentiates = True
    setup.runner.refresh()
    return run()


def _is_watched(callbacks: CallbackList, mode: str) -> bool:
    return callbacks.overrides(f"on_{mode}_batch_begin", f"on_{mode}_batch_end")


@contextlib.contextmanager
def _evaluating(setup: TrainingSetup) -> Iterator[None]:
    try:
        with setup.modes.evaluating(), keeping_memory(setup.is_limited):
            yield
    finally:
        setup.runner.refresh()


def reads_aside(setup: TrainingSetup, feed: Feed) -> bool:
    """The user's data may wait for a thread that calls `predict`, so reading must let that in."""
    is_local = setup.plan.replicas * setup.plan.stages == 1
    return is_local and not isinstance(feed.source, ArraySource)


def _run_batches(
    setup: TrainingSetup,
    feed: Feed,
    callbacks: CallbackList,
    kind: str,
    run: Callable[[Batch, str], Started | None],
    rounds: int = 1,
    can_lag: bool = True,
) -> Iterator[int]:
    """Calls `run` with each batch and its place for messages, and yields the batch's number.

    Unless a callback watches them, a GPU's batches may be taken in a little later.
    """
    runner, number, backlog = setup.runner, 0, Backlog()
    feed.source.is_for_gpu = runner.plan.device.type == "cuda"
    objective, mode = (
        (setup.evaluation, "test") if kind == EVALUATION else (setup.prediction, "predict")
    )
    is_watched = _is_watched(callbacks, mode)
    turn = turns.current() if reads_aside(setup, feed) else None

    def next_batch() -> Batch | None:
        with turn.aside(admits=(turns.Kind.READS,)) if turn else contextlib.nullcontext():
            return feed.peek(number)

    def start(batch: Batch) -> Started | None:
        if number == 0:
            like = feed.share.stand_in() if feed.share else batch
            if not (setup.owner.own(f"{mode}_step") and lazy_layers.is_lazy(setup.module)):
                preparation.inspect(setup, runner, objective, like)
            runner.refresh()
            parts = len(runner.plan.micro_batches(like.rows))
            runner.expect(kind, feed.steps and feed.steps * parts * rounds)
        if feed.share is None:
            spare_micro_batch(setup, setup.main, objective, batch, batch.rows)
        call = functools.partial(run, batch, f"batch {number + 1}")
        if not (runner.can_run_ahead and can_lag) or is_watched:
            return _with_gradients_if_asked(setup, objective, call)
        with assigned(runner, runs_ahead=True):
            return _with_gradients_if_asked(setup, objective, call)

    def explained(batch: Batch, place: str, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments)
        except Exception as error:
            diagnosis.explain(error, runner.module, place, batch)

    with backlog:
        while (batch := next_batch()) is not None:
            callbacks.call(f"on_{mode}_batch_begin", number, {})
            if is_watched:
                runner.refresh()
            at_its_place = functools.partial(explained, batch, f"batch {number + 1} of the {kind}")
            if started := at_its_place(start, batch):
                backlog.add(started[0], functools.partial(at_its_place, _take_in, *started))
            feed.advance()
            yield number
            number += 1


def _take_in(report: Report, conclude: Callable[[], None]) -> None:
    if report.arrival is not None:
        report.arrival.land()
    conclude()


def evaluate(
    setup: TrainingSetup,
    feed: Feed,
    callbacks: CallbackList,
    rounds: int = 1,
    between_batches: Callable[[], None] = lambda: None,
    name: str = "data",
) -> Logs:
    """Scores the data. It will be gone through `rounds` times, which may pay for compiling."""
    running_metrics = setup.running_metrics(is_training=False, batches=feed.steps)
    runner = setup.runner
    is_watched = _is_watched(callbacks, "test")

    def score(batch: Batch, place: str) -> Started | None:
        between_batches()
        if setup.owner.own("test_step"):
            custom_step.test(setup, Scope(batch, running_metrics, place))
            return None
        splitter, share = setup.main.splitter(setup.evaluation), feed.share
        if split := share and splitter.split_shares(runner, share, EVALUATION):
            report, parts = runner.infer(split.parts, setup.evaluation, EVALUATION), split.outlines
        else:
            batch = share.whole() if share else batch
            report, parts = splitter.infer(runner, batch, EVALUATION)
        if share and split and not math.isfinite(report.loss):  # the bad row may be any replica's
            batch = share.whole()
        preparation.require_logits_in_training(setup, batch)

        def conclude() -> None:
            diagnosis.require_finite_rows(f"{place} of the {name}", report.loss, batch)
            running_metrics.add(report, batch, parts, split.outline if split else None)

        return report, conclude

    with _evaluating(setup):
        callbacks.call("on_test_begin", {})
        preparation.watch_again(setup, setup.evaluation)
        given = callbacks, EVALUATION, score, rounds, running_metrics.can_lag
        for number in _run_batches(setup, feed, *given):
            logs = running_metrics.logs(cheap=not is_watched, is_final=False)
            callbacks.call("on_test_batch_end", number, logs)
        logs = running_metrics.logs()
        running_metrics.release()
        callbacks.call("on_test_end", logs)
    return logs


def _without_loss(output: Any) -> Any:
    """A batch's loss is no prediction, though models that are given labels return one."""
    loss = output.get("loss") if isinstance(output, dict) else None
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
    return tensor.cpu().numpy()


def _as_own_array(tensor: Tensor) -> Any:
    """A late report's outputs are in pinned memory, which is too scarce for a result to keep."""
    return tensor.numpy().copy()


def predict(setup: TrainingSetup, feed: Feed, callbacks: CallbackList) -> Any:
    """Returns NumPy arrays in the nesting of the module's output. Ragged ones are lists of rows."""
    runner, lists, parts = setup.runner, RowLists(), list[Batch]()
    total = None if feed.limit else feed.source.rows
    predictions = Predictions(total, lambda: _shapes_for_other_rows(setup, parts[0]))
    is_watched = _is_watched(callbacks, "predict")

    def keep(its_parts: list[Batch], outputs: Iterable[Any], is_late: bool = False) -> None:
        parts[:] = its_parts
        for part, output in zip(parts, outputs, strict=True):
            arrays = trees.map_tensors(_as_own_array if is_late else _as_array, output)
            predictions.add(lists.mark(arrays, part.rows, ()), part.rows)

    def run(batch: Batch, place: str) -> Started | None:
        if setup.owner.own("predict_step"):
            keep([batch], [custom_step.predict(setup, batch)])
            return None
        share, held = feed.share, None
        if split := share and share.split(runner, setup.prediction, PREDICTION):
            # The first part keeps its values, for `_shapes_for_other_rows`.
            first, *others = split.outlines
            its_parts, held = [trees.take_rows(batch, 0, first.rows), *others], split.parts
        else:
            its_parts = runner.plan.split(share.whole() if share else batch)
        report = runner.infer(held or its_parts, setup.prediction, PREDICTION)
        is_late = report.arrival is not None
        return report, lambda: keep(its_parts, map(_without_loss, report.outputs), is_late)

    with _evaluating(setup):
        callbacks.call("on_predict_begin", {})
        for number in _run_batches(setup, feed, callbacks, PREDICTION, run):
            logs = {"outputs": predictions.joined(last=len(parts))} if is_watched else {}
            callbacks.call("on_predict_batch_end", number, logs)
        joined = predictions.joined()
        callbacks.call("on_predict_end", {})
    return joined
