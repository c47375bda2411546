"""The loss scale is `loss_scaling`, times a factor that automatic loss scaling adjusts."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from ipukeras.compiler_core import LossScale, Report
from ipukeras.poptorch._errors import Error
from ipukeras.poptorch.forward.casting import PRODUCTS, tensors_in
from ipukeras.poptorch.forward.forward_pass import Observer

_FLOAT16_MAX = 65504.0
_FACTOR_BOUNDS = (2.0**-16, 2.0**24)
MOST_SKIPS_IN_A_ROW = 64  # more than a fall from one bound to the other
_VIEWS = {
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("t", "transpose", "permute", "split", "chunk", "unbind", "__getitem__", "__get__"),
}
_ALL, _PRODUCTS_ONLY, _LISTED = range(3)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Holds PopART's `automaticLossScalingSettings`."""

    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: int = _ALL
    toTrackTensors: tuple[str, ...] = ()

    @classmethod
    def of(cls, session_options: Mapping[str, Any]) -> Self | None:
        prefix = "automaticLossScalingSettings."
        given = {
            key.removeprefix(prefix): getattr(value, "value", value)
            for key, value in session_options.items()
            if key.startswith(prefix)
        }
        return cls(**given) if given.pop("enabled", False) else None


class GradientCounter(Observer):
    """Counts the elements of one micro-batch's float16 gradients, and the large ones among them."""

    def __init__(self, settings: Settings, find_weight: Callable[[str], torch.Tensor]) -> None:
        self.counts: dict[str, Any] = {"large": 0.0, "all": 0.0}
        self._settings = settings
        self._seen: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._weights: list[Any] = []
        self.tracked = 0
        if settings.gradientTensorTrackingMethod == _LISTED:
            for name in settings.toTrackTensors:
                self._track(find_weight(name.removeprefix("Gradient___")))

    def after(self, func: Any, inputs: list[torch.Tensor], result: Any) -> None:
        method = self._settings.gradientTensorTrackingMethod
        if method == _ALL:
            made = [] if getattr(func, "__name__", "") in _VIEWS else tensors_in(result)
            for tensor in [tensor for tensor in inputs if tensor.is_leaf] + made:
                self._track(tensor)
        elif method == _PRODUCTS_ONLY and func in PRODUCTS:
            for tensor in inputs:
                self._track(tensor)

    def _track(self, tensor: torch.Tensor) -> None:
        has_half_gradient = tensor.dtype is torch.float16 and tensor.requires_grad
        if not has_half_gradient or id(tensor) in self._seen:
            return
        self._seen[id(tensor)] = tensor
        self.tracked += 1
        hook = tensor.register_hook(self._count)
        if tensor.is_leaf:
            self._weights.append(hook)

    def _count(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            edge = self._settings.binEdgeLocation * _FLOAT16_MAX
            self.counts["large"] = self.counts["large"] + (~(gradient.abs() < edge)).sum()
            self.counts["all"] += gradient.numel()

    def close(self) -> None:
        """Takes the hooks off the weights, which outlive the pass."""
        for hook in self._weights:
            hook.remove()


class Scale(LossScale):
    """`divisor` divides the loss before the backward pass, as `PostAndLoss` asks."""

    def __init__(self, settings: Settings | None, divisor: int, processes: int) -> None:
        self.loss_scaling = 1.0
        self.factor = 1.0
        self.is_dynamic = settings is not None
        self._settings, self._divisor, self._processes = settings, divisor, processes
        self._large = self._all = 0.0
        self._updates = self._skips = 0

    @property
    def value(self) -> float:  # type: ignore[override]
        return self.loss_scaling * self.factor / self._divisor

    def observe(self, report: Report) -> None:
        if self._settings is None:
            return
        counts = torch.tensor([report.sums["large"], report.sums["all"]], dtype=torch.float64)
        if self._processes > 1:
            torch.distributed.all_reduce(counts)
        self._large += counts[0].item()
        self._all += counts[1].item()
        self._updates += 1
        self._skips = 0 if report.applied else self._skips + 1
        if self._skips >= MOST_SKIPS_IN_A_ROW:
            raise Error(
                f"Automatic loss scaling skipped {self._skips} updates in a row: the loss or its "
                "gradients are not finite at any scale. The weights are those from before."
            )
        if report.applied and self._updates < self._settings.updatePeriod:
            return
        is_high = self._large > self._settings.thresholdUpperCountProportion * self._all
        factor = self.factor * (0.5 if is_high or not report.applied else 2)
        self.factor = min(max(factor, _FACTOR_BOUNDS[0]), _FACTOR_BOUNDS[1])
        self._large = self._all = 0.0
        self._updates = 0
