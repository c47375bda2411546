"""PopART's optimizers: their settings, and the core's rule and state that each stands for."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ipukeras.compiler_core import AdamRule, Group, Rule, Scalars, State
from ipukeras.popart.dataflow import ACCL, ACCL1, ACCL2, STEP
from ipukeras.popart.errors import did_you_mean, popart_exception

POSITIVE = {"lossScaling", "velocityScaling"}
BELOW_ONE = {"beta1", "beta2"}


class CombinedSGDRule(Rule):
    """SGD whose one state tensor already holds the next update's momentum and weight decay."""

    counts_steps = False

    def options(self, group: Group) -> dict[str, Any]:
        return {"momentum": group["momentum"] != 0}

    def state_names(self, group: Group) -> list[str]:
        return ["accl"] if group["momentum"] else []

    def initial_state(self, weight: Tensor, group: Group) -> State:
        factor = self.scalars(group, 1)["intake"] * group["weightDecay"]
        zeros = super().initial_state(weight, group)
        return {name: state.add(weight, alpha=factor) for name, state in zeros.items()}

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        return {
            "rate": group["learningRate"] / group["velocityScaling"],
            "intake": (1 - group["dampening"]) * group["velocityScaling"],
            "decay": group["weightDecay"],
            "momentum": group["momentum"],
        }

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        intake, decay = scalars["intake"], scalars["decay"]
        carried = state["accl"] if options["momentum"] else intake * decay * weight
        velocity = carried + intake * gradient
        weight = weight - scalars["rate"] * velocity
        if not options["momentum"]:
            return weight, {}
        return weight, {"accl": scalars["momentum"] * velocity + intake * decay * weight}


class Optimizer:
    """Settings as `{key: (value, isConst)}`. Any value may change, whatever `isConst` says."""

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
        """The rule's settings for a weight, or for all without their own."""
        return self.values | (self.specific.get(weight, {}) if weight else {})

    def make(self, groups: list[Group]) -> torch.optim.Optimizer:
        """The torch optimizer that holds the groups and the state."""
        return torch.optim.Optimizer(groups, {})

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
    prefixes: ClassVar = {"accl": ACCL}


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
    """Adam with decoupled weight decay, which torch calls AdamW."""

    rule = AdamRule()
    defaults: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
    }
    prefixes: ClassVar = {"exp_avg": ACCL1, "exp_avg_sq": ACCL2, "step": STEP}

    def group(self, weight: str | None) -> Group:
        values = super().group(weight)
        return {
            "lr": values["learningRate"],
            "weight_decay": values["weightDecay"],
            "betas": (values["beta1"], values["beta2"]),
            "eps": values["eps"],
        }

    def make(self, groups: list[Group]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups)
