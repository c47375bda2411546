"""Lets a hook call a module's `generate` as it would after training."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core import rng, submodules


def _generate(layer: Any, stack: contextlib.ExitStack, /, *args: Any, **kwargs: Any) -> Any:
    stack.enter_context(rng.exclusive())
    for device in {torch.device("cpu"), *(weight.device for weight in layer.parameters())}:
        for generator in rng.generators(device):
            stack.callback(rng.bookmark(generator))
    with submodules.in_eval_mode(layer):
        return type(layer).generate(layer, *args, **kwargs)


def generators_in(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if callable(getattr(type(layer), "generate", None))]


@contextlib.contextmanager
def undisturbing(layers: list[nn.Module]) -> Iterator[None]:
    """`generate` runs in eval mode. At the end, torch's generators are as it first found them."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if "generate" not in vars(layer):
                vars(layer)["generate"] = functools.partial(_generate, layer, stack)
                stack.callback(vars(layer).pop, "generate", None)
        yield
