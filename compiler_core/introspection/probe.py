"""Forward passes that only look at a module."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.introspection.undo import Undo


@contextlib.contextmanager
def unchanged(
    module: nn.Module, others: Iterable[Any] = (), has_values: bool = True
) -> Iterator[None]:
    """Undoes what the passes within do to attributes, buffers and the global generators.

    Passes on tensors without values cannot change a buffer, so they are spared the copies.
    """
    undo, generators = Undo(module, others), rng.host_state()
    tensors = ModuleTensors(module)
    buffers = tensors.copy_buffers() if has_values else []
    devices = {each.device for each in tensors.parameters} | {torch.device("cpu")}
    states = [(each, each.get_state()) for device in devices for each in rng.generators(device)]
    try:
        yield
    finally:
        undo()
        rng.set_host_state(generators)
        for generator, state in states:
            generator.set_state(state)
        if buffers:
            tensors.set_buffers(buffers)


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()]))


def materialise(module: nn.Module, forward: Callable[[], Any]) -> None:
    """Gives lazy layers their weights, by a pass in eval mode, which keeps no statistics."""
    if not is_lazy(module):
        return
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            forward()
    finally:
        for layer, was_training in modes:
            layer.training = was_training
