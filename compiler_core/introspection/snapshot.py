"""Lets a real pass start again, after a shortcut has given up in the middle of it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core.introspection import reach, rng
from ipukeras.compiler_core.introspection.reach import Binding, Reach


def _are_same(members: list[Any], before: list[Any], are_pairs: bool) -> bool:
    if are_pairs:
        members, before = ([part for pair in each for part in pair] for each in (members, before))
    return len(members) == len(before) and all(map(operator.is_, members, before))


class Snapshot:
    """What some names, containers, generators and layers hold now.

    `restore` touches only what has changed since. Of `layers`, it covers buffers and train flags.
    """

    def __init__(
        self,
        bindings: Sequence[Binding] = (),
        layers: Sequence[nn.Module] = (),
        containers: Sequence[Any] = (),
        generators: Sequence[reach.Generator] = (),
    ) -> None:
        flags = [Binding(part, "training") for layer in layers for part in layer.modules()]
        self._flags = [(flag.owner, flag.get()) for flag in flags]
        self._bindings = [(binding, binding.get()) for binding in bindings]
        self._members = [(container, reach.members_of(container)) for container in containers]
        self._buffers = [(each, each.data, each.clone()) for m in layers for each in m.buffers()]
        self._generators = list(map(rng.bookmark, generators))

    @classmethod
    def of(cls, found: Reach, module: nn.Module) -> "Snapshot":
        """Covers all that was `found` from `module`, and the CPU's global generators."""
        own = [each for each in found.others if isinstance(each, reach.Generator)]
        return cls(found.bindings, [module], found.containers, [*own, *rng.GLOBAL_GENERATORS])

    def restore(self) -> None:
        for binding, value in self._bindings:
            binding.set(value)
        for container, before in self._members:
            if not _are_same(reach.members_of(container), before, isinstance(container, dict)):
                reach.set_members(container, before)
        for layer, flag in self._flags:
            layer.training = flag
        with torch.no_grad():
            for buffer, memory, values in self._buffers:
                buffer.data = memory.resize_as_(values).copy_(values)
        for rewind in self._generators:
            rewind()
