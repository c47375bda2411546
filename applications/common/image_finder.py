"""Finds the image that a label file names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ipukeras.applications.common.files import words_of_splits


class _Candidates:
    """Holds images, and sorts them by each trait once, however many names are looked up."""

    def __init__(self) -> None:
        self.images: list[Path] = []
        self._sorted: dict[object, dict[object, _Candidates]] = {}

    def having(self, trait: object, of: Callable[[Path], object], value: object) -> "_Candidates":
        """Returns those whose `trait` has the `value`, or all of them if none has."""
        if len(self.images) < 2:
            return self
        if trait not in self._sorted:
            groups = self._sorted[trait] = defaultdict(_Candidates)
            for image in self.images:
                groups[of(image)].images.append(image)
        return self._sorted[trait].get(value, self)


class ImageFinder:
    """A name may be relative to any folder, be another machine's path, or lack its extension."""

    def __init__(self, images: list[Path], file: Path, split: str | None):
        self.file, self.split = file, split
        self.by_name: dict[str, _Candidates] = defaultdict(_Candidates)
        self.by_stem: dict[str, _Candidates] = defaultdict(_Candidates)
        self.depth = max((len(image.parts) for image in images), default=0)
        for image in images:
            self.by_name[_folded(image.name)].images.append(image)
            self.by_stem[_folded(image.stem)].images.append(image)

    def __call__(self, written: Any) -> Path:
        if not isinstance(written, str):
            raise ValueError('"file_name" is missing')
        parts = re.split(r"[/\\]+", written)
        name = _folded(parts[-1])
        if candidates := self.by_name.get(name) or self.by_stem.get(name):
            found = self._likeliest(candidates, parts, "name" if name in self.by_name else "stem")
            if len(found) > 1:
                raise ValueError(f"{written!r:.200} could be {found[0]} or {found[1]}")
            return found[0]
        if os.path.isfile(path := self.file.parent / written):
            return path
        raise ValueError(f"there is no image {written!r:.200}")

    def _likeliest(self, found: _Candidates, parts: list[str], last: str) -> list[Path]:
        """Narrows the images down by their folders, from the nearest, and then by weaker signs."""
        for up in range(2, min(len(parts), self.depth) + 1):

            def folder(image: Path, up: int = up) -> str:
                return "".join(image.parts[-up : 1 - up])

            found = found.having(("folded", up), lambda i: _folded(folder(i)), _folded(parts[-up]))
            found = found.having(up, folder, parts[-up])
        found = found.having("case", lambda image: getattr(image, last), parts[-1])
        found = found.having("split", self._is_in_split, True)
        stated = self.file.parent.joinpath(*parts[:-1])
        found = found.having("parent", lambda image: image.parent, stated)
        return found.having("parent", lambda image: image.parent, self.file.parent).images

    def _is_in_split(self, image: Path) -> bool:
        return any(self.split in words_of_splits(Path(part)) for part in image.parts[-3:-1])


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()
