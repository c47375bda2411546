"""Ends training quietly at a loss that is not finite."""

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.compiler_core import say


class TerminateOnNaN(BuiltinCallback):
    """Stops where `fit` would raise. Either way the bad update is not applied."""

    def __init__(self, raise_error: bool = False) -> None:
        self.raise_error = raise_error

    def _stops_on_non_finite(self, error: Exception) -> bool:
        if not self.raise_error:
            say(f"training stops: {error}")
        return not self.raise_error
