"""Carries to the other ranks what a script has set in an imported module or class.

A worker imports those afresh, so it would otherwise compute with their defaults.
"""

import contextlib
import functools
import importlib
import math
import pickle
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from ipukeras.compiler_core.distributed import serialization
from ipukeras.compiler_core.introspection.reach import ABSENT, Binding, WideReach, is_framework
from ipukeras.compiler_core.utils import log

Place = tuple[str, ...]  # the names of a module, of any classes within it, and of an attribute
Places = dict[Place, tuple[Binding, int]]  # each with the most bytes that its value may have
_newest: dict[str, tuple[Places, int]] = {}  # by the class of what was sent, with its hash
_CODE = types.ModuleType | types.FunctionType | type
_MOST_UNMENTIONED_BYTES = 2**20
_own: dict[Place, Any] = {}  # the values that rank 0's have replaced
_quiet = threading.RLock()  # overlapping changes to the filter of warnings would never be undone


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


def _may_be_set(place: Place, value: Any) -> bool:
    """Returns whether a script may have put `value` there, or changed it."""
    name = place[-1]
    if isinstance(value, types.FunctionType | type):
        if not serialization.is_importable(str(value.__module__)):
            return True
        is_generated = isinstance(value, type) and _place_of(Binding(value, "")) is None
        return value.__name__ != name and not (is_generated or name.startswith("__"))
    is_code = isinstance(value, types.ModuleType) or hasattr(type(value), "__get__")
    # These tell what this process has registered or opened, which another must do for itself.
    is_registry = name.startswith("_") and isinstance(value, set) and not _is_the_scripts(place[0])
    is_local = is_registry or hasattr(type(value), "__del__")
    return not (is_code or is_local or name.startswith("__") or value is ABSENT)


def _pickled(value: Any, held: Mapping[int, Hashable], most_bytes: float) -> bytes | None:
    if type(value) in (bool, int, float, str):  # most are, and a pickler is slow to make
        return pickle.dumps(value)
    with _quiet, warnings.catch_warnings(action="ignore"):
        return serialization.sendable(value, held, most_bytes)


def _is_the_scripts(name: str) -> bool:
    """Returns whether that Python module lies outside the installed packages."""
    file = getattr(sys.modules.get(name), "__file__", None) or "site-packages"
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (is_installed or is_framework(name)) and serialization.is_importable(name)


def _whole_namespaces(met: list[Any]) -> Iterator[Binding]:
    """Yields all names in the script's own modules that are `met`, or that those import."""
    seen = set()
    for each in met:
        name = each.__name__ if isinstance(each, types.ModuleType) else each.__module__
        if name not in seen and _is_the_scripts(name):
            seen.add(name)
            members = vars(sys.modules[name])
            values = list(members.values())  # another thread may add to them
            met += [value for value in values if isinstance(value, _CODE)]
            classes = [c for c in values if isinstance(c, type) and c.__module__ == name]
            yield from (Binding(members, key) for key in list(members))
            yield from (Binding(kind, key) for kind in classes for key in list(vars(kind)))


def _places(value: Any) -> Places:
    """Returns what the code of `value` may read, in the order in which the modules were imported.

    A later module may have kept a value of an earlier one, as the default of an argument.
    """
    found = WideReach(value)
    order = {name: number for number, name in enumerate(list(sys.modules))}
    # Code may compute a name, so small values that it does not mention go too.
    limits = [(each, _MOST_UNMENTIONED_BYTES) for each in _whole_namespaces(found.code)]
    limits += [(each, serialization.MOST_DATA_BYTES) for each in found.bindings]
    places = {place: (each, most) for each, most in limits if (place := _place_of(each))}
    return {place: places[place] for place in sorted(places, key=lambda place: order[place[0]])}


def _settings(places: Places, held: Mapping[int, Hashable]) -> dict[Place, bytes]:
    wanted = [(at, each.get(), most) for at, (each, most) in places.items()]
    found = {at: _pickled(v, held, most) for at, v, most in wanted if _may_be_set(at, v)}
    return {place: data for place, data in found.items() if data is not None}


def dumps(value: Any, held: Mapping[int, Hashable], most_bytes: float = math.inf) -> bytes:
    """Pickles `value` with the globals and class attributes that its code may read.

    Each process keeps its own of those that cannot be sent, such as a lock or an open file.
    """
    pickled = serialization.dumps(value, held, most_bytes)
    places, before = _newest.get(type(value).__name__, ({}, None))
    settings = _settings(places, held)
    if hash((pickled, *settings.items())) != before:  # or else a walk would find the same places
        settings = _settings(places := _places(value), held)
        _newest[type(value).__name__] = places, hash((pickled, *settings.items()))
    return pickle.dumps((settings, pickled))


def loads(sent: bytes, find: Callable[[Any], Any]) -> Any:
    """Undoes `dumps`. A global or attribute that is equal already stays the object that it is."""
    settings, pickled = pickle.loads(sent)
    for place, data in settings.items():
        with log.tolerating(f"{'.'.join(place)} cannot be given rank 0's value"):
            binding = _binding_at(place)
            if (own := binding.get()) is ABSENT or _pickled(own, {}, math.inf) != data:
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
