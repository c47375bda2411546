"""Makes calls from several threads take turns, if their models have a layer in common.

A call changes its layers' modes, buffers and methods for a while, so no other may run them.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from torch import nn

from ipukeras import diagnosis
from ipukeras.engine.parts import Parts

Method = TypeVar("Method", bound=Callable[..., Any])


class Turn:
    """One call, from when it begins to wait until it ends. A guest changes no weights."""

    def __init__(self, parts: Parts, is_guest: bool) -> None:
        self._parts, self._is_guest, self._thread = parts, is_guest, threading.get_ident()
        self._is_running = self._is_aside = False

    @functools.cached_property
    def _layers(self) -> set[nn.Module]:
        return set(self._parts.layers().values())

    def _rivals(self) -> list["Turn"]:
        others = [turn for turn in _queue.turns if turn._thread != self._thread]
        return [turn for turn in others if not turn._layers.isdisjoint(self._layers)]

    def _may_start(self) -> bool:
        rivals, earlier = self._rivals(), _queue.turns[: _queue.turns.index(self)]
        if any(each._is_running and not (each._is_aside and self._is_guest) for each in rivals):
            return False
        # Those that wait may be waiting for this very call.
        is_nested = any(turn._thread == self._thread for turn in earlier)
        return is_nested or any(each._is_aside for each in rivals) or not {*rivals} & {*earlier}

    def run(self, work: Callable[[], Any]) -> Any:
        try:
            with _queue.changed:
                _queue.turns.append(self)
                _queue.changed.wait_for(self._may_start)
                self._is_running = True
            return work()
        except BaseException as error:
            diagnosis.cut_cycles(error)
            raise
        finally:
            with _queue.changed:
                _queue.turns = [turn for turn in _queue.turns if turn is not self]
                _queue.changed.notify_all()

    @property
    def has_guests(self) -> bool:
        return len(_queue.turns) > 1 and any(turn._is_guest for turn in self._rivals())

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Lets guests run during the block, and those that still wait at its end."""
        try:
            with _queue.changed:
                self._is_aside = True
                _queue.changed.notify_all()
            yield
            with _queue.changed:
                guests = {turn for turn in self._rivals() if turn._is_guest}
                _queue.changed.wait_for(lambda: guests.isdisjoint(_queue.turns))
        finally:
            with _queue.changed:
                self._is_aside = False
                _queue.changed.wait_for(lambda: not any(t._is_running for t in self._rivals()))


class _Queue:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.turns: list[Turn] = []  # in the order of their arrival

    def forget_other_threads(self) -> None:
        """They do not exist in a forked process, such as a loader's worker."""
        self.changed = threading.Condition()
        self.turns = [turn for turn in self.turns if turn._thread == threading.get_ident()]


_queue = _Queue()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queue.forget_other_threads)


def is_alone() -> bool:
    """Returns whether this thread is within a method that is marked `alone`."""
    return any(t._thread == threading.get_ident() and not t._is_guest for t in _queue.turns)


def current() -> Turn:
    """Returns the turn of this thread's innermost call."""
    return next(turn for turn in reversed(_queue.turns) if turn._thread == threading.get_ident())


def _in_turn(method: Method, is_guest: bool) -> Method:
    @functools.wraps(method)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        work = functools.partial(method, model, *args, **kwargs)
        return Turn(model._state.parts, is_guest).run(work)

    return cast(Method, call)


def alone(method: Method) -> Method:
    """Marks a method of `Model` that waits until other threads' calls have ended."""
    return _in_turn(method, is_guest=False)


def as_guest(method: Method) -> Method:
    """Marks one that changes no weights, and so may also run between another thread's updates."""
    return _in_turn(method, is_guest=True)
