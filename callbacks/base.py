"""The base class of callbacks."""

import contextlib
from typing import Any

from ipukeras.callbacks.protocols import Logs, Run, TrainedModel


class Callback:
    """Override any of Keras's hooks. Epochs and batches count from 0; a batch is one update.

    `self.model` is the model, and `self.params` holds `verbose`, `epochs` and `steps`. What
    `state_dict` returns goes into backups, and comes back through `load_state_dict`.
    """

    model: TrainedModel
    params: dict[str, Any]

    # The rest of this block is for the built-in callbacks.
    _run: Run  # during `fit`
    _order = 0  # hooks are called by rising order, then as listed
    _watches_batches = False  # it has batch hooks of ours that must be called
    _only_reads_logs = True  # those leave the model alone, and need only cheap metrics
    _catches_termination = False  # SIGTERM should end in `_on_interrupt`, as Ctrl-C does

    def _updates_until_needed(self) -> int | None:
        """The most updates that may run before our batch hooks. None sets no limit."""
        return None

    def _overrides(self, *hooks: str) -> bool:
        """Whether any of these hooks is the user's code, be it in a subclass of a built-in."""
        homes = [getattr(getattr(type(self), hook), "__module__", None) or "" for hook in hooks]
        is_ours = all(home.startswith("ipukeras.callbacks.") for home in homes)
        return not is_ours or any(hook in vars(self) for hook in hooks)

    def _on_start(self) -> None:
        """Every callback has begun, and any backup has been restored."""

    def _on_epoch_trained(self) -> None:
        """The epoch's last update is done, and validation comes next."""

    def _showing_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Holds in the module the weights that validation and checkpoints should see."""
        return contextlib.nullcontext()

    def _between_epochs(self) -> None:
        """Every `on_epoch_end` has run, and the trained weights are back in place."""

    def _on_interrupt(self) -> None:
        """`fit` is about to end on a signal, between two updates."""

    def _stops_on_non_finite(self, error: Exception) -> bool:
        """True turns the error of a non-finite update into a plain stop."""
        return False

    def set_model(self, model: TrainedModel) -> None:
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def on_train_begin(self, logs: Logs | None = None) -> None:
        pass

    def on_train_end(self, logs: Logs | None = None) -> None:
        """Also runs after an error or an interrupt."""

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        pass

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        pass

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self.on_batch_end(batch, logs)

    def on_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """The older name of `on_train_batch_begin`."""

    def on_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """The older name of `on_train_batch_end`."""

    def on_test_begin(self, logs: Logs | None = None) -> None:
        pass

    def on_test_end(self, logs: Logs | None = None) -> None:
        pass

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        pass

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        pass

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        pass

    def on_predict_end(self, logs: Logs | None = None) -> None:
        pass

    def on_predict_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        pass

    def on_predict_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        pass
