"""Batches that a GPU has been given, and whose results the host has yet to read.

A flag on the device cancels the first update that fails, and all that were started after it. The
host may count each as applied at once, and takes that back if it learns otherwise.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from ipukeras.compiler_core.cuda.outcome import Outcome
from ipukeras.compiler_core.objective import Report
from ipukeras.compiler_core.step import Progress
from ipukeras.compiler_core.utils import trees, waits


class Flight:
    """Is the `Arrival` of one batch's report. `explain` gives the error of a failed check."""

    def __init__(
        self, outcome: Outcome, outputs: Any, explain: Callable[[], Exception], nbytes: int
    ) -> None:
        """Without `outputs`, those of the outcome come to the host too."""
        self.report = Report(0.0, {}, {}, outputs)
        self._layout, self._explain = outcome.layout, explain
        self._download = waits.Download((outcome.vector, None if outputs else outcome.outputs))
        self.nbytes, self.is_right = nbytes, True
        # The rest serve an update.
        self.queue: Updates | None = None
        self.undo: list[Callable[[], Any]] = []
        self.apply: Callable[[], Any] | None = None  # if its optimizer cannot read the flag
        self.is_counted = False

    def wait(self) -> None:
        self._download.wait()

    def read(self) -> None:
        vector, outputs = self._download.result()
        verdict = trees.unflatten(iter(() if vector is None else vector.tolist()), self._layout)
        verdict.fill(self.report)
        self.is_right, self.report.outputs = bool(verdict.is_right), outputs or self.report.outputs

    def land(self) -> None:
        self.report.arrival = None
        if self.queue is None:
            self.read()
        else:
            self.queue.land(self)
        if not self.is_right:
            raise self._explain()


class Updates:
    """Holds the updates in flight, the oldest first."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.is_shut = torch.zeros((), dtype=torch.float32, device=device)
        self._flights: collections.deque[tuple[Flight, Progress]] = collections.deque()

    def add(self, flight: Flight, progress: Progress, counts_now: bool) -> None:
        flight.queue, flight.is_counted = self, counts_now
        self._flights.append((flight, progress))
        if counts_now:
            counts = {"updates": progress.updates, "batches_trained": progress.batches_trained}
            flight.undo.append(functools.partial(vars(progress).update, counts))
            flight.report.loss_scale = progress.scale.value
            progress.advance_by(1)

    def land(self, last: Flight | None = None) -> None:
        """Reads the updates up to `last`, or all. A failed check is left to its own flight."""
        while self._flights and (last is None or any(last is each for each, _ in self._flights)):
            flight, progress = self._flights[0]
            flight.read()
            if not flight.report.applied:
                self._cancel()
            elif flight.apply is None:
                self._flights.popleft()
            else:
                self._apply(flight.apply)
            # An update that is not finite counts as an attempt, unless a check has stopped it.
            is_due = not flight.is_counted if flight.report.applied else flight.is_right
            if is_due:
                progress.advance(flight.report)

    def _apply(self, apply: Callable[[], Any]) -> None:
        try:
            apply()
        except BaseException:
            self._cancel()
            raise
        self._flights.popleft()

    def _cancel(self) -> None:
        while self._flights:
            for undo in self._flights.pop()[0].undo:
                undo()
        self.is_shut.zero_()

    def forget_failed_start(self) -> None:
        """Call it after an error in a pass, which may have set the flag for no flight."""
        self.land()
        self.is_shut.zero_()
