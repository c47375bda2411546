"""Sets the learning rate at the start of each epoch."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Self

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.monitor import Monitoring
from ipukeras.callbacks.protocols import Logs


def require_free_rate(callback: BuiltinCallback) -> None:
    if callback._fit_loop.rate.overwrites:
        raise ValueError(
            f"{type(callback).__name__} sets the learning rate, but so does the schedule given to "
            "compile, at every update. Compile with a number, or drop the callback."
        )


def log_rate(callback: BuiltinCallback, logs: Logs | None) -> None:
    if logs is not None and (rate := callback.model.learning_rate) is not None:
        logs.setdefault("learning_rate", rate)


def _takes_rate(schedule: Callable[..., float]) -> bool:
    try:
        inspect.signature(schedule).bind(0, 0.0)
    except (TypeError, ValueError):  # the latter for a built-in function without a signature
        return False
    return True


class LearningRateScheduler(Monitoring):
    """Sets the learning rate as each epoch begins.

    A function sets `model.learning_rate`, so the groups keep their ratios. It adds `learning_rate`
    to the logs, and raises if the schedule given to `compile` would overwrite its rate.

    Args:
        schedule: A function of `(epoch, rate)` or of `(epoch)`, or a scheduler to step after each
            epoch.
        verbose: 1 prints what it does.
        monitor: The key of the epoch logs for a scheduler that follows a score, as torch's
            `ReduceLROnPlateau` does.

    Example:
        callback = ik.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate)
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    def __init__(self, schedule: Any, verbose: int = 0, *, monitor: str = "val_loss") -> None:
        super().__init__(monitor, "auto")
        if not (callable(schedule) or hasattr(schedule, "step")):
            raise TypeError(
                f"schedule={schedule!r} must be a function of (epoch, learning_rate), or a "
                "scheduler."
            )
        self.schedule, self.verbose = schedule, verbose
        self._scheduler: Any = None

    @classmethod
    def _lacking(cls, schedulers: Iterable[Any], callbacks: Iterable[Any]) -> list[Self]:
        """Returns a callback for each of `schedulers` that none of `callbacks` steps."""
        stepped = [each.schedule for each in callbacks if isinstance(each, cls)]
        return [cls(each) for each in schedulers if each not in stepped]

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._scheduler = scheduler = self._fit_loop.rate.adopt(self.schedule, "schedule")
        if scheduler is None and not callable(self.schedule):
            raise TypeError(f"schedule={self.schedule!r} has a step, but no optimizer.")
        require_free_rate(self)
        if scheduler and scheduler.counts_epochs is False:
            raise ValueError(
                "schedule is a scheduler that counts updates. Pass it to compile as learning_rate=."
            )
        if scheduler and scheduler.mode:
            self.mode = scheduler.mode
            self._check_monitor()
            self._require_direction()

    def _require_direction(self) -> None:
        if self._fit_loop.higher_is_better(self.monitor) not in (None, self._rises()):
            raise ValueError(
                f"The scheduler has mode={self.mode!r}, which does not suit {self.monitor!r}. Pass "
                "LearningRateScheduler(scheduler, monitor=...) to fit, with the score to follow."
            )

    def _forget_best(self) -> None:
        if self._scheduler and self._scheduler.mode and hasattr(self.schedule, "mode_worse"):
            self.schedule.best, self.schedule.num_bad_epochs = self.schedule.mode_worse, 0

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self._fit_loop.is_resuming_epoch:
            return
        if self._scheduler:
            self._scheduler.before_epoch(epoch)
            return
        before = self.model.learning_rate
        rate = self.schedule(*((epoch, before) if _takes_rate(self.schedule) else (epoch,)))
        if rate is None and before is None:
            return
        if not hasattr(rate, "__float__"):
            raise ValueError(f"At epoch {epoch} the schedule returned {rate!r}, not a number.")
        self.model.learning_rate = rate
        if self.verbose:
            print(f"Epoch {epoch + 1}: setting the learning rate to {float(rate):g}.")

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        log_rate(self, logs)
        if self._scheduler:
            score = self._current(epoch, logs) if self._scheduler.mode else None
            self._scheduler.after_epoch(epoch, score)

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict() if self._scheduler else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scheduler:
            self._scheduler.load_state_dict(state)
