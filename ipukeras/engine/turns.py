"""Makes calls from several threads take turns, if their models have a layer in common.

A call changes its layers' modes, buffers and methods for a while, so no other may run them.
"""

import contextlib
import enum
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from ipukeras import diagnosis, integrations
from ipukeras.engine.parts import Parts, is_stateless

Method = TypeVar("Method", bound=Callable[..., Any])


class Kind(enum.Enum):
    CHANGES = enum.auto()  # the weights or the setup
    SCORES = enum.auto()  # and so uses the metrics' state
    READS = enum.auto()


GUESTS = (Kind.SCORES, Kind.READS)


class Turn:
    """One call, from when it begins to wait until it ends."""

    def __init__(self, parts: Parts, kind: Kind) -> None:
        self._parts, self._kind, self._thread = parts, kind, threading.get_ident()
        self._is_running = self._is_guest = False
        self._admits: tuple[Kind, ...] = ()  # while it stands aside

    @functools.cached_property
    def _layers(self) -> set[int]:
        """By identity, since a metric object's hash follows its state."""
        layers = [layer for layer in self._parts.layers().values() if not is_stateless(layer)]
        layers += [layer for metric in self._parts.metrics for layer in metric.modules()]
        return set(map(id, layers))

    def _rivals(self) -> list["Turn"]:
        others = [turn for turn in _queue.turns if turn._thread != self._thread]
        return [turn for turn in others if not turn._layers.isdisjoint(self._layers)]

    def _may_start(self) -> bool:
        rivals, earlier = self._rivals(), _queue.turns[: _queue.turns.index(self)]
        if any(each._is_running and self._kind not in each._admits for each in rivals):
            return False
        # Those that wait may be waiting for this very call.
        is_nested = any(turn._thread == self._thread for turn in earlier)
        return is_nested or any(each._admits for each in rivals) or not {*rivals} & {*earlier}

    def run(self, work: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            with _queue.lock:
                _queue.turns.append(self)
                if len(_queue.turns) > 1:
                    _queue.changed.wait_for(self._may_start)
                    self._is_guest = any(each._is_running for each in self._rivals())
                self._is_running = True
            with integrations.unharmed(self._parts.modules().values()):
                return work(*args, **kwargs)
        except BaseException as error:
            diagnosis.cut_cycles(error)
            raise
        finally:
            with _queue.lock:
                is_alone = _queue.turns == [self]
                _queue.turns = [] if is_alone else [t for t in _queue.turns if t is not self]
                if _queue.turns:
                    _queue.changed.notify_all()

    @property
    def has_guests(self) -> bool:
        return len(_queue.turns) > 1 and any(turn._kind in GUESTS for turn in self._rivals())

    @contextlib.contextmanager
    def aside(self, admits: tuple[Kind, ...] = GUESTS) -> Iterator[None]:
        """Lets such calls run during the block. One that was itself let in lets in none."""
        if self._is_guest:
            yield
            return
        try:
            with _queue.lock:
                self._admits = admits
                if len(_queue.turns) > 1:
                    _queue.changed.notify_all()
            yield
        finally:
            with _queue.lock:
                self._admits = ()
                if len(_queue.turns) > 1:
                    _queue.changed.wait_for(lambda: not any(t._is_running for t in self._rivals()))

    def serve_guests(self) -> None:
        """Lets those that are waiting now have their turns."""
        with self.aside(), _queue.changed:
            guests = {turn for turn in self._rivals() if turn._kind in self._admits}
            _queue.changed.wait_for(lambda: guests.isdisjoint(_queue.turns))


class _Queue:
    def __init__(self) -> None:
        self.turns: list[Turn] = []  # in the order of their arrival
        self.forget_other_threads()

    def forget_other_threads(self) -> None:
        """They do not exist in a forked process, such as a loader's worker."""
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.turns = [turn for turn in self.turns if turn._thread == threading.get_ident()]


_queue = _Queue()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queue.forget_other_threads)


def is_changing() -> bool:
    """Returns whether this thread is within a call that may change a model."""
    return any(t._thread == threading.get_ident() and t._kind is Kind.CHANGES for t in _queue.turns)


def current() -> Turn:
    """Returns the turn of this thread's innermost call."""
    return next(turn for turn in reversed(_queue.turns) if turn._thread == threading.get_ident())


def takes(kind: Kind) -> Callable[[Method], Method]:
    """Marks a method of `Model`, which then waits for its turn."""

    def mark(method: Method) -> Method:
        @functools.wraps(method)
        def call(model: Any, *args: Any, **kwargs: Any) -> Any:
            return Turn(model._state.parts, kind).run(method, (model, *args), kwargs)

        return cast(Method, call)

    return mark


changes, scores, reads = takes(Kind.CHANGES), takes(Kind.SCORES), takes(Kind.READS)
