"""Stores a History. A bulky value, such as a confusion matrix, is compressed only once."""

import weakref
from typing import Any

from ipukeras.callbacks import History
from ipukeras.saving import plain

_MOST_PLAIN = 256  # numbers in one epoch's value
_packed: weakref.WeakKeyDictionary[History, dict[str, list[tuple[Any, bytes]]]]
_packed = weakref.WeakKeyDictionary()


def _size(value: Any) -> int:
    """Roughly, since it looks only at the first item of each list."""
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return len(value) and len(value) * _size(value[0])
    return len(value) // 8 if isinstance(value, str) else getattr(value, "nbytes", 8) // 8


def storable(history: History) -> dict[str, Any]:
    state, packed = history.state_dict(), _packed.setdefault(history, {})
    for name, values in state["history"].items():
        if values and _size(values[-1]) > _MOST_PLAIN:
            known = {id(value): data for value, data in packed.get(name, ())}
            packed[name] = [
                (value, known.get(id(value)) or plain.pack(plain.storable(value, name, True)))
                for value in values
            ]
            state["history"][name] = plain.packed_list([data for _, data in packed[name]])
    return plain.storable(state, "history", lenient=True)  # the logs may hold anything
