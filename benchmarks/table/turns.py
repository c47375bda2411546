"""The length of a run, which the plain side finds by the clock and the others repeat."""

import time
from collections.abc import Iterator


class Turns:
    """Counts batches, epochs or calls: `count` of them, or if that is 0 those of `seconds`."""

    def __init__(self, seconds: float, count: int = 0) -> None:
        self.seconds, self.count = seconds, count
        self.start_clock()

    def start_clock(self) -> None:
        self.began = time.perf_counter()

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count)) if self.count else self._by_the_clock()

    def _by_the_clock(self) -> Iterator[int]:
        end, now = self.began + self.seconds, time.perf_counter
        while not self.count or now() < end:
            self.count += 1
            yield self.count - 1
