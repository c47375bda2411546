"""Writes each epoch's logs as a row of a CSV file."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import PathLike, disk

_ABSENT = "NA"
_MOST_BACKED_UP = 2**16  # characters of the newest rows; for the others a resume reads the file
_MOST_BYTES = 2**28  # of a file to append to


def _cell(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return _ABSENT
    return disk.csv_cell(value)


def _values(row: dict[str, str]) -> frozenset[tuple[str, str]]:
    return frozenset(item for item in row.items() if item[1] != _ABSENT)


class CSVLogger(BuiltinCallback):
    """Writes a row for each epoch: `epoch`, from 0, and the keys of the logs.

    A key that first appears in a later epoch gets a column, and an absent value is `NA`. Text that
    a spreadsheet would run as a formula gets a leading apostrophe. The epochs of an earlier log
    that come before `initial_epoch` stay. If it has other rows, it is kept as `log.earlier-1.csv`
    when the first new row is ready. A logger that is given to a second `fit` adds to its own rows.

    Args:
        filename: The file. One that is no log is an error.
        separator: The character between cells.
        append: Add rows under the file's own header. It must be UTF-8, at most 256 MiB, and have an
            `epoch` column.

    Example:
        callback = ik.callbacks.CSVLogger("log.csv")
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    _order = 1

    def __init__(self, filename: PathLike, separator: str = ",", append: bool = False) -> None:
        if not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n':
            raise ValueError(f"separator={separator!r} must be one character, such as ',' or ';'.")
        self.filename = disk.as_path("filename", filename)
        self.separator, self.append = separator, append
        self._columns = ["epoch"]
        self._lines: list[str] = []  # each a row, as JSON: a backup stores text far faster
        self._is_file_current = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """The file stays as it is until there is a row, in case this `fit` fails or resumes."""
        self._fit_loop.resources.enter_context(disk.claimed(self.filename))
        first, has_written = self._fit_loop.epoch, bool(self._lines)
        self._columns, self._lines, self._is_file_current = ["epoch"], [], False
        if not self.filename.exists():
            return
        if self.append or (has_written and not first):
            self._read(math.inf)
        elif first:
            self._read(first)
        else:
            self._require_log()

    def _require_log(self) -> None:
        with self.filename.open("rb") as file:
            header = file.readline(2**16)
        if header.strip() and not re.search(rb"(?<![\w-])epoch(?![\w-])", header):
            raise ValueError(
                f"{self.filename} is no log, and is not replaced. Choose another file."
            )

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"Cannot append to {self.filename}: {cause}. Choose another file.")

    def _table(self, path: Path) -> tuple[list[str], list[dict[str, str]]]:
        """Returns the file's columns and rows."""
        if path.stat().st_size > _MOST_BYTES:
            raise self._refusal(f"it is larger than {_MOST_BYTES >> 20} MiB")
        limit = csv.field_size_limit(_MOST_BYTES)  # a confusion matrix is one cell
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                lines = csv.reader(file, delimiter=self.separator, strict=True)
                table = [cells for cells in lines if "".join(cells).strip()]
        except (UnicodeDecodeError, csv.Error) as error:
            raise self._refusal(f"it is not CSV in UTF-8 ({error})") from None
        finally:
            csv.field_size_limit(limit)
        if not table:
            return ["epoch"], []
        columns = [name.strip() for name in table[0]]
        while not columns[-1]:
            columns.pop()
        if "epoch" not in columns:
            raise self._refusal(
                f"with separator={self.separator!r} its first row is {columns[:4]}, which has no "
                "column 'epoch'"
            )
        if len(set(columns)) < len(columns):
            raise self._refusal("its header repeats a name")
        for number, cells in enumerate(table[1:], start=1):
            if "".join(cells[len(columns) :]).strip():
                raise self._refusal(f"row {number} has more cells than the header")
        return columns, [dict(zip(columns, cells, strict=False)) for cells in table[1:]]

    def _read(self, stop: float) -> None:
        """Keeps the rows of the epochs before `stop`."""
        self._columns, rows = self._table(self.filename)
        for row in rows:
            epoch = row.get("epoch", "").strip()
            if not epoch.isdecimal() or int(epoch) < stop:
                self._lines.append(json.dumps(row))

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        row = {_cell(name): _cell(value) for name, value in (logs or {}).items()}
        row["epoch"] = str(epoch)
        new_columns = sorted(row.keys() - set(self._columns))
        self._columns += new_columns
        self._lines.append(json.dumps(row))
        if self._is_file_current and not new_columns and self.filename.exists():
            disk.append(self.filename, self._encoded([row]))
            return
        header = {name: name for name in self._columns}
        with disk.replacing(self.filename) as draft:
            draft.write_bytes(self._encoded([header, *map(json.loads, self._lines)]))
            if self.filename.exists() and self._has_other_rows(self.filename):
                self._fit_loop.resources.callback(self._settle, disk.set_aside(self.filename))
        self._is_file_current = True

    def _has_other_rows(self, path: Path) -> bool:
        try:
            rows = self._table(path)[1]
        except ValueError:
            return True
        return not set(map(_values, rows)) <= {_values(json.loads(line)) for line in self._lines}

    def _settle(self, kept: Path) -> None:
        """A seeded or resumed run writes the same rows again, which need not be there twice."""
        if kept.exists() and self._has_other_rows(kept):
            disk.say_kept(self.filename, kept)
        else:
            disk.remove(kept)

    def _encoded(self, rows: Iterable[dict[str, str]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, _ABSENT, delimiter=self.separator).writerows(rows)
        return text.getvalue().encode(errors="backslashreplace")

    def state_dict(self) -> dict[str, Any]:
        first, size = len(self._lines), 0
        while first and (size := size + len(self._lines[first - 1])) <= _MOST_BACKED_UP:
            first -= 1
        lines = "\n".join(self._lines[first:])
        return {"columns": list(self._columns), "lines": lines, "lines_in_file": first}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        count = state.get("lines_in_file", 0)
        if len(self._lines) < count and self.filename.exists():
            self._lines = []
            self._read(math.inf)
        self._columns, self._is_file_current = list(state["columns"]), False
        rows = map(json.loads, self._lines[:count])  # which may have later epochs' columns
        older = [json.dumps({n: row[n] for n in self._columns if n in row}) for row in rows]
        self._lines = older + state["lines"].splitlines()
