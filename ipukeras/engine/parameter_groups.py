"""Makes the optimizer, and divides its groups for `weight_decay`, and for rates by glob."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ipukeras import optimizers
from ipukeras.compiler_core import matching
from ipukeras.engine.learning_rate import LearningRate, LearningRates

_PRODUCT_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Bilinear)
_PRODUCT_LAYERS += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)  # type: ignore[assignment]


def make_rate(
    module: nn.Module, weights: list[nn.Parameter], given: Mapping[str, Any]
) -> LearningRate:
    """Makes the optimizer or optimizers that `compile` was `given`, and returns their rate."""
    if not isinstance(given["optimizer"], Mapping):
        return LearningRate(*make_optimizer(module, weights, given))
    several = optimizers.build_several(given["optimizer"], module, weights)
    for name, optimizer in several.items():
        _apply_weight_decay(optimizer, module, given["weight_decay"], given["optimizer"][name])
    by_name = [name for name, each in given["optimizer"].items() if isinstance(each, str)]
    return LearningRates(several, given["learning_rate"], by_name)


def make_optimizer(
    module: nn.Module, weights: list[nn.Parameter], given: Mapping[str, Any]
) -> tuple[Optimizer, Any]:
    """Returns a single optimizer with its rate, or with a list of its groups' rates."""
    optimizer, rate = optimizers.build(given["optimizer"], weights), given["learning_rate"]
    _apply_weight_decay(optimizer, module, given["weight_decay"], given["optimizer"])
    if isinstance(rate, list):
        raise TypeError(f"learning_rate={rate!r} is a list. For several, give a dict by glob.")
    if isinstance(rate, Mapping):
        is_ours = not isinstance(given["optimizer"], Optimizer)
        rate = _rates_by_glob(optimizer, module, rate, is_ours)
    return optimizer, rate


def _is_spared(layer: nn.Module, weight: Tensor) -> bool:
    """Whether a weight with several axes only scales or shifts, as one with a single axis does."""
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm) or weight is getattr(layer, "bias", None):
        return True
    if nn.parameter.is_lazy(weight) or isinstance(layer, _PRODUCT_LAYERS):
        return False
    return weight.ndim > 2 and weight.numel() in weight.shape[:2]  # one number for each channel


def _apply_weight_decay(optimizer: Optimizer, module: nn.Module, decay: Any, given: Any) -> None:
    if decay is None:
        return
    if isinstance(given, Optimizer):
        raise ValueError(
            "weight_decay is for an optimizer that compile makes. Give the optimizer by "
            "its name or as a function of the parameters, or set its own weight_decay."
        )
    if isinstance(decay, bool) or not isinstance(decay, numbers.Real) or not 0 <= decay < math.inf:  # type: ignore[operator]
        raise ValueError(f"weight_decay={decay!r} must be a finite number, and not negative.")
    if "weight_decay" not in optimizer.defaults:
        raise ValueError(f"weight_decay cannot apply, since {type(optimizer).__name__} has none.")
    spared: set[Tensor] = {
        weight
        for layer in module.modules()
        for weight in layer.parameters(recurse=False)
        if _is_spared(layer, weight)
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


def _rates_by_glob(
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
