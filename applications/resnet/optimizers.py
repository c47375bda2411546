"""ResNet offers these optimizers by name."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ipukeras.applications.common import rates
from ipukeras.compiler_core import Group, rules
from ipukeras.optimizers import led_by_first_group


def make_optimizer(
    name: str,
    network: nn.Module,
    learning_rate: float,
    weight_decay: float,
    momentum: float,
    factors: Mapping[str, float],
) -> torch.optim.Optimizer:
    """`factors` scale the rates of top-level layers. Biases and norms are spared the decay."""
    # A schedule sets the first group's rate, so that group must be one with the plain rate.
    named = sorted(network.named_parameters(), key=lambda item: not item[0].startswith("layer4"))
    pairs = [(each, learning_rate * factors.get(key.partition(".")[0], 1.0)) for key, each in named]
    if name == "adamw":
        return rates.adamw(pairs, weight_decay)
    # Combined SGD accumulates gradients in its velocity, which makes the same updates.
    kinds: dict[str, Any] = {
        "sgd": torch.optim.SGD,
        "sgd_combined": torch.optim.SGD,
        "rmsprop": torch.optim.RMSprop,
        "rmsprop_tf": TensorFlowRMSprop,
    }
    return led_by_first_group(kinds[name](rates.grouped(pairs, weight_decay), momentum=momentum))


class _TensorFlowRule(rules.RMSpropRule):
    counts_steps = False

    def options(self, group: Group) -> Group:
        # The velocity is kept even without momentum, which a scheduler may turn on later.
        return super().options(group) | {"tf_variant": True, "momentum": True}


class TensorFlowRMSprop(torch.optim.Optimizer):
    """The mean square starts at 1, epsilon is inside the root, and the rate inside the momentum."""

    def __init__(
        self, params: Iterable[Any], momentum: float = 0.0, alpha: float = 0.99, eps: float = 1e-8
    ) -> None:
        defaults = {"lr": 0.01, "weight_decay": 0.0, "momentum": momentum, "alpha": alpha}
        super().__init__(params, defaults | {"eps": eps})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return _TensorFlowRule().step(self, closure, centered=False)
