"""Finds a data set's files, whatever their case, and pairs images with label files."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ipukeras.applications.common import limits
from ipukeras.applications.common.files import decode_file
from ipukeras.applications.common.images import IMAGE_SUFFIXES, visible_entries
from ipukeras.applications.common.splits import split_named
from ipukeras.applications.yolo.data.labels import UNSPLIT, Problems

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
LABEL_FOLDERS = ("labels", "annotations", "label", "annotation", "xmls", "xml")

read_label_text = functools.partial(decode_file, limit=limits.LABEL_FILE_BYTES)


def lines_of(file: Path, limit: limits.Limit | None = None) -> list[tuple[int, str]]:
    """Returns the lines that are neither blank nor comments, stripped, with their numbers."""
    lines = enumerate((line.strip() for line in read_label_text(file).splitlines()), 1)
    filled = ((number, line) for number, line in lines if line and not line.startswith("#"))
    found = list(itertools.islice(filled, limit and limit.most + 1))
    if limit:
        limit.check(len(found), file)
    return found


class Folders:
    """Lists each folder once. `encoding` is that of the files with class names."""

    def __init__(self, encoding: str | None = None) -> None:
        self.encoding = encoding
        self.entries = functools.cache(lambda path: visible_entries(path) if path.is_dir() else [])
        self._by_name = functools.cache(self._index)

    def _index(self, folder: Path) -> dict[str, Path]:
        in_lower_case = {entry.name.lower(): entry for entry in self.entries(folder)}
        return in_lower_case | {entry.name: entry for entry in self.entries(folder)}

    def child(self, folder: Path, *names: str) -> Path | None:
        """Finds the first of `names` in `folder`. Case matters only to tell two names apart."""
        known = self._by_name(folder)
        return next(filter(None, (known.get(n) or known.get(n.lower()) for n in names)), None)

    def with_suffix(self, folder: Path, *suffixes: str) -> list[Path]:
        named = (entry for entry in self.entries(folder) if entry.suffix.lower() in suffixes)
        return [entry for entry in named if entry.is_file()]

    def label_folders(self, image_folder: Path) -> list[Path]:
        """Lists where labels may be: beside the nearest "images" folder, or beside the images."""
        for parent in (image_folder, *image_folder.parents):
            if parent.name.lower() in IMAGE_FOLDERS:
                twins = filter(None, (self.child(parent.parent, name) for name in LABEL_FOLDERS))
                below = image_folder.relative_to(parent)
                return [*(twin / below for twin in twins), image_folder]
        return [*filter(None, [self.child(image_folder, *LABEL_FOLDERS)]), image_folder]

    def label_file(self, image: Path, suffix: str) -> Path | None:
        names = (image.stem + suffix, image.name + suffix)
        found = (self.child(folder, *names) for folder in self.label_folders(image.parent))
        return next(filter(None, found), None)

    def pair(
        self, images: Sequence[Path], suffix: str, problems: Problems
    ) -> list[tuple[Path, Path | None]]:
        """Pairs each image with its labels. One without is empty, unless a file is left over."""
        pairs = [(image, self.label_file(image, suffix)) for image in images]
        unlabelled = [image for image, label in pairs if label is None]
        folders = {image.parent for image in images}
        neighbours = (image for f in folders for image in self.with_suffix(f, *IMAGE_SUFFIXES))
        claimed = {self.label_file(image, suffix) for image in neighbours}
        nearby = {each for image in unlabelled for each in self.label_folders(image.parent)}
        left_over = [
            file
            for folder in sorted(nearby.union(label.parent for _, label in pairs if label))
            for file in self.with_suffix(folder, suffix)
            if file not in claimed and not is_about_the_set(file)
        ]
        if unlabelled and left_over:
            problems.unusable += [
                f"{image} has no label file, and {left_over[0]} has no image: is one misnamed?"
                for image in unlabelled
            ]
            return [pair for pair in pairs if pair[1]]
        problems.unlabelled_images += unlabelled
        problems.labels_without_image += left_over
        return pairs


def is_about_the_set(file: Path) -> bool:
    """Tells whether a text file's name says that it holds no image's labels."""
    first_word = file.stem.lower().split(".")[0]
    return first_word in ("classes", "labels", "readme", "license") or bool(split_named(file.stem))


def absolute(path: Path) -> Path:
    """Makes a path absolute. Links are kept, since a linked image has its label beside the link."""
    return Path(os.path.abspath(path))


def split_by_folder(images: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Groups images by the first folder under `root` that is named like a split."""
    splits = defaultdict(list)
    for image in images:
        named = (split_named(part) for part in image.relative_to(root).parent.parts)
        splits[next(filter(None, named), UNSPLIT)].append(image)
    return dict(splits)
