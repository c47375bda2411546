"""Records when each micro-batch of the last call went to the device, and when it came back."""

import statistics

from ipukeras.poptorch.enums import OutputMode

_EVENTS = ("input", "input_complete", "output", "output_complete")


class Timing:
    def __init__(self, inputs: int = 0) -> None:
        self.inputs, self.outputs = inputs, 0
        self._times: list[tuple[float, float, float, float]] = []
        self._returned: list[int] = []

    def add(self, times: tuple[float, float, float, float], micro_batches: int) -> None:
        """Records the four events of one step, whose micro-batches travel together."""
        self._times += [times] * micro_batches

    def select(self, mode: OutputMode, period: int, replicas: int) -> None:
        """Notes which micro-batches' results went to the host."""
        every = range(len(self._times))
        if mode in (OutputMode.Final, OutputMode.Sum):
            self._returned = list(every[-replicas:])
        else:
            self._returned = [index for index in every if (index // replicas + 1) % period == 0]

    def counters(self) -> dict[str, list[list[float]]]:
        counters = {}
        for column, event in enumerate(_EVENTS):
            is_input = event.startswith("input")
            steps = range(len(self._times)) if is_input else self._returned
            tensors = range(self.inputs if is_input else self.outputs)
            counters[event] = [[self._times[step][column] for step in steps] for _ in tensors]
        return counters

    def latency(self, start: str, end: str) -> tuple[float, float, float]:
        first, last = _EVENTS.index(start), _EVENTS.index(end)
        spans = [self._times[step][last] - self._times[step][first] for step in self._returned]
        if not spans:
            return 0.0, 0.0, 0.0
        return min(spans), max(spans), statistics.mean(spans)
