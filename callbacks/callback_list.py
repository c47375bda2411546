"""The callbacks of one `fit`, `evaluate` or `predict`, in calling order."""

import contextlib
from collections.abc import Iterable
from typing import Any

from ipukeras.callbacks.base import Callback
from ipukeras.callbacks.progbar import ProgbarLogger
from ipukeras.callbacks.protocols import Logs, Run, TrainedModel


class CallbackList:
    def __init__(
        self,
        callbacks: Iterable[Callback] | Callback | None,
        model: TrainedModel,
        params: dict[str, Any],
        run: Run | None = None,
    ) -> None:
        given = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
        for callback in given:
            if not isinstance(callback, Callback):
                raise TypeError(
                    f"callbacks holds {callback!r}. Each must be an instance of "
                    "ipukeras.callbacks.Callback; wrap a function in LambdaCallback."
                )
        if params["verbose"] and not any(isinstance(each, ProgbarLogger) for each in given):
            given.append(ProgbarLogger())
        self.callbacks = sorted(given, key=lambda callback: callback._order)
        for callback in self.callbacks:
            callback.set_model(model)
            callback.set_params(params)
            if run is not None:
                callback._run = run
        self._watchers = [callback for callback in self.callbacks if callback._has_batch_hooks()]
        self._begun: list[Callback] = []

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(*arguments)

    def overrides(self, hook: str) -> bool:
        """Whether any callback but the bar and its like has this hook."""
        return any(
            hook in vars(callback) or getattr(type(callback), hook) is not getattr(Callback, hook)
            for callback in self.callbacks
            if not callback._only_reads_logs
        )

    def begin_training(self) -> None:
        for callback in self.callbacks:
            callback.on_train_begin({})
            self._begun.append(callback)

    def end_training(self, logs: Logs) -> None:
        """Reaches every callback that has begun, even if one of them raises."""
        with contextlib.ExitStack() as stack:
            for callback in reversed(self._begun):
                stack.callback(callback.on_train_end, logs)

    def updates_until_needed(self) -> int | None:
        limits = [callback._updates_until_needed() for callback in self._watchers]
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def batch_hooks_touch_model(self) -> bool:
        return not all(callback._only_reads_logs for callback in self._watchers)

    @property
    def has_batch_hooks(self) -> bool:
        return bool(self._watchers)

    @property
    def catches_termination(self) -> bool:
        return any(callback._catches_termination for callback in self.callbacks)

    def stops_on_non_finite(self, error: Exception) -> bool:
        return any(callback._stops_on_non_finite(error) for callback in self.callbacks)
