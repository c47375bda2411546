"""Writes rows of results as a table or as JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ipukeras.compiler_core import disk

DELIMITERS = {".csv": ",", ".tsv": "\t"}
Row = Mapping[str, Any]


def with_results(given: Row, results: Row) -> dict[str, Any]:
    """Joins an input's columns and its results. A column of a result's name becomes input_NAME."""
    row: dict[str, Any] = {}
    for name, value in given.items():
        if name in results:
            while name in results or name in given or name in row:
                name = f"input_{name}"
        row[name] = value
    return row | dict(results)


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False)
    is_number = isinstance(value, str) and re.fullmatch(r"-\d+([.,]\d+)?", value)
    return "" if value is None else value if is_number else disk.csv_cell(value)


def as_table(lines: Iterable[Iterable[Any]], delimiter: str = ",") -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(map(_cell, line) for line in lines)
    return text.getvalue()


def write(file: Path, rows: Sequence[Row]) -> None:
    """Writes one line for each row: CSV or TSV by the suffix, and otherwise JSON Lines."""
    if delimiter := DELIMITERS.get(file.suffix.lower()):
        names = list(dict.fromkeys(name for row in rows for name in row))
        text = as_table([names, *(map(row.get, names) for row in rows)], delimiter)
    else:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    disk.write_text(file, text)
