"""Text labels and a frame's categories as numbers. The model remembers which is which."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipukeras import integrations
from ipukeras.compiler_core import listed

CLASSES = "classes"  # their key among the model's columns
LABELS = ("labels", "label")


def _texts(column: Any) -> list[Any] | None:
    """Its items, if it is a column of text."""
    if hasattr(column, "to_numpy") or isinstance(column, np.ndarray):
        if getattr(getattr(column, "dtype", None), "kind", "O") not in "OUT":
            return None
        array = np.asarray(column)
        is_column = array.ndim == 1 or array.shape[1:] == (1,)
        column = array.ravel().tolist() if is_column else ()
    is_listed = isinstance(column, Sequence) and not isinstance(column, (str, bytes))
    has_text = is_listed and any(isinstance(each, str) for each in column[:10])
    return list(column) if has_text else None


def _categories(column: Any) -> list[str] | None:
    found = list(getattr(getattr(column, "dtype", None), "categories", ()))
    return found if found and all(isinstance(each, str) for each in found) else None


def _numbered(items: Sequence[Any], names: Sequence[str], place: str) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(names)}
    try:
        return np.array([numbers[each] for each in items], np.int64)
    except KeyError as error:
        raise ValueError(
            f"{place} holds {error.args[0]!r}, which is not among those that the model has been "
            f"given for it: {listed(names)}."
        ) from None


def _labels_in(x: Any, y: Any) -> Any:
    """Of arrays, a list of rows, or a data set that can give a column without reading its rows."""
    if y is not None:
        return y
    if isinstance(x, list) and x and isinstance(x[0], tuple) and len(x[0]) > 1:
        return [row[1] for row in x]
    is_rows = isinstance(x, list) and x and isinstance(x[0], Mapping)
    if not (is_rows or isinstance(x, Mapping)):
        return integrations.text_labels(x, LABELS)
    if (key := next((key for key in LABELS if key in (x[0] if is_rows else x)), None)) is None:
        return None
    return [row[key] for row in x] if is_rows else x[key]


class Categories:
    """`known` is saved with the model. `configured` are a pretrained model's classes."""

    def __init__(
        self, known: dict[str, list[str]], takes_classes: bool, configured: Sequence[str] = ()
    ) -> None:
        self._known, self._takes_classes, self._configured = known, takes_classes, list(configured)

    def learn_classes(self, x: Any, y: Any) -> None:
        """From all the training data."""
        column = _labels_in(x, y) if self._takes_classes else None
        if (items := _texts(column)) is None:
            return
        found = {each for each in items if isinstance(each, str)}
        if found.isdisjoint(self._known.get(CLASSES, ())):
            is_configured = found <= set(self._configured)
            own = _categories(column) or sorted(found)
            self._known[CLASSES] = self._configured if is_configured else own

    def of_labels(self, column: Any) -> Any:
        names = self._known.get(CLASSES) or self._configured
        items = _texts(column) if names and self._takes_classes else None
        return column if items is None else _numbered(items, names, "The target")

    def of_frame(self, table: Any, name: str) -> Any:
        if not (hasattr(table, "iloc") and name.startswith("x") and table.ndim == 2):
            return table
        coded = {}
        for at, (key, column) in enumerate(table.items()):
            place = f"{name}[{key!r}]"
            if (found := _categories(column)) is not None:
                self._known.setdefault(f"categories of {place}", found)
            if (names := self._known.get(f"categories of {place}")) and _texts(column):
                coded[at] = _numbered(column.tolist(), names, place)
        table = table.copy(deep=False) if coded else table
        for at, numbers in coded.items():
            table.isetitem(at, numbers)
        return table
