"""Holds back Ctrl-C and SIGTERM until the update in progress is whole."""

import math
import os
import signal
import threading
import time
from types import FrameType
from typing import Any

# Launchers such as `timeout` send one signal twice: to the process, and to its group.
_ECHO_SECONDS = 0.2


class Interrupts:
    """A second signal is not held back."""

    def __init__(self, catches_termination: bool) -> None:
        self._signals = [signal.SIGINT, *([signal.SIGTERM] if catches_termination else [])]
        self._previous: dict[signal.Signals, Any] = {}
        self._process = os.getpid()
        self.pending: int | None = None
        self.holds_all = True  # False if a handler may raise at any point of the program
        self.was_forced = False  # by a second signal
        self._received_at = -math.inf

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in self._signals:
                # A handler of the user's own stays in charge.
                handler = signal.getsignal(number)
                if handler in (signal.default_int_handler, signal.SIG_DFL):
                    self._previous[number] = signal.signal(number, self._receive)
                elif callable(handler):
                    self.holds_all = False
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if kind is None:
            self.deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked worker leaves Ctrl-C to its parent, which must be able to terminate it.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if time.monotonic() - self._received_at < _ECHO_SECONDS:
            return
        is_second, self._received_at = self.pending is not None, time.monotonic()
        self.pending = number
        if is_second:
            self.holds_all, self.was_forced = False, True
            self.deliver()
        elif hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # Schedulers signal a loader's workers too, and torch would raise in mid-update.
            # Under SIG_DFL, Python would print an error for one that has already arrived.
            handler = signal.signal(signal.SIGCHLD, lambda number, frame: None)
            self._previous.setdefault(signal.SIGCHLD, handler)

    def deliver(self) -> None:
        number, self.pending = self.pending, None
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        if number is not None:
            raise SystemExit(128 + number)
