"""The base of callbacks that act on the best value of one key of the logs."""

import math
from collections.abc import Iterable

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import require_one_of

_RISING = ("acc", "accuracy", "auc")


def is_unscored(logs: Logs) -> bool:
    """Whether every update of the epoch was skipped, so that it has no scores of training."""
    gauges = ("loss_scale", "skipped_updates", "learning_rate")
    return "loss" not in logs and all(n.startswith("val_") or n.endswith(gauges) for n in logs)


class Monitoring(BuiltinCallback):
    def __init__(self, monitor: str, mode: str, min_delta: float = 0.0) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"monitor={monitor!r} must be a key of the logs, such as 'val_loss'.")
        require_one_of("mode", mode, ("auto", "min", "max"))
        self.monitor, self.mode, self.min_delta = monitor, mode, abs(min_delta)
        self.best: float | None = None

    def _forget_best(self) -> None:
        """The scores so far were of other rows than those to come."""
        self.best = None

    def _missing(self, known: Iterable[str]) -> ValueError:
        needs_data = self.monitor.startswith("val_") and not self._fit_loop.validates()
        advice = " Give fit validation_data or validation_split." if needs_data else ""
        return ValueError(
            f"{type(self).__name__} monitors {self.monitor!r}, which is not in the logs. "
            f"They hold {', '.join(map(repr, known))}.{advice}"
        )

    def _check_monitor(self) -> None:
        """Finds before training what can be found then."""
        known = self._fit_loop.foreseen_logs()
        if known is not None and self.monitor.startswith("val_") and not self._fit_loop.validates():
            raise self._missing(known)

    def _awaits_validation(self, key: str, epoch: int) -> bool:
        return (
            key.startswith("val_")
            and self._fit_loop.validates()
            and not self._fit_loop.validates(epoch)
        )

    def _current(self, epoch: int, logs: Logs | None) -> float | None:
        """None in an epoch that `validation_freq` leaves out, or in which nothing was learned."""
        logs = logs or {}
        if self.monitor not in logs:
            was_all_skipped = is_unscored(logs) and not self.monitor.startswith("val_")
            if was_all_skipped or self._awaits_validation(self.monitor, epoch):
                return None
            raise self._missing(logs)
        self._rises()  # an unknown direction fails now, not at the first comparison
        try:
            return float(logs[self.monitor])
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"{type(self).__name__} monitors {self.monitor!r}, which is not one number."
            ) from None

    def _rises(self) -> bool:
        if self.mode != "auto":
            return self.mode == "max"
        rises = self._fit_loop.higher_is_better(self.monitor)
        if rises is None and not self.monitor.endswith(_RISING):
            raise ValueError(
                f"{type(self).__name__} cannot tell whether {self.monitor!r} should rise or fall. "
                "Pass mode='max' or mode='min'."
            )
        return rises is not False

    def _beats(self, value: float, reference: float | None) -> bool:
        if reference is None:
            return not math.isnan(value)
        if self._rises():
            return value - self.min_delta > reference
        return value + self.min_delta < reference
