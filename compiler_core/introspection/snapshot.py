"""Lets a real pass start again, after a shortcut has given up in the middle of it."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.introspection import reach, rng
from ipukeras.compiler_core.introspection.reach import Reach

_MOST_NUMBERS = 2**16


def _are_same(members: list[Any], before: list[Any], are_pairs: bool) -> bool:
    if are_pairs:
        members, before = ([part for pair in each for part in pair] for each in (members, before))
    return len(members) == len(before) and all(map(operator.is_, members, before))


class Snapshot:
    """What all that was `found` from `module` holds now, and where the CPU's generators stand.

    `restore` touches only what has changed since. Of the tensors, it covers the module's buffers,
    and small ones that are no weights.
    """

    def __init__(self, found: Reach, module: nn.Module) -> None:
        # TorchScript keeps these flags outside Python, and drops them when it freezes a layer.
        self._flags = [(m, m.training) for m in module.modules() if hasattr(m, "training")]
        self._bindings = [(binding, binding.get()) for binding in found.bindings]
        self._members = [(each, reach.members_of(each)) for each in found.containers]
        buffers = {each for each in module.buffers() if not nn.parameter.is_lazy(each)}
        plain = (each for each in found.tensors if type(each) is Tensor and not each.is_inference())
        buffers.update(
            each for each in plain if each.layout is torch.strided and each.numel() <= _MOST_NUMBERS
        )
        self._buffers = [(each, each.data, each.clone()) for each in buffers]
        own = [each for each in found.others if isinstance(each, reach.Generator)]
        self._generators = list(map(rng.bookmark, [*own, *rng.rewindable()]))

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
                if not (memory.is_set_to(buffer) and torch.equal(buffer, values)):
                    buffer.data = memory.resize_as_(values).copy_(values)
        for rewind in self._generators:
            rewind()
