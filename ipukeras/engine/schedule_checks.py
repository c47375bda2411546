"""Refuses, before the first update, a schedule under which a run would learn little or nothing."""

import copy
import warnings
from typing import Any

from torch.optim import lr_scheduler

from ipukeras.engine.learning_rate import LearningRate

_SPENT = 1e-9  # of the greatest rate
_MOST_REHEARSED = 20_000  # updates of a torch scheduler
_BY_EPOCH = (
    "To step it once an epoch, pass it to fit as "
    "ipukeras.callbacks.LearningRateScheduler(scheduler); otherwise give its lengths in updates."
)


def _rehearsed(rate: LearningRate, updates: int) -> list[float]:
    """The greatest rate at each of the next updates, from a copy of the scheduler."""
    optimizer: Any = object.__new__(type(rate.optimizer))
    groups = [copy.deepcopy({**group, "params": []}) for group in rate.optimizer.param_groups]
    vars(optimizer).update(vars(rate.optimizer), param_groups=groups)
    rates = []
    try:
        scheduler: Any = copy.deepcopy(rate.scheduler, {id(rate.optimizer): optimizer})
        with warnings.catch_warnings(action="ignore"):
            for _ in range(min(updates, _MOST_REHEARSED)):
                rates.append(max(float(group["lr"]) for group in groups))
                scheduler.step()
    except Exception as error:
        if "Tried to step" in str(error):  # OneCycleLR's end
            raise ValueError(
                f"The scheduler ends after {len(rates)} of this run's {updates} updates. "
                f"{_BY_EPOCH}"
            ) from None
    return rates


def require_learning(
    rate: LearningRate, done: int, steps: int, epochs: int, may_stop: bool
) -> None:
    """`done` updates lie behind, and `epochs` of `steps` ahead; with `may_stop`, at most."""
    last = 0 if may_stop else steps * (epochs - 1)  # where the last sure epoch begins
    if rate.function is not None:
        places = (0, steps // 2, steps - 1)
        rates = [float(rate.function(at)) for at in (*places, *(done + last + n for n in places))]
        greatest, ending = max(rates[:3]), max(rates[3:])
    elif rate.scheduler is not None:
        rates = _rehearsed(rate, last + steps if epochs == 1 or not may_stop else steps)
        early = rates[: min(epochs, steps * epochs // 10) + 1]
        is_cyclic = isinstance(rate.scheduler, lr_scheduler.CyclicLR)
        if not (done or is_cyclic) and early and early[-1] < max(early) / 2:
            raise ValueError(
                f"learning_rate is stepped after each update, and would fall from {max(early):g} "
                f"to {early[-1]:g} in the first {len(early) - 1} of {steps * epochs}. {_BY_EPOCH}"
            )
        groups = rate.optimizer.param_groups
        greatest = max(*rates, *(float(group.get("initial_lr", 0)) for group in groups), 0)
        ending = max(rates[-steps:], default=greatest)
    else:
        return
    if greatest > 0 and ending <= _SPENT * greatest:
        raise ValueError(
            f"The schedule has ended by update {done + last}, so whole epochs would run at a "
            f"learning rate of {ending:g}. Call compile with a learning_rate for this run's "
            f"{steps * epochs} updates, or train fewer epochs. A schedule counts updates, not "
            "epochs."
        )


def require_stepped(rate: LearningRate) -> None:
    """For a run in which nothing could step a scheduler that has begun a warm-up."""
    groups = rate.optimizer.param_groups
    if not rate.is_given and all(each.get("lr", 0) < each.get("initial_lr", 0) for each in groups):
        raise ValueError(
            f"A scheduler has set the optimizer's rate to {rate.value:g}, where it would stay. "
            "Pass the scheduler to compile as learning_rate=, or pass a number."
        )
