"""Transformers spells out some activations in operators, each of which keeps a tensor."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn import functional

_TANH_GELUS = ("NewGELUActivation", "AccurateGELUActivation", "FastGELUActivation")


def fused(module: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """torch's own kernel for each such layer."""
    return {
        layer: functools.partial(functional.gelu, approximate="tanh")
        for layer in module.modules()
        if type(layer).__name__ in _TANH_GELUS
        and getattr(layer.forward, "__module__", None) == "transformers.activations"
    }
