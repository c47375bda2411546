"""Gives torch's lazy layers their weights before the first step, which must know their shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core.introspection.copies import disposable
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.utils import torch_private


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()]))


def awaits_first_call(module: nn.Module) -> bool:
    """A lazy layer whose weights were loaded keeps its hook until then, and is not compiled."""
    return any(map(torch_private.has_lazy_hook, module.modules()))


def materialise(objective: Objective, forward: Callable[[Any], Any]) -> None:
    """Runs `forward` on a copy of `objective`, and shows each lazy layer its copy's inputs."""
    layers = objective.module.modules()
    lazy = [layer for layer in layers if isinstance(layer, nn.modules.lazy.LazyModuleMixin)]
    inputs: dict[Any, Any] = {}  # in calling order, in which a plain loop draws their weights
    with disposable(objective) as copies, torch.no_grad():

        def note(layer: nn.Module, *arguments: Any) -> None:
            inputs.setdefault(copies.original_of(layer), arguments)

        for layer in lazy:
            copies.of(layer).register_forward_pre_hook(note, prepend=True, with_kwargs=True)
        copies.of(objective.module).eval()  # in which batch norm takes a single row
        forward(copies.of(objective))
    for layer, (args, kwargs) in inputs.items():
        torch_private.initialise_lazy_layer(layer, args, kwargs)
    if is_lazy(objective.module) and not inputs:  # its own `forward` makes its weights
        with torch.no_grad():
            forward(objective)
