"""Keeps the optimizer's learning rate in step with the count of applied updates."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ipukeras import integrations
from ipukeras.compiler_core import require_one_of

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
# Unlike the others, these do not build on the present rate.
_OVERWRITING = (
    lr_scheduler.LambdaLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.CyclicLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)


def _checked(value: Any, source: str) -> float:
    if isinstance(value, (str, bool)) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{source} {value!r}: a learning rate is finite and not negative.")
    return float(value)


def _parts(scheduler: Any) -> list[Any]:
    """`SequentialLR` and `ChainedScheduler` hold others."""
    inner = vars(scheduler).get("_schedulers", ())
    return [scheduler, *(part for each in inner for part in _parts(each))]


def _peak(given: Any) -> float:
    if not callable(given) or hasattr(given, "initial_learning_rate"):
        return float(getattr(given, "initial_learning_rate", given))
    rates = []
    with contextlib.suppress(LookupError, ValueError, ArithmeticError):  # beyond its end
        for step in sorted({int(1.02**power) - 1 for power in range(700)}):
            rates.append(float(given(step)))
    return max(rates, default=0.0)


def _first_rates(optimizer: Optimizer) -> list[float]:
    """An optimizer that has been compiled before is known by the rates that it first had."""
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    return vars(optimizer).setdefault("first_rates", rates)


class LearningRate:
    """A number or a function sets the group that has that rate. The others keep their ratios.

    A list has one for each group.
    """

    def __init__(self, optimizer: Optimizer, given: Any, peers: Sequence[Optimizer] = ()) -> None:
        """`peers` are optimizers under the same `given`, to which it keeps its ratio too."""
        self.optimizer, self.is_given, self._peers = optimizer, given is not None, peers
        self._unread = [name for name in ("learning_rate", "lr") if name not in vars(optimizer)]
        self._each = given if isinstance(given, list) else []
        self._schedules = [each for each in self._each or [given] if callable(each)]
        self._start, self._length = 0, 0  # of the run, for schedules that span it
        self._custom_steps: int | None = None  # which those follow, in place of updates
        self.scheduler: LRScheduler | None = None
        self._ratios: list[float] = []
        self._written: list[float] = []
        self._factor = 1.0  # of group 0's rate to the one that is given
        if isinstance(given, LRScheduler):
            self.scheduler, self._schedules = self._own_scheduler(given), []
        for each in self._each or [given]:
            if isinstance(each, numbers.Real):
                _checked(each, "learning_rate is")
            elif not (callable(each) or (each is given and (each is None or self.scheduler))):
                raise TypeError(
                    f"learning_rate={each!r} must be a number, a function of the update count, a "
                    "dict of those by glob, or a torch LRScheduler."
                )
        if not self._each and not self._apply_scales() and self.is_given and not self.scheduler:
            self._factor = self._factor_for(given)
        if self._schedules or self._each:
            self._follow_function(0)
        elif isinstance(given, numbers.Real):
            self._write(float(given) * self._factor)

    @property
    def function(self) -> Callable[[int], float] | None:
        """Of the count of updates. With several, it is the first."""
        return functools.partial(self._at, self._schedules[0]) if self._schedules else None

    def _at(self, given: Any, updates: int) -> Any:
        if not getattr(given, "needs_length", False):
            return given(updates) if callable(given) else given
        if not self._length:
            return given.initial_learning_rate
        done = updates if self._custom_steps is None else self._custom_steps
        return given.over(self._length)(max(done - self._start, 0))

    @property
    def needs_length(self) -> bool:
        return any(getattr(each, "needs_length", False) for each in self._schedules)

    def span(self, start: int, length: int | None) -> None:
        """A run of `length` steps began when `start` had been made. Follow with `place`."""
        if self.needs_length and length is None:
            raise ValueError(
                "The schedule needs the run's length, but the data has none. Give fit max_updates "
                "or steps_per_epoch, or give the schedule its decay_steps and warmup_steps."
            )
        self._start, self._length = start, length or 0

    def place(self, updates: int, custom_steps: int | None) -> None:
        self._custom_steps = custom_steps
        if self.needs_length:
            self._follow_function(updates)

    def _apply_scales(self) -> bool:
        """Applies the factors that a library has left in the groups, for its own schedulers."""
        groups = self.optimizer.param_groups
        scales = integrations.rate_scales(self.optimizer)
        if len(set(scales)) == 1:
            return False
        if len({float(group.get("initial_lr", group["lr"])) for group in groups}) == 1:
            for group, scale in zip(groups, scales, strict=True):
                group.update({key: group[key] * scale for key in _RATES if key in group})
            for part in _parts(self.scheduler) if self.scheduler else ():
                for name in vars(part).keys() & {"base_lrs", "max_lrs"}:
                    rates = zip(getattr(part, name), scales, strict=True)
                    setattr(part, name, [rate * scale for rate, scale in rates])
        self._factor = scales[0]
        return True

    def _factor_for(self, given: Any) -> float:
        own = _first_rates(self.optimizer)
        every = [*own, *(rate for peer in self._peers for rate in _first_rates(peer))]
        if len(set(every)) == 1 or not own[0] or hasattr(self.optimizer, "first_group_leads"):
            return 1.0
        peak = _peak(given)
        if not peak:
            return 1.0
        # A warm-up may stop just short of its peak, and a function is only sampled.
        meant = {rate for rate in every if rate == peak} or {
            rate for rate in every if math.isclose(rate, peak, rel_tol=0.03)
        }
        earlier = vars(self.optimizer).get("leading_rate")  # of an earlier `compile`
        if len(meant) != 1 or earlier not in (None, *meant):
            advice = f"{earlier:g}, as before" if earlier else "one of those"
            raise ValueError(
                f"learning_rate reaches {peak:g}, but the optimizer's groups began with the rates "
                f"{', '.join(f'{rate:g}' for rate in dict.fromkeys(every))}, so it is unclear "
                f"which it stands for. Give {advice}; the other groups keep their ratios to it. To "
                "change all the rates, set model.learning_rate, or make a new optimizer."
            )
        leading = vars(self.optimizer)["leading_rate"] = meant.pop()
        return own[0] / leading

    @property
    def overwrites(self) -> bool:
        """Whether the next updates would undo a change to the rate."""
        parts = _parts(self.scheduler) if self.scheduler else ()
        return self.function is not None or any(isinstance(part, _OVERWRITING) for part in parts)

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

    def follow_assignment(self) -> None:
        """Keras's `optimizer.learning_rate = value` only makes an attribute in torch."""
        for name in self._unread:
            if name in vars(self.optimizer):
                self.set(vars(self.optimizer).pop(name))

    def _write(self, value: float) -> None:
        groups = self.optimizer.param_groups
        rates = [float(group["lr"]) for group in groups]
        if rates != self._written and (rates[0] or len(rates) != len(self._ratios)):
            self._ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]
        self._written = [value * ratio for ratio in self._ratios]
        for group, rate in zip(groups, self._written, strict=True):
            group["lr"] = rate

    def _follow_function(self, updates: int) -> None:
        source = f"At update {updates} the schedule gave"
        if not self._each:
            self._write(_checked(self._at(self._schedules[0], updates), source) * self._factor)
        for group, given in zip(self.optimizer.param_groups, self._each, strict=False):
            group["lr"] = _checked(self._at(given, updates), source)

    def advance(self, updates: int) -> None:
        """Call after each applied update, with the new count."""
        if self._schedules:
            self._follow_function(updates)
        elif self.scheduler is not None:
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        scheduler = self.scheduler.state_dict() if self.scheduler else None
        shares = {
            "ratios": self._ratios,
            "factor": self._factor,
            "run": [self._start, self._custom_steps],
        }
        return {**shares, "written": self._written, "scheduler": scheduler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The rates themselves come back with the optimizer's state."""
        self._ratios, self._written = list(state["ratios"]), list(state["written"])
        self._factor, (self._start, self._custom_steps) = state["factor"], state["run"]
        if self.scheduler and state["scheduler"] is not None:
            self.scheduler.load_state_dict(dict(state["scheduler"]))


class LearningRates(LearningRate):
    """Of several optimizers. Each follows its own count of updates; a new value scales them all."""

    def __init__(self, several: Any, given: Any, made_by_name: Sequence[str]) -> None:
        if isinstance(given, LRScheduler):
            owners = [name for name, each in several.items() if each is given.optimizer]
            given = {(owners or list(several))[0]: given}
        self.given = given
        if isinstance(given, Mapping):
            for name in given:
                require_one_of("learning_rate", name, several)
            self.each = {name: LearningRate(one, given.get(name)) for name, one in several.items()}
        else:
            peers = {name: one for name, one in several.items() if name not in made_by_name}
            self.each = {
                name: LearningRate(one, given, list(peers.values()) if name in peers else ())
                for name, one in several.items()
            }
        super().__init__(several, None)

    @property
    def overwrites(self) -> bool:
        return any(rate.overwrites for rate in self.each.values())

    def set(self, value: float) -> None:
        for rate in self.each.values():
            if rate.function is not None:
                rate.set(value)  # which refuses
        super().set(value)

    def follow_assignment(self) -> None:
        super().follow_assignment()
        for rate in self.each.values():
            rate.follow_assignment()
