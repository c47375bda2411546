"""The one loop of `fit`, for every way of executing a step."""

import dataclasses
import math
import time
from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor

from ipukeras import diagnosis, inference
from ipukeras.callbacks import Callback, History
from ipukeras.callbacks.callback_list import CallbackList
from ipukeras.callbacks.protocols import Logs, TrainedModel
from ipukeras.compiler_core import Report
from ipukeras.compiler_core.python_state import Opaque
from ipukeras.compiler_core.runner import TRAINING
from ipukeras.configuration import Configuration
from ipukeras.data import Batch, Feed, Source
from ipukeras.interrupts import Interrupts

_SECONDS_PER_EXECUTION = 0.1  # under "auto": often enough for a progress bar


@dataclasses.dataclass
class Validation:
    source: Source
    steps: int | None
    epochs: Container[int]  # counted from 1

    def __post_init__(self) -> None:
        self._stream = Feed(self.source, self.steps)

    def feed(self) -> Feed:
        """The same batches each time, unless the source cannot start again."""
        is_repeatable = self.source.is_repeatable
        return Feed(self.source, self.steps, wraps=False) if is_repeatable else self._stream


class Fit(Opaque):
    """One call of `fit`. Built-in callbacks see it as a `callbacks.protocols.Run`."""

    def __init__(
        self,
        model: TrainedModel,
        configuration: Configuration,
        feed: Feed,
        validation: Validation | None,
        epochs: range,
        callbacks: Iterable[Callback] | None,
        verbose: int,
    ) -> None:
        self.model, self.configuration = model, configuration
        self.feed, self.validation, self.epochs = feed, validation, epochs
        self.tally = configuration.tally(is_training=True)
        self.epoch, self.batch = epochs.start, 0
        self.rows, self.seconds, self.seconds_waiting = 0, 0.0, 0.0
        self.report: Report | None = None
        self.last_batch: Any = None
        self.has_failed = False  # true in `on_train_end` after an error or an interrupt
        given = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
        self.history = next((each for each in given if isinstance(each, History)), History())
        if self.history not in given:
            given.append(self.history)
        params = {"verbose": verbose, "epochs": epochs.stop, "steps": feed.steps}
        self.callbacks = CallbackList(given, model, params, self)
        self._interrupts = Interrupts(self.callbacks.catches_termination)
        self._is_between_updates = True
        self._is_prepared = self._has_told_horizon = False
        self._logs: Logs = {}

    def run(self) -> None:
        self.model.stop_training = False
        with self._interrupts, self.configuration.modes.training():
            try:
                self.callbacks.begin_training()
                while self.epoch < self.epochs.stop and not self.model.stop_training:
                    self._run_epoch()
                    self._interrupts.deliver()
            except BaseException as error:
                self.has_failed = True
                if isinstance(error, (KeyboardInterrupt, SystemExit)) and self._is_between_updates:
                    self.configuration.runner.synchronise()
                    self.callbacks.call("_on_interrupt")
                raise
            finally:
                self.feed.close()
                self.configuration.passes = self.feed.pass_number + (self.feed.position > 0)
                self.callbacks.end_training(self._logs)

    def _run_epoch(self) -> None:
        epoch = self.epoch
        if self.batch == 0:
            self.rows, self.seconds, self.seconds_waiting = 0, 0.0, 0.0
        self.callbacks.call("on_epoch_begin", epoch, {})
        self._take_back_model()
        while not self.model.stop_training and self._peek() is not None:
            self._run_execution()
        self.configuration.runner.synchronise()
        logs = {**self.tally.logs(), **self.configuration.scale_logs()}
        if self.validation is not None and epoch + 1 in self.validation.epochs:
            ahead = range(epoch + 1, min(self.epochs.stop, epoch + 100) + 1)
            rounds = sum(number in self.validation.epochs for number in ahead)
            scores = inference.evaluate(
                self.configuration,
                self.validation.feed(),
                self.callbacks,
                rounds,
                self._interrupts.deliver,
            )
            logs.update({f"val_{name}": value for name, value in scores.items()})
        self.feed.end_epoch()
        self.tally.reset()
        self.epoch, self.batch, self._logs = epoch + 1, 0, logs
        self.configuration.passes = self.feed.pass_number + (self.feed.position > 0)
        self._is_between_updates = False  # a backup must not hold half of these hooks' effects
        self.callbacks.call("on_epoch_end", epoch, logs)
        self._is_between_updates = True

    def _take_back_model(self) -> None:
        """Callbacks may have changed anything."""
        self.configuration.modes.reassert()
        self.configuration.runner.refresh()

    def _peek(self) -> Batch | None:
        began = time.perf_counter()
        batch = self.feed.peek(self.batch)
        waited = time.perf_counter() - began
        self.seconds += waited
        self.seconds_waiting += waited
        return batch

    def _prepare(self, batch: Batch) -> None:
        self._is_prepared = True
        self.configuration.prepare(batch)
        if not self._has_told_horizon:
            steps, runner = self.feed.steps, self.configuration.runner
            ahead = steps and steps * (self.epochs.stop - self.epoch) - self.batch
            runner.expect(TRAINING, ahead and ahead * len(runner.split(batch)))

    def _run_execution(self) -> None:
        """Updates, until a callback needs control. The feed must have a batch."""
        callbacks, configuration = self.callbacks, self.configuration
        hands_over = callbacks.batch_hooks_touch_model
        callbacks.call("on_train_batch_begin", self.batch, {})
        if hands_over:
            self._take_back_model()
        most, deadline = configuration.steps_per_execution, math.inf
        if most == "auto":
            most, deadline = math.inf, time.perf_counter() + _SECONDS_PER_EXECUTION
        end = self.batch + min(most, callbacks.updates_until_needed() or math.inf)
        while (batch := self._peek()) is not None:
            self._update(batch)
            is_due = self.batch >= end or time.perf_counter() > deadline
            if is_due or self._interrupts.pending or self.model.stop_training:
                break
        if hands_over:
            configuration.runner.synchronise()
        if callbacks.has_batch_hooks:
            logs = {**self.tally.logs(cheap=not hands_over), **configuration.scale_logs()}
            callbacks.call("on_train_batch_end", self.batch - 1, logs)
        self._interrupts.deliver()

    def _update(self, batch: Batch) -> None:
        configuration = self.configuration
        try:
            if not self._is_prepared:
                self._prepare(batch)
            tiers = configuration.runner.tiers
            began = time.perf_counter() - tiers.seconds_compiling
            self._is_between_updates = False
            report = configuration.update(batch, self.tally)
        except Exception as error:
            diagnosis.explain(error, configuration.module, self._place(), batch)
        self.report, self.last_batch = report, batch
        if not report.applied:
            self._handle_refusal(report, batch)
        self.feed.advance()
        self.batch += 1
        self.rows += batch.rows
        self.seconds += time.perf_counter() - tiers.seconds_compiling - began
        self._is_between_updates = True

    def _place(self) -> str:
        return f"epoch {self.epoch + 1}, batch {self.batch + 1}"

    def _handle_refusal(self, report: Report, batch: Batch) -> None:
        feed = self.feed
        error = self.configuration.refusal(
            report,
            batch,
            self._place(),
            lambda row: feed.source.locate(feed.pass_number, feed.position, row),
        )
        if error is None:
            return
        if not self.callbacks.stops_on_non_finite(error):
            self.configuration.runner.synchronise()
            raise error
        self.model.stop_training = True

    @property
    def step(self) -> int:
        return self.configuration.updates

    @property
    def has_schedule(self) -> bool:
        return self.configuration.rate.function is not None

    def gradients(self) -> dict[str, Tensor]:
        if self.last_batch is None:
            return {}
        self._take_back_model()
        runner = self.configuration.runner
        return runner.gradients(runner.split(self.last_batch))

    def options(self) -> dict[str, Any]:
        source = self.feed.source
        fit = {"epochs": self.epochs.stop, "steps_per_epoch": self.feed.steps}
        data = {"rows": source.rows, "batch_size": source.batch_size}
        shuffle = {"shuffle": getattr(source, "shuffle", None)}
        return {**self.configuration.options(), **fit, **data, **shuffle}

    def higher_is_better(self, name: str) -> bool | None:
        return self.configuration.higher_is_better(name)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "batch": self.batch,
            "pace": [self.rows, self.seconds, self.seconds_waiting],
            "stop_training": self.model.stop_training,
            "feed": self.feed.state_dict(),
            "tally": self.tally.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the configuration's state first: the sources take their seed from it."""
        self.epoch, self.batch = state["epoch"], state["batch"]
        self.rows, self.seconds, self.seconds_waiting = state["pace"]
        self.model.stop_training = state["stop_training"]
        for source in (self.feed.source, *([self.validation.source] if self.validation else ())):
            source.seed = self.configuration.seed
        self.feed.load_state_dict(state["feed"])
        self.tally.load_state_dict(state["tally"])
        # The stored tiers know the work ahead, and announcing it again would reopen their choices.
        self._has_told_horizon = self.configuration.runner.batches_trained > 0
