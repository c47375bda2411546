"""Reads COCO: one JSON file per split, with boxes of `[x, y, width, height]` in pixels."""

import json
import re
import reprlib
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ipukeras.applications.common import limits
from ipukeras.applications.common.files import decode_file
from ipukeras.applications.common.image_finder import ImageFinder
from ipukeras.applications.common.labels import check_spelling, clean_name
from ipukeras.applications.common.splits import split_named
from ipukeras.applications.yolo.data.folders import LABEL_FOLDERS, Folders
from ipukeras.applications.yolo.data.labels import (
    UNSPLIT,
    Annotations,
    Box,
    Problems,
    Source,
    make_sample,
    number,
)

# These lie beside COCO's own instances_*.json.
OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")


def read_tables(file: Path) -> dict[str, list[dict[str, Any]]]:
    text = decode_file(file)
    try:
        content = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}.") from None
    except RecursionError:
        raise ValueError(f"{file} is nested too deeply to be a COCO file.") from None
    tables = {}
    for key in ("images", "annotations", "categories"):
        rows = content.get(key) if isinstance(content, dict) else None
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise ValueError(f'{file} is no COCO detection file: it needs a list of "{key}".')
        tables[key] = rows
    return tables


def identifier(row: dict[str, Any], key: str) -> int | str:
    """Returns an id in one spelling, whether it was written as 3, 3.0 or "3"."""
    value = row.get(key)
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"0|-?[1-9]\d{0,30}", value) else value
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise ValueError(f'"{key}" is {"missing" if value is None else reprlib.repr(value)}')


def by_id(file: Path, key: str, rows: list[dict[str, Any]]) -> dict[int | str, dict[str, Any]]:
    """Indexes rows by id, in the order of the ids, which is how the scorer breaks ties."""
    found = {}
    for index, row in enumerate(rows):
        try:
            if (row_id := identifier(row, "id")) in found:
                raise ValueError(f"the id {row_id} is used twice")
        except ValueError as error:
            raise ValueError(f"{file}, {key}[{index}]: {error}; give each its own id.") from None
        found[row_id] = row
    return dict(sorted(found.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def class_names(file: Path, categories: dict[int | str, dict[str, Any]]) -> list[str]:
    """Names the categories. An id stands in for a missing name, and tells equal ones apart."""
    names = {}
    for key, row in categories.items():
        written = "" if row.get("name") is None else str(row["name"])
        names[key] = clean_name(written) or str(key)
    check_spelling(names.values(), (f"{file}, category {key}" for key in names))
    uses = Counter(names.values())
    return [name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()]


def read_box(place: str, row: dict[str, Any], labels: dict[int | str, int]) -> Box:
    if (category := identifier(row, "category_id")) not in labels:
        raise ValueError(f'the category_id {category} is not among the "categories"')
    if not isinstance(box := row.get("bbox"), list) or len(box) != 4:
        raise ValueError(f'"bbox" is {box!r:.60}, not [x, y, width, height]')
    x, y, width, height = (number(value, 'a value of "bbox"') for value in box)
    if width < 0 or height < 0:
        raise ValueError(f"the size {width:g} x {height:g} is negative")
    crowd = str(row.get("iscrowd")).lower() in ("1", "1.0", "true")
    return Box(place, (x, y, x + width, y + height), labels[category], crowd)


def read_split(file: Path, images: list[Path], problems: Problems) -> Annotations:
    tables = read_tables(file)
    categories = by_id(file, "categories", tables["categories"])
    # Roboflow lists the parent of all classes as one more, which has no boxes.
    parents = {str(row.get("supercategory")) for row in categories.values()}
    used = {str(row.get("category_id")) for row in tables["annotations"]}
    categories = {
        key: row
        for key, row in categories.items()
        if row.get("supercategory") != "none"
        or str(row.get("name")) not in parents
        or str(key) in used
    }
    pictures = by_id(file, "images", tables["images"])
    labels = {category: label for label, category in enumerate(categories)}
    boxes = defaultdict(list)
    for index, row in enumerate(tables["annotations"]):
        with problems.at(place := f"{file}, annotations[{index}] (id {row.get('id')!s:.40})"):
            if (image_id := identifier(row, "image_id")) not in pictures:
                raise ValueError(f'the image_id {image_id} is not among the "images"')
            boxes[image_id].append(read_box(place, row, labels))
    find, samples = ImageFinder(images, file, split_of(file)), []
    for image_id, row in pictures.items():
        with problems.at(f"{file}, image {image_id}"):
            size = tuple(number(row.get(key) or 0, f'"{key}"') for key in ("width", "height"))
            image = find(row.get("file_name"))
            sample = make_sample(image, boxes[image_id], problems, stated_size=size)
            samples.append(replace(sample, image_id=row["id"]))
    category_ids = [row["id"] for row in categories.values()]
    return Annotations(samples, class_names(file, categories), len(categories), category_ids)


def split_of(file: Path) -> str:
    words = [*re.split(r"[-_. ]", file.stem), file.parent.name]
    return next(filter(None, map(split_named, words)), UNSPLIT)


def has_annotations(file: Path) -> bool:
    """Looks for COCO's names or its keys, so that only the split asked for need be parsed."""
    if file.name.startswith(("instances", "_annotations")):
        return True
    if file.stat().st_size > limits.FILE_BYTES.most:  # refused if its split is read
        return True
    content = file.read_bytes().replace(b"\0", b"")
    return b'"annotations"' in content and (b'"images"' in content or b'"bbox"' in content)


def recognise(
    root: Path, images: list[Path], folders: Folders, file: Path | None = None
) -> Source | None:
    if file:
        return Source("coco", {split_of(file): partial(read_split, file, images)})
    entries = folders.entries(root)
    below = [e for e in entries if e.name.lower() in LABEL_FOLDERS or split_named(e.name)]
    files = [
        file
        for folder in (root, *below)
        for file in folders.with_suffix(folder, ".json")
        if not file.name.startswith(OTHER_TASKS) and has_annotations(file)
    ]
    uses, source = Counter(map(split_of, files)), Source("coco", {})
    for file in files:
        name = split_of(file) if uses[split_of(file)] == 1 else file.relative_to(root).as_posix()
        source.splits[name] = partial(read_split, file, images)
    return source if files else None
