"""The callbacks of one `fit`, `evaluate` or `predict`, in calling order."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ipukeras.callbacks.base import Callback
from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.generating import generators_in, undisturbing
from ipukeras.callbacks.progbar import ProgbarLogger
from ipukeras.callbacks.protocols import Logs, Run, TrainedModel

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end")
# A backup can be made after these, but not after some callbacks have had them and others not.
_MILESTONES = ("on_epoch_begin", "on_train_batch_end", "_on_epoch_trained", "on_epoch_end")


def _is_users(callback: Callback, hook: str) -> bool:
    """Whether this hook is the user's code, be it in a subclass of a built-in."""
    home = getattr(getattr(type(callback), hook), "__module__", None) or ""
    return hook in vars(callback) or not home.startswith(f"{__package__}.")


def _order(callback: Callback) -> int:
    return callback._order if isinstance(callback, BuiltinCallback) else 0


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
        self.callbacks = sorted(given, key=_order)
        self._builtins = [each for each in self.callbacks if isinstance(each, BuiltinCallback)]
        for callback in self.callbacks:
            callback.set_model(model)
            callback.set_params(params)
        if run is not None:
            for builtin in self._builtins:
                builtin._fit_loop = run
        self._watchers = [callback for callback in self._builtins if callback._watches_batches]
        self._sees_every_update = self.overrides(*_BATCH_HOOKS)
        self._run = run
        self._generating = generators_in(model.module) if run else []
        in_fit = self.callbacks if run else ()
        self._plain = [c for c in in_fit if not any(_is_users(c, hook) for hook in _HOOKS)]
        self._begun: list[Callback] = []
        self.watching: Callable[[str], Any] | None = None  # a context for each hook of the user's
        self.is_midway = False  # a training hook has had only a part of its effects

    def _having(self, hook: str) -> Sequence[Callback]:
        return self._builtins if hook.startswith("_") else self.callbacks

    def call(self, hook: str, *arguments: Any) -> None:
        if hook in _MILESTONES:
            self._call_all(hook, arguments)
            return
        was_midway = self.is_midway
        self.is_midway = was_midway or hook == "on_train_batch_begin"
        for callback in self._having(hook):
            self._call_one(callback, hook, arguments)
        self.is_midway = was_midway

    def _call_one(self, callback: Callback, hook: str, arguments: tuple[Any, ...]) -> None:
        if callback in self._plain or self._run is None:
            getattr(callback, hook)(*arguments)
            return
        with contextlib.ExitStack() as stack:
            if self._generating:
                stack.enter_context(undisturbing(self._generating))
            # A hook may wait for a thread that calls `predict`. Validation's scores are in use.
            if _is_users(callback, hook) and not hook.startswith("on_test"):
                stack.enter_context(self._run.aside())
            if self.watching and _is_users(callback, hook):
                stack.enter_context(self.watching(hook))
            getattr(callback, hook)(*arguments)

    def _call_all(self, hook: str, arguments: tuple[Any, ...]) -> None:
        """A hook that asks to exit waits for the others, so that a backup can be made."""
        request = None
        self.is_midway = True
        for callback in self._having(hook):
            try:
                self._call_one(callback, hook, arguments)
            except (KeyboardInterrupt, SystemExit) as error:
                if not (self._run and self._run.holds_signals and self.catches_termination):
                    raise
                request = error
        self.is_midway = False
        if request is not None:
            raise request

    def overrides(self, *hooks: str) -> bool:
        """Whether the user's code runs in any of these hooks."""
        return any(_is_users(callback, hook) for callback in self.callbacks for hook in hooks)

    def begin_training(self) -> None:
        for callback in self.callbacks:
            self._call_one(callback, "on_train_begin", ({},))
            self._begun.append(callback)
        self.call("_on_start")

    def end_training(self, logs: Logs) -> None:
        """Reaches every callback that has begun, even if one of them raises."""
        with contextlib.ExitStack() as stack:
            for callback in reversed(self._begun):
                stack.callback(self._end, callback, logs)

    def _end(self, callback: Callback, logs: Logs) -> None:
        try:
            self._call_one(callback, "on_train_end", (logs,))
        except BaseException:
            if self._run is not None:
                self._run.has_failed = True
            raise

    @contextlib.contextmanager
    def showing_weights(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for callback in self._builtins:
                stack.enter_context(callback._showing_weights())
            yield

    def updates_until_needed(self) -> int | None:
        if self._sees_every_update:
            return 1
        limits = [callback._updates_until_needed() for callback in self._watchers]
        return min((limit for limit in limits if limit is not None), default=None)

    def release(self) -> None:
        for builtin in self._builtins:
            builtin._release()

    @property
    def runs_users_code(self) -> bool:
        return self._sees_every_update or self.overrides("on_epoch_begin", "on_epoch_end")

    @property
    def batch_hooks_touch_model(self) -> bool:
        return self._sees_every_update or not all(each._only_reads_logs for each in self._watchers)

    @property
    def has_batch_hooks(self) -> bool:
        return self._sees_every_update or bool(self._watchers)

    @property
    def shows_inference(self) -> bool:
        """Whether a progress bar follows the batches of `evaluate` or `predict`."""
        return any(isinstance(callback, ProgbarLogger) for callback in self._builtins)

    @property
    def catches_termination(self) -> bool:
        return any(callback._catches_termination for callback in self._builtins)

    def stops_on_non_finite(self, error: Exception) -> bool:
        return any(callback._stops_on_non_finite(error) for callback in self._builtins)
