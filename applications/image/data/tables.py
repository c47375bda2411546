"""Reads images that a table names: train.csv, with a column of files and one of labels."""

import functools
from collections import defaultdict
from pathlib import Path
from typing import Any

from ipukeras.applications.common import tables
from ipukeras.applications.common.columns import Table, Unlabelled
from ipukeras.applications.common.files import fault_of, find_split, visible_files
from ipukeras.applications.common.image_finder import ImageFinder
from ipukeras.applications.common.images import list_images
from ipukeras.applications.common.labels import check_spelling, label_name
from ipukeras.applications.image.data.folders import ImageFiles

_SUFFIXES = tuple(suffix for suffix in tables.SUFFIXES if suffix != ".json")
_TRAINING_STEMS = ("labels", "metadata")
_ROWS_TRIED = 20


def tables_in(folder: Path) -> dict[str, Path]:
    """Finds each split's table. A labels.csv or metadata.csv counts as the training table."""
    found = {name: find_split(folder, name, _SUFFIXES, False) for name in ("train", "val", "test")}
    others = (f for f in visible_files(folder, _SUFFIXES) if f.stem.lower() in _TRAINING_STEMS)
    found["train"] = found["train"] or next(others, None)
    return {name: file for name, file in found.items() if file} if found["train"] else {}


class ImageTables(ImageFiles):
    """`location` is one table, or the folder that holds them. The images lie below it."""

    def __init__(
        self,
        location: Path,
        label_column: str | None = None,
        encoding: str | None = None,
        skip_unusable: bool = False,
    ) -> None:
        places = tables_in(location) if location.is_dir() else {"train": location}
        super().__init__(location, places)
        self.label_column, self._encoding, self._skip = label_column, encoding, skip_unusable
        self._images = list_images(location if location.is_dir() else location.parent)

    @functools.cached_property
    def splits(self) -> tuple[str, ...]:  # type: ignore[override]
        """Names the labelled splits. A test table without labels is only for `predict`."""
        found = []
        for name in self.places:
            try:
                self._classes(name)
                found.append(name)
            except Unlabelled:
                if name != "test":
                    raise
        return tuple(found)

    def _opened(self, split: str) -> tuple[Table, int, ImageFinder]:
        file = self.places[split]
        table = Table(file, *tables.read_rows(file, self._encoding), [])
        named = next((name for name in ("val", "test") if name in file.stem.lower()), "train")
        find = ImageFinder(self._images, file, named)

        def count(column: int) -> int:
            cells = (row.cells[column] for row in table.rows[:_ROWS_TRIED])
            return sum(not fault_of(find, cell) for cell in cells)

        column = max(range(table.width), key=count)
        if not count(column):
            raise NoImagesNamed(f"No column of {file} names the images in {file.parent}.")
        return table, column, find

    def names_images(self) -> bool:
        try:
            return bool(self._opened("train"))
        except NoImagesNamed:
            return False

    def _usable(self, table: Table, needed: list[int], find: ImageFinder) -> list[Path]:
        cells = enumerate(row.cells[needed[0]] for row in table.rows)
        faults = {at: fault for at, cell in cells if (fault := fault_of(find, cell))}
        for column in needed:
            faults |= table.nested_cells(column)
        table.keep_usable(needed, self._skip, faults)
        return [find(row.cells[needed[0]]) for row in table.rows]

    def listed(self, split: str) -> tuple[list[Path], list[dict[str, Any]]]:
        """Returns the table's images in its order, and its rows."""
        table, column, find = self._opened(split)
        return self._usable(table, [column], find), list(map(table.record, table.rows))

    def _list_classes(self, split: str) -> dict[str, list[Path]]:
        table, column, find = self._opened(split)
        lacks_column = self.label_column and self.label_column not in table.names
        if split == "test" and table.names and lacks_column:
            raise Unlabelled(f"{table.path} has no column {self.label_column!r}.")
        if self.label_column:
            label: int | None = table.column(self.label_column)
        elif (label := table.named_label([column])) is None:
            label = table.likely_label([column], required=True)
        assert label is not None
        if split == "train" and table.names:
            self.label_column = table.names[label] or self.label_column
        files = self._usable(table, [column, label], find)
        names = [label_name(row.cells[label]) for row in table.rows]
        check_spelling(names, [tables.place(table.path, row.line) for row in table.rows])
        classes = defaultdict(list)
        for file, name in zip(files, names, strict=True):
            classes[name].append(file)
        return dict(sorted(classes.items()))


class NoImagesNamed(ValueError):
    pass
