"""Learning rates for fine-tuning a pretrained network of any shape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.optimizers import is_decayed, led_by_first_group

# The earlier a layer, the more general its features and the more a change disturbs the rest.
_FACTORS_BY_DEPTH = (0.03, 0.1, 0.3, 1.0)


def rate_for(parameters: Iterable[Tensor], share: float) -> float:
    """AdamW moves a weight by about the rate, and publishers' weights differ tenfold in size."""
    sizes = [each.detach().float().square().mean() for each in parameters if each.ndim > 1]
    return float(f"{share * torch.stack(sizes).median().sqrt().item():.1e}")


def by_depth(parameters: Sequence[Tensor], rate: float) -> list[tuple[Tensor, float]]:
    """`rate` for the last quarter of the tensors, and less for each quarter before it."""
    return [
        (each, rate * _FACTORS_BY_DEPTH[at * len(_FACTORS_BY_DEPTH) // len(parameters)])
        for at, each in enumerate(parameters)
    ]


def grouped(rates: Iterable[tuple[Tensor, float]], weight_decay: float) -> list[dict[str, Any]]:
    """An optimizer's groups, in order of first use. Biases and norms are spared the decay."""
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for parameter, rate in rates:
        decay = weight_decay if is_decayed(parameter) else 0.0
        group = groups.setdefault((rate, decay), {"params": [], "lr": rate, "weight_decay": decay})
        group["params"].append(parameter)
    return list(groups.values())


def adamw(rates: Iterable[tuple[Tensor, float]], weight_decay: float) -> torch.optim.Optimizer:
    """A schedule sets the first tensor's rate, and the others keep their ratios to it."""
    return led_by_first_group(torch.optim.AdamW(grouped(rates, weight_decay), fused=True))
