"""A profiler trace of a span of updates."""

import re
from pathlib import Path
from typing import Any

from torch import profiler


def _span(given: Any) -> range:
    text = ",".join(map(str, given)) if isinstance(given, (tuple, list)) else str(given)
    if match := re.fullmatch(r"(\d+)(?: *, *(\d+))?", text):
        first, last = int(match[1]), int(match[2] or match[1])
        if last == first == 0:
            return range(0)
        if 0 < first <= last:
            return range(first, last + 1)
    raise ValueError(
        f"profile_batch={given!r} must be an update counted from 1, a pair (first, last), or 0."
    )


class Profiling:
    """`done` is always the count of this `fit`'s updates so far."""

    def __init__(self, profile_batch: Any, folder: Path) -> None:
        self._updates, self._folder = _span(profile_batch), folder
        self._profile: profiler.profile | None = None

    def updates_until_needed(self, done: int) -> int | None:
        ends = (self._updates.start - 1, self._updates.stop - 1)
        return next((end - done for end in ends if end > done), None)

    def before_updates(self, done: int) -> None:
        if self._profile is None and done + 1 in self._updates:
            write = profiler.tensorboard_trace_handler(str(self._folder))
            self._profile = profiler.profile(on_trace_ready=write, record_shapes=True)
            self._profile.start()

    def after_updates(self, done: int) -> None:
        if done + 1 not in self._updates:
            self.stop()

    def stop(self) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
