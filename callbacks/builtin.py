"""The base class of our own callbacks, which know more of the loop than Keras's hooks tell."""

import contextlib
from typing import Any

from ipukeras.callbacks.base import Callback
from ipukeras.callbacks.protocols import Run


class BuiltinCallback(Callback):
    """It is internal. The loop sets and calls none of these names on any other callback."""

    _fit_loop: Run  # only during `fit`
    _order = 0  # hooks are called by rising order, then as listed
    _watches_batches = False  # it has batch hooks of ours that must be called
    _only_reads_logs = True  # those leave the model alone, and need only cheap metrics
    _catches_termination = False  # SIGTERM should end in `_on_interrupt`, as Ctrl-C does

    def _updates_until_needed(self) -> int | None:
        """The most updates that may run before our batch hooks. None sets no limit."""
        return None

    def _release(self) -> None:
        """`fit` has ended."""
        vars(self).pop("_fit_loop", None)

    def _on_start(self) -> None:
        """Every callback has begun, and any backup has been restored."""

    def _on_hand_back(self) -> None:
        """The user's hooks have run, and may have unfrozen weights. Updates come next."""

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
