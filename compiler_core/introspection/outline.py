"""Tells whether the state that an object's code can read has changed, without copying it."""

import gc
import itertools
import operator
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from ipukeras.compiler_core.introspection.reach import Opaque
from ipukeras.compiler_core.utils import torch_private
from ipukeras.compiler_core.utils.modules import is_users

_DEPTH = 16
_MOST_OPENED = 64  # members of one container, spread over it, that are looked into
_SAMPLE = 256
_SCALARS = (bool, int, float, str, bytes, type(None))


class Outline:
    """Of a container or an array with over `most` members it takes a sample."""

    def __init__(self, root: Any, most: int) -> None:
        self._most = most
        self._objects: list[Any] = []  # kept, so that no other gets their identity
        self._numbers: list[Any] = []
        seen, pending = set(), deque([(root, _DEPTH)])
        while pending:
            value, depth = pending.popleft()
            if depth and not isinstance(value, (*_SCALARS, Opaque)) and id(value) not in seen:
                seen.add(id(value))
                members = list(self._members(value))
                self._objects += members
                is_data = isinstance(value, list | tuple | dict | set | deque)
                opened = members[:: len(members) // _MOST_OPENED + 1] if is_data else members
                pending.extend((each, depth - 1) for each in opened)

    def matches(self, other: "Outline") -> bool:
        ours, theirs = self._objects, other._objects
        if (self._numbers, len(ours)) != (other._numbers, len(theirs)):
            return False
        others = itertools.compress(
            zip(ours, theirs, strict=True), map(operator.is_not, ours, theirs)
        )
        return all(type(a) is type(b) and type(a) in _SCALARS and a == b for a, b in others)

    def _step(self, size: int) -> int:
        return 1 if size <= self._most else size // _SAMPLE + 1

    def _members(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Tensor):
            self._numbers.append(value.is_inference() or torch_private.tensor_version(value))
        elif isinstance(value, np.ndarray):
            sample = value.flat[:: self._step(value.size)]
            self._numbers.append(xxhash.xxh3_64_intdigest(sample.tobytes()))
        elif isinstance(value, list | tuple | dict | set | deque):
            self._numbers.append(len(value))
            if isinstance(value, list | tuple):
                return value[:: self._step(len(value))]
            members = value.values() if isinstance(value, dict) else value
            return itertools.islice(members, 0, self._most)
        elif isinstance(value, types.FunctionType):
            return _scope(value) if is_users(value.__module__) else ()
        elif isinstance(value, type | types.ModuleType):
            home = value.__module__ if isinstance(value, type) else value.__name__
            items = vars(value).items() if is_users(home) else ()
            return [each for name, each in items if name[:2] != "__" or callable(each)]
        else:
            # First the dict, which Python makes on demand. The referents include slots.
            return getattr(value, "__dict__", None), *gc.get_referents(value), *type(value).__mro__
        return ()


def _scope(function: types.FunctionType) -> list[Any]:
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    found = [function.__globals__.get(name) for code in codes for name in code.co_names]
    cells = function.__closure__ or ()
    return found + [cell.cell_contents for cell in cells if cell != types.CellType()]
