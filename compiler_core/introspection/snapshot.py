"""Lets a real pass start again, after a shortcut has given up in the middle of it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.introspection import quantised, reach, rng
from ipukeras.compiler_core.introspection.reach import Reach
from ipukeras.compiler_core.utils import torch_private

_MOST_NUMBERS = 2**16


def _flat(container: Any) -> Sequence[Any]:
    """Returns the members, or the keys and then the values. Pairs would wake the collector."""
    if type(container) is dict:
        return [*container, *container.values()]
    members = reach.members_of(container)
    return (
        [part for half in zip(*members, strict=True) for part in half]
        if isinstance(container, dict)
        else members
    )


class Snapshot:
    """What all that was `found` from `module` holds now, and where the CPU's generators stand.

    `restore` touches only what has changed since. Of the tensors, it covers the module's buffers,
    and small ones that are no weights.
    """

    def __init__(self, found: Reach, module: nn.Module) -> None:
        # TorchScript keeps these flags outside Python, and drops them when it freezes a layer.
        layers = torch_private.layers_in(module)
        self._flags = {layer: layer.training for layer in layers if hasattr(layer, "training")}
        self._bindings = found.bindings, found.bound_values()
        self._containers = found.containers
        self._filled = [  # most are empty tables of hooks. A subclass's `__len__` must not run
            (each, _flat(each))
            for each in found.containers
            if type(each) not in reach.CONTAINERS or each
        ]
        buffers = {
            each for each in torch_private.own_buffers(layers) if not nn.parameter.is_lazy(each)
        }
        plain = (each for each in found.tensors if type(each) is Tensor and not each.is_inference())
        buffers.update(
            each for each in plain if each.layout is torch.strided and each.numel() <= _MOST_NUMBERS
        )
        self._buffers = [(each, each.data, each.clone()) for each in buffers]
        # A pass may repack such a weight, which must go on matching its Python state.
        self._codes = [(each, each.data) for each in filter(quantised.is_quantised, found.tensors)]
        own = [each for each in found.others if isinstance(each, reach.Generator)]
        self._generators = list(map(rng.bookmark, [*own, *rng.rewindable()]))

    def values(self) -> list[Any]:
        """Returns all that the names and the containers held, but not the keys of dicts."""
        found = list(self._bindings[1])
        for container, members in self._filled:
            found += members[len(members) // 2 :] if isinstance(container, dict) else members
        return found

    def restore(self) -> None:
        for binding, value in zip(*self._bindings, strict=True):
            binding.set(value)
        held = {id(container): members for container, members in self._filled}
        for container in self._containers:
            before = held.get(id(container), ())
            now, half = _flat(container), len(before) // 2
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                pairs = zip(before[:half], before[half:], strict=False)
                reach.set_members(container, pairs if isinstance(container, dict) else before)
        for layer, flag in self._flags.items():
            layer.training = flag
        with torch.no_grad():
            for buffer, memory, values in self._buffers:
                if not (memory.is_set_to(buffer) and torch.equal(buffer, values)):
                    buffer.data = memory.resize_as_(values).copy_(values)
        for weight, memory in self._codes:
            weight.data = memory
        for rewind in self._generators:
            rewind()
