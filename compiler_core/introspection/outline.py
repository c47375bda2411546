"""Tells whether the state that an object's code can read has changed, without copying it."""

import gc
import itertools
import operator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ipukeras.compiler_core.introspection.reach import SCALARS, WideReach
from ipukeras.compiler_core.utils import torch_private

_SAMPLE = 256


class Outline(NamedTuple):
    """What some objects hold at one moment."""

    objects: list[Any]  # they are kept, so that no other object gets their identity
    numbers: list[int]

    @classmethod
    def of(cls, found: WideReach, most: int) -> "Outline":
        """Takes only a sample of a container or an array that has more than `most` members."""

        def stride(size: int) -> int:
            return 1 if size <= most else size // _SAMPLE + 1

        objects = [binding.get() for binding in found.bindings]
        objects += gc.get_referents(*found.foreign)
        numbers = [len(container) for container in found.containers]
        for container in found.containers:
            if isinstance(container, list):
                objects += list.__getitem__(container, slice(None, None, stride(len(container))))
            else:
                members = container.values() if isinstance(container, dict) else container
                objects += itertools.islice(members, most)
        numbers += [torch_private.tensor_version(t) for t in found.tensors if not t.is_inference()]
        for array in (*found.others, *found.instances):
            if isinstance(array, np.ndarray):
                sample = array.flat[:: stride(array.size)]
                numbers.append(xxhash.xxh3_64_intdigest(sample.tobytes()))
        return cls(objects, numbers)

    def matches(self, other: "Outline") -> bool:
        if (self.numbers, len(self.objects)) != (other.numbers, len(other.objects)):
            return False
        pairs = zip(self.objects, other.objects, strict=True)
        replaced = itertools.compress(pairs, map(operator.is_not, self.objects, other.objects))
        return all(type(a) is type(b) and type(a) in SCALARS and a == b for a, b in replaced)
