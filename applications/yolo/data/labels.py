"""Defines what the three label formats are read into, and the checks that they share."""

import math
import reprlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ipukeras.applications.common import limits
from ipukeras.applications.common.images import check_image, exif_orientation, image_size
from ipukeras.applications.common.labels import class_finder

SHOWN_PROBLEMS = 5
UNSPLIT = "all"


class LabelWarning(UserWarning):
    """Some labels or images were left out, or are missing."""


@dataclass(frozen=True, eq=False)
class Sample:
    """Holds one image and its labels."""

    file: Path
    size: tuple[int, int]  # width and height, upright
    boxes: np.ndarray  # (N, 4): x1, y1, x2, y2 in upright pixels, from 0
    labels: np.ndarray  # (N,)
    crowd: np.ndarray  # (N,): regions that are neither learned nor scored
    difficult: np.ndarray | bool = False  # (N,): those of the regions that are one object each
    ignored_orientation: int = 1  # the EXIF orientation, if the labels' own pixels are not upright
    image_id: int | str | None = None  # of COCO


@dataclass(frozen=True)
class Annotations:
    samples: list[Sample]
    class_names: list[str] | None  # None where the files hold only numbers
    class_count: int
    category_ids: list[int | str] | None = None  # as written, which is how scorers want them

    def category_finder(self) -> Callable[[str], int | str | None]:
        """Returns a function that gives the COCO id of a model's class, if the data has one."""
        find, ids = class_finder(self.class_names or ()), dict(enumerate(self.category_ids or ()))
        return lambda name: None if (label := find(name)) is None else ids.get(label)


class Box(NamedTuple):
    place: str  # the file and the entry, for messages
    corners: Sequence[float]
    label: int
    crowd: bool = False
    difficult: bool = False


def some_of(items: Sequence[Any]) -> str:
    rest = len(items) - SHOWN_PROBLEMS
    shown = "; ".join(str(item).rstrip(".") for item in items[:SHOWN_PROBLEMS])
    return shown + (f"; and {rest} more" if rest > 0 else "")


@dataclass
class Problems:
    """Collects what is wrong with a split, so that one message can tell all of it."""

    unusable: list[str] = field(default_factory=list)
    empty_boxes: list[str] = field(default_factory=list)
    unlabelled_images: list[Path] = field(default_factory=list)
    labels_without_image: list[Path] = field(default_factory=list)

    @contextmanager
    def at(self, place: str = "") -> Iterator[None]:
        """Records a `ValueError` raised inside, and goes on after the block."""
        try:
            yield
        except ValueError as error:
            self.unusable.append(f"{place}: {error}" if place else str(error))

    def report(self, skip_unusable: bool) -> None:
        if self.unusable and not skip_unusable:
            raise ValueError(
                f"Unusable labels or images ({len(self.unusable)}): {some_of(self.unusable)}. "
                "Correct them, or leave them out with --skip-unusable (skip_unusable=True)."
            )
        for what, items in [
            ("Left out as unusable", self.unusable),
            ("Boxes left out for having no area inside their image", self.empty_boxes),
            ("Images taken as empty for having no label file", self.unlabelled_images),
            ("Label files left out for having no image", self.labels_without_image),
        ]:
            assert isinstance(items, list)
            if items:
                warnings.warn(f"{what} ({len(items)}): {some_of(items)}.", LabelWarning, 4)


@dataclass(frozen=True)
class Source:
    """Holds a recognised data set: a reader for each of its splits."""

    format: str
    splits: dict[str, Callable[[Problems], Annotations]]
    location: Path | None = None


def number(value: Any, what: str) -> float:
    """Reads a finite number from JSON or from text, where a decimal comma is allowed."""
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if value is None:
        raise ValueError(f"{what} is missing")
    if isinstance(value, bool) or not math.isfinite(result):
        raise ValueError(f"{what} is {reprlib.repr(value)}, which is not a number")
    return result


def turn_upright(boxes: np.ndarray, orientation: int, size: tuple[int, int]) -> np.ndarray:
    """Moves boxes from the stored pixels to the upright view, for EXIF `orientation` 5 to 8."""
    boxes = boxes[:, [1, 0, 3, 2]]
    if orientation in (6, 7):
        boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
    if orientation in (7, 8):
        boxes[:, [1, 3]] = size[1] - boxes[:, [3, 1]]
    return boxes


def as_labelled(sample: Sample, box: Sequence[float]) -> list[float]:
    """Returns an upright box in the pixels that the sample's labels were given in."""
    if sample.ignored_orientation == 1:
        return list(box)
    inverse = {6: 8, 8: 6}.get(sample.ignored_orientation, sample.ignored_orientation)
    return turn_upright(np.array([box]), inverse, sample.size[::-1])[0].tolist()


def make_sample(
    file: Path,
    boxes: Sequence[Box],
    problems: Problems,
    *,
    fractions: bool = False,
    stated_size: tuple[float, ...] = (0, 0),
    stated_in: str = "it",
) -> Sample:
    """Checks an image, and puts its boxes (in pixels or `fractions`) inside its upright view."""
    limits.BOXES.check(len(boxes), file)
    try:
        check_image(file)
    except FileNotFoundError:
        raise ValueError(f"the image {file} does not exist") from None
    size, ignored = image_size(file), 1
    corners = np.array([box.corners for box in boxes], np.float64).reshape(-1, 4)
    if fractions:
        corners *= size * 2
    elif min(stated_size) > 0 and stated_size != size:
        orientation = exif_orientation(file)
        if orientation >= 5 and stated_size == size[::-1]:
            # The labelling tool ignored the camera's rotation tag.
            corners, ignored = turn_upright(corners, orientation, size), orientation
        elif boxes:
            raise ValueError(
                f"{stated_in} labels an image of {stated_size[0]:g} x {stated_size[1]:g}, but "
                f"{file} is {size[0]} x {size[1]}"
            )
    corners = corners.clip(0, size * 2)
    kept = (corners[:, 2] > corners[:, 0]) & (corners[:, 3] > corners[:, 1])
    problems.empty_boxes += [box.place for box, keep in zip(boxes, kept, strict=True) if not keep]
    labels = np.array([box.label for box in boxes], np.int64)[kept]
    crowd = np.array([box.crowd for box in boxes], bool)[kept]
    difficult = np.array([box.difficult for box in boxes], bool)[kept]
    return Sample(file, size, corners[kept], labels, crowd, difficult, ignored)
