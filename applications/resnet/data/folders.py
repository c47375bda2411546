"""Image folders: one folder per class, directly or under train/, val/ and test/."""

from __future__ import annotations

import functools
import itertools
import warnings
from pathlib import Path

from ipukeras.applications.common import splits, version_1
from ipukeras.applications.common.images import IMAGE_SUFFIXES, is_hidden, list_images
from ipukeras.applications.resnet.data.sources import (
    Holdout,
    Source,
    Split,
    clean_name,
    split_named,
)


class ImageFolders(Source):
    def __init__(self, root: Path, name: str | None = None) -> None:
        self.location = root
        self.name = name or root.resolve().name
        self._listed: dict[Path, dict[str, list[Path]]] = {}
        self._folders: dict[str, Path] = {}
        self.key = functools.cache(splits.file_key)
        entries = _visible(root)
        for entry in entries:
            # A folder of pictures of trains is a class; a split holds folders.
            split = split_named(entry.name)
            if split and entry.is_dir() and any(child.is_dir() for child in _visible(entry)):
                if split in self._folders:
                    raise ValueError(
                        f"Both {self._folders[split]} and {entry} are a {split} split."
                    )
                self._folders[split] = entry
        folders = [entry for entry in entries if entry.is_dir()]
        if not self._folders and len(folders) > 1 and all(split_named(f.name) for f in folders):
            raise ValueError(f"{folders[0]} has no folders; sort its images into one per class.")
        self.splits = tuple(self._folders)

    def class_names(self) -> list[str]:
        return list(self._classes(self._training_folder()))

    def read(self, split: str, holdout: Holdout) -> Split:
        if split == "all":
            folders = list(self._folders.values()) or [self.location]
        elif split in ("val", "test") and split in self._folders:
            folders = [self._folders[split]]
        elif split == "val" and "test" in self._folders:
            folders = [self._folders["test"]]
        elif split == "test":
            raise ValueError(
                f"{self.location} has no test/ with a folder per class; use the split val or all."
            )
        else:
            folders = [self._training_folder()]
        rows = [
            (file, name)
            for folder in folders
            for name, files in self._classes(folder).items()
            for file in files
        ]
        if split != "all" and self.evaluation_split == "all":
            held = self._held_out(rows, holdout) if holdout.fraction else set()
            rows = [row for row in rows if (row[0] in held) == (split == "val")]
        pictures, labels = [file for file, _ in rows], [name for _, name in rows]
        return Split(pictures, labels, str(folders[0] if len(folders) == 1 else self.location))

    def _held_out(self, rows: list[tuple[Path, str]], holdout: Holdout) -> set[Path]:
        if holdout.version == 1:
            groups = self._classes(self._training_folder()).values()
            return {f for files in groups for f in version_1.held_pictures(files, holdout.fraction)}
        files, names = zip(*rows, strict=True)
        chosen = splits.held_out(list(map(self.key, files)), holdout.fraction, names)
        return set(itertools.compress(files, chosen))

    def _training_folder(self) -> Path:
        if self._folders and "train" not in self._folders:
            raise ValueError(f"{self.location} has no train/ with a folder per class.")
        return self._folders.get("train", self.location)

    def _classes(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listed:
            self._listed[folder] = _list_classes(folder)
        return self._listed[folder]


def _visible(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_hidden(entry))


def _list_classes(folder: Path) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    loose = []
    for entry in _visible(folder):
        if entry.is_dir():
            if files := list_images(entry):
                classes.setdefault(clean_name(entry.name), []).extend(files)
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            loose.append(entry)
    if not classes:
        raise ValueError(
            f"{folder} has no folders of images; make one per class, as in {folder / 'cat/1.jpg'}."
        )
    if len(classes) == 1 and any(split_named(child.name) for child in _grandchildren(folder)):
        inner = folder / next(iter(classes))
        raise ValueError(f"{folder} has its splits one level down; give {inner} as the data.")
    if loose:
        warnings.warn(
            f"Left out {len(loose)} image(s) in no class folder, such as {loose[0]}.", stacklevel=2
        )
    return dict(sorted(classes.items()))


def _grandchildren(folder: Path) -> list[Path]:
    """The visible folders two levels below `folder`."""
    children = [entry for entry in _visible(folder) if entry.is_dir()]
    return [entry for child in children for entry in _visible(child) if entry.is_dir()]
