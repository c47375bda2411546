"""The loop of `evaluate` and `predict`, and of validation."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ipukeras import diagnosis
from ipukeras.callbacks.callback_list import CallbackList
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import Rows, keeping_memory, probe, trees
from ipukeras.data import Batch, Feed
from ipukeras.data.batches import RowLists
from ipukeras.diagnosis import NonFiniteError
from ipukeras.engine import own_steps
from ipukeras.engine.objectives import Prediction
from ipukeras.engine.training_setup import TrainingSetup

EVALUATION, PREDICTION = "evaluation", "prediction"
T = TypeVar("T")


def _with_gradients_if_asked(
    setup: TrainingSetup, objective: Prediction, run: Callable[[], T]
) -> T:
    """A gradient penalty, or forces from an energy, need autograd outside training too."""
    try:
        return run()
    except RuntimeError as error:
        if objective.differentiates or "does not require grad" not in str(error):
            raise
    objective.differentiates = True
    setup.runner.refresh()
    return run()


def _results(
    setup: TrainingSetup,
    feed: Feed,
    kind: str,
    run: Callable[[Batch, str], T],
    before_batch: Callable[[int], None],
    rounds: int,
) -> Iterator[tuple[int, Batch, T]]:
    """`run` takes a batch, and its place for messages."""
    runner, number = setup.runner, 0
    objective = setup.evaluation if kind == EVALUATION else setup.prediction
    is_own = setup.owner.own("test_step" if kind == EVALUATION else "predict_step")
    while (batch := feed.peek(number)) is not None:
        before_batch(number)
        try:
            if number == 0:
                if not (is_own and probe.is_lazy(setup.module)):
                    setup.meet(batch, objective)
                runner.refresh()
                runner.expect(kind, feed.steps and feed.steps * len(runner.split(batch)) * rounds)
            call = functools.partial(run, batch, f"batch {number + 1}")
            result = _with_gradients_if_asked(setup, objective, call)
        except NonFiniteError:
            raise
        except Exception as error:
            diagnosis.explain(error, runner.module, f"batch {number + 1} of the {kind}", batch)
        feed.advance()
        yield number, batch, result
        number += 1


def evaluate(
    setup: TrainingSetup,
    feed: Feed,
    callbacks: CallbackList,
    rounds: int = 1,
    between_batches: Callable[[], None] = lambda: None,
    name: str = "data",
) -> Logs:
    """`rounds` is how often this data will be gone through, for weighing a compilation."""
    running_metrics, runner = setup.running_metrics(is_training=False), setup.runner
    is_watched = any(map(callbacks.overrides, ("on_test_batch_begin", "on_test_batch_end")))

    def before_batch(number: int) -> None:
        between_batches()
        callbacks.call("on_test_batch_begin", number, {})
        if is_watched:
            runner.refresh()

    def score(batch: Batch, place: str) -> None:
        if setup.owner.own("test_step"):
            own_steps.test(setup, own_steps.Scope(batch, running_metrics, place))
            return
        report, parts = setup.score(batch, EVALUATION)
        diagnosis.require_finite_rows(f"{place} of the {name}", report.loss, batch)
        running_metrics.add(report, batch, parts)

    try:
        with setup.modes.evaluating(), keeping_memory(setup.is_limited):
            callbacks.call("on_test_begin", {})
            for number, _, _ in _results(setup, feed, EVALUATION, score, before_batch, rounds):
                logs = running_metrics.logs(cheap=not is_watched, is_final=False)
                callbacks.call("on_test_batch_end", number, logs)
            logs = running_metrics.logs()
            callbacks.call("on_test_end", logs)
    finally:
        runner.refresh()
    return logs


def _to_numpy(tree: Any) -> Any:
    return trees.map_tensors(lambda tensor: tensor.cpu().numpy(), tree)


def _has_rows_second(pieces: Sequence[np.ndarray], rows: Sequence[int]) -> bool:
    """As a recurrent layer's state has, after its layers."""
    layers = len(pieces[0]) if pieces[0].ndim > 2 else 0
    fits = all(piece.shape[:2] == (layers, n) for piece, n in zip(pieces, rows, strict=True))
    is_flattened = len(set(rows)) == 1 and layers % rows[0] == 0  # rows of equal length, end to end
    return fits and not is_flattened and len({piece.shape[2:] for piece in pieces}) == 1


