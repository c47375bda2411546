"""Callbacks for `fit`, `evaluate` and `predict`, with Keras's names and arguments."""

from ipukeras.callbacks.base import Callback
from ipukeras.callbacks.history import History
from ipukeras.callbacks.progbar import ProgbarLogger

__all__ = ["Callback", "History", "ProgbarLogger"]
