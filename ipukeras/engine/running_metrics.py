"""The running loss and metrics of an epoch, exact over all its rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras import logged
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import Numbers, Report, add_numbers, indices, log, trees, uploaded
from ipukeras.data import Batch
from ipukeras.scoring import heads, metrics
from ipukeras.scoring.heads import Key, Metric
from ipukeras.scoring.objectives import Scoring

_CPU = torch.device("cpu")
_LARGE_OUTPUT = 2**20
_GROWTH = 1.05  # of the count of batches, between two such workings-out


def _flattened(name: str, value: Any, stem: str) -> Logs:
    if isinstance(value, Mapping):
        parts = [_flattened(f"{stem}{key}", item, f"{stem}{key}_") for key, item in value.items()]
        return {key: item for part in parts for key, item in part.items()}
    if isinstance(value, tuple):
        return _flattened(name, dict(enumerate(value)), f"{name}_")
    values = torch.as_tensor(value, dtype=torch.float64)
    if values.numel() == 1:
        return {name: values.item()}
    if values.ndim == 1:
        return {f"{name}_{number}": item for number, item in enumerate(values.tolist())}
    return {name: values.tolist()}


class RunningMetrics:
    """`directions` gets, for each key that an observer has logged, whether it should rise."""

    def __init__(
        self,
        scoring: Scoring,
        measured: Sequence[Metric],
        directions: dict[str, bool | None],
        batches: int | None = None,
    ) -> None:
        self.scoring, self._directions = scoring, directions
        self.measured = [
            each._replace(metric=each.metric.for_training())
            if scoring.trains and isinstance(each.metric, metrics.Observer)
            else each
            for each in measured
        ]
        self._observers = [m for m in self.measured if isinstance(m.metric, metrics.Observer)]
        self._device = _CPU  # of the outputs that those are shown
        for each in self._observers:
            each.metric.batches = batches
        self.reset()

    def reset(self) -> None:
        self.sums: dict[str, float] = {}
        self.denominators: dict[str, float] = {}
        self._term_weights: dict[str, float] = {}
        self._batches = self._scored_at = 0
        self._scores: Logs = {}
        for each in self._observers:
            each.metric.reset()

    def release(self) -> None:
        """Frees the rows that functions have kept. The user's metric objects keep their state."""
        for each in self._observers:
            if isinstance(each.metric, metrics.Function):
                each.metric.reset()

    def add(
        self, report: Report, batch: Batch, parts: Sequence[Batch], whole: Batch | None = None
    ) -> None:
        """If `batch` has only rank 0's rows, `whole` may have the targets of all."""
        if report.denominators and not self.denominators:
            self._term_weights = self.scoring.term_weights(batch)
        for totals, numbers in ((self.sums, report.sums), (self.denominators, report.denominators)):
            for name, number in numbers.items():
                totals[name] = totals.get(name, 0.0) + number
        self._batches, batch = self._batches + 1, whole or batch
        for _, key, observer in self._present(self._observers) if self._observers else ():
            outputs = [each[self.scoring.shown.index(key)] for each in report.outputs]
            if not (is_function := isinstance(observer, metrics.Function)):
                outputs = [heads.scores(output, None) for output in outputs]
            pairs = list(zip(outputs, parts, strict=True))
            is_whole = len(parts) > 1 and batch.rows == sum(part.rows for part in parts)
            if is_whole and all(isinstance(o, Tensor) and o.ndim for o in outputs):
                pairs = [(torch.cat(outputs), batch)]
            for output, part in pairs:
                target = part.target if is_function else self.scoring.aligned_target(part)
                if isinstance(observer, metrics.Score) and isinstance(output, Tensor):
                    # One wait, where its selections and counts would each be one.
                    is_small = output.numel() < _LARGE_OUTPUT or output.device.type == "mps"
                    output = output.cpu() if is_small else output
                target = _beside(output, target, key)
                output = self.scoring.as_read_by(observer, output, target, key)
                self._device = next((t.device for t in trees.flatten(output)[0]), self._device)
                with indices.checked(self._device):
                    observer.update(output, target, part.rows)

    def add_logged(self, sums: Numbers) -> None:
        add_numbers(self.sums, sums)

    @property
    def can_lag(self) -> bool:
        """Whether a batch may be added after later ones have run. The user's code could tell."""
        return all(isinstance(each.metric, metrics.Score) for each in self._observers)

    @property
    def has_scores(self) -> bool:
        """Whether the metrics have seen a batch."""
        return bool(self._batches or self.denominators)

    def _present(self, measured: Sequence[Metric]) -> Sequence[Metric]:
        absent = self.scoring.absent
        return [each for each in measured if each.key not in absent] if absent else measured

    def logs(self, cheap: bool = False, is_final: bool = True) -> Logs:
        """`cheap` leaves out the metrics that would have to go through the epoch's outputs.

        Before the end those are worked out ever more rarely, or the cost would be quadratic.
        """
        own = logged.means(self.sums)
        if not self.has_scores:
            return own
        # Without a loss, what a step of one's own returns comes first.
        logs: Logs = {"loss": 0} if self.denominators else dict(own)
        sums = self.sums
        for name, count in self.denominators.items():
            weighted = sums.get(f"{name}/weighted", sums[name] * self._term_weights.get(name, 1.0))
            logs["loss"] += weighted / (count or 1)
            if name != "loss":
                logs[name] = sums[name] / (count or 1)
        is_due = not cheap and (is_final or self._batches > self._scored_at * _GROWTH)
        if is_due and self._observers:
            self._scored_at = self._batches
            observers = self._present(self._observers)
            with indices.checked(self._device):
                self._scores = {each.name: _result(each.metric, is_final) for each in observers}
        for name, key, metric in self._present(self.measured):
            if isinstance(metric, metrics.Additive):
                count = self.sums[f"{name}/count"]
                logs[name] = (
                    metric.finish(self.sums[f"{name}/total"] / count) if count else math.nan
                )
            elif not cheap:
                self._log(logs, Metric(name, key, metric), self._scores[name])
        return logs | own

    def _log(self, logs: Logs, measured: Metric, result: Any) -> None:
        """A key of a dict result that another value has is prefixed with the metric's name."""
        stem = heads.prefix(measured.key)
        taken = {*logs, *(each.name for each in self.measured if each.name != measured.name)}
        for name, value in _flattened(measured.name, result, stem).items():
            key = f"{measured.name}_{name}" if name in taken else name
            logs[key], self._directions[key] = value, measured.metric.direction(name[len(stem) :])

    def state_dict(self) -> dict[str, Any]:
        return {
            "sums": dict(self.sums),
            "denominators": dict(self.denominators),
            "term_weights": dict(self._term_weights),
            "has_scores": self.has_scores,
            "observers": [each.metric.state_dict() for each in self._observers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums, self.denominators = dict(state["sums"]), dict(state["denominators"])
        self._term_weights = dict(state["term_weights"])
        self._batches = int(state.get("has_scores", False))
        for each, saved in zip(self._observers, state["observers"], strict=True):
            each.metric.load_state_dict(saved)


def _result(observer: metrics.Observer, is_final: bool) -> Any:
    """A score may not exist yet for the first few rows, as when they are all of one class."""
    if is_final:
        return observer.result()
    with log.tolerating("a metric fails on the rows so far"):
        return observer.result()
    return math.nan


def _beside(output: Any, target: Any, key: Key) -> Any:
    """Returns that output's target, on the output's device."""
    target = heads.pick(target, key, "target")
    if tensors := trees.flatten(output)[0]:
        target = trees.map_tensors(lambda tensor: uploaded(tensor, tensors[0].device), target)
    return target
