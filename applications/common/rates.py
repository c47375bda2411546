"""Chooses learning rates for fine-tuning a pretrained network of any shape."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ipukeras.optimizers import is_decayed, led_by_first_group

# The earlier a layer, the more general its features and the more a change disturbs the rest.
_FACTORS_BY_DEPTH = (0.01, 0.03, 0.1, 0.3, 1.0)

T = TypeVar("T")


def rate_for(parameters: Iterable[Tensor], fraction: float) -> float:
    """Returns the rate at which AdamW moves a typical weight by `fraction` of its size.

    AdamW moves a weight by about the rate, and publishers' weights differ tenfold in size.
    """
    squares = [each.detach().float().square().mean() for each in parameters if each.ndim > 1]
    typical_size = torch.stack(squares).median().sqrt().item()
    return float(f"{fraction * typical_size:.1e}")


def by_depth(stages: Sequence[Sequence[T]], rate: float) -> list[tuple[T, float]]:
    """Gives the members of the last stage `rate`, and each earlier stage a third of the next's."""
    pairs = zip(stages, _FACTORS_BY_DEPTH[-len(stages) :], strict=True)
    return [(member, rate * factor) for stage, factor in pairs for member in stage]


def quarters(parameters: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """Divides a network of unknown shape into four stages, by the order of its tensors."""
    ends = [math.ceil(len(parameters) * quarter / 4) for quarter in range(5)]
    return [parameters[start:stop] for start, stop in itertools.pairwise(ends)]


def grouped(rates: Iterable[tuple[Tensor, float]], weight_decay: float) -> list[dict[str, Any]]:
    """Makes an optimizer's groups, in order of first use. Biases and norms get no decay."""
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for parameter, rate in rates:
        decay = weight_decay if is_decayed(parameter) else 0.0
        group = groups.setdefault((rate, decay), {"params": [], "lr": rate, "weight_decay": decay})
        group["params"].append(parameter)
    return list(groups.values())


def adamw(rates: Iterable[tuple[Tensor, float]], weight_decay: float) -> torch.optim.Optimizer:
    """Makes an AdamW. A schedule sets the first tensor's rate; the others keep their ratios."""
    return led_by_first_group(torch.optim.AdamW(grouped(rates, weight_decay), fused=True))
