"""Sets the learning rate at the start of each epoch."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.protocols import Logs


def require_free_rate(callback: BuiltinCallback) -> None:
    if callback._fit_loop.has_schedule:
        raise ValueError(
            f"{type(callback).__name__} sets the learning rate, but so does the schedule given to "
            "compile, at every update. Compile with a number, or drop the callback."
        )


def _takes_rate(schedule: Callable[..., float]) -> bool:
    try:
        inspect.signature(schedule).bind(0, 0.0)
    except (TypeError, ValueError):  # the latter for a built-in function without a signature
        return False
    return True


class LearningRateScheduler(BuiltinCallback):
    """Sets the learning rate as each epoch begins.

    A function sets group 0, and other groups keep their ratios to it. It adds `learning_rate` to
    the logs, and raises if the schedule given to `compile` would overwrite its rate.

    Args:
        schedule: A function of `(epoch, rate)` or of `(epoch)`, or a torch scheduler to step after
            each epoch.
        verbose: 1 prints what it does.

    Example:
        callback = ik.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate)
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    def __init__(self, schedule: Callable[..., float] | LRScheduler, verbose: int = 0) -> None:
        if isinstance(schedule, ReduceLROnPlateau) or not (
            callable(schedule) or isinstance(schedule, LRScheduler)
        ):
            raise TypeError(
                f"schedule={schedule!r} must be a function of (epoch, learning_rate), or a torch "
                "scheduler that needs no metric."
            )
        self.schedule, self.verbose = schedule, verbose

    def on_train_begin(self, logs: Logs | None = None) -> None:
        require_free_rate(self)
        ours: Any = self.model.optimizer
        ours = list(ours.values()) if isinstance(ours, dict) else [ours]
        if getattr(self.schedule, "optimizer", ours[0]) not in ours:
            raise ValueError("schedule is a scheduler of another optimizer than compile was given.")

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self._fit_loop.is_resuming_epoch or isinstance(self.schedule, LRScheduler):
            return
        arguments = (epoch, self.model.learning_rate) if _takes_rate(self.schedule) else (epoch,)
        rate = self.schedule(*arguments)
        if not hasattr(rate, "__float__"):
            raise ValueError(f"At epoch {epoch} the schedule returned {rate!r}, not a number.")
        self.model.learning_rate = rate
        if self.verbose:
            print(f"Epoch {epoch + 1}: setting the learning rate to {float(rate):g}.")

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if logs is not None:
            logs.setdefault("learning_rate", self.model.learning_rate)
        if isinstance(self.schedule, LRScheduler):
            self.schedule.step()

    def state_dict(self) -> dict[str, Any]:
        state = self.schedule.state_dict() if isinstance(self.schedule, LRScheduler) else {}
        return {name: value for name, value in state.items() if not callable(value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if isinstance(self.schedule, LRScheduler):
            self.schedule.load_state_dict(state)
