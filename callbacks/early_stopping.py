"""Stops when a monitored value no longer improves."""

import copy
from typing import Any

from torch import Tensor

from ipukeras.callbacks.monitor import Monitoring
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import require_count

_STATE = ("best", "best_epoch", "best_weights", "stopped_epoch", "wait")


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


class EarlyStopping(Monitoring):
    """Stops when a value no longer improves. Each `fit` starts with a clean record.

    Args:
        monitor: A key of the epoch logs.
        min_delta: The least change that counts as a gain.
        patience: The epochs without a gain after which it stops.
        verbose: 1 prints what it does.
        mode: "min" or "max". "auto" takes the direction from the loss or metric.
        baseline: A value that a gain must beat too.
        restore_best_weights: End with the best epoch's weights and buffers, even if all epochs ran.
            Those of a loss and of a subclass's attributes come back too. After an error or Ctrl-C
            the newest weights stay.
        start_from_epoch: The epochs to pass over first.

    Example:
        callback = ik.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        require_count("patience", patience, least=0)
        require_count("start_from_epoch", start_from_epoch, least=0)
        self.patience, self.verbose, self.baseline = patience, verbose, baseline
        self.restore_best_weights, self.start_from_epoch = restore_best_weights, start_from_epoch
        self._reset()

    def _reset(self) -> None:
        self.best = None
        self.best_weights: dict[str, Any] | None = None
        self.best_epoch = self.stopped_epoch = self.wait = 0

    def _forget_best(self) -> None:
        self.best, self.wait = None, 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._check_monitor()
        self._reset()
        self._at_rest = self._fit_loop.weights_at_rest() if self.restore_best_weights else set()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        current = self._current(epoch, logs)
        if current is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        if self._beats(current, self.best):
            self.best, self.best_epoch = current, epoch
            if self.restore_best_weights:
                self._keep_weights()
            if self._beats(current, self.baseline):
                self.wait = 0
        elif self.wait >= self.patience and epoch > 0:
            self.stopped_epoch = epoch
            self.model.stop_training = True

    def _keep_weights(self) -> None:
        self._at_rest, state = self._fit_loop.weights_at_rest(), self._fit_loop.parts.state_dict()
        kept = {name: value for name, value in state.items() if name not in self._at_rest}
        # Tied weights, and a module that its loss holds too, are copied once.
        copies = {key: _copied(value) for key, value in {id(v): v for v in kept.values()}.items()}
        self.best_weights = {name: copies[id(value)] for name, value in kept.items()}

    def _on_hand_back(self) -> None:
        if self.best_weights is not None and self._at_rest:
            for name, weight in self.model.module.named_parameters(remove_duplicate=False):
                if weight.requires_grad and name in self._at_rest and name not in self.best_weights:
                    self.best_weights[name] = _copied(weight)

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._fit_loop.has_failed:
            return
        if self.stopped_epoch and self.verbose:
            print(f"Epoch {self.stopped_epoch + 1}: early stopping")
        if self.best_weights is not None:
            if self.verbose:
                print(f"Restoring the weights of the best epoch, {self.best_epoch + 1}.")
            self._fit_loop.parts.load_state_dict(self.best_weights)
            self._fit_loop.refresh()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _STATE})
