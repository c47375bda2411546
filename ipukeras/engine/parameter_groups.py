"""Divides an optimizer's groups for `weight_decay`, and for learning rates by glob."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ipukeras import optimizers
from ipukeras.compiler_core import matching


def apply_weight_decay(optimizer: Optimizer, module: nn.Module, decay: Any) -> None:
    if isinstance(decay, bool) or not isinstance(decay, numbers.Real) or not 0 <= decay < math.inf:  # type: ignore[operator]
        raise ValueError(f"weight_decay={decay!r} must be a finite number, and not negative.")
    if "weight_decay" not in optimizer.defaults:
        raise ValueError(f"weight_decay cannot apply, since {type(optimizer).__name__} has none.")
    spared: set[Tensor] = {
        weight
        for layer in module.modules()
        for name, weight in layer.named_parameters(recurse=False)
        if name.endswith("bias") or "Norm" in type(layer).__name__
    }
    optimizer.param_groups[:] = [
        group | part
        for group in optimizer.param_groups
        for part in optimizers.decay_groups(group["params"], float(decay), spared)
        if part["params"]
    ] or optimizer.param_groups


def _globs_of(module: nn.Module, globs: list[str]) -> dict[Tensor, str]:
    """The first that matches each parameter, or a module that holds it."""
    parts = dict(module.named_modules(remove_duplicate=False))
    weights = dict(module.named_parameters(remove_duplicate=False))
    found: dict[Tensor, str] = {}
    for glob in globs:
        for name in matching("learning_rate", glob, [*parts, *weights]):
            for weight in parts[name].parameters() if name in parts else [weights[name]]:
                found.setdefault(weight, glob)
        if glob not in found.values() and glob != "*":
            raise ValueError(
                f"learning_rate: all that {glob!r} matches is taken by an earlier glob. Put the "
                "narrow ones first."
            )
    return found


def rates_by_glob(
    optimizer: Optimizer, module: nn.Module, rates: Mapping[str, Any], may_divide: bool
) -> list[Any]:
    """The rate or schedule of each group, once each has only one."""
    if not rates or not all(isinstance(glob, str) for glob in rates):
        raise ValueError(f"learning_rate={rates!r} must map globs of names to rates.")
    globs, names = _globs_of(module, list(rates)), {w: n for n, w in module.named_parameters()}
    for weight in (each for group in optimizer.param_groups for each in group["params"]):
        if globs.setdefault(weight, "*") not in rates:
            raise ValueError(
                f"learning_rate gives no rate for {names.get(weight, 'a weight of the loss')}. "
                "End the dict with '*' for all the rest."
            )
    divided = [
        (glob, group | {"params": weights})
        for glob in rates
        for group in optimizer.param_groups
        if (weights := [weight for weight in group["params"] if globs[weight] == glob])
    ]
    if may_divide:
        optimizer.param_groups[:] = [group for _, group in divided]
    elif len(divided) != len(optimizer.param_groups):
        raise ValueError(
            "learning_rate gives several rates to one group of the optimizer object. Give the "
            "optimizer by its name, or as a function of the parameters."
        )
    return [rates[globs[group["params"][0]]] for group in optimizer.param_groups]
