"""Finds a table's header, and which of its columns hold the texts and the labels."""

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ipukeras.applications.common.files import normalised_name
from ipukeras.applications.common.tables import Row, check_filling, is_plain, place, value_of
from ipukeras.compiler_core import listed

# In order of preference, as `normalised_name` spells them.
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
_ROW_NUMBER_NAMES = ("id", "idx", "index", "unnamed0")
_TOTALS = ("total", "totals", "grandtotal", "sum")


class Unlabelled(ValueError):
    """The table has no labels, as a competition's test file has none."""


class Table:
    """Holds the rows below any title and header, with the column names if there are any."""

    def __init__(
        self, path: Path, rows: list[Row], header: bool | None, given: Sequence[str | int]
    ) -> None:
        self.path = path
        self.names: list[str] = []
        if not rows:
            raise ValueError(f"{path} has no rows.")
        self.width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
        known = None if header is False else self._known_header(rows, given)
        start, has_header = self._first_row(rows, header, given) if known is None else (known, True)
        self.rows = rows[start + has_header :]
        if has_header:
            self.names = rows[start].cells
            self.width = len(self.names)
            if rows[start].line:  # Files joined end to end repeat their header.
                self.rows = [row for row in self.rows if row.cells != self.names]
        self.keys = list(map(normalised_name, self.names))
        if not self.rows:
            raise ValueError(f"{path} has a header but no rows.")
        longest = max(len(row.cells) for row in self.rows)
        if "" in self.names[:longest] and any(self.names[longest:]):
            raise ValueError(
                f"{place(path, rows[start].line)}: the header has an empty cell, and more cells "
                "than any row, so its names may be over the wrong columns. Remove or fill it."
            )
        check_filling(path, self.width, [len(row.cells) for row in self.rows])
        for _, cells in self.rows:
            cells += [""] * (self.width - len(cells))

    def _first_row(
        self, rows: list[Row], header: bool | None, given: Sequence[str | int]
    ) -> tuple[int, bool]:
        """Finds the first row below the titles, which fill one cell, and whether it is a header."""
        filled = (sum(map(bool, row.cells)) for row in rows[:_MOST_TITLE_ROWS])
        start = next((i for i, count in enumerate(filled) if count >= min(2, self.width)), 0)
        if header is None:
            gives_names = any(not str(name).isdecimal() for name in given)
            header = gives_names or (rows[0].line > 0 and _looks_like_header(rows[start:]))
        if header:
            return start, True
        # Without a header below it, a row of the table's width is no title.
        wide = (i for i, row in enumerate(rows[:start]) if len(row.cells) == self.width)
        return next(wide, start), False

    def _known_header(self, rows: list[Row], given: Sequence[str | int]) -> int | None:
        if rows[0].line == 0:
            return 0
        wanted = {normalised_name(str(name)) for name in given if not str(name).isdecimal()}
        texts = {*_TEXT_NAMES, *(name for pair in _PAIR_NAMES for name in pair)}
        for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
            names = set(map(normalised_name, row.cells))
            has_usual_names = names & texts and names & set(_LABEL_NAMES)
            is_header = wanted <= names if wanted else has_usual_names
            if is_header or (self.width == 1 and names & texts and index < 3):
                return index
        return None

    def title(self, column: int) -> str:
        named = self.names and self.names[column]
        return f"column {self.names[column]!r}" if named else f"column {column + 1}"

    def _find(self, name: str) -> int | None:
        wanted = normalised_name(name)
        found = [at for at, key in enumerate(self.keys) if key == wanted]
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
        for names in (*_PAIR_NAMES, *([name] for name in _TEXT_NAMES)):
            if set(names).issubset(self.keys):
                return [self.column(name) for name in names]
        return []

    def named_label(self, texts: list[int]) -> int | None:
        """Finds the label column by its name. Of several that differ, the user must choose."""
        columns = {name: self._find(name) for name in _LABEL_NAMES}
        found = {name: at for name, at in columns.items() if at is not None and at not in texts}
        if not found:
            return None
        (name, first), *others = found.items()
        if "label" in name:
            return first
        for _, other in others:
            pairs = {(row.cells[first], row.cells[other]) for row in self.rows}
            are_one_to_one = all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))
            if not are_one_to_one:
                raise ValueError(
                    f"{self.path}: both {self.title(first)} and {self.title(other)} could hold "
                    "the labels. Name one with --label-column."
                )
        return first

    def _values(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows if row.cells[column]]

    def _mean_words(self, column: int) -> float:
        # Scripts written without spaces have about three bytes a character.
        values = self._values(column)[:1000]
        return sum(len(v.split()) + len(v.encode()) / 12 for v in values) / max(len(values), 1)

    def likely_label(self, texts: list[int], required: bool) -> int | None:
        """Guesses that the labels are in the one column, besides the texts, whose values repeat."""
        others = [i for i in range(self.width) if i not in texts and self._values(i)]
        if self.names:
            others = [i for i in others if self.keys[i] not in _ROW_NUMBER_NAMES]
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
        raise (ValueError if candidates else Unlabelled)(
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

    def record(self, row: Row) -> dict[str, Any]:
        """Returns the row's values by column."""
        found: dict[str, Any] = {}
        for at, cell in enumerate(row.cells[: self.width]):
            name = self.names[at] if self.names else ""
            if not name or name in found:
                name = f"column_{at + 1}"
            found[name] = value_of(cell)
        return found

    def nested_cells(self, column: int, lists: bool = False) -> dict[int, str]:
        """Finds the rows that hold no plain value in `column`, nor, if `lists`, a list of them."""
        fault = (
            f"{self.title(column)} holds a list or object, or bytes that are no text in UTF-8 "
            "(--encoding names another)"
        )
        values = (value_of(row.cells[column]) for row in self.rows)
        parts = (value if lists and isinstance(value, list) else [value] for value in values)
        return {at: fault for at, part in enumerate(parts) if not all(map(is_plain, part))}

    def keep_usable(self, needed: Sequence[int], skip: bool, faults: dict[int, str]) -> None:
        """Refuses, or leaves out, the rows that lack a `needed` cell, and those of `faults`."""
        last = self.rows[-1]
        first_cell = normalised_name(next(filter(None, last.cells), ""))
        earlier = (normalised_name(cell) for row in self.rows[:-1] for cell in row.cells)
        if needed and first_cell in _TOTALS and len(self.rows) > 2 and first_cell not in earlier:
            faults[len(self.rows) - 1] = "looks like a spreadsheet's total"
        for at, (_, cells) in enumerate(self.rows):
            if any(cells[self.width :]):
                faults[at] = (
                    f"has {len(cells)} cells where the table has {self.width}. Put quotation marks "
                    "around a text that holds the delimiter"
                )
            elif empty := [column for column in needed if not cells[column]]:
                faults.setdefault(at, f"{self.title(empty[0])} is empty")
        if not faults:
            return
        at = min(faults)
        first = f"{place(self.path, self.rows[at].line)}: {faults[at]}."
        if not skip or len(faults) == len(self.rows):
            raise ValueError(
                f"{first} Correct it, or leave out such rows ({len(faults):,}) with "
                "--skip-unusable (skip_unusable=True)."
            )
        warnings.warn(f"Left out {len(faults):,} unusable row(s), such as {first}", stacklevel=4)
        self.rows = [row for at, row in enumerate(self.rows) if at not in faults]


def _has_letters(value: str) -> bool:
    return any(map(str.isalpha, value))


def _looks_like_header(rows: list[Row]) -> bool:
    """Guesses that short cells, which are no numbers and do not recur below, are a header."""
    first, rest = rows[0].cells, rows[1:]
    if len(first) == 1:
        return False
    if any(cell and (not _has_letters(cell) or len(cell.split()) > 3) for cell in first):
        return False
    if any(a and a == b for row in rest for a, b in zip(first, row.cells, strict=False)):
        return False
    return not any(cell.endswith((".", "?", "!")) for cell in first)
