"""Sets the learning rate at the start of each epoch."""

import inspect
from collections.abc import Callable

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
    except TypeError:
        return False
    except ValueError:  # a built-in function without a signature
        return False
    return True


class LearningRateScheduler(BuiltinCallback):
    """`schedule` is a function of `(epoch, learning_rate)` or of `(epoch)`."""

    def __init__(self, schedule: Callable[..., float], verbose: int = 0) -> None:
        if not callable(schedule):
            raise TypeError(
                f"schedule={schedule!r} must be a function of (epoch, learning_rate). Give a "
                "torch scheduler to compile, as learning_rate=."
            )
        self.schedule, self.verbose = schedule, verbose

    def on_train_begin(self, logs: Logs | None = None) -> None:
        require_free_rate(self)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self._fit_loop.is_resuming_epoch:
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
