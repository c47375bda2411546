"""Holds the batches that a loop has given to a GPU, and whose reports it has yet to take in."""

import collections
from collections.abc import Callable
from typing import Any

from ipukeras.compiler_core import Report

# Each keeps its inputs on the GPU, so large ones get fewer places.
_MOST_BATCHES, _MOST_LARGE_BATCHES, _LARGE = 5, 3, 2**24


class Backlog:
    """Takes them in in order, a few at a time, while the GPU works on the newest."""

    def __init__(self) -> None:
        self._entries: collections.deque[tuple[Report, Callable[[], None]]] = collections.deque()

    def add(self, report: Report, conclude: Callable[[], None]) -> None:
        """`conclude` must land the report's `arrival`, if there still is one."""
        self._entries.append((report, conclude))
        if report.arrival is None:
            self.settle()
            return
        most = _MOST_LARGE_BATCHES if report.arrival.nbytes > _LARGE else _MOST_BATCHES
        if len(self._entries) >= most:
            self.settle(keep=1)

    def settle(self, keep: int = 0) -> None:
        """Concludes all but the newest `keep`. After an error, the later ones are dropped."""
        if len(self._entries) > keep and (arrival := self._entries[-1 - keep][0].arrival):
            arrival.wait()
        try:
            while len(self._entries) > keep:
                self._entries.popleft()[1]()
        except BaseException:
            self.drop()
            raise

    def drop(self) -> None:
        for report, _ in self._entries:
            report.arrival = None  # which holds the report in turn
        self._entries.clear()

    def __enter__(self) -> "Backlog":
        return self

    def __exit__(self, *_: Any) -> None:
        self.settle()
