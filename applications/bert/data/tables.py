"""CSV, TSV and JSON Lines files as numbered rows of strings."""

import csv
import io
import json
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ipukeras.applications.bert.data.files import (
    LINE_END,
    json_values,
    plain_name,
    whole_characters,
)
from ipukeras.compiler_core import listed

# Where several fit equally well, the one that is rarest in prose wins.
DELIMITERS = "\t|;,"
_SAMPLED_ROWS = 200
MAX_KEYS = 1000


class Row(NamedTuple):
    line: int
    cells: list[str]


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(
        re.match(r'\s*(\[\s*)?\{\s*"', text)
    )


def json_rows(path: Path, text: str) -> list[Row]:
    """A header of the keys, then one row for each record."""
    records: list[tuple[int, Any]] = []
    for line, value in json_values(path, text):
        if isinstance(value, dict) and isinstance(value.get("data"), list):
            value = value["data"]
        if isinstance(value, list):
            records += [(-number, record) for number, record in enumerate(value, 1)]
        else:
            records.append((line, value))
    columns: dict[str, str] = {}
    for line, record in records:
        if not isinstance(record, dict):
            raise ValueError(
                f'{place(path, line)}: expected an object such as {{"text": ..., "label": ...}}.'
            )
        for key in record:
            columns.setdefault(plain_name(key), key)
        if len(columns) > MAX_KEYS:
            raise ValueError(
                f"{place(path, line)}: the records so far have more than {MAX_KEYS:,} different "
                "keys. Give them all the same few."
            )
    rows = [Row(0, list(columns.values()))]
    for line, record in records:
        cells = {plain_name(key): _json_cell(value) for key, value in record.items()}
        if any(cells.values()):
            rows.append(Row(line, [cells.get(name, "") for name in columns]))
    return rows


class Nested(str):
    """Stands for a JSON list or object, which can be neither a text nor a label."""


def _json_cell(value: Any) -> str:
    if isinstance(value, str):
        return clean_cell(whole_characters(value))
    if isinstance(value, list | dict):
        return Nested(type(value).__name__)
    return "" if value is None or value != value else json.dumps(value)


def place(path: Path, line: int) -> str:
    """Negative numbers count the records of a JSON array, whose lines are unknown."""
    return f"{path}, line {line}" if line >= 0 else f"{path}, record {-line}"


def delimited_rows(path: Path, text: str) -> list[Row]:
    """The rows that are not empty, split at the delimiter that fits the file best."""
    text = LINE_END.sub("\n", text)
    if hint := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.IGNORECASE):
        delimiter, text = hint[1], text[hint.end() :]
    else:
        fits = {mark: _fit(text, mark, csv.QUOTE_MINIMAL) for mark in DELIMITERS}
        fits["\t"] = max(fits["\t"], _fit(text, "\t", csv.QUOTE_NONE))
        delimiter = max(fits, key=fits.__getitem__)
        if fits[delimiter] <= 0.5:
            delimiter = "\t" if path.suffix.lower() in (".tsv", ".tab", ".txt") else ","
    if delimiter == "\t":
        # Many TSV files have no quoting: there a quotation mark is a character like any other.
        literal = _parse(path, text, delimiter, quoting=csv.QUOTE_NONE)
        regular = len({len(row.cells) for row in literal}) == 1
        try:
            quoted = _parse(path, text, delimiter)
        except ValueError:
            return literal
        return literal if regular and len(quoted) < len(literal) else quoted
    return _parse(path, text, delimiter)


def _fit(text: str, delimiter: str, quoting: Any) -> float:
    """The share of the first rows that have the commonest width, if that is at least two."""
    lines = io.StringIO(text[: 2**17 - 1])
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)
    rows = [cells for cells in islice(reader, _SAMPLED_ROWS) if any(map(str.strip, cells))]
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths.values(), default=0) / max(len(rows), 1)


def _parse(path: Path, text: str, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> list[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    rows, line = [], 1
    try:
        for cells in reader:
            if any(cells := [clean_cell(cell) for cell in cells]):
                rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        start = text.split("\n", line)[line - 1]
        raise ValueError(
            f"{path}, line {line}: cannot split {listed([start])} into cells ({error}). A cell "
            "that opens with a quotation mark must end with one, with those inside it doubled, "
            f"and may hold {csv.field_size_limit():,} characters."
        ) from None
    return rows


def clean_cell(cell: str) -> str:
    return LINE_END.sub("\n", cell).replace("\xa0", " ").strip().strip("\ufeff\u200b\0").strip()