def _join_leaves(rows: Sequence[int], *pieces: Any) -> Any:
    first = pieces[0]
    if not all(isinstance(piece, np.ndarray) for piece in pieces):
        is_plain = first is None or isinstance(first, (str, int, float))
        if is_plain and all(type(piece) is type(first) and piece == first for piece in pieces):
            return first
        lists = [piece if isinstance(piece, Rows) else [piece] for piece in pieces]
        return Rows(item for items in lists for item in items)
    if (whole := first.base) is not None and whole.shape[:1] == (sum(rows),):  # noqa: SIM102
        if len(pieces) > 1 and all(piece.base is whole for piece in pieces):
            return whole
    if _has_rows_second(pieces, rows):
        return np.concatenate(pieces, 1)
    axes = max(piece.ndim for piece in pieces)  # `squeeze()` drops the axis of a single row
    pieces = tuple(piece[None] if piece.ndim < axes else piece for piece in pieces)
    if len({piece.shape[1:] for piece in pieces}) > 1:  # padded to another length in each batch
        return Rows(row for piece in pieces for row in piece)
    return np.concatenate([np.atleast_1d(piece) for piece in pieces])


def _join(pieces: Sequence[Any], rows: Sequence[int]) -> Any:
    return trees.map_leaves(functools.partial(_join_leaves, rows), *pieces)


class _Results:
    """Keeps the batches' outputs as views of whole arrays, so that joining them copies nothing."""

    def __init__(self, rows: int | None) -> None:
        self._total, self._done = rows or 0, 0
        self._arrays: dict[int, np.ndarray] = {}

    def stored(self, outputs: Any, rows: int) -> Any:
        numbers, start = itertools.count(), self._done
        self._done += rows

        def store(leaf: Any) -> Any:
            number = next(numbers)
            if not isinstance(leaf, np.ndarray) or leaf.shape[:1] != (rows,) or rows >= self._total:
                return leaf
            if start == 0 and leaf.shape[1:2] != (rows,):  # which could be a recurrent state
                self._arrays[number] = np.empty((self._total, *leaf.shape[1:]), leaf.dtype)
            place = self._arrays.get(number, leaf[:0])[start : self._done]
            if (place.shape, place.dtype) != (leaf.shape, leaf.dtype):
                return leaf
            place[...] = leaf
            return place

        return trees.map_leaves(store, outputs)


def _without_loss(output: Any) -> Any:
    """A batch's loss is no prediction, though models that are given labels return one."""
    loss = output.get("loss") if isinstance(output, dict) else None
    terms = loss.values() if isinstance(loss, dict) else [loss]
    if not all(isinstance(term, Tensor) and not term.ndim for term in terms):
        return output
    return type(output)(**{name: value for name, value in output.items() if name != "loss"})


def predict(setup: TrainingSetup, feed: Feed, callbacks: CallbackList) -> Any:
    """NumPy arrays in the nesting of the module's output. Ragged ones are lists of rows."""
    runner, lists, pieces, rows = setup.runner, RowLists(), [], []
    results = _Results(None if feed.limit else feed.source.rows)
    is_watched = any(map(callbacks.overrides, ("on_predict_batch_begin", "on_predict_batch_end")))

    def before_batch(number: int) -> None:
        callbacks.call("on_predict_batch_begin", number, {})
        if is_watched:
            runner.refresh()

    def outputs_of(batch: Batch, place: str) -> Any:
        if setup.owner.own("predict_step"):
            parts, found = [batch], [own_steps.predict(setup, batch)]
        else:
            parts = runner.split(batch)
            outputs = runner.infer(parts, setup.prediction, PREDICTION).outputs
            found = list(map(_without_loss, outputs))
        sizes = [part.rows for part in parts]
        marked = (lists.mark(_to_numpy(each), n, ()) for each, n in zip(found, sizes, strict=True))
        return _join(list(marked), sizes)

    try:
        with setup.modes.evaluating(), keeping_memory(setup.is_limited):
            callbacks.call("on_predict_begin", {})
            for number, batch, joined in _results(
                setup, feed, PREDICTION, outputs_of, before_batch, 1
            ):
                pieces.append(results.stored(joined, batch.rows))
                rows.append(batch.rows)
                callbacks.call("on_predict_batch_end", number, {"outputs": pieces[-1]})
            callbacks.call("on_predict_end", {})
    finally:
        runner.refresh()
    joined = _join(pieces, rows)
    return trees.map_leaves(lambda leaf: list(leaf) if isinstance(leaf, Rows) else leaf, joined)
