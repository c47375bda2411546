"""Reads image folders: one folder per class, directly or under train/, val/ and test/."""

import functools
import itertools
import warnings
from pathlib import Path

from ipukeras.applications.common import splits, version_1
from ipukeras.applications.common.files import words_of_splits
from ipukeras.applications.common.images import IMAGE_SUFFIXES, list_images, visible_entries
from ipukeras.applications.common.labels import check_spelling, clean_name
from ipukeras.applications.image.data.sources import Holdout, Source, Split, split_named


class ImageFiles(Source):
    """Lists files by split and class. Where there is no val or test, some of train is held out."""

    def __init__(self, location: Path, places: dict[str, Path], name: str | None = None) -> None:
        """`places` has each split's folder or table."""
        self.location, self.places = location, places
        self.name = name or location.resolve().name
        self.key = functools.cache(splits.file_key)
        self._classes = functools.cache(self._list_classes)

    def _list_classes(self, split: str) -> dict[str, list[Path]]:
        raise NotImplementedError

    def class_names(self) -> list[str]:
        return list(self._classes("train"))

    def read(self, split: str, holdout: Holdout) -> Split:
        if split == "all":
            parts = list(self.splits) or ["train"]
        elif split != "train" and split in self.splits:
            parts = [split]
        elif split == "val" and "test" in self.splits:
            parts = ["test"]
        elif split == "test":
            raise ValueError(f"{self.location} has no test split with classes; use val or all.")
        else:
            parts = ["train"]
        rows = [
            (file, name)
            for part in parts
            for name, files in self._classes(part).items()
            for file in files
        ]
        if split != "all" and self.evaluation_split == "all":
            held = self._held_out(rows, holdout) if holdout.fraction else set()
            rows = [row for row in rows if (row[0] in held) == (split == "val")]
        pictures, labels = [file for file, _ in rows], [name for _, name in rows]
        return Split(pictures, labels, str(self.location if parts[1:] else self.places[parts[0]]))

    def _held_out(self, rows: list[tuple[Path, str]], holdout: Holdout) -> set[Path]:
        if holdout.record.split_version == 1:
            groups = self._classes("train").values()
            return {f for files in groups for f in version_1.held_pictures(files, holdout.fraction)}
        files, names = zip(*rows, strict=True)
        keys = list(map(self.key, files))
        chosen = splits.held_out(keys, holdout.fraction, names, record=holdout.record)
        return set(itertools.compress(files, chosen))


class ImageFolders(ImageFiles):
    def __init__(self, root: Path, name: str | None = None) -> None:
        found = split_folders(root)
        super().__init__(root, found or {"train": root}, name)
        folders = _subfolders(root)
        if not found and len(folders) > 1 and all(_splits_of(folders).values()):
            raise ValueError(
                f"{folders[0]} has no folders; sort its images into one per class, or list them "
                "with their labels in a train.csv."
            )
        self.splits = tuple(found)

    def _list_classes(self, split: str) -> dict[str, list[Path]]:
        if (folder := self.places.get(split)) is None:
            raise ValueError(f"{self.location} has no {split}/ with a folder per class.")
        classes: dict[str, list[Path]] = {}
        loose = []
        for entry in visible_entries(folder):
            if entry.is_dir():
                if files := list_images(entry):
                    classes.setdefault(clean_name(entry.name), []).extend(files)
            elif entry.suffix.lower() in IMAGE_SUFFIXES:
                loose.append(entry)
        if not classes:
            raise ValueError(
                f"{folder} has no folders of images; make one per class, as in {folder}/cat/1.jpg."
            )
        check_spelling(classes, itertools.repeat(folder))
        grandchildren = (entry for child in _subfolders(folder) for entry in _subfolders(child))
        if len(classes) == 1 and any(split_named(entry.name) for entry in grandchildren):
            inner = folder / next(iter(classes))
            raise ValueError(f"{folder} has its splits one level down; give {inner} as the data.")
        if loose:
            message = f"Left out {len(loose)} image(s) in no class folder, such as {loose[0]}."
            warnings.warn(message, stacklevel=2)
        return dict(sorted(classes.items()))


def _splits_of(folders: list[Path]) -> dict[Path, str | None]:
    """Names each folder's split. A name such as seg_train counts if another is like seg_test."""
    words = {f: words_of_splits(f) & {"train", "val", "test"} for f in folders}
    by_word = {f: next(iter(found)) for f, found in words.items() if len(found) == 1}
    is_set = "train" in by_word.values() and len(set(by_word.values())) == len(by_word) > 1
    return {f: split_named(f.name) or (by_word.get(f) if is_set else None) for f in folders}


def split_folders(root: Path) -> dict[str, Path]:
    """Finds each split's folder. It must hold folders: one with pictures of trains is a class."""
    found: dict[str, Path] = {}
    for folder, split in _splits_of(_subfolders(root)).items():
        if split and visible_entries(folder) == [folder / folder.name]:  # as archives unpack
            folder = folder / folder.name
        if split and folder.is_dir() and _subfolders(folder):
            if split in found:
                raise ValueError(f"Both {found[split]} and {folder} are a {split} split.")
            found[split] = folder
    return found


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.is_dir()]
