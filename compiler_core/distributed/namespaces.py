"""Carries to the other ranks what a script has set in an imported module or class.

A worker imports those afresh, so it would otherwise compute with their defaults.
"""

import contextlib
import functools
import importlib
import math
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from ipukeras.compiler_core.distributed import serialization
from ipukeras.compiler_core.introspection.reach import ABSENT, Binding, WideReach
from ipukeras.compiler_core.utils import log

Place = tuple[str, ...]  # the names of a module, of any classes within it, and of an attribute
_own: dict[Place, Any] = {}  # the values that rank 0's have replaced


def _binding_at(place: Place) -> Binding:
    module, *classes, name = place
    owner: Any = importlib.import_module(module)
    return Binding(functools.reduce(getattr, classes, owner) if classes else vars(owner), name)


def _place_of(binding: Binding) -> Place | None:
    """Returns None unless another process finds the binding by importing its module."""
    owner = binding.owner
    if isinstance(owner, dict):
        module, classes = owner.get("__name__"), []
    elif isinstance(owner, type):
        module, classes = owner.__module__, owner.__qualname__.split(".")
    else:
        return None
    if not (module in sys.modules and serialization.is_importable(module)):
        return None
    with contextlib.suppress(AttributeError):  # a class that a function has made
        if _binding_at(place := (module, *classes, binding.name)).owner is owner:
            return place
    return None


def _may_be_set(name: str, value: Any) -> bool:
    """Returns whether a script may have put `value` there, or changed it."""
    if isinstance(value, types.FunctionType | type):
        if not serialization.is_importable(str(value.__module__)):
            return True
        is_generated = isinstance(value, type) and _place_of(Binding(value, "")) is None
        return value.__name__ != name and not (is_generated or name.startswith("__"))
    is_code = isinstance(value, types.ModuleType) or hasattr(type(value), "__get__")
    # These tell what this process has registered or opened, which another must do for itself.
    is_local = (name.startswith("_") and isinstance(value, set)) or hasattr(type(value), "__del__")
    return not (is_code or is_local or name.startswith("__") or value is ABSENT)


def _pickled(value: Any, held: Mapping[int, Hashable]) -> bytes | None:
    if type(value) in (bool, int, float, str):  # most are, and a pickler is slow to make
        return pickle.dumps(value)
    with warnings.catch_warnings(action="ignore"):
        return serialization.sendable(value, held)


def dumps(value: Any, held: Mapping[int, Hashable], most_bytes: float = math.inf) -> bytes:
    """Pickles `value` with the globals and class attributes that its code mentions.

    Each process keeps its own of those that cannot be sent, such as a lock or an open file.
    """
    pickled, settings = serialization.dumps(value, held, most_bytes), {}
    for binding in WideReach(value).bindings:
        place = _may_be_set(binding.name, binding.get()) and _place_of(binding)
        if place and (data := _pickled(binding.get(), held)) is not None:
            settings[place] = data
    return pickle.dumps((settings, pickled))


def loads(sent: bytes, find: Callable[[Any], Any]) -> Any:
    """Undoes `dumps`. A global or attribute that is equal already stays the object that it is."""
    settings, pickled = pickle.loads(sent)
    for place, data in settings.items():
        with log.tolerating(f"{'.'.join(place)} cannot be given rank 0's value"):
            binding = _binding_at(place)
            if (own := binding.get()) is ABSENT or _pickled(own, {}) != data:
                binding.set(serialization.loads(data, find))
                _own.setdefault(place, binding.get() if own is ABSENT else own)
    return serialization.loads(pickled, find)


@contextlib.contextmanager
def swapped() -> Iterator[None]:
    """Exchanges rank 0's values and this rank's own, which may be such as its `RANK`."""

    def swap() -> None:
        for place, value in list(_own.items()):
            binding = _binding_at(place)
            _own[place] = binding.get()
            binding.set(value)

    swap()
    try:
        yield
    finally:
        swap()
