"""Labelled texts for classification: which columns hold them, and their classes."""

import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipukeras.applications.bert.data.files import LINE_END, plain_name, read_text
from ipukeras.applications.bert.data.tables import (
    Nested,
    Row,
    clean_cell,
    delimited_rows,
    is_json,
    json_rows,
    place,
)
from ipukeras.applications.common import splits
from ipukeras.compiler_core import listed

SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".txt")

# In order of preference, as `plain_name` spells them.
_LABEL_NAMES = (
    *("label", "labels", "goldlabel", "labeltext", "labelname", "category", "class", "intent"),
    *("target", "sentiment", "topic", "tag", "isduplicate", "quality", "y"),
)
_TEXT_NAMES = (
    *("text", "texts", "sentence", "utterance", "query", "review", "content", "message", "tweet"),
    *("comment", "body", "question", "document", "description", "input", "title", "headline"),
)
_PAIR_NAMES = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "text", "question")),
    *((f"{name}a", f"{name}b") for name in ("sentence", "text")),
    *(("question", second) for second in ("sentence", "passage", "answer")),
    ("text", "textpair"),
    ("text", "text2"),
    ("premise", "hypothesis"),
    ("query", "passage"),
    ("1string", "2string"),
)
_MOST_TITLE_ROWS = 20
_NO_LABEL = ("-", "--", "?", "\u2013", "\u2014")

Text = str | tuple[str, str]


@dataclass(frozen=True)
class Texts:
    """Texts or pairs of texts, with one label each unless `labels` is None."""

    texts: Sequence[Text]
    labels: Sequence[Any] | None = None
    places: Sequence[str] | None = None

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
            object.__setattr__(self, "labels", [label_name(label) for label in labels])

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def classes(self) -> list[str]:
        """The distinct labels, sorted; whole numbers by value."""
        names = set(self.labels or ())
        return sorted(names, key=int if all(map(_is_integer, names)) else str)

    def split(self, fraction: float, seed: int = 0) -> tuple["Texts", "Texts"]:
        """Holds out about `fraction`, by the texts alone. Each class keeps a row for training."""
        keys = [splits.text_key(*([t] if isinstance(t, str) else t)) for t in self.texts]
        chosen = splits.held_out(keys, fraction, self.labels, seed)
        return self.divided({row for row, is_held in enumerate(chosen) if is_held})

    def divided(self, held: set[int]) -> tuple["Texts", "Texts"]:
        if not held:
            raise ValueError("No rows can be held out: every class has only one text.")
        return self._take(sorted(set(range(len(self))) - held)), self._take(sorted(held))

    def _take(self, rows: list[int]) -> "Texts":
        def take(values: Sequence[Any] | None) -> Any:
            return None if values is None else [values[row] for row in rows]

        return Texts(take(self.texts), take(self.labels), take(self.places))

    def class_indices(self, classes: Sequence[str]) -> list[int]:
        """Each label's place in `classes`: by name, by name in any case, or as a number."""
        assert self.labels is not None
        known: dict[str, int] = {}
        if not any(map(_is_integer, classes)):
            known |= {str(index): index for index in range(len(classes))}
        known |= {name.casefold(): index for index, name in enumerate(classes)}
        exact = {name: index for index, name in enumerate(classes)}
        indices = [exact.get(label, known.get(label.casefold(), -1)) for label in self.labels]
        if -1 in indices:
            row = indices.index(-1)
            raise ValueError(
                f"{self.places[row] if self.places else f'labels[{row}]'}: the label "
                f"{self.labels[row]!r} is not among the model's classes ({listed(classes)}). "
                "Correct it, or train with a class of that name."
            )
        return indices


def label_name(label: Any) -> str:
    """One spelling for what spreadsheets rewrite: 1.0 or 1E+00 for 1, TRUE, split accents."""
    name = unicodedata.normalize("NFC", str(label)).strip()
    if name.lower() in ("true", "false"):
        return name.lower()
    if whole := re.fullmatch(r"(-?\d+)([.,]0+)?", name):
        return unicodedata.normalize("NFKC", whole[1])
    if re.fullmatch(r"-?\d([.,]\d+)?[eE]\+[01]?\d", name):
        value = float(name.replace(",", "."))
        return str(int(value)) if value.is_integer() else name
    return name


def _is_integer(name: str) -> bool:
    return bool(re.fullmatch(r"-?\d{1,18}", name))


