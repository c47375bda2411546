"""States how much the readers take. docs/applications.md lists the same limits."""

from typing import NamedTuple


class Limit(NamedTuple):
    most: int
    what: str
    way_out: str
    unit: int = 1

    def check(self, count: int, place: object) -> None:
        if count > self.most:
            raise ValueError(
                f"{place} is over the limit: it has more than {self.most // self.unit:,} "
                f"{self.what}. {self.way_out}."
            )


_MIB = 2**20
_FEWER = "Keep only the columns of the texts and the labels"

FILE_BYTES = Limit(2048 * _MIB, "MiB of data", "Use a part of it", _MIB)
LABEL_FILE_BYTES = Limit(64 * _MIB, "MiB of data", "Give each image its own label file", _MIB)
YAML_BYTES = Limit(_MIB, "MiB of data", "Move its lists of images into .txt files", _MIB)
ARCHIVE_BYTES = Limit(1024 * _MIB, "MiB when unpacked", "Give the published files", _MIB)
NESTING = Limit(100, "levels, and is nested too deeply", "Flatten it")
YAML_ALIASES = Limit(100, "aliases", "Write their values out")

COLUMNS = Limit(16_384, "columns", _FEWER)
KEYS = Limit(1000, "different keys", "Give all records the same few")
# Short rows are filled up, which would cost rows times columns for a file that is far smaller.
ABSENT_CELLS = Limit(2_000_000, "cells that its rows lack", _FEWER)
ABSENT_CELLS_FREE_PER_CELL = 20
PARQUET_ROWS = Limit(50_000_000, "rows", "Use a part of it")
PARQUET_VALUES = Limit(200_000_000, "values", _FEWER)

CLASSES = Limit(10_000, "classes", "Join or remove some")
BOXES = Limit(10_000, "boxes", "Cut the image into tiles")
PIXELS = Limit(120_000_000, "pixels", "Scale it down")
# This is JPEG's own limit. Pillow needs memory for each row.
SIDE = Limit(65_535, "pixels on a side", "Scale it down")
# Folders that link to each other can be reached in exponentially many ways.
WAYS_TO_A_FOLDER = Limit(100, "ways that lead to it through links", "Remove the links")
