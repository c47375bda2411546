"""Keeps the optimizer's learning rate in step with the count of applied updates."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


def _checked(value: Any, source: str) -> float:
    if isinstance(value, (str, bool)) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{source} {value!r}: a learning rate is finite and not negative.")
    return float(value)


class LearningRate:
    """A number or a function sets group 0, and the other groups keep their ratio to it."""

    def __init__(self, optimizer: Optimizer, given: Any) -> None:
        self.optimizer = optimizer
        self.function: Callable[[int], float] | None = None
        self.scheduler: LRScheduler | None = None
        self._ratios: list[float] = []
        self._written: list[float] = []
        if isinstance(given, LRScheduler):
            self.scheduler = self._own_scheduler(given)
        elif callable(given):
            self.function = given
            self._follow_function(0)
        elif isinstance(given, numbers.Real):
            self._write(_checked(given, "learning_rate is"))
        elif given is not None:
            raise TypeError(
                f"learning_rate={given!r} must be a number, a function of the update count, "
                "or a torch LRScheduler."
            )

    def _own_scheduler(self, scheduler: LRScheduler) -> LRScheduler:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError(
                "learning_rate: torch's ReduceLROnPlateau needs a metric at each step. Pass "
                "ipukeras.callbacks.ReduceLROnPlateau to fit instead."
            )
        if scheduler.optimizer is not self.optimizer:
            raise ValueError(
                "learning_rate is a scheduler of another optimizer. Pass that one as optimizer=."
            )
        return scheduler

    @property
    def value(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def set(self, value: float) -> None:
        if self.function is not None:
            raise ValueError(
                "The learning rate follows the schedule given to compile, so it cannot be set. "
                "Compile with a number, or drop the callback that sets it."
            )
        self._write(_checked(value, "The new rate is"))

    def _write(self, value: float) -> None:
        groups = self.optimizer.param_groups
        rates = [float(group["lr"]) for group in groups]
        if rates != self._written and (rates[0] or len(rates) != len(self._ratios)):
            self._ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]
        self._written = [value * ratio for ratio in self._ratios]
        for group, rate in zip(groups, self._written, strict=True):
            group["lr"] = rate

    def _follow_function(self, updates: int) -> None:
        assert self.function is not None
        self._write(_checked(self.function(updates), f"At update {updates} the schedule gave"))

    def advance(self, updates: int) -> None:
        """Call after each applied update, with the new count."""
        if self.function is not None:
            self._follow_function(updates)
        elif self.scheduler is not None:
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        scheduler = self.scheduler.state_dict() if self.scheduler else None
        return {"ratios": self._ratios, "written": self._written, "scheduler": scheduler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The rates themselves come back with the optimizer's state."""
        self._ratios, self._written = list(state["ratios"]), list(state["written"])
        if self.scheduler and state["scheduler"] is not None:
            self.scheduler.load_state_dict(dict(state["scheduler"]))
