"""Ends training quietly at a loss that is not finite."""

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.compiler_core import say


class TerminateOnNaN(BuiltinCallback):
    """Stops quietly where `fit` would raise at a NaN or an infinity. That update is not applied.

    Args:
        raise_error: Raise all the same.

    Example:
        callback = ik.callbacks.TerminateOnNaN()
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    def __init__(self, raise_error: bool = False) -> None:
        self.raise_error = raise_error

    def _stops_on_non_finite(self, error: Exception) -> bool:
        if not self.raise_error:
            say(f"training stops: {error}")
        return not self.raise_error
