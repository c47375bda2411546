"""Learning-rate schedules: functions of the count of applied updates.

Each rises in a straight line to `initial_learning_rate` over `warmup_steps`, and then decays. With
a fraction as `warmup_steps`, or without `decay_steps`, it spans each `fit` from start to end.
"""

import dataclasses
import functools
import math
from typing import Any

from ipukeras.compiler_core import require_count

__all__ = ["CosineDecay", "ExponentialDecay", "LinearDecay", "StepDecay"]


class _Schedule:
    initial_learning_rate: float
    warmup_steps: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_open = (name, value) == ("decay_steps", None) and not isinstance(
                self, ExponentialDecay
            )
            if is_open or (name == "warmup_steps" and isinstance(value, float) and 0 <= value < 1):
                continue
            if name in ("decay_steps", "step_size", "warmup_steps"):
                require_count(name, value, least=0 if name == "warmup_steps" else 1)
            elif not 0 <= value < math.inf:
                raise ValueError(f"{name}={value!r} must be a finite number, and not negative.")

    @property
    def needs_length(self) -> bool:
        return 0 < self.warmup_steps < 1 or getattr(self, "decay_steps", 1) is None

    def over(self, updates: int) -> Any:
        """This schedule for a run of that many updates."""
        return _over(self, updates)

    def __call__(self, step: int) -> float:
        if self.needs_length:
            raise ValueError("The schedule needs the run's length. Call schedule.over(updates).")
        if step < self.warmup_steps:
            # The first update already has a rate above zero, so it is not wasted.
            return self.initial_learning_rate * (step + 1) / self.warmup_steps
        return self._decayed(step - int(self.warmup_steps))

    def _decayed(self, step: int) -> float:
        raise NotImplementedError


@functools.lru_cache(64)
def _over(schedule: Any, updates: int) -> Any:
    warmup = schedule.warmup_steps
    lengths = {"warmup_steps": int(warmup * updates if warmup < 1 else warmup)}
    if getattr(schedule, "decay_steps", 1) is None:
        lengths["decay_steps"] = max(updates - lengths["warmup_steps"], 1)
    return dataclasses.replace(schedule, **lengths)


@dataclasses.dataclass(frozen=True)
class CosineDecay(_Schedule):
    """Half a cosine, down to `alpha` times the initial rate."""

    initial_learning_rate: float
    decay_steps: int | None = None
    alpha: float = 0.0
    warmup_steps: float = 0

    def _decayed(self, step: int) -> float:
        cosine = (1 + math.cos(math.pi * min(step / (self.decay_steps or 1), 1))) / 2
        return self.initial_learning_rate * (self.alpha + (1 - self.alpha) * cosine)


@dataclasses.dataclass(frozen=True)
class LinearDecay(_Schedule):
    """A straight line, down to `end_learning_rate`."""

    initial_learning_rate: float
    decay_steps: int | None = None
    end_learning_rate: float = 0.0
    warmup_steps: float = 0

    def _decayed(self, step: int) -> float:
        done = min(step / (self.decay_steps or 1), 1)
        return self.initial_learning_rate * (1 - done) + self.end_learning_rate * done


@dataclasses.dataclass(frozen=True)
class StepDecay(_Schedule):
    """Multiplies the rate by `factor` after every `step_size` updates."""

    initial_learning_rate: float
    step_size: int
    factor: float = 0.1
    warmup_steps: float = 0

    def _decayed(self, step: int) -> float:
        return self.initial_learning_rate * self.factor ** (step // self.step_size)


@dataclasses.dataclass(frozen=True)
class ExponentialDecay(_Schedule):
    """Multiplies the rate by `decay_rate` every `decay_steps`, smoothly unless `staircase`."""

    initial_learning_rate: float
    decay_steps: int
    decay_rate: float
    staircase: bool = False
    warmup_steps: float = 0

    def _decayed(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate * self.decay_rate**periods
