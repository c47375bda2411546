"""Carries to the other ranks what a script has set in an imported module or class.

A worker imports those afresh, so it would otherwise compute with their defaults.
"""

import contextlib
import importlib
import pickle
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from ipukeras.compiler_core.distributed import serialization
from ipukeras.compiler_core.utils.modules import is_framework, is_users

_MOST_BYTES = 2**20  # of one value; a larger one is taken for data, which no script sets there
_SCALARS = (bool, int, float, str, type(None))
# By (module, class or "", attribute), the pickled value.
Settings = dict[tuple[str, str, str], bytes]
_own: dict[tuple[Any, str], Any] = {}  # what rank 0's values have replaced


def _reachable(met: Iterable[str]) -> list[str]:
    """The user's modules with all that they import, and libraries with the modules that they do."""
    found, pending = set(), [(name, True) for name in met]
    while pending:
        name, is_open = pending.pop()
        is_imported = getattr(sys.modules.get(name), "__spec__", None) and name != "__main__"
        if name in found or not is_imported or is_framework(name):
            continue
        found.add(name)
        for value in list(vars(sys.modules[name]).values()) if is_open else ():
            if isinstance(value, types.ModuleType):
                pending.append((value.__name__, is_users(value.__name__)))
            elif isinstance(value, type | types.FunctionType) and is_users(value.__module__):
                pending.append((value.__module__, True))
    return sorted(found.intersection(filter(serialization.is_importable, found)))


def _attributes(name: str) -> Iterator[tuple[str, str, Any]]:
    """Of an installed library only numbers and text: the rest is its registries and caches."""
    module = sys.modules[name]
    classes = {
        n: v for n, v in vars(module).items() if isinstance(v, type) and v.__module__ == name
    }
    for owner, namespace in {"": module, **classes}.items():
        for attribute, value in list(vars(namespace).items()):
            is_code = isinstance(value, types.ModuleType) or hasattr(type(value), "__get__")
            is_patched = isinstance(value, types.FunctionType) and value.__name__ != attribute
            is_setting = type(value) in _SCALARS or (is_users(name) and (is_patched or not is_code))
            if is_setting and not attribute.endswith("__") and attribute.isidentifier():
                yield owner, attribute, value


def _pickled(value: Any) -> bytes | None:
    """None for what is too large to be a setting."""
    if (
        type(value) in _SCALARS and type(value) is not str
    ):  # most are, and a pickler is slow to make
        return pickle.dumps(value)
    try:
        with warnings.catch_warnings(action="ignore"):
            data = serialization.dumps(value, {}, _MOST_BYTES)
    except Exception:  # such as a lock or an open file, of which each process has its own
        return None
    return data if len(data) <= _MOST_BYTES else None


def gather(met: Iterable[str]) -> Settings:
    return {
        (name, owner, attribute): data
        for name in _reachable(met)
        for owner, attribute, value in _attributes(name)
        if (data := _pickled(value)) is not None
    }


def apply(settings: Settings) -> None:
    """A value that is equal already stays the object that it is."""
    for (name, owner, attribute), data in settings.items():
        module = importlib.import_module(name)
        namespace = getattr(module, owner) if owner else module
        if attribute not in vars(namespace) or _pickled(vars(namespace)[attribute]) != data:
            if attribute in vars(namespace):
                _own.setdefault((namespace, attribute), vars(namespace)[attribute])
            setattr(namespace, attribute, serialization.loads(data, lambda key: None))


@contextlib.contextmanager
def swapped() -> Iterator[None]:
    """Exchanges rank 0's values and this rank's own, which may be such as its `RANK`."""

    def swap() -> None:
        for (namespace, attribute), value in list(_own.items()):
            _own[namespace, attribute] = vars(namespace).get(attribute, value)
            setattr(namespace, attribute, value)

    swap()
    try:
        yield
    finally:
        swap()
