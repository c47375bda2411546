"""PopART's optimizers hold settings, and name the core's rule that each of them stands for."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ipukeras.compiler_core import Group, Rule, Scalars, State, rules
from ipukeras.popart.dataflow import ACCL, ACCL1, ACCL2, STEP
from ipukeras.popart.errors import did_you_mean, popart_exception

POSITIVE = {"lossScaling", "velocityScaling"}
BELOW_ONE = {"beta1", "beta2"}
TORCH_KEYS = {
    "learningRate": "lr",
    "weightDecay": "weight_decay",
    "velocityScaling": "velocity_scaling",
}


class CombinedSGDRule(rules.ScaledSGDRule):
    """PopART stores the velocity with the next update's momentum and weight decay applied."""

    velocity = ACCL

    def options(self, group: Group) -> Group:
        options = super().options(group)
        return options | {"decays": options["decays"] and not options["momentum"]}

    def initial_state(self, weight: Tensor, group: Group) -> State:
        factor = self.scalars(group, 1)["intake"] * group["weight_decay"]
        zeros = super().initial_state(weight, group)
        return {name: state.add(weight, alpha=factor) for name, state in zeros.items()}

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        weight, new = super().apply(weight, gradient, state, scalars | {"momentum": 1.0}, options)
        if options["momentum"]:
            decay = scalars["intake"] * scalars["decay"]
            new[ACCL] = scalars["momentum"] * new[ACCL] + decay * weight
        return weight, new


class Optimizer:
    """Holds settings as `{key: (value, isConst)}`. All may change, whatever `isConst` says."""

    rule: ClassVar[Rule]
    defaults: ClassVar[dict[str, float]]
    # The rule's names for its state, and the prefixes that they are saved under.
    prefixes: ClassVar[dict[str, str]]

    def __init__(self, params: Mapping[str, Any] | float | None = None) -> None:
        if params is not None and not isinstance(params, Mapping):
            params = {"defaultLearningRate": params}
        keys = {f"default{name[0].upper()}{name[1:]}": name for name in self.defaults}
        given = self._read(params or {}, keys | {"lossScaling": "lossScaling"})
        self.loss_scaling = given.pop("lossScaling", 1.0)
        self.values = self.defaults | given
        self.specific: dict[str, dict[str, float]] = {}

    def insertSpecific(self, weightId: str, params: Mapping[str, Any]) -> None:
        """Gives one weight values of its own, under keys without "default": "learningRate"."""
        self.specific[weightId] = self._read(params, {name: name for name in self.defaults})

    def group(self, weight: str | None) -> Group:
        """Returns a weight's settings under torch's keys. None stands for the defaults."""
        values = self.values | (self.specific.get(weight, {}) if weight else {})
        return {TORCH_KEYS.get(name, name): value for name, value in values.items()}

    def make(self, groups: list[Group]) -> torch.optim.Optimizer:
        """Returns the torch optimizer that holds the groups and the state."""
        return torch.optim.Optimizer(groups, {"nesterov": False})

    def _read(self, params: Mapping[str, Any], keys: dict[str, str]) -> dict[str, float]:
        values = {}
        for key, entry in params.items():
            if key not in keys:
                raise popart_exception(
                    f"{type(self).__name__} has no setting {key!r}. {did_you_mean(key, keys)}"
                )
            value = entry[0] if isinstance(entry, tuple | list) and len(entry) == 2 else entry
            limit = 1 if keys[key] in BELOW_ONE else math.inf
            is_number = isinstance(value, numbers.Real) and 0 <= float(value) < limit
            if not is_number or (keys[key] in POSITIVE and value == 0):
                span = "above 0" if keys[key] in POSITIVE else f"from 0 and below {limit}"
                raise popart_exception(
                    f"{key}={entry!r} must be (value, isConst), with a value {span}."
                )
            values[keys[key]] = float(value)
        return values


class SGD(Optimizer):
    rule = CombinedSGDRule()
    defaults: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "momentum": 0.0,
        "dampening": 0.0,
        "velocityScaling": 1.0,
    }
    prefixes: ClassVar = {ACCL: ACCL}


class ConstSGD(SGD):
    def __init__(
        self, learning_rate: float, weight_decay: float = 0.0, loss_scaling: float = 1.0
    ) -> None:
        super().__init__(
            {
                "defaultLearningRate": learning_rate,
                "defaultWeightDecay": weight_decay,
                "lossScaling": loss_scaling,
            }
        )


class Adam(Optimizer):
    """PopART's Adam decouples its weight decay, as torch's AdamW does."""

    rule = rules.AdamRule()
    defaults: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
    }
    prefixes: ClassVar = {"exp_avg": ACCL1, "exp_avg_sq": ACCL2, "step": STEP}

    def group(self, weight: str | None) -> Group:
        group = super().group(weight)
        group["betas"] = group.pop("beta1"), group.pop("beta2")
        return group

    def make(self, groups: list[Group]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups)
