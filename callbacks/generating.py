"""Lets a hook call a module's `generate` as it would after training."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core import rng, submodules


def _generate(layer: Any, rewinds: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    if not rewinds:
        devices = {torch.device("cpu"), *(weight.device for weight in layer.parameters())}
        rewinds += [rng.bookmark(each) for device in devices for each in rng.generators(device)]
    with submodules.in_eval_mode(layer):
        return type(layer).generate(layer, *args, **kwargs)


def generators_in(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if callable(getattr(type(layer), "generate", None))]


@contextlib.contextmanager
def undisturbing(layers: list[nn.Module]) -> Iterator[None]:
    """`generate` runs in eval mode. At the end, torch's generators are as it first found them."""
    rewinds: list[Any] = []
    layers = [layer for layer in layers if "generate" not in vars(layer)]
    try:
        for layer in layers:
            vars(layer)["generate"] = functools.partial(_generate, layer, rewinds)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("generate", None)
        for rewind in rewinds:
            rewind()
