"""Lowers the learning rate when a monitored value no longer improves."""

from typing import Any

from ipukeras.callbacks.learning_rate_scheduler import log_rate, require_free_rate
from ipukeras.callbacks.monitor import Monitoring
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import require_count, say

_STATE = ("best", "wait", "cooldown_counter")


class ReduceLROnPlateau(Monitoring):
    """Lowers the learning rate when a value no longer improves.

    It adds `learning_rate` to the logs, and raises if the schedule given to `compile` would
    overwrite its rate.

    Args:
        monitor: A key of the epoch logs.
        factor: What the rate is multiplied by.
        patience: The epochs without a gain after which it does so.
        verbose: 1 prints what it does.
        mode: "min" or "max". "auto" takes the direction from the loss or metric.
        min_delta: The least change that counts as a gain.
        cooldown: The epochs to wait after a reduction.
        min_lr: The lowest rate of each group.

    Example:
        callback = ik.callbacks.ReduceLROnPlateau(factor=0.5, patience=2)
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        if not 0 <= factor < 1:
            raise ValueError(f"factor={factor!r} must be at least 0 and less than 1.")
        if not min_lr >= 0:
            raise ValueError(f"min_lr={min_lr!r} must not be negative.")
        require_count("patience", patience, least=0)
        require_count("cooldown", cooldown, least=0)
        self.factor, self.patience, self.verbose = factor, patience, verbose
        self.cooldown, self.min_lr = cooldown, min_lr
        self.wait = self.cooldown_counter = 0

    def _forget_best(self) -> None:
        self.best, self.wait = None, 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        require_free_rate(self)
        self._check_monitor()
        if self.model.learning_rate is None:
            say("ReduceLROnPlateau has nothing to lower, since the optimizer chooses its own rate")
        self.best = None
        self.wait = self.cooldown_counter = 0

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        log_rate(self, logs)
        if (current := self._current(epoch, logs)) is None:
            return
        if self.cooldown_counter:
            self.cooldown_counter -= 1
            self.wait = 0
        if self._beats(current, self.best):
            self.best, self.wait = current, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience:
                self._reduce(epoch)

    def _reduce(self, epoch: int) -> None:
        rates = self._fit_loop.rate.rates
        self._fit_loop.rate.rates = [
            max(rate * self.factor, self.min_lr) if rate and rate > self.min_lr else None
            for rate in rates
        ]
        if self._fit_loop.rate.rates == rates:
            return
        self.wait, self.cooldown_counter = 0, self.cooldown
        if self.verbose:
            print(f"Epoch {epoch + 1}: lowering the learning rate to {self.model.learning_rate:g}.")

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _STATE})