def read_texts(
    path: str | os.PathLike[str],
    *,
    text_columns: str | int | Sequence[str | int] | None = None,
    label_column: str | int | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    labelled: bool = True,
) -> Texts:
    """Reads a CSV, TSV or JSON Lines file.

    Columns are given by name or by number, from 1; those not given are recognised by their names,
    or else by their contents. With `labelled=False` no labels are read, and a `.txt` file holds
    one text a line.
    """
    path = Path(path)
    text = read_text(path, encoding)
    if isinstance(text_columns, str | int):
        text_columns = [text_columns]
    if text_columns is not None and len(text_columns) not in (1, 2):
        raise ValueError(f"text_columns={text_columns!r}: name one column, or the two of a pair.")
    if is_json(path, text):
        rows, header = json_rows(path, text), True
    elif not labelled and text_columns is None and path.suffix.lower() == ".txt":
        lines = enumerate(map(clean_cell, LINE_END.split(text)), 1)
        rows, header = [Row(number, [line]) for number, line in lines if line], bool(header)
    else:
        rows = delimited_rows(path, text)
    given = [*(text_columns or ()), *([] if label_column is None else [label_column])]
    table = _Table(path, rows, header, given)
    texts = [table.column(name) for name in text_columns] if text_columns else table.named_texts()
    label = table.named_label(texts) if label_column is None else table.column(label_column)
    guessed = not texts or (label is None and labelled)
    if label is None and (labelled or not texts):
        label = table.likely_label(texts, required=labelled)
    texts = texts or table.likely_texts(label)
    if label in texts:
        raise ValueError(f"{path}: {table.title(label)} cannot be both the text and the label.")
    if guessed and table.width > 1:
        warnings.warn(
            f"{path}: taking the text from {' and '.join(map(table.title, texts))}"
            + (f" and the label from {table.title(label)}" if labelled else "")
            + f", from line {abs(table.rows[0].line)} on. If that is wrong, give --text-columns, "
            "--label-column and --header or --no-header.",
            stacklevel=2,
        )
    return table.extract(texts, label if labelled else None)


