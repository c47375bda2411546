"""Holds the loop of `evaluate` and `predict`, and of validation."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ipukeras.callbacks.callback_list import CallbackList
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import NO_CONTEXT, assigned, chains, keeping_memory, log
from ipukeras.data import Batch, Feed
from ipukeras.data.sources import ArraySource
from ipukeras.engine import turns
from ipukeras.engine.backlog import Backlog
from ipukeras.engine.inference import Evaluation, Inference, Predicting, take_in
from ipukeras.engine.training_setup import TrainingSetup

_MOST_NUMBERS = 2**19  # in any one tensor of a pass over several batches


def _is_watched(callbacks: CallbackList, mode: str) -> bool:
    return callbacks.overrides(f"on_{mode}_batch_begin", f"on_{mode}_batch_end")


@contextlib.contextmanager
def _evaluating(work: Inference) -> Iterator[None]:
    setup = work.setup
    try:
        with setup.modes.evaluating(), keeping_memory(setup.is_limited):
            yield
    finally:
        work.leave_runner()


def reads_aside(setup: TrainingSetup, feed: Feed) -> bool:
    """The user's data may wait for a thread that calls `predict`, so reading must let that in."""
    is_local = setup.plan.replicas * setup.plan.stages == 1
    return is_local and not isinstance(feed.source, ArraySource)


def _most_at_once(work: Inference, feed: Feed, batch: Batch) -> int:
    """Returns how many batches may go through the module as one, with nobody able to tell."""
    setup, source, x = work.setup, feed.source, batch.x
    plan = setup.plan
    if not (source.has_default_size and source.has_blocks and type(x) is Tensor) or feed.limit:
        return 1
    has_options = plan.micro_batch_size or plan.jit_compile is True or setup.is_limited
    if has_options or plan.device.type != "cpu" or setup.runner.is_mesh or work.runs_users_code:
        return 1
    width = chains.widest_row(setup.module, tuple(x.shape[1:]))
    return max(_MOST_NUMBERS // (width * batch.rows), 1) if width else 1


def _run_block(work: Inference, feed: Feed, number: int, most: int, rows: int) -> int:
    """Returns how many batches it has run. After a fault that is 0, so that one can be named."""
    with log.tolerating("several batches fail as one"):
        if (block := feed.block(number, most, work.setup.plan.device)) is not None:
            work.run_whole(block, number)
            feed.skip(block.rows // rows, block)
            return block.rows // rows
    return 0


def _run_batches(
    work: Inference,
    feed: Feed,
    callbacks: CallbackList,
    rounds: int = 1,
    between_batches: Callable[[], None] = lambda: None,
) -> Iterator[int]:
    """Runs the batches, and yields the number of the newest one that it has run.

    Unless a callback watches them, a GPU's batches may be taken in a little later.
    """
    setup, runner, number, most = work.setup, work.setup.runner, 0, 1
    feed.source.is_for_gpu = runner.plan.device.type == "cuda"
    is_watched = _is_watched(callbacks, work.mode)
    runs_ahead = runner.can_run_ahead and work.can_lag and not is_watched
    turn = turns.current() if reads_aside(setup, feed) else None

    def next_batch() -> Batch | None:
        with turn.aside(admits=(turns.Kind.READS,)) if turn else NO_CONTEXT:
            return feed.peek(number)

    def prepare(batch: Batch) -> int:
        like = feed.share.stand_in() if feed.share else batch
        # The user's data has run by now. A `fit` makes a new step after its validation anyway.
        work.prepare(like, None if turns.is_changing() else setup.survey())
        most = 1 if is_watched else _most_at_once(work, feed, batch)
        parts = len(runner.plan.micro_batches(like.rows))
        runner.expect(work.kind, feed.steps and math.ceil(feed.steps / most) * parts * rounds)
        return most

    with Backlog() as backlog:
        while (batch := next_batch()) is not None:
            batch = work.receive(batch)
            if is_watched:
                callbacks.call(f"on_{work.mode}_batch_begin", number, {})
                runner.refresh()
            if number == 0:
                most = work.explained(batch, number, prepare, batch)
            between_batches()
            if most > 1 and (count := _run_block(work, feed, number, most, batch.rows)):
                number += count
                yield number - 1
                continue
            most = 1
            with assigned(runner, runs_ahead=True) if runs_ahead else NO_CONTEXT:
                started = work.explained(batch, number, work.start, batch, feed.share, number)
            if started and runs_ahead:
                late = functools.partial(work.explained, batch, number, take_in, *started)
                backlog.add(started[0], late)
            elif started:
                work.explained(batch, number, take_in, *started)
            feed.advance()
            yield number
            number += 1


def evaluate(
    setup: TrainingSetup,
    feed: Feed,
    callbacks: CallbackList,
    rounds: int = 1,
    between_batches: Callable[[], None] = lambda: None,
    name: str = "data",
) -> Logs:
    """Scores the data. It will be gone through `rounds` times, which may pay for compiling."""
    work = Evaluation(setup, feed.steps, name, between_batches)
    is_watched = _is_watched(callbacks, "test")
    is_shown = is_watched or callbacks.shows_inference
    with _evaluating(work):
        callbacks.call("on_test_begin", {})
        for number in _run_batches(work, feed, callbacks, rounds, between_batches):
            if is_shown:
                logs = work.metrics.logs(cheap=not is_watched, is_final=False)
                callbacks.call("on_test_batch_end", number, logs)
        logs = work.result()
        callbacks.call("on_test_end", logs)
    return logs


def predict(setup: TrainingSetup, feed: Feed, callbacks: CallbackList) -> Any:
    """Returns NumPy arrays in the nesting of the module's output. Ragged ones are lists of rows."""
    work = Predicting(setup, None if feed.limit else feed.source.rows)
    is_watched = _is_watched(callbacks, "predict")
    is_shown = is_watched or callbacks.shows_inference
    with _evaluating(work):
        callbacks.call("on_predict_begin", {})
        for number in _run_batches(work, feed, callbacks):
            if is_shown:
                logs = {"outputs": work.newest()} if is_watched else {}
                callbacks.call("on_predict_batch_end", number, logs)
        joined = work.result()
        callbacks.call("on_predict_end", {})
    return joined
