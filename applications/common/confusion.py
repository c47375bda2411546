"""Counts and draws a confusion matrix."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ipukeras.applications.common.fonts import drawable

MAX_DRAWN_CLASSES = 40
_CELL = 36
_MARGIN = 170
_LONGEST_NAME = 20
_INK = np.array([8, 48, 107])


def count(
    labels: Sequence[int],
    predicted: Sequence[int],
    class_names: Sequence[str],
    most: int = MAX_DRAWN_CLASSES,
) -> tuple[np.ndarray, list[str]]:
    """Returns counts by true class (rows) and predicted class, and the names of those rows.

    Of more than `most` classes, those in the most mistakes are kept, and the rest are merged.
    """
    pairs = np.array([labels, predicted], dtype=np.int64)
    mistakes = np.bincount(pairs[:, pairs[0] != pairs[1]].ravel(), minlength=len(class_names))
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:most])
    names = [class_names[index] for index in kept]
    if len(kept) < len(class_names):
        names.append("(all others)")
    position = np.full(len(class_names), len(kept))
    position[kept] = np.arange(len(kept))
    matrix = np.zeros((len(names), len(names)), dtype=np.int64)
    np.add.at(matrix, tuple(position[pairs]), 1)
    return matrix, names


def draw(matrix: np.ndarray, names: Sequence[str], numbers: Sequence[int]) -> Image.Image:
    """Draws the matrix. Each cell shows its count, and is shaded by its fraction of the row."""
    side = _CELL * len(names)
    font = ImageFont.load_default(12)
    picture = Image.new("RGB", (_MARGIN + side, _MARGIN + side), "white")
    for index, name in enumerate(names):
        name, own_font = drawable(name, numbers[index], 12)
        name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
        label = Image.new("RGB", (_MARGIN, _CELL), "white")
        ImageDraw.Draw(label).text((_MARGIN - 8, _CELL / 2), name, "black", own_font, "rm")
        picture.paste(label, (0, _MARGIN + index * _CELL))
        picture.paste(label.rotate(-90, expand=True), (_MARGIN + index * _CELL, 0))
    pen = ImageDraw.Draw(picture)
    pen.text((8, 8), "rows: true class\ncolumns: predicted class", "black", font)
    fractions = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    for (row, column), fraction in np.ndenumerate(fractions):
        left, top = _MARGIN + column * _CELL, _MARGIN + row * _CELL
        shade = tuple(int(value) for value in 255 + fraction * (_INK - 255))
        pen.rectangle((left, top, left + _CELL, top + _CELL), shade, "lightgrey")
        if matrix[row, column]:
            centre = (left + _CELL / 2, top + _CELL / 2)
            colour = "white" if fraction > 0.5 else "black"
            pen.text(centre, str(matrix[row, column]), colour, font, "mm")
    return picture
