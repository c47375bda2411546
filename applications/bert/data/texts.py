"""Holds texts with a class, several labels or a number each."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ipukeras.applications.common import splits
from ipukeras.applications.common.labels import check_spelling, class_finder, label_name
from ipukeras.compiler_core import listed

Text = str | tuple[str, str]


@dataclass(frozen=True)
class Texts:
    """Holds texts or pairs of texts, with what `task` learns of each unless `labels` is None.

    `columns` says where in a table they were, and `records` holds that table's whole rows.
    """

    texts: Sequence[Text]
    labels: Sequence[Any] | None = None
    places: Sequence[str] | None = None
    task: str = "classification"
    columns: dict[str, Any] | None = None
    records: Sequence[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.texts, str):
            raise TypeError("texts is one string; give a list of strings.")
        texts = [tuple(text) if isinstance(text, list) else text for text in self.texts]
        if not texts:
            raise ValueError("There are no texts.")
        pairs = isinstance(texts[0], tuple)
        for index, text in enumerate(texts):
            parts = text if pairs and isinstance(text, tuple) else (text,)
            if len(parts) != 1 + pairs or not all(isinstance(part, str) for part in parts):
                raise TypeError(
                    f"texts[{index}] is {text!r}; give all strings, or all pairs of strings."
                )
        object.__setattr__(self, "texts", texts)
        if self.labels is not None:
            labels = self.labels.tolist() if hasattr(self.labels, "tolist") else self.labels
            if len(labels) != len(texts):
                raise ValueError(f"There are {len(texts)} texts but {len(labels)} labels.")
            for index, label in enumerate(labels):
                if label is None or label != label:
                    raise ValueError(f"labels[{index}] is {label}; every text needs a label.")
            object.__setattr__(self, "labels", list(map(self._target, range(len(labels)), labels)))

    def _place(self, row: int) -> str:
        return self.places[row] if self.places else f"labels[{row}]"

    def _target(self, row: int, label: Any) -> Any:
        if self.task == "regression":
            if (value := as_number(label)) is None:
                raise ValueError(f"{self._place(row)}: the label {label!r:.60} is no number.")
            return value
        if self.task == "multi-label":
            return tuple(sorted(set(map(label_name, split_labels(label)))))
        if isinstance(label, list) and len(label) != 1:
            raise ValueError(
                f"{self._place(row)}: has {len(label)} labels; for several to a text, give --task "
                "multi-label."
            )
        return label_name(label[0] if isinstance(label, list) else label)

    def each_label(self) -> list[str]:
        """Lists every use of a class."""
        if self.task == "multi-label":
            return [name for names in self.labels or () for name in names]
        return [] if self.task == "regression" else list(self.labels or ())

    def check_spelling(self) -> None:
        if self.labels is not None and self.task != "regression":
            counts = (len(label) if isinstance(label, tuple) else 1 for label in self.labels)
            places = (self._place(row) for row, count in enumerate(counts) for _ in range(count))
            check_spelling(self.each_label(), places)

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def classes(self) -> list[str]:
        """Lists the distinct labels in order. Whole numbers are ordered by their value."""
        self.check_spelling()
        names = set(self.each_label())
        return sorted(names, key=int if all(map(_is_integer, names)) else str)

    def split(
        self, fraction: float, seed: int = 0, *, record: splits.Record | None = None
    ) -> tuple["Texts", "Texts"]:
        """Holds out about `fraction`, by the texts alone. Each class keeps a row for training."""
        keys = [splits.text_key(*([t] if isinstance(t, str) else t)) for t in self.texts]
        classes = self.labels if self.task == "classification" else None
        chosen = splits.held_out(keys, fraction, classes, seed, record)
        return self.divided({row for row, is_held in enumerate(chosen) if is_held})

    def divided(self, held: set[int]) -> tuple["Texts", "Texts"]:
        if not held:
            raise ValueError("No rows can be held out: every class has only one text.")
        return self._take(sorted(set(range(len(self))) - held)), self._take(sorted(held))

    def _take(self, rows: list[int]) -> "Texts":
        def take(values: Sequence[Any] | None) -> Any:
            return None if values is None else [values[row] for row in rows]

        return Texts(
            take(self.texts), take(self.labels), take(self.places), self.task, self.columns
        )

    def class_indices(self, classes: Sequence[str], by_number: bool = True) -> list[Any]:
        """Finds each label's place in `classes`: by name, or else as a number."""
        assert self.labels is not None
        find, numbered = class_finder(classes), {}
        if by_number and not any(map(_is_integer, classes)):
            numbered = {str(index): index for index in range(len(classes))}

        def index(row: int, label: Any) -> Any:
            if isinstance(label, tuple):
                return [index(row, name) for name in label]
            found = numbered.get(label) if find(label) is None else find(label)
            if found is None:
                raise ValueError(
                    f"{self._place(row)}: the label {label!r} is not among the model's classes "
                    f"({listed(classes)}). Correct it, or train with a class of that name."
                )
            return found

        return list(map(index, range(len(self)), self.labels))


def as_number(label: Any) -> float | None:
    """Returns a label as a finite number, or None. A decimal comma is allowed."""
    if isinstance(label, str):
        label = unicodedata.normalize("NFKC", label).replace(",", ".")
    try:
        value = float(label)
    except (TypeError, ValueError, OverflowError):
        return None
    return value if math.isfinite(value) else None


def split_labels(label: Any) -> list[Any]:
    """Splits a label at commas, semicolons or bars, ignoring a list's brackets. A list stays."""
    if not isinstance(label, str):
        return list(label) if isinstance(label, Iterable) else [label]
    parts = re.split("[,;|]", label.removeprefix("[").removesuffix("]"))
    return list(filter(None, (part.strip(" \"'") for part in parts)))


def _is_integer(name: str) -> bool:
    return bool(re.fullmatch(r"-?\d{1,18}", name))
