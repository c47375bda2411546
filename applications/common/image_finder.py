"""Finds the image that a label file names."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ipukeras.applications.common.files import words_of_splits


class ImageFinder:
    """A name may be relative to any folder, be another machine's path, or lack its extension."""

    def __init__(self, images: list[Path], file: Path, split: str | None):
        self.file, self.split = file, split
        self.by_name, self.by_stem = defaultdict(list), defaultdict(list)
        for image in images:
            self.by_name[image.name.lower()].append(image)
            self.by_stem[image.stem.lower()].append(image)

    def __call__(self, written: Any) -> Path:
        if not isinstance(written, str):
            raise ValueError('"file_name" is missing')
        parts = re.split(r"[/\\]", written)

        def likelihood(image: Path) -> tuple[int, bool, bool]:
            pairs = zip(reversed(parts), reversed(image.parts), strict=False)
            in_split = any(self.split in words_of_splits(Path(p)) for p in image.parts[-3:-1])
            return sum(a == b for a, b in pairs), in_split, image.parent == self.file.parent

        name = parts[-1].lower()
        found = self.by_name.get(name) or self.by_stem.get(name, [])
        found = sorted(found, key=likelihood, reverse=True)
        if len(found) > 1 and likelihood(found[0]) == likelihood(found[1]):
            raise ValueError(f"{written!r} could be {found[0]} or {found[1]}")
        if found:
            return found[0]
        if os.path.isfile(path := self.file.parent / written):
            return path
        raise ValueError(f"there is no image {written!r:.200}")
