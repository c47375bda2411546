"""Holds the one loop of `fit`, for every way of executing a step."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ipukeras import diagnosis, optimizers
from ipukeras.callbacks import Callback, EarlyStopping, History, LearningRateScheduler
from ipukeras.callbacks.callback_list import CallbackList
from ipukeras.callbacks.protocols import Backups, Logs, Rate, TrainedModel
from ipukeras.compiler_core import (
    NO_CONTEXT,
    REHEARSAL,
    TRAINING,
    Opaque,
    Report,
    WorkerLost,
    assigned,
    keeping_memory,
    trees,
    waits,
)
from ipukeras.data import Batch, Feed, Source
from ipukeras.data.distributed_samplers import SharedLoader
from ipukeras.data.shares import Share
from ipukeras.diagnosis import NonFiniteError
from ipukeras.engine import eval_loop, preparation, schedule_checks, turns
from ipukeras.engine.backlog import Backlog
from ipukeras.engine.built_in_step import Scope, gradients_on_copy
from ipukeras.engine.custom_step import training_step
from ipukeras.engine.frozen import FrozenWeights
from ipukeras.engine.interrupts import Interrupts
from ipukeras.engine.run_length import RunLength
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.engine.validation import Validation, prefix
from ipukeras.inspection.trial import on_copy

_SECONDS_PER_EXECUTION = 0.1  # under "auto": often enough for a progress bar
# A GPU falls idle at the end of each execution, so there they are longer.
_SECONDS_AHEAD, _LEAST_UPDATES_AHEAD = 0.5, 8


class _Place(NamedTuple):
    """Says how far an epoch had got when an update had been started."""

    batches: int
    rows: int
    losses: int
    rewind_schedule: Callable[[], None]  # to before that update


class FitLoop(Opaque):
    """Carries out one call of `fit`. Built-in callbacks see it as a `callbacks.protocols.Run`."""

    def __init__(
        self,
        model: TrainedModel,
        setup: TrainingSetup,
        feed: Feed,
        validation: Validation | None,
        initial_epoch: int,
        length: RunLength,
        frozen: FrozenWeights,
        callbacks: Iterable[Callback] | None,
        verbose: int,
        backups: Callable[["FitLoop"], Backups],
    ) -> None:
        self.model, self.setup, self._backups = model, setup, backups
        self._length, self.frozen, self._step = length, frozen, training_step(setup)
        self.parts, self._frozen_beside = setup.parts, FrozenWeights(setup.parts, (), beside=True)
        self.recent_losses: list[Logs] = []
        self._made_backups: Backups | None = None
        self.feed, self.validation = feed, validation
        self.epochs = range(initial_epoch, length.epochs)
        self.running_metrics = setup.running_metrics(is_training=True, batches=feed.steps)
        self.epoch, self.batch = initial_epoch, 0
        self.rows, self.seconds, self.seconds_waiting = 0, 0.0, 0.0
        self.report: Report | None = None
        self.last_batch: Any = None
        self._share: Share | None = None  # set if that batch had only rank 0's rows
        self.has_failed = False  # true in `on_train_end` after an error or an interrupt
        given = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
        self.history = next((each for each in given if isinstance(each, History)), History())
        if self.history not in given:
            given.append(self.history)
        given += LearningRateScheduler._lacking(setup.rate.by_epoch, given)
        self._params = {"verbose": verbose, "epochs": length.epochs, "steps": feed.steps}
        self.callbacks = CallbackList(given, model, self._params, self)
        if isinstance(feed.source, SharedLoader):
            self.callbacks.watching = feed.source.watching
        self._interrupts = Interrupts(self.callbacks.catches_termination)
        self._is_between_updates = True
        self._is_prepared = self._has_told_horizon = self._reads_aside = False
        self._logs: Logs = {}
        self._first_step = self.step
        self._is_in_epoch = False  # from its `on_epoch_begin` until its `on_epoch_end`
        self._restored_gradient_norm: float | None = None
        # A resume in mid-epoch repeats `on_epoch_begin`, for what that sets up outside a backup's
        # reach. This then undoes its second effect on everything else.
        self.restore_again: Callable[[], None] | None = None
        self.groups_before_epoch: list[int] = []  # in each optimizer
        self.resources = contextlib.ExitStack()
        self._turn, self._backlog = turns.current(), Backlog()
        for source in self._sources:
            source.is_for_gpu = setup.plan.device.type == "cuda"

    def run(self) -> None:
        self.model.stop_training = False
        self._step.begin_fit(self._length.done(self.epoch, 0), self._length.updates)
        with (
            self._interrupts,
            self.resources,
            self.setup.modes.training(),
            keeping_memory(self.setup.is_limited),
        ):
            try:
                with optimizers.in_mode(self.setup.optimizer, "train"):
                    self.callbacks.begin_training()
                    self._run_epochs()
            except BaseException:
                self.has_failed = True
                raise
            finally:
                self.feed.close()
                self.setup.passes = self.feed.pass_number + (self.feed.position > 0)
                with self.setup.modes.caches.on():
                    self.callbacks.end_training(self._logs)
                groups = self.setup.optimizer.param_groups
                self.setup.settings_after_fit = [{**group, "params": None} for group in groups]

    def _run_epochs(self) -> None:
        try:
            while self._is_in_epoch or (
                self.epoch < self.epochs.stop and not self.model.stop_training
            ):
                self._run_epoch()
                self._interrupts.deliver()
        except BaseException as error:
            self.has_failed = True
            self._handle_failure(error)
            raise

    def _handle_failure(self, error: BaseException) -> None:
        if isinstance(error, WorkerLost):
            return
        try:
            self.synchronise()
        except WorkerLost:
            return
        # A signal to the whole process group also ends a loader's workers, which makes it raise.
        is_interrupt = isinstance(error, (KeyboardInterrupt, SystemExit)) or self.is_interrupted
        is_midway = (
            self.callbacks.is_midway or self.is_resuming_epoch or self._interrupts.was_forced
        )
        if is_interrupt and self._is_between_updates and not is_midway:
            self.callbacks.call("_on_interrupt")
        if isinstance(error, Exception):
            self._interrupts.deliver()

    def _run_epoch(self) -> None:
        epoch = self.epoch
        self._begin_epoch()
        while not self.model.stop_training and self._peek() is not None:
            self._run_execution()
        self.synchronise()
        if self._length.updates is None and self.setup.runner.can_run_ahead and self.last_batch:
            self._expect(self.batch * (self.epochs.stop - epoch - 1), self.last_batch)
        self.callbacks.call("_on_epoch_trained")
        logs = {**self.running_metrics.logs(), **self.setup.scale_logs()}
        with self.showing_weights():
            if self.validates(epoch):
                logs.update(self._validate())
            self.feed.end_epoch()
            self.running_metrics.reset()
            self.epoch, self.batch, self._logs, self._is_in_epoch = epoch + 1, 0, logs, False
            self.setup.passes = self.feed.pass_number + (self.feed.position > 0)
            with self.setup.modes.caches.on():
                self.callbacks.call("on_epoch_end", epoch, logs)
        self.callbacks.call("_between_epochs")

    def _begin_epoch(self) -> None:
        if not self._is_in_epoch:
            self.rows, self.seconds, self.seconds_waiting = 0, 0.0, 0.0
            each = optimizers.each_of(self.setup.optimizer).values()
            self.groups_before_epoch = [len(optimizer.param_groups) for optimizer in each]
            if not self.steps_done or self.runs_users_code:
                for trainer in self.setup.trainers.values():
                    trainer.recheck_loss_reductions()
            if preparation.doubt_teachers(self.setup):  # a backbone may be detached for a warm-up
                self._is_prepared = False
        self._is_in_epoch = True
        self.callbacks.call("on_epoch_begin", self.epoch, {})
        if self.restore_again is not None:
            self.restore_again()
            self.restore_again = None
        self._take_back_model()
        self._reads_aside = eval_loop.reads_aside(self.setup, self.feed)

    def _validate(self) -> Logs:
        assert self.validation is not None
        ahead = range(self.epoch, min(self.epochs.stop, self.epoch + 100))
        rounds, runner = sum(map(self.validates, ahead)), self.setup.runner
        batches_inferred = runner.progress.batches_inferred
        logs: Logs = {}
        try:
            with self.validation.round(self.feed):
                for name in self.validation.sources:
                    feed, title = self.validation.feed(name), f"validation data {name}".strip()
                    given = self.callbacks, rounds, self._interrupts.deliver, title
                    found = eval_loop.evaluate(self.setup, feed, *given)
                    logs |= {prefix(name) + key: value for key, value in found.items()}
            return logs
        except BaseException:
            runner.progress.batches_inferred = batches_inferred  # a resume validates from the start
            raise

    def _take_back_model(self) -> None:
        """Callbacks may have changed anything."""
        self.setup.modes.reassert()
        self.setup.follow_changes()
        self.callbacks.call("_on_hand_back")
        self.setup.runner.refresh()

    @property
    def runs_users_code(self) -> bool:
        """Says whether the user's code runs between updates, where it may change anything."""
        return self._step.runs_users_code or self.callbacks.runs_users_code

    @property
    def _updates_left(self) -> float:
        cut = self._length.cut
        return cut if cut == math.inf else cut - self._length.done(self.epoch, self.batch)

    def _peek(self) -> Batch | None:
        if self._updates_left <= 0:
            self.feed.source.normaliser.end_reading()
            return None
        began = time.perf_counter()
        if self._reads_aside:
            with self.aside():
                batch = self.feed.peek(self.batch)
        else:
            batch = self.feed.peek(self.batch)
        waited = time.perf_counter() - began
        self.seconds += waited
        self.seconds_waiting += waited
        if not self.feed.position and self.feed.source.steps != self._length.steps_per_pass:
            self._follow_data()
        return batch

    def _follow_data(self) -> None:
        """Takes in the length of the pass that has just begun."""
        done = self._length.done(self.epoch, self.batch) if self.steps_done else 0
        self._set_length(self._length.with_passes_of(self.feed.source.steps, done))
        if not self.steps_done and self.epoch:  # the epochs before `initial_epoch` were as long
            self._step.begin_fit(self._length.done(self.epoch, 0), self._length.updates)

    def _set_length(self, length: RunLength) -> None:
        if length == self._length:
            return
        self._length, self.epochs = length, range(self.epochs.start, length.epochs)
        self._params.update(epochs=length.epochs, steps=length.limit or length.steps_per_pass)
        for trainer in self.setup.trainers.values():
            trainer.rate.stretch(length.updates, trainer.progress.updates)

    def length_at(self, state: dict[str, Any]) -> RunLength:
        """Returns how long this run is, by what a backup's `state_dict` knew of the data."""
        steps, passes, updates = state.get("passes") or (self._length.steps_per_pass, 0, 0)
        return dataclasses.replace(self._length, steps_per_pass=steps, before=(passes, updates))

    def make_repeatable(self) -> None:
        """Has all the data keep what a backup needs."""
        for source in self._sources:
            source.must_repeat = not source.can_seek

    @property
    def _sources(self) -> list[Source]:
        return [self.feed.source, *(self.validation.sources.values() if self.validation else ())]

    def _prepare(self, batch: Batch) -> None:
        self._is_prepared = True
        self._check_schedule()
        self._step.prepare(batch)
        if not self._has_told_horizon:
            self._tell_horizon(batch)

    def _tell_horizon(self, batch: Batch) -> None:
        """Tells the compiler how many micro-batches lie ahead, if that is known."""
        self._has_told_horizon, updates = True, self._length.updates
        self._expect(updates and updates - self._length.done(self.epoch, self.batch), batch)

    def _expect(self, ahead: int | None, batch: Batch) -> None:
        for trainer in self.setup.trainers.values():
            parts = len(trainer.runner.plan.micro_batches(batch.rows))
            for kind in (TRAINING, REHEARSAL):
                trainer.runner.expect(kind, ahead and ahead * parts)

    def _check_schedule(self) -> None:
        setup, given = self.setup, self.callbacks.callbacks
        updates = setup.main.progress.updates
        may_stop = any(isinstance(each, EarlyStopping) for each in given)
        if not self.steps_done:  # a resumed run has been checked
            steps, epochs = self.feed.steps, self.epochs.stop - self.epoch
            # A step of the user's own may make any number of updates.
            if steps and not (self._step.runs_users_code or setup.rate.needs_length):
                left = int(min(self._updates_left, steps * epochs))
                spans = min(steps, left), max(left // steps, 1)
                schedule_checks.require_learning(setup.rate, updates, *spans, may_stop)
            is_set = any(isinstance(each, LearningRateScheduler) for each in given)
            if not (updates or is_set or self.runs_users_code):
                schedule_checks.require_stepped(setup.rate)

    def _run_execution(self) -> None:
        """Makes updates until a callback needs control. The feed must have a batch."""
        callbacks, setup = self.callbacks, self.setup
        hands_over = callbacks.batch_hooks_touch_model
        callbacks.call("on_train_batch_begin", self.batch, {})
        if hands_over:
            self._take_back_model()
        self.recent_losses, compiling = [], self._seconds_compiling()
        try:
            self._make_updates()
        except Exception:
            was_stopping = self.model.stop_training
            self._backlog.settle()
            if was_stopping or not self.model.stop_training:
                raise
            self._is_between_updates = True  # an earlier update has ended the run before that error
        finally:
            self._timed(self._backlog.settle)
        self.seconds -= self._seconds_compiling() - compiling
        if hands_over:
            setup.runner.synchronise()
        if callbacks.has_batch_hooks:
            logs = self.running_metrics.logs(cheap=not hands_over, is_final=False)
            callbacks.call("on_train_batch_end", self.batch - 1, logs | setup.scale_logs())
        if self._turn.has_guests:
            self.synchronise()
            self._turn.serve_guests()
        self._interrupts.deliver()

    def _make_updates(self) -> None:
        setup, first = self.setup, self.batch
        most, deadline, least = setup.steps_per_execution, math.inf, 0
        if most == "auto":
            is_ahead = self._step.can_run_ahead(self.running_metrics)
            seconds = _SECONDS_AHEAD if is_ahead else _SECONDS_PER_EXECUTION
            most, deadline = math.inf, time.perf_counter() + seconds
            least = _LEAST_UPDATES_AHEAD if is_ahead else 0
        until_needed = self.callbacks.updates_until_needed() or math.inf
        end = first + min(most, until_needed, self._updates_left)
        is_on_cpu = setup.plan.device.type == "cpu"
        while (batch := self._peek()) is not None:
            has_programs = setup.main.runner.jit.compilations
            if not (has_programs and self._update_many(batch, end - self.batch)):
                with NO_CONTEXT if is_on_cpu else self._reading_ahead(min(end - self.batch - 1, 1)):
                    self._update(batch)
            is_late = time.perf_counter() > deadline and self.batch >= first + least
            if self.batch >= end or is_late or self._interrupts.pending or self.model.stop_training:
                break

    def _timed(self, work: Callable[[], None]) -> None:
        began = time.perf_counter()
        work()
        self.seconds += time.perf_counter() - began

    def _reading_ahead(self, batches: float) -> contextlib.AbstractContextManager[None]:
        """Reads while a GPU works, but never past a callback, which might change the data."""
        if batches < 1 or not (self._is_prepared and self._step.can_repeat):
            return contextlib.nullcontext()
        if self.setup.plan.device.type == "cpu" or self.feed.share:
            return contextlib.nullcontext()
        return waits.meanwhile(lambda: self.feed.read_ahead(self.batch, int(batches)))

    def _update(self, batch: Batch) -> None:
        self.last_batch, self._share, feed = batch, self.feed.share, self.feed
        place = f"epoch {self.epoch + 1}, batch {self.batch + 1}"
        locate = functools.partial(feed.source.locate, feed.pass_number, feed.position)
        scope, conclude = Scope(batch, self.running_metrics, place, locate, self._share), None
        try:
            if not self._is_prepared:
                self._prepare(self._share.stand_in() if self._share else batch)
            began, self._is_between_updates = time.perf_counter(), False
            runner = self.setup.main.runner
            if runner.can_run_ahead and self._step.can_run_ahead(self.running_metrics):
                rewind = self.setup.rate.bookmark()
                with assigned(runner, runs_ahead=True):
                    conclude = self._step.run(scope)
            else:
                self._step.run(scope)
        except Exception as error:
            self._stop_or_raise(error, scope)
        finally:
            self.report = scope.report or self.report
        self.recent_losses.append(scope.logs)
        feed.advance()
        self.batch += 1
        self.rows += self._share.rows if self._share else batch.rows
        if scope.report and conclude:
            place_then = _Place(self.batch, self.rows, len(self.recent_losses), rewind)
            late = functools.partial(self._conclude, scope, conclude, place_then)
            self._backlog.add(scope.report, late)
        self.seconds += time.perf_counter() - began
        self._is_between_updates = True

    def _stop_or_raise(self, error: Exception, scope: Scope) -> None:
        if not isinstance(error, NonFiniteError):
            # A signal may have ended another rank's loader, so that this update never began.
            self._is_between_updates |= bool(self._share) and self.is_interrupted
            diagnosis.explain(error, self.setup.module, scope.place, scope.batch)
        if not self.callbacks.stops_on_non_finite(error):
            raise error
        self.model.stop_training = True

    def _conclude(self, scope: Scope, conclude: Callable[[], None], place: _Place) -> None:
        """Takes in an update that ran ahead. If it has failed, the run goes back to its place."""
        assert scope.report is not None
        was_between, self._is_between_updates = self._is_between_updates, False
        try:
            conclude()
        except Exception as error:
            if not scope.report.applied:
                self._backlog.drop()
                place.rewind_schedule()
                self.report, self.last_batch = scope.report, scope.batch
                self.batch, self.rows = place.batches, place.rows
                del self.recent_losses[place.losses :]
            self._stop_or_raise(error, scope)
        self._is_between_updates = was_between

    def _seconds_compiling(self) -> float:
        return sum(each.runner.jit.seconds_compiling for each in self.setup.trainers.values())

    def _update_many(self, batch: Batch, most: float) -> bool:
        """Makes several updates in one native call, from `batch` on. Returns False if none."""
        setup = self.setup
        # A torch scheduler cannot tell its rates in advance.
        if most < 2 or not self._is_prepared or setup.rate.scheduler or not self._step.can_repeat:
            return False
        began = time.perf_counter()
        left, most = most, int(min(most, setup.runner.most_at_once(batch)))
        if most < 2 or (block := self.feed.block(self.batch, most, setup.plan.device)) is None:
            return False
        self._is_between_updates = False
        ahead = 0 if self.feed.source.has_blocks else min(left - 1, 2 * most - 1)
        with self._reading_ahead(ahead):
            reports = setup.runner.train_many(block)
        if reports:
            for report in reports:
                self.running_metrics.add(report, batch, [batch])
            self.recent_losses += [{"loss": report.loss} for report in reports]
            rows = len(reports) * batch.rows
            self.report = reports[-1]
            self.last_batch = trees.take_rows(block, rows - batch.rows, rows)
            self.feed.skip(len(reports), block)
            self.batch += len(reports)
            self.rows += rows
        self.seconds += time.perf_counter() - began
        self._is_between_updates = True
        return bool(reports)

    @property
    def step(self) -> int:
        return self._step.count

    @property
    def steps_done(self) -> int:
        return self.step - self._first_step

    @property
    def gradient_norm(self) -> float | None:
        return self.report.gradient_norm if self.report else self._restored_gradient_norm

    @property
    def hands_over_batches(self) -> bool:
        return self.callbacks.batch_hooks_touch_model

    @property
    def rate(self) -> Rate:
        return self.setup.rate

    @property
    def is_resuming_epoch(self) -> bool:
        return self.restore_again is not None

    @property
    def is_interrupted(self) -> bool:
        return self._interrupts.pending is not None

    @property
    def holds_signals(self) -> bool:
        return self._interrupts.holds_all

    def validates(self, epoch: int | None = None) -> bool:
        if self.validation is None:
            return False
        return epoch is None or epoch + 1 in self.validation.epochs

    def foreseen_logs(self) -> list[str] | None:
        if self.callbacks.overrides("on_epoch_end"):
            return None
        names = [each.name for each in self.running_metrics.measured]
        return names if self._step.runs_users_code else ["loss", *names]

    def synchronise(self) -> None:
        self.setup.runner.synchronise()

    def aside(self) -> contextlib.AbstractContextManager[None]:
        return self._turn.aside()

    def refresh(self) -> None:
        self.setup.runner.refresh()

    @contextlib.contextmanager
    def showing_weights(self) -> Iterator[None]:
        with optimizers.in_mode(self.setup.optimizer, "eval"), self.callbacks.showing_weights():
            yield

    def gradients(self) -> dict[str, Tensor]:
        if self.last_batch is None:
            return {}
        self._take_back_model()
        updates = self._step.newest_updates(self._share.whole() if self._share else self.last_batch)
        return {n: g for update in updates for n, g in gradients_on_copy(*update).items()}

    def call_copy(
        self, watch: Callable[[nn.Module], contextlib.AbstractContextManager[Any]]
    ) -> None:
        setup, updates = self.setup, self._step.newest_updates(self.last_batch)
        objective, batch = updates[0][1:] if updates else (setup.evaluation, self.last_batch)

        def call(copy: Any, rows: Batch) -> None:
            with watch(copy.module.eval()):
                copy.forward(rows)

        on_copy(setup.runner, objective, trees.take_rows(batch, 0, min(batch.rows, 2)), call)

    def backups(self) -> Backups:
        self._made_backups = self._made_backups or self._backups(self)
        return self._made_backups

    def release(self) -> None:
        """Cuts the cycles with its callbacks, so that a dropped model is freed at once."""
        self.callbacks.release()
        for trainer in self.setup.trainers.values():
            trainer.newest = None
        del self.callbacks
        for source in self._sources:
            source.watcher = None
        self.restore_again = self._made_backups = None

    def options(self) -> dict[str, Any]:
        source = self.feed.source
        fit = {"epochs": self.epochs.stop, "steps_per_epoch": self.feed.steps}
        data = {"rows": source.rows, "batch_size": source.batch_size}
        shuffle = {"shuffle": getattr(source, "shuffle", None)}
        return {**self.setup.options(), **fit, **data, **shuffle}

    def higher_is_better(self, name: str) -> bool | None:
        sets = self.validation.sources if self.validation else ()
        found = (
            self.setup.higher_is_better(name.removeprefix(prefix(each))) for each in ("", *sets)
        )
        return next((each for each in found if each is not None), None)

    def weights_at_rest(self) -> set[str]:
        # The user's code might yet change one, so there we only spare copies that would hurt.
        is_copied = self.runs_users_code and self.frozen.size < 2**28
        at_rest = set() if is_copied else set(self.frozen.unchanged())
        if self._frozen_beside.size >= 2**28:  # such as a large teacher
            at_rest.update(self._frozen_beside.unchanged())
        return at_rest

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "batch": self.batch,
            "is_in_epoch": self._is_in_epoch,
            "groups_before_epoch": self.groups_before_epoch,
            "first_step": self._first_step,
            "gradient_norm": self.gradient_norm,
            "pace": [self.rows, self.seconds, self.seconds_waiting],
            "stop_training": self.model.stop_training,
            "feed": self.feed.state_dict(),
            "passes": [self._length.steps_per_pass, *self._length.before],
            "validation": self.validation.state_dict() if self.validation else {},
            "tally": self.running_metrics.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], has_tiers: bool) -> None:
        """Goes on from a backup. Load the setup's and the callbacks' state first."""
        self.epoch, self.batch = state["epoch"], state["batch"]
        self._is_in_epoch, self._first_step = state["is_in_epoch"], state["first_step"]
        self.groups_before_epoch = state["groups_before_epoch"]
        self._restored_gradient_norm = state["gradient_norm"]
        self._logs = {name: values[-1] for name, values in self.history.history.items() if values}
        self.rows, self.seconds, self.seconds_waiting = state["pace"]
        self.model.stop_training = state["stop_training"]
        self._set_length(self.length_at(state))
        for source in self._sources:
            source.seed = self.setup.seed
        # A loader must not start before the repeated `on_epoch_begin` has set up its data.
        if self.is_resuming_epoch or not self._is_in_epoch:
            # Loaders may share a generator, which a pass must find as it was when that began.
            has_begun = state["feed"]["position"] > 0
            if has_begun:
                self.feed.load_state_dict(state["feed"])
            if self.validation:
                self.validation.load_state_dict(state.get("validation", {}))
            if not has_begun:
                self.feed.load_state_dict(state["feed"])
        self.running_metrics.load_state_dict(state["tally"])
        # The stored tiers know the work ahead, and announcing it again would reopen their choices.
        self._has_told_horizon = has_tiers and self.steps_done > 0
