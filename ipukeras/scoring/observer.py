"""The base of the metrics that are shown each batch's outputs."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ipukeras import integrations
from ipukeras.compiler_core import trees
from ipukeras.inspection.broadcasting import TargetShapes
from ipukeras.scoring import target_checks


class Observer:
    """Is shown each batch's detached outputs. This base wraps a library's metric object."""

    reads_logits = False
    batches: int | None = None  # that an epoch will have, if known

    def __init__(self, metric: Any, class_axis: int = 1) -> None:
        self.metric, self._class_axis = metric, class_axis
        self.higher_is_better: bool | None = getattr(metric, "higher_is_better", None)
        self.validation_only: bool = getattr(metric, "validation_only", False)
        self._shapes = TargetShapes()

    def for_training(self) -> "Observer":
        """Validation may run in mid-epoch, so training needs state of its own."""
        return copy.deepcopy(self)

    def reset(self) -> None:
        self.metric.reset()

    def target_for(self, function: Callable[..., Any], output: Any, target: Any) -> Any:
        """Returns `target` as it is, unless `function` would fail on that or broadcast it."""
        is_needed = self._shapes.need_matching(function, output, target)
        return target_checks.matched(output, target) if is_needed else target

    def update(self, output: Any, target: Any, rows: int) -> None:
        if tensors := trees.flatten(output)[0]:
            self.metric.to(tensors[0].device)
        output = output[None] if isinstance(output, Tensor) and not output.ndim else output
        target = self.target_for(self.metric.update, output, target)
        integrations.MetricObject(self.metric).update(output, target, self._class_axis)

    def result(self) -> Any:
        return integrations.MetricObject(self.metric).compute()

    def direction(self, key: str) -> bool | None:
        """Returns whether that key of a dict result should rise."""
        if integrations.is_metric_object(self.metric):
            return integrations.MetricObject(self.metric).higher_is_better(key)
        return self.higher_is_better

    def state_dict(self) -> dict[str, Any]:
        return {"parts": integrations.MetricObject(self.metric).state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        integrations.MetricObject(self.metric).load_state(state["parts"])
