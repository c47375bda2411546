"""Reads CSV, TSV, JSON Lines and Parquet files as numbered rows of strings."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ipukeras.applications.common import limits, parquet
from ipukeras.applications.common.files import (
    LINE_END,
    json_values,
    normalised_name,
    read_text,
    whole_characters,
)
from ipukeras.applications.common.splits import split_named
from ipukeras.compiler_core import listed

# Where several fit equally well, the one that is rarest in prose wins.
DELIMITERS = "\t|;,"
_SAMPLED_ROWS = 200
_to_json = json.JSONEncoder(ensure_ascii=False).encode
SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet")


class Row(NamedTuple):
    line: int
    cells: list[str]


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(
        re.match(r'\s*(\[\s*)?\{\s*"', text)
    )


def read_rows(
    path: Path, encoding: str | None = None, split: str | None = None
) -> tuple[list[Row], bool | None]:
    """Returns the rows, and whether the first is a header, if the format says."""
    if path.suffix.lower() == ".parquet":
        names, columns = parquet.read_columns(path)
        numbered = enumerate(zip(*columns, strict=True), 1)
        rows = (Row(-number, [_cell(v, encoding) for v in values]) for number, values in numbered)
        return [Row(0, names), *(row for row in rows if any(row.cells))], True
    text = read_text(path, encoding)
    if not is_json(path, text):
        return delimited_rows(path, text), None
    records = _json_records(path, text, split)
    first = list(islice(records, 1))
    if not (first and isinstance(first[0][1], list)):
        return _with_header(path, chain(first, records)), True
    lists = []
    for line, record in chain(first, records):
        if not isinstance(record, list):
            raise ValueError(f"{place(path, line)}: expected a list, as the first record is.")
        limits.COLUMNS.check(len(record), place(path, line))
        lists.append(Row(line, list(map(_cell, record))))
    return [row for row in lists if any(row.cells)], None


def _json_records(path: Path, text: str, split: str | None) -> Iterator[tuple[int, Any]]:
    values = json_values(path, text)
    first = list(islice(values, 2))
    for line, value in chain(first, values):
        # In JSON Lines, "data" or "test" is a column like any other.
        if len(first) == 1 and (parts := _splits_of(value)):
            if (name := split_named(split or "train") or split) not in parts:
                raise ValueError(f"{path} has no split {name!r}; it has {listed(parts)}.")
            value = parts[name]
        elif len(first) == 1 and isinstance(value, dict) and isinstance(value.get("data"), list):
            value = value["data"]
        if isinstance(value, list):
            yield from ((-number, record) for number, record in enumerate(value, 1))
        else:
            yield line, value


def _splits_of(value: Any) -> dict[Any, list[Any]]:
    if not isinstance(value, dict):
        return {}
    lists = {split_named(key) or key: rows for key, rows in value.items() if isinstance(rows, list)}
    return lists if lists.keys() & {"train", "val", "test"} else {}


def splits_inside(path: Path, encoding: str | None = None) -> set[str]:
    """Names the splits of a JSON file such as {"train": [...], "val": [...]}."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return set()
    _, value = next(json_values(path, read_text(path, encoding)), (0, None))
    return set(_splits_of(value))


def _with_header(path: Path, records: Iterable[tuple[int, Any]]) -> list[Row]:
    """Makes a header of the keys, then one row for each record."""
    names: list[str] = []
    columns: dict[str, int] = {}
    by_plain_name: dict[str, int] = {}
    found = []
    for line, record in records:
        if not isinstance(record, dict):
            raise ValueError(
                f'{place(path, line)}: expected an object such as {{"text": ..., "label": ...}}.'
            )
        cells: dict[int, str] = {}
        for key, value in record.items():
            if key not in columns:
                # "Text" and "text" are one column, unless a record has both.
                at = by_plain_name.setdefault(normalised_name(key), len(names))
                columns[key] = at if at < len(names) and names[at] not in record else len(names)
                if columns[key] == len(names):
                    names.append(key)
                    limits.KEYS.check(len(names), place(path, line))
            if columns[key] in cells:
                raise ValueError(f"{place(path, line)}: has the key {key!r} in two spellings.")
            cells[columns[key]] = _cell(value)
        if any(cells.values()):
            found.append((line, tuple(cells), tuple(cells.values())))
    check_filling(path, len(names), [len(places) for _, places, _ in found])
    rows = [Row(0, list(map(whole_characters, names)))]
    for line, places, values in found:
        rows.append(Row(line, [""] * len(names)))
        for at, value in zip(places, values, strict=True):
            rows[-1].cells[at] = value
    return rows


def check_filling(path: Path, width: int, lengths: list[int]) -> None:
    """Refuses rows of these `lengths` if filling them to `width` would dwarf what they hold."""
    absent = sum(max(width - length, 0) for length in lengths)
    limits.ABSENT_CELLS.check(absent - limits.ABSENT_CELLS_FREE_PER_CELL * sum(lengths), path)


class Typed(str):
    """Stands for a cell that was no text in its file, such as a number or a list."""

    __slots__ = ("value",)
    value: Any


def value_of(cell: str) -> Any:
    return cell.value if isinstance(cell, Typed) else cell


def is_plain(value: Any) -> bool:
    """Tells whether a value can be a text, a word or a label."""
    return not isinstance(value, (list, dict))


def _cell(value: Any, encoding: str | None = None) -> str:
    if isinstance(value := _as_json(value, encoding), str):
        return clean_cell(value)
    is_empty = value is None or value != value or value == []
    cell = Typed("" if is_empty else _to_json(value))
    cell.value = value
    return cell


def _as_json(value: Any, encoding: str | None) -> Any:
    """Returns a value that JSON can hold. Bytes that are no text are only counted."""
    match value:
        case None | int() | float():
            return value
        case list() | tuple():
            return [_as_json(each, encoding) for each in value]
        case dict():
            return {whole_characters(k): _as_json(each, encoding) for k, each in value.items()}
        case bytes():
            try:
                return value.decode(encoding or "utf-8")
            except (ValueError, LookupError):
                return {"bytes": len(value)}
    return whole_characters(str(value))


def place(path: Path, line: int) -> str:
    """Names a row for a message. Negative numbers count records, whose lines are unknown."""
    return f"{path}, line {line}" if line >= 0 else f"{path}, record {-line}"


def delimited_rows(path: Path, text: str) -> list[Row]:
    """Returns the rows that are not empty, split at the delimiter that fits the file best."""
    text = LINE_END.sub("\n", text)
    if hint := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.IGNORECASE):
        delimiter, text = hint[1], text[hint.end() :]
    else:
        fits = {mark: _regularity(text, mark, csv.QUOTE_MINIMAL) for mark in DELIMITERS}
        fits["\t"] = max(fits["\t"], _regularity(text, "\t", csv.QUOTE_NONE))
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


def _regularity(text: str, delimiter: str, quoting: Any) -> float:
    """Returns the fraction of the first rows that have the commonest width above one."""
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
            limits.COLUMNS.check(len(cells), f"{path}, line {line}")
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
