"""Keeps the optimizer's learning rate in step with the count of applied updates.

Whatever reads or writes a group's rate does so here. A rate may be a number, a tensor, 0 or None.
"""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ipukeras import integrations
from ipukeras.compiler_core import as_number, require_one_of

Rates = list[float | None]  # of each group
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


def _checked(value: Any, source: str) -> float:
    if isinstance(value, str | bool | None) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{source} {value!r}: a learning rate is finite and not negative.")
    return float(value)


def _rates_of(optimizer: Optimizer) -> Rates:
    return [
        None
        if group.get("lr") is None or integrations.chooses_own_rate(group)
        else float(group["lr"])
        for group in optimizer.param_groups
    ]


def _takes_rate(optimizer: Optimizer) -> bool:
    return not all(map(integrations.chooses_own_rate, optimizer.param_groups))


def _peak(given: Any) -> float:
    """Our own schedules tell theirs. Another's `initial_learning_rate` may begin a warm-up."""
    if not callable(given) or hasattr(given, "needs_length"):
        return float(getattr(given, "initial_learning_rate", given))
    rates = []
    with contextlib.suppress(LookupError, ValueError, ArithmeticError):  # beyond its end
        for step in sorted({int(1.02**power) - 1 for power in range(700)}):
            rates.append(float(given(step)))
    return max(rates, default=0.0)


def _first_rates(optimizer: Optimizer) -> list[float]:
    """Returns those above 0. An optimizer that was compiled before is known by its first rates."""
    rates = vars(optimizer).setdefault("first_rates", _rates_of(optimizer))
    return [rate for rate in rates if rate]


class LearningRate:
    """A number or a function sets the group that has that rate. The others keep their ratios.

    So a group at 0 stays there, unless all are. A list has one for each group.
    """

    def __init__(self, optimizer: Optimizer, given: Any, peers: Sequence[Optimizer] = ()) -> None:
        """`peers` are optimizers under the same `given`, to which it keeps its ratio too."""
        self.optimizer, self.is_given, self._peers = optimizer, given is not None, peers
        self._unread = [name for name in ("learning_rate", "lr") if name not in vars(optimizer)]
        self._start, self._length = 0, 0  # of the run, for schedules that span it
        self._custom_steps: int | None = None  # which those follow, in place of updates
        self._ratios: list[float] = []
        self._written: Rates = []
        self._factor = 1.0  # of the leading group's rate to the one that is given
        self.scheduler: integrations.Scheduler | None = None  # that follows each update
        self.by_epoch: list[Any] = []  # schedulers that `fit` gives to its callback
        has_scales = not isinstance(given, list) and self._apply_scales()
        if scheduler := self.adopt(given, "learning_rate"):
            if scheduler.counts_epochs:
                self.by_epoch = [given]
            else:
                self.scheduler = scheduler
            given = None
        given = as_number(given)
        self._each = list(map(as_number, given)) if isinstance(given, list) else []
        self._schedules = [each for each in self._each or [given] if callable(each)]
        if given is None:
            return
        for each in self._each or [given]:
            if isinstance(each, numbers.Real):
                _checked(each, "learning_rate is")
            elif not callable(each):
                raise TypeError(
                    f"learning_rate={each!r} must be a number, a function of the update count, a "
                    "dict of those by glob, or a scheduler."
                )
        self._require_settable()
        if not self._each and not has_scales:
            self._factor = self._factor_for(given)
        if self._schedules or self._each:
            self._follow_function(0)
        else:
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

    def stretch(self, length: int | None, updates: int) -> None:
        """Gives the run that is under way another length."""
        self.span(self._start, length)
        self.place(updates, self._custom_steps)

    def place(self, updates: int, custom_steps: int | None) -> None:
        self._custom_steps = custom_steps
        if self.needs_length:
            self._follow_function(updates)

    def _apply_scales(self) -> bool:
        """Applies the factors that a library has left in the groups, for its own schedulers."""
        groups = self.optimizer.param_groups
        scales = integrations.rate_scales(self.optimizer)
        if len(set(scales)) == 1 or None in self.rates:
            return False
        if len(set(self.rates)) == len({float(each.get("initial_lr", 0)) for each in groups}) == 1:
            for group, scale in zip(groups, scales, strict=True):
                group.update({key: group[key] * scale for key in _RATES if key in group})
            vars(self.optimizer)["applied_scales"] = scales
        self._factor = next(filter(None, scales))
        return True

    def _factor_for(self, given: Any) -> float:
        own = _first_rates(self.optimizer)
        every = [*own, *(rate for peer in self._peers for rate in _first_rates(peer))]
        if every and not own:
            return 0.0
        if len(set(every)) <= 1 or hasattr(self.optimizer, "first_group_leads"):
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
        return bool(self._schedules or (self.scheduler and self.scheduler.overwrites))

    def adopt(self, given: Any, argument: str) -> integrations.Scheduler | None:
        """Returns what drives `given`, if that is a scheduler."""
        if (scheduler := integrations.as_scheduler(given)) is None:
            return None
        if not scheduler.drives(self.optimizer):
            raise ValueError(
                f"{argument} is a scheduler of another optimizer. Give that one to compile."
            )
        if scales := vars(self.optimizer).get("applied_scales"):
            scheduler.follow_scales(scales)
        return scheduler

    @property
    def rates(self) -> Rates:
        """Those of the groups. None stands for a group whose optimizer chooses its rate."""
        return _rates_of(self.optimizer)

    @rates.setter
    def rates(self, rates: Rates) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            if rate is not None:
                old = group.get("lr")  # groups may share a tensor, so none is written to
                group["lr"] = torch.full_like(old, rate) if torch.is_tensor(old) else rate

    @property
    def value(self) -> float | None:
        """The rate of the leading group: the first that is above 0, for as long as it stays so."""
        rates = self.rates
        led = [rate for rate, ratio in zip(rates, self._ratios, strict=False) if ratio == 1]
        return next(filter(None, [*led[:1], *rates]), 0.0 if 0 in rates else None)

    def _require_settable(self) -> None:
        if not _takes_rate(self.optimizer):
            raise ValueError(
                "The optimizer chooses its own learning rate, and would ignore one that is set. "
                "Leave the rate out, or make the optimizer with a rate of its own."
            )

    def set(self, value: float | None) -> None:
        if self.function is not None:
            raise ValueError(
                "The learning rate follows the schedule given to compile, so it cannot be set. "
                "Compile with a number, or drop the callback that sets it."
            )
        if value is not None or self.value is not None:
            self._require_settable()
            self._write(_checked(value, "The new rate is"))

    def follow_assignment(self) -> None:
        """Keras's `optimizer.learning_rate = value` only makes an attribute in torch."""
        for name in self._unread:
            if name in vars(self.optimizer):
                self.set(vars(self.optimizer).pop(name))

    def _write(self, value: float) -> None:
        rates = self.rates
        if rates != self._written and (any(rates) or len(rates) != len(self._ratios)):
            self._ratios = self._find_ratios(rates)
        has_rates = rates.count(None) < len(rates)
        self.rates = [
            None if rate is None and has_rates else value * ratio
            for rate, ratio in zip(rates, self._ratios, strict=True)
        ]
        self._written = self.rates

    def _find_ratios(self, rates: Rates) -> list[float]:
        leading = self.value
        if not leading:  # an earlier schedule may have brought them all to 0
            first = vars(self.optimizer).get("first_rates", ())
            rates = first if len(first) == len(rates) else rates
            leading = next(filter(None, rates), None)
        return [(rate or 0) / leading if leading else 1.0 for rate in rates]

    def _follow_function(self, updates: int) -> None:
        source = f"At update {updates} the schedule gave"
        if self._each:
            self.rates = [_checked(self._at(given, updates), source) for given in self._each]
        else:
            self._write(_checked(self._at(self._schedules[0], updates), source) * self._factor)

    def advance(self, updates: int) -> None:
        """Call after each applied update, with the new count."""
        if self._schedules:
            self._follow_function(updates)
        elif self.scheduler is not None:
            self.scheduler.after_update(updates)

    def bookmark(self) -> Callable[[], None]:
        """Returns a function that takes back whatever `advance` does from now on."""
        if not (self._schedules or self.scheduler):
            return lambda: None
        groups = self.optimizer.param_groups
        settings, rates, state = list(map(dict, groups)), self.rates, self.state_dict()

        def rewind() -> None:
            for group, saved in zip(groups, settings, strict=False):
                group.update(saved)
            self.rates = rates  # a scheduler writes into one that is a tensor
            self.load_state_dict(state)

        return rewind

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
            self.scheduler.load_state_dict(state["scheduler"])


