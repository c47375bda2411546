"""Text labels and a frame's categories as numbers. The model remembers which is which."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ipukeras import integrations
from ipukeras.compiler_core import listed
from ipukeras.integrations import LazyRows, Table

CLASSES = "classes"  # their key among the model's columns
LABELS = ("labels", "label")
_TEXT = (str, bytes, type(None))


def _texts(column: Any) -> list[Any] | None:
    """Its items, if it is a column of text."""
    column = integrations.opened(column)
    if isinstance(column, Table):
        return _texts(column.columns[0].values) if len(column.columns) == 1 else None
    if isinstance(column, LazyRows):
        first = column[:1].whole()
        first = first.ravel() if isinstance(first, np.ndarray) else first
        is_text = not isinstance(first, Tensor) and isinstance(next(iter(first), 0), _TEXT)
        column = column.whole() if is_text else ()
    if isinstance(column, np.ndarray):
        is_column = column.dtype.kind in "OSUT" and column.shape[1:] in ((), (1,))
        column = column.ravel().tolist() if is_column else ()
    is_listed = isinstance(column, Sequence) and not isinstance(column, (str, bytes))
    if not (is_listed and any(isinstance(each, (str, bytes)) for each in column[:10])):
        return None
    return [each.decode() if isinstance(each, bytes) else each for each in column]  # as HDF5's are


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
        column = _labels_in(x, y) if self._takes_classes and type(y) is not Tensor else None
        if column is None or (items := _texts(column)) is None:
            return
        found = {each for each in items if isinstance(each, str)}
        if found.isdisjoint(self._known.get(CLASSES, ())):
            is_configured = found <= set(self._configured)
            is_table = isinstance(column, Table)
            order = column.columns[0].categories if is_table else integrations.categories_of(column)
            own = order or sorted(found)
            self._known[CLASSES] = self._configured if is_configured else own

    def name_numbers(self, names: Sequence[str]) -> None:
        """Takes a data set's own names for its class numbers, unless the model knows some."""
        are_names = not all(name.isdigit() for name in names)
        if are_names and self._takes_classes and not self._known.get(CLASSES):
            self._known[CLASSES] = list(names)

    def require_known(self, label: str) -> None:
        """Raises for a label that is still text, if the loss needs its number."""
        if self._takes_classes:
            raise ValueError(
                f"The labels are text, such as {label!r}, and data that is read batch by batch "
                "does not tell them all. Set model.class_names to their list."
            )

    def of_labels(self, column: Any) -> Any:
        names = self._known.get(CLASSES) or self._configured
        items = _texts(column) if names and self._takes_classes else None
        return column if items is None else _numbered(items, names, "The target")

    def of_frame(self, table: Table, name: str) -> Table:
        if not name.startswith("x"):
            return table
        columns, matrix = list(table.columns), table.matrix
        for at, column in enumerate(columns):
            place = f"{name}[{column.name!r}]"
            if column.categories is not None:
                self._known.setdefault(f"categories of {place}", column.categories)
            names = self._known.get(f"categories of {place}")
            if names and (items := _texts(column.values)):
                columns[at], matrix = column._replace(values=_numbered(items, names, place)), None
        return Table(columns, table.is_resident, matrix)
