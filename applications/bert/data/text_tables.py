"""Reads texts from a table, and finds which columns hold them and what task their labels set."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ipukeras.applications.bert.data.texts import Texts, as_number, split_labels
from ipukeras.applications.common import tables
from ipukeras.applications.common.columns import Table, Unlabelled
from ipukeras.applications.common.files import LINE_END, normalised_name, read_text
from ipukeras.applications.common.labels import label_name
from ipukeras.applications.common.tables import Row, clean_cell, place, value_of
from ipukeras.compiler_core import listed

SUFFIXES = (*tables.SUFFIXES, ".txt")
_PLURALS = ("labels", "tags", "categories", "classes", "topics", "genres", "emotions")


def read_texts(
    path: str | os.PathLike[str],
    *,
    task: str | None = "classification",
    split: str | None = None,
    text_columns: str | int | Sequence[str | int] | None = None,
    label_column: str | int | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    labelled: bool = True,
    skip_unusable: bool = False,
    like: Mapping[str, Any] | None = None,
) -> Texts:
    """Reads a CSV, TSV, JSON Lines or Parquet file.

    Columns are given by name or by number, from 1. Those not given are the ones of `like`, the
    `columns` of other texts, or are recognised by their names, or else by their contents. With
    `labelled=False` no labels are read, and a `.txt` file holds one text a line. With `task=None`
    the labels decide it.
    """
    path = Path(path)
    if isinstance(text_columns, str | int):
        text_columns = [text_columns]
    if text_columns is not None and len(text_columns) not in (1, 2):
        raise ValueError(f"text_columns={text_columns!r}: name one column, or the two of a pair.")
    takes_pairs = bool(like and like["texts"][1:])
    is_list = not (labelled or text_columns or takes_pairs) and path.suffix.lower() == ".txt"
    if is_list and not tables.is_json(path, text := read_text(path, encoding)):
        lines = enumerate(map(clean_cell, LINE_END.split(text)), 1)
        rows, header, like = [Row(n, [line]) for n, line in lines if line], bool(header), None
    else:
        rows, has_header = tables.read_rows(path, encoding, split)
        header = has_header or header
    if like:
        text_columns, label_column, header = _as_before(
            like, rows, text_columns, label_column, header
        )
    given = [*(text_columns or ()), *([] if label_column is None else [label_column])]
    table = Table(path, rows, header, given)
    texts, label = _columns(table, text_columns, label_column, labelled)
    if like and not text_columns:
        passed_over = set(map(normalised_name, like["names"])) - {""}
        if table.names and any(table.keys[at] in passed_over for at in texts):
            raise ValueError(
                f"{path} lacks {listed(like['texts'])}, which the model was trained on. To read "
                f"{_titles(table, texts)} instead, give --text-columns."
            )
    if like and len(texts) != len(like["texts"]):
        raise ValueError(
            f"{path}: the model takes {'pairs of texts' if takes_pairs else 'single texts'}, and "
            f"the columns read are {_titles(table, texts)}. Name them with --text-columns."
        )
    found = _extracted(table, texts, label, task, skip_unusable)
    if found.labels and set(found.labels) == {"-1"}:
        raise Unlabelled(f"{path}: every label is -1, which stands for none.")
    return found


def _as_before(
    like: Mapping[str, Any], rows: list[Row], texts: Any, label: Any, header: bool | None
) -> tuple[Any, Any, bool | None]:
    """Returns the columns of `like`, where none are given and this table has them."""
    if not like["names"]:
        fits = rows and len(rows[-1].cells) == like["width"] and header is not True
        if fits and not texts and normalised_name(rows[0].cells[like["texts"][0] - 1]) != "text":
            return like["texts"], label or like["label"], False
        return texts, label, header
    names = {normalised_name(cell) for row in rows[:20] for cell in row.cells}
    if not texts and all(normalised_name(str(name)) in names for name in like["texts"]):
        texts = like["texts"]
    if label is None and normalised_name(str(like["label"])) in names:
        label = like["label"]
    return texts, label, header


def _titles(table: Table, columns: list[int]) -> str:
    return " and ".join(map(table.title, columns))


def _columns(
    table: Table, text_columns: Any, label_column: Any, labelled: bool
) -> tuple[list[int], int | None]:
    texts = [table.column(name) for name in text_columns] if text_columns else table.named_texts()
    label = None if label_column is None else table.column(label_column)
    must_find_label = labelled or not texts  # the texts are told from the other columns
    if label is None and must_find_label:
        label = table.named_label(texts)
    guessed = not texts or (label is None and labelled)
    if label is None and must_find_label:
        label = table.likely_label(texts, required=labelled)
    texts = texts or table.likely_texts(label)
    if label is not None and label in texts:
        raise ValueError(
            f"{table.path}: {table.title(label)} cannot be both the text and the label."
        )
    label = label if labelled else None
    if guessed and table.width > 1:
        warnings.warn(
            f"{table.path}: taking the text from {_titles(table, texts)}"
            + ("" if label is None else f" and the label from {table.title(label)}")
            + f", from line {abs(table.rows[0].line)} on. If that is wrong, give --text-columns, "
            "--label-column and --header or --no-header.",
            stacklevel=3,
        )
    return texts, label


def _label(cell: str) -> Any:
    value = value_of(cell)
    return value if isinstance(value, list) else cell


def _task_of(table: Table, column: int) -> str:
    """Returns the task that the labels ask for. Where they could mean two, the user must say."""
    labels = [_label(row.cells[column]) for row in table.rows if row.cells[column]]
    if lists := [label for label in labels if isinstance(label, list)]:
        return "multi-label" if max(map(len, lists)) > 1 else "classification"
    is_plural = bool(table.names) and table.keys[column] in _PLURALS
    names = set(map(label_name, labels))
    joined = [parts for parts in map(split_labels, set(labels)) if len(parts) > 1]
    uses = Counter(part for label in set(labels) for part in split_labels(label))
    recur = any(all(uses[part] > 1 for part in parts) for parts in joined)
    if recur and is_plural:
        return "multi-label"
    numbers = {name for name in names if as_number(name) is not None}
    # A few cells that are no numbers are mistakes, which are reported by their lines.
    if 2 * len(numbers) > len(names) and not all(re.fullmatch(r"[-+]?\d+", n) for n in numbers):
        if not any("," in name for name in numbers):
            return "regression"
        choice = "decimal numbers (--task regression) or several labels (--task multi-label)"
    elif recur and numbers != names:  # 1,0 and 0,0 are whole numbers
        choice = "one class (--task classification) or several labels (--task multi-label)"
    else:
        return "classification"
    example = next(label for label in labels if len(split_labels(label)) > 1)
    raise ValueError(f"{table.path}: a label such as {example!r:.60} may be {choice}; say which.")


def _check_thousands(table: Table, column: int) -> None:
    """Refuses numbers such as 1,250, if no other number shows that the mark begins a fraction."""
    rows = [row for row in table.rows if as_number(row.cells[column]) is not None]
    marked = [row for row in rows if not re.fullmatch(r"[-+]?\d{1,3}", row.cells[column])]
    cells = [row.cells[column] for row in marked]
    if not all(re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell) for cell in cells):
        return
    for row, cell in zip(marked, cells, strict=True):
        # What writes 980 without a fraction would write 1.25, and not 1.250.
        if "," in cell or (cell.endswith("0") and len(marked) < len(rows)):
            raise ValueError(
                f"{place(table.path, row.line)}: the label {cell} may have a decimal mark or a "
                "thousands separator. Write the labels as 1250 or 1.25."
            )


def _faults(table: Table, texts: list[int], label: int | None, task: str | None) -> dict[int, str]:
    faults = {}
    is_snli = label is not None and table.names[label : label + 1] == ["gold_label"]
    for at, (_, cells) in enumerate(table.rows):
        given = "" if label is None else cells[label]
        if task == "regression" and given and as_number(given) is None:
            faults[at] = f"the label {given!r:.60} is no number"
        if task == "multi-label" and not given and not any(map(str.isalnum, cells[texts[0]])):
            faults[at] = "has neither words nor labels"
        if is_snli and given == "-":
            faults[at] = "the label '-' stands for none, as SNLI and MultiNLI define it"
    for column in (*texts, *([] if label is None else [label])):
        faults |= table.nested_cells(column, lists=column == label)
    return faults


def _extracted(
    table: Table, texts: list[int], label: int | None, task: str | None, skip: bool
) -> Texts:
    """Takes the texts out of a table. Without labels, empty ones stay for their predictions."""
    needed = []
    if label is not None:
        task = task or _task_of(table, label)
        needed = texts if task == "multi-label" else [*texts, label]
        if task == "regression":
            _check_thousands(table, label)
    table.keep_usable(needed, skip, _faults(table, texts, label, task))

    def name(at: int) -> str | int:
        is_unique = table.names and table.names[at] and table.names.count(table.names[at]) == 1
        return table.names[at] if is_unique else at + 1

    cells = [[str(row.cells[at]) for at in texts] for row in table.rows]
    places = [place(table.path, row.line) for row in table.rows]
    columns = {"texts": list(map(name, texts)), "label": None if label is None else name(label)}
    found = Texts(
        [(row[0], row[1]) if row[1:] else row[0] for row in cells],
        None if label is None else [_label(row.cells[label]) for row in table.rows],
        places,
        task or "classification",
        columns | {"names": list(table.names), "width": table.width},
        list(map(table.record, table.rows)) if label is None else None,
    )
    found.check_spelling()
    return found
