"""Drives a torchmetrics object, and stores its state."""

import copy
from typing import Any

from torch import Tensor

from ipukeras.integrations.base import is_instance

# Wrappers such as `Running` keep these outside `metric_state`.
_OTHER_STATE = ("_num_vals_seen", "min_val", "max_val")
_OF_CLASSES = ("torchmetrics.classification.", "torchmetrics.segmentation.")


def is_metric_object(given: Any) -> bool:
    return is_instance(given, "torchmetrics", "Metric", "MetricCollection")


def _has_classes_on_axis_1(metric: Any) -> bool:
    is_stock = type(metric).update.__module__.startswith(_OF_CLASSES)
    return is_stock and (hasattr(metric, "num_classes") or hasattr(metric, "num_labels"))


class MetricObject:
    def __init__(self, metric: Any) -> None:
        self._metric = metric
        self._parts = [m for m in metric.modules() if is_instance(m, "torchmetrics", "Metric")]

    def update(self, output: Any, target: Any, class_axis: int) -> None:
        """The library's metrics of classes read those on axis 1, and others, on the last axis."""
        if class_axis == 1 or not (isinstance(output, Tensor) and output.ndim > 2):
            self._metric.update(output, target)
        elif is_instance(self._metric, "torchmetrics", "MetricCollection"):
            for member in self._metric.values():
                MetricObject(member).update(output, target, class_axis)
        elif any(map(_has_classes_on_axis_1, self._parts)):
            is_dense = isinstance(target, Tensor) and target.shape == output.shape
            moved = target.movedim(class_axis, 1) if is_dense else target
            self._metric.update(output.movedim(class_axis, 1), moved)
        else:
            self._metric.update(output, target)

    def compute(self) -> Any:
        # Every output arrives in this process, so gathering from the others would wait for ever.
        before = [part.distributed_available_fn for part in self._parts]
        try:
            for part in self._parts:
                part.distributed_available_fn = lambda: False
            return self._metric.compute()
        finally:
            for part, is_distributed in zip(self._parts, before, strict=True):
                part.distributed_available_fn = is_distributed

    def higher_is_better(self, key: str) -> bool | None:
        """Returns whether that key of a dict result should rise."""
        is_collection = is_instance(self._metric, "torchmetrics", "MetricCollection")
        metric = dict(self._metric.items()).get(key) if is_collection else self._metric
        return getattr(metric, "higher_is_better", None)

    def state(self) -> list[dict[str, Any]]:
        states = [
            part.metric_state | {n: getattr(part, n) for n in _OTHER_STATE if hasattr(part, n)}
            for part in self._parts
        ]
        # The lists of batches are not copied, so that a backup can tell which it has stored.
        return [
            {
                n: value if isinstance(value, list) else copy.deepcopy(value)
                for n, value in s.items()
            }
            for s in states
        ]

    def load_state(self, states: list[dict[str, Any]]) -> None:
        for part, values in zip(self._parts, copy.deepcopy(states), strict=True):
            for name, value in values.items():
                setattr(part, name, value)
            part._update_count = 1  # or computing would warn that nothing was seen
