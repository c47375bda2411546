"""A callback made of functions."""

from collections.abc import Callable
from typing import Any

from ipukeras.callbacks.base import Callback
from ipukeras.compiler_core import suggestion

Hook = Callable[..., Any] | None
_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class LambdaCallback(Callback):
    """Makes a callback of functions.

    Args:
        on_epoch_begin: A function of `(epoch, logs)`.
        on_epoch_end: The same.
        on_train_begin: A function of `logs`.
        on_train_end: The same.
        on_train_batch_begin: A function of `(batch, logs)`.
        on_train_batch_end: The same.
        kwargs: Functions for any other hooks, by name.

    Example:
        callback = ik.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print(logs))
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    def __init__(
        self,
        on_epoch_begin: Hook = None,
        on_epoch_end: Hook = None,
        on_train_begin: Hook = None,
        on_train_end: Hook = None,
        on_train_batch_begin: Hook = None,
        on_train_batch_end: Hook = None,
        **kwargs: Hook,
    ) -> None:
        named = {name: value for name, value in locals().items() if name in _HOOKS}
        for name, function in {**named, **kwargs}.items():
            if name not in _HOOKS:
                raise TypeError(f"There is no hook called {name!r}. {suggestion(name, _HOOKS)}")
            if function is None:
                continue
            if not callable(function):
                raise TypeError(f"{name}={function!r} must be a function.")
            setattr(self, name, function)