class _Table:
    """The rows below any title and header, with the column names if there are any."""

    def __init__(
        self, path: Path, rows: list[Row], header: bool | None, given: Sequence[str | int]
    ) -> None:
        self.path = path
        self.names: list[str] = []
        if not rows:
            raise ValueError(f"{path} has no rows.")
        self.width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
        start = None if header is False else self._known_header(rows, given)
        if start is None:
            # Titles fill one cell.
            filled = (sum(map(bool, row.cells)) for row in rows[:_MOST_TITLE_ROWS])
            start = next((i for i, count in enumerate(filled) if count >= min(2, self.width)), 0)
            start = 0 if rows[0].line == 0 else start
            named = any(not str(name).isdecimal() for name in given)
            has_header = (named or _looks_like_header(rows[start:])) if header is None else header
        else:
            has_header = True
        self.rows = rows[start + has_header :]
        if has_header:
            self.names = rows[start].cells
            self.width = len(self.names)
            # Files joined end to end repeat their header.
            self.rows = [row for row in self.rows if row.cells != self.names]
        if not self.rows:
            raise ValueError(f"{path} has a header but no rows.")
        for line, cells in self.rows:
            if any(cells[self.width :]):
                raise ValueError(
                    f"{place(path, line)}: has {len(cells)} cells where the table has "
                    f"{self.width}. Put quotation marks around a text that holds the delimiter."
                )
            cells += [""] * (self.width - len(cells))

    def _known_header(self, rows: list[Row], given: Sequence[str | int]) -> int | None:
        if rows[0].line == 0:
            return 0
        wanted = {plain_name(str(name)) for name in given if not str(name).isdecimal()}
        texts = {*_TEXT_NAMES, *(name for pair in _PAIR_NAMES for name in pair)}
        for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
            names = set(map(plain_name, row.cells))
            if wanted <= names if wanted else names & texts and names & set(_LABEL_NAMES):
                return index
            if self.width == 1 and names & texts and index < 3:
                return index
        return None

    def title(self, column: int | None) -> str:
        assert column is not None
        named = self.names and self.names[column]
        return f"column {self.names[column]!r}" if named else f"column {column + 1}"

    def _find(self, name: str) -> int | None:
        found = [i for i, other in enumerate(self.names) if plain_name(other) == plain_name(name)]
        if len(found) > 1:
            raise ValueError(
                f"{self.path}: columns {found[0] + 1} and {found[1] + 1} are both named {name!r}; "
                "give --text-columns and --label-column by number."
            )
        return found[0] if found else None

    def column(self, name: str | int) -> int:
        if isinstance(name, str) and (found := self._find(name)) is not None:
            return found
        if str(name).isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        raise ValueError(f"{self.path} has no column {name!r}; {self._choices()}.")

    def _choices(self) -> str:
        if self.names:
            return f"its columns are {listed(self.names, 20)}"
        return f"it has no header and {self.width} column(s), numbered from 1"

    def named_texts(self) -> list[int]:
        present = set(map(plain_name, self.names))
        for names in (*_PAIR_NAMES, *([name] for name in _TEXT_NAMES)):
            if present.issuperset(names):
                return [self.column(name) for name in names]
        return []

    def named_label(self, texts: list[int]) -> int | None:
        found = (self._find(name) for name in _LABEL_NAMES)
        return next((column for column in found if column not in (None, *texts)), None)

    def _values(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows if row.cells[column]]

    def _mean_words(self, column: int) -> float:
        # Scripts written without spaces have about three bytes a character.
        values = self._values(column)[:1000]
        return sum(len(v.split()) + len(v.encode()) / 12 for v in values) / max(len(values), 1)

    def likely_label(self, texts: list[int], required: bool) -> int | None:
        """The one column whose values repeat; in a tiny table of two, the shorter."""
        others = [i for i in range(self.width) if i not in texts and self._values(i)]
        repeating = [i for i in others if 1 < len(set(self._values(i))) <= len(self.rows) / 2]
        if not texts and others:
            longest = max(others, key=self._mean_words)
            others.remove(longest)
            repeating = [column for column in repeating if column != longest]
        candidates = repeating or (others if required else [])
        if len(candidates) == 1:
            return candidates[0]
        if not required:
            return None
        raise ValueError(
            f"{self.path}: cannot tell which column holds the labels; {self._choices()}. "
            "Name it with --label-column."
        )

    def likely_texts(self, label: int | None) -> list[int]:
        others = [i for i in range(self.width) if i != label and self._values(i)]
        prose = [i for i in others if any(" " in value for value in self._values(i))]
        prose = [i for i in prose if sum(map(_has_letters, self._values(i))) > len(self.rows) / 2]
        found = prose or others
        if len(found) == 1 or (len(prose) == 2 and len(others) == 2 and not self.names):
            return found
        raise ValueError(
            f"{self.path}: cannot tell which columns hold the text; {self._choices()}. "
            "Name one, or the two of a pair, with --text-columns."
        )

    def extract(self, texts: list[int], label: int | None) -> Texts:
        for line, cells in self.rows:
            for column in (*texts, *([] if label is None else [label])):
                if isinstance(cells[column], Nested) or not cells[column]:
                    fault = "holds a list or object" if cells[column] else "is empty"
                    raise ValueError(
                        f"{place(self.path, line)}: {self.title(column)} {fault}; give it one "
                        "value, or remove the row."
                    )
        first, last = texts[0], texts[-1]
        result = Texts(
            [row[first] if len(texts) == 1 else (row[first], row[last]) for _, row in self.rows],
            None if label is None else [row.cells[label] for row in self.rows],
            [place(self.path, row.line) for row in self.rows],
        )
        spellings: dict[str, str] = {}
        marks = [name for name in result.classes if not any(map(str.isalnum, name))]
        for name, where in zip(result.labels or (), result.places or (), strict=False):
            if [name] == marks and len(result.classes) > 2 and name in _NO_LABEL:
                raise ValueError(
                    f"{where}: the label {name!r} stands for none, as it does in SNLI. Remove such "
                    "rows, or give that class a name."
                )
            # Single letters may well be classes in both cases.
            folded = unicodedata.normalize("NFKC", name).casefold() if name[1:] else name
            if spellings.setdefault(folded, name) != name:
                raise ValueError(
                    f"{where}: the labels {name!r} and {spellings[folded]!r} differ only in case "
                    "or width. Spell a class in one way, or give two classes different names."
                )
        return result


def _has_letters(value: str) -> bool:
    return any(map(str.isalpha, value))


def _looks_like_header(rows: list[Row]) -> bool:
    """Names are short, are no numbers, and do not come again below."""
    first, rest = rows[0].cells, rows[1:]
    if len(first) == 1:
        return False
    for column, cell in enumerate(first):
        repeated = any(row.cells[column : column + 1] == [cell] for row in rest)
        if cell and (repeated or not _has_letters(cell) or len(cell.split()) > 3):
            return False
    return not any(cell.endswith((".", "?", "!")) for cell in first)