class LearningRates(LearningRate):
    """Of several optimizers. Each follows its own count of updates; a new value scales them all."""

    def __init__(self, several: Any, given: Any, made_by_name: Sequence[str]) -> None:
        if scheduler := integrations.as_scheduler(given):
            owners = [name for name, each in several.items() if scheduler.drives(each)]
            given = {(owners or list(several))[0]: given}
        self.given = given
        if isinstance(given, Mapping):
            for name in given:
                require_one_of("learning_rate", name, several)
            self.each = {name: LearningRate(one, given.get(name)) for name, one in several.items()}
        else:
            peers = {name: one for name, one in several.items() if name not in made_by_name}
            self.each = {
                name: LearningRate(
                    one,
                    given if _takes_rate(one) else None,
                    list(peers.values()) if name in peers else (),
                )
                for name, one in several.items()
            }
        super().__init__(several, None)
        self.by_epoch = [given for rate in self.each.values() for given in rate.by_epoch]

    def _apply_scales(self) -> bool:
        return False  # each has applied its own

    def adopt(self, given: Any, argument: str) -> integrations.Scheduler | None:
        if (scheduler := integrations.as_scheduler(given)) is None:
            return None
        rates = list(self.each.values())
        owner = next((rate for rate in rates if scheduler.drives(rate.optimizer)), rates[0])
        return owner.adopt(given, argument)

    @property
    def overwrites(self) -> bool:
        return any(rate.overwrites for rate in self.each.values())

    def set(self, value: float | None) -> None:
        for rate in self.each.values():
            if rate.function is not None:
                rate.set(value)  # which refuses
        super().set(value)

    def follow_assignment(self) -> None:
        super().follow_assignment()
        for rate in self.each.values():
            rate.follow_assignment()
