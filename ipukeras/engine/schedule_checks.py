"""Refuses, before the first update, a run that would fail or have whole epochs at a rate of 0."""

import warnings

from torch.optim import lr_scheduler

from ipukeras.compiler_core import disposable, log, torch_private
from ipukeras.engine.learning_rate import LearningRate

_MOST_TRIED = 20_000  # updates of a torch scheduler, which cannot skip ahead
_VANISHING = 1e-9  # of the greatest rate: a hundredth of what float32 can tell from nothing
_BY_EPOCH = (
    "To step it once an epoch, pass it to fit as "
    "ipukeras.callbacks.LearningRateScheduler(scheduler); otherwise give its lengths in updates."
)


def _rates_ahead(rate: LearningRate, done: int, updates: int) -> list[float]:
    """Returns the greatest rate at each of the next updates, from a copy of the scheduler."""
    rates = []
    with (
        log.tolerating("a copy of the scheduler fails"),
        warnings.catch_warnings(action="ignore"),
        disposable(rate) as copies,
    ):
        trial = copies.of(rate)
        for count in range(done + 1, done + updates + 1):
            rates.append(max(each or 0 for each in trial.rates))
            trial.advance(count)
    return rates


def require_learning(
    rate: LearningRate, done: int, steps: int, epochs: int, may_stop: bool
) -> None:
    """`done` updates lie behind, and `epochs` of `steps` ahead; with `may_stop`, at most."""
    last = 0 if may_stop else steps * (epochs - 1)  # where the last sure epoch begins
    scheduler, function = rate.scheduler and rate.scheduler.inner, rate.function
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        left = scheduler.total_steps - scheduler.last_epoch
        if left < last + steps:
            raise ValueError(
                f"The scheduler ends after {left} of this run's {last + steps} updates. {_BY_EPOCH}"
            )
    if function is not None:
        is_zero = not any(map(function, range(done + last, done + last + steps)))
        has_ended = is_zero and any(map(function, range(steps)))
    elif scheduler is not None and rate.value is not None and last + steps <= _MOST_TRIED:
        rates, groups = _rates_ahead(rate, done, last + steps), rate.optimizer.param_groups
        greatest = max([0, *rates, *(float(group.get("initial_lr") or 0) for group in groups)])
        ending = max(rates[last:], default=greatest)
        if steps > 1 and 0 < ending <= _VANISHING * greatest:  # so updates and epochs differ
            raise ValueError(
                f"learning_rate is stepped after each update, and would fall from {greatest:g} to "
                f"{ending:g} by update {done + last}, where no weight moves any more. {_BY_EPOCH}"
            )
        has_ended = greatest > 0 and ending == 0
    else:
        return
    if has_ended:
        raise ValueError(
            f"The schedule has ended by update {done + last}, so whole epochs would run at a "
            f"learning rate of 0. Call compile with a learning_rate for this run's "
            f"{steps * epochs} updates, or train fewer epochs. A schedule counts updates, not "
            "epochs."
        )


def require_stepped(rate: LearningRate) -> None:
    """Refuses a run in which nothing could step a scheduler that has only just begun a warm-up."""
    peaks = [group.get("initial_lr") for group in rate.optimizer.param_groups]
    lowered = [a < b for a, b in zip(rate.rates, peaks, strict=True) if a is not None and b]
    is_lowered = bool(lowered) and all(lowered)
    is_new = torch_private.awaits_first_scheduled_step(rate.optimizer) and not rate.optimizer.state
    if not rate.is_given and is_lowered and is_new:
        raise ValueError(
            f"A scheduler has set the optimizer's rate to {rate.value:g}, where it would stay. "
            "Pass the scheduler to compile as learning_rate=, or pass a number."
        )
