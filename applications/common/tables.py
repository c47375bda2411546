"""Reads CSV, TSV, JSON Lines and Parquet files as numbered rows of strings."""

import csv
import io
import json
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ipukeras.applications.common.files import (
    LINE_END,
    MAX_FILE_BYTES,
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
MAX_KEYS = 1000
MAX_PARQUET_ROWS = 50_000_000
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
        return _with_header(path, _parquet_records(path)), True
    text = read_text(path, encoding)
    if not is_json(path, text):
        return delimited_rows(path, text), None
    records: list[tuple[int, Any]] = []
    for line, value in json_values(path, text):
        if parts := _splits_of(value):
            if (name := split_named(split or "train") or split) not in parts:
                raise ValueError(f"{path} has no split {name!r}; it has {listed(parts)}.")
            value = parts[name]
        elif isinstance(value, dict) and isinstance(value.get("data"), list):
            value = value["data"]
        if isinstance(value, list):
            records += [(-number, record) for number, record in enumerate(value, 1)]
        else:
            records.append((line, value))
    if records and all(isinstance(record, list) for _, record in records):
        return [Row(line, list(map(_json_cell, record))) for line, record in records], None
    return _with_header(path, records), True


def _splits_of(value: Any) -> dict[Any, list[Any]]:
    if not isinstance(value, dict):
        return {}
    lists = {split_named(key) or key: rows for key, rows in value.items() if isinstance(rows, list)}
    return lists if lists.keys() & {"train", "val", "test"} else {}


def splits_inside(path: Path, encoding: str | None = None) -> set[str]:
    """Names the splits of a JSON file such as {"train": [...], "val": [...]}."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return set()
    return set(_splits_of(next(json_values(path, read_text(path, encoding)))[1]))


def _parquet_records(path: Path) -> list[tuple[int, Any]]:
    """Reads the records, with the names that the file has for Hugging Face's class numbers."""
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            about = file.metadata
            size = sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
            if size > MAX_FILE_BYTES or about.num_rows > MAX_PARQUET_ROWS:
                raise ValueError(f"it is over the limit of 2 GiB or {MAX_PARQUET_ROWS:,} rows")
            table = file.read()
        notes = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    except (pyarrow.ArrowException, ValueError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
    records = table.to_pylist()
    for column, feature in notes.get("info", {}).get("features", {}).items():
        inner = feature.get("feature", feature) if isinstance(feature, dict) else {}
        if column in table.column_names and isinstance(inner, dict) and "names" in inner:
            named = dict(enumerate(inner["names"])).get
            for record in records:
                value = record[column]
                record[column] = (
                    list(map(named, value)) if isinstance(value, list) else named(value)
                )
    return [(-number, record) for number, record in enumerate(records, 1)]


def _with_header(path: Path, records: list[tuple[int, Any]]) -> list[Row]:
    """Makes a header of the keys, then one row for each record."""
    columns: dict[str, str] = {}
    for line, record in records:
        if not isinstance(record, dict):
            raise ValueError(
                f'{place(path, line)}: expected an object such as {{"text": ..., "label": ...}}.'
            )
        for key in record:
            columns.setdefault(normalised_name(key), key)
        if len(columns) > MAX_KEYS:
            raise ValueError(
                f"{place(path, line)}: the records so far have more than {MAX_KEYS:,} different "
                "keys. Give them all the same few."
            )
    rows = [Row(0, list(columns.values()))]
    for line, record in records:
        cells = {normalised_name(key): _json_cell(value) for key, value in record.items()}
        if any(cells.values()):
            rows.append(Row(line, [cells.get(name, "") for name in columns]))
    return rows


class Typed(str):
    """Stands for a cell that was no text in its file, such as a number or a list."""

    value: Any


def value_of(cell: str) -> Any:
    return cell.value if isinstance(cell, Typed) else cell


def _json_cell(value: Any) -> str:
    if isinstance(value, str):
        return clean_cell(whole_characters(value))
    text = json.dumps(value, default=str, ensure_ascii=False)
    cell = Typed("" if value is None or value != value or value == [] else whole_characters(text))
    cell.value = json.loads(text)
    return cell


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
