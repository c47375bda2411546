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
        """Gives a schedule that spans each `fit` a fixed length, as `train_on_batch` needs.

        Args:
            updates: The length of the run.

        Example:
            rate = ik.schedules.CosineDecay(1e-3, warmup_steps=0.1).over(1000)
        """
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
    """A learning rate that falls by half a cosine.

    Args:
        initial_learning_rate: The rate at the end of the warm-up.
        decay_steps: The updates of the decay. None spans each `fit`.
        alpha: The final rate, as a share of the initial one.
        warmup_steps: The updates of a linear warm-up, or below 1 their share of the run.

    Example:
        rate = ik.schedules.CosineDecay(1e-3, warmup_steps=0.1)
        model.compile("adam", "crossentropy", learning_rate=rate)
    """

    initial_learning_rate: float
    decay_steps: int | None = None
    alpha: float = 0.0
    warmup_steps: float = 0

    def _decayed(self, step: int) -> float:
        cosine = (1 + math.cos(math.pi * min(step / (self.decay_steps or 1), 1))) / 2
        return self.initial_learning_rate * (self.alpha + (1 - self.alpha) * cosine)


@dataclasses.dataclass(frozen=True)
class LinearDecay(_Schedule):
    """A learning rate that falls in a straight line.

    Args:
        initial_learning_rate: The rate at the end of the warm-up.
        decay_steps: The updates of the decay. None spans each `fit`.
        end_learning_rate: The final rate.
        warmup_steps: The updates of a linear warm-up, or below 1 their share of the run.

    Example:
        rate = ik.schedules.LinearDecay(1e-3, warmup_steps=0.1)
        model.compile("adam", "crossentropy", learning_rate=rate)
    """

    initial_learning_rate: float
    decay_steps: int | None = None
    end_learning_rate: float = 0.0
    warmup_steps: float = 0

    def _decayed(self, step: int) -> float:
        done = min(step / (self.decay_steps or 1), 1)
        return self.initial_learning_rate * (1 - done) + self.end_learning_rate * done


@dataclasses.dataclass(frozen=True)
class StepDecay(_Schedule):
    """A learning rate that falls in steps.

    Args:
        initial_learning_rate: The rate at the end of the warm-up.
        step_size: The updates between two steps.
        factor: What each step multiplies the rate by.
        warmup_steps: The updates of a linear warm-up, or below 1 their share of the run.

    Example:
        rate = ik.schedules.StepDecay(1e-3, step_size=1000)
        model.compile("adam", "crossentropy", learning_rate=rate)
    """

    initial_learning_rate: float
    step_size: int
    factor: float = 0.1
    warmup_steps: float = 0

    def _decayed(self, step: int) -> float:
        return self.initial_learning_rate * self.factor ** (step // self.step_size)


@dataclasses.dataclass(frozen=True)
class ExponentialDecay(_Schedule):
    """A learning rate that falls by a constant factor.

    Args:
        initial_learning_rate: The rate at the end of the warm-up.
        decay_steps: The updates in which it falls by `decay_rate`.
        decay_rate: That factor.
        staircase: Fall in steps, and not smoothly.
        warmup_steps: The updates of a linear warm-up, or below 1 their share of the run.

    Example:
        rate = ik.schedules.ExponentialDecay(1e-3, 1000, 0.9)
        model.compile("adam", "crossentropy", learning_rate=rate)
    """

    initial_learning_rate: float
    decay_steps: int
    decay_rate: float
    staircase: bool = False
    warmup_steps: float = 0

    def _decayed(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate * self.decay_rate**periods
