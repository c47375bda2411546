"""Recognises a data set's format, and reads one of its splits."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ipukeras.applications.common import limits
from ipukeras.applications.common.images import list_images
from ipukeras.applications.common.splits import split_named
from ipukeras.applications.yolo.data import coco, voc, yolo_text
from ipukeras.applications.yolo.data.folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folders, absolute
from ipukeras.applications.yolo.data.labels import Annotations, Problems, Source
from ipukeras.compiler_core import require_one_of

FORMATS = {"voc": voc.recognise, "yolo": yolo_text.recognise, "coco": coco.recognise}
FOR_TRAINING = ("train", "trainval")
FOR_SCORING = ("val", "test")


def _recognise_file(file: Path, folders: Folders) -> Source | None:
    root = file.parent
    if file.suffix.lower() in (".yaml", ".yml"):
        return yolo_text.recognise(root, list_images(root), folders, file)
    if file.suffix.lower() == ".json":
        root = root.parent if root.name.lower() in LABEL_FOLDERS else root
        return coco.recognise(root, list_images(root), folders, file)
    return None


def _recognise_folder(root: Path, folders: Folders, formats: Sequence[str]) -> list[Source | None]:
    # Archives often unpack into a folder of their own, as VOCdevkit/VOC2007 does.
    for _ in range(3):
        inside = folders.entries(root)
        if len(inside) != 1 or not inside[0].is_dir():
            break
        if inside[0].name.lower() in IMAGE_FOLDERS or split_named(inside[0].name):
            break
        root = inside[0]
    images = list_images(root)
    return [FORMATS[name](root, images, folders) for name in formats]


def recognise(
    path: str | os.PathLike[str], format: str | None = None, encoding: str | None = None
) -> Source:
    """Finds the data set in a folder, or the one that a YOLO .yaml or COCO .json describes."""
    if format is not None:
        require_one_of("format", format, FORMATS)
    root, folders = absolute(Path(path).expanduser()), Folders(encoding)
    if not os.fspath(path) or not root.exists():
        raise FileNotFoundError(f"There is no data at {os.fspath(path)!r}; give a folder or file.")
    formats = [format] if format else list(FORMATS)
    if root.is_dir():
        tried = _recognise_folder(root, folders, formats)
    else:
        tried = [_recognise_file(root, folders)]
    found = [source for source in tried if source and source.format in formats]
    if len(found) > 1:
        raise ValueError(
            f"{path} has labels in several formats ({', '.join(s.format for s in found)}); "
            "choose one with --format (format=)."
        )
    if not found:
        raise ValueError(
            f"{path} holds no {format or 'detection'} labels. Expected are VOC (JPEGImages/ and "
            "Annotations/*.xml), YOLO (images/ and labels/*.txt) or COCO (annotations/*.json)."
        )
    return replace(found[0], location=root)


def choose_split(source: Source, split: str | None, preferred: Sequence[str]) -> str:
    """Spells `split` as the source does. By default it is the first preferred, or only, one."""
    if split is None and len(source.splits) == 1:
        return next(iter(source.splits))
    for name in preferred if split is None else (split, split_named(split)):
        if name in source.splits:
            return name
    wanted = repr(split) if split is not None else " or ".join(preferred)
    raise ValueError(
        f"{source.location} has no split {wanted}; choose one of "
        f"{', '.join(sorted(source.splits))} with --split (split=)."
    )


def read_split(source: Source, split: str, skip_unusable: bool = False) -> Annotations:
    problems = Problems()
    found = source.splits[split](problems)
    problems.report(skip_unusable)
    if not found.samples:
        raise ValueError(f"The split {split!r} of {source.location} has no usable images.")
    limits.CLASSES.check(found.class_count, source.location)
    return found
