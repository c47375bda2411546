"""Reads YOLO: a text file per image, with lines of `class cx cy w h` in fractions of the image."""

import os
import re
from collections import Counter
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from ipukeras.applications.common import limits
from ipukeras.applications.common.images import list_images
from ipukeras.applications.common.labels import check_spelling, clean_name
from ipukeras.applications.common.splits import split_named
from ipukeras.applications.yolo.data.folders import (
    Folders,
    absolute,
    lines_of,
    read_label_text,
    split_by_folder,
)
from ipukeras.applications.yolo.data.labels import (
    Annotations,
    Box,
    Problems,
    Source,
    make_sample,
    number,
)
from ipukeras.applications.yolo.data.yaml_files import find_config, read_config

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
# Boxes may reach over the edge, but a fraction beyond this was surely meant as pixels.
LARGEST_FRACTION = 2.0


def read_box(place: str, line: str, class_count: int, has_keypoints: bool) -> Box:
    line = line.partition("#")[0].strip(" \t,;")
    words = re.split(r",?[\s;]+", line)
    words = words if len(words) > 1 else line.split(",")
    if has_keypoints or (len(words) == 6 and words[5].isdecimal()):  # or CVAT's track id
        words = words[:5]
    is_outline = len(words) >= 7 and len(words) % 2 == 1
    if len(words) != 5 and not is_outline:
        raise ValueError(f"{line!r:.60} has {len(words)} values, not the 5 of `class cx cy w h`")
    label = number(words[0], "the class")
    if not label.is_integer() or not 0 <= label < class_count:
        raise ValueError(f"the class is {words[0]}, but classes run from 0 to {class_count - 1}")
    values = [number(word, "a coordinate") for word in words[1:]]
    if abs(largest := max(values, key=abs)) > LARGEST_FRACTION:
        raise ValueError(f"{largest:g} is no fraction of the image; divide pixels by its size")
    if is_outline:
        xs, ys = values[::2], values[1::2]
        return Box(place, (min(xs), min(ys), max(xs), max(ys)), int(label))
    x, y, width, height = values
    if width < 0 or height < 0:
        raise ValueError(f"the size {width:g} x {height:g} is negative")
    return Box(place, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), int(label))


def read_boxes(
    file: Path | None, class_count: int, problems: Problems, has_keypoints: bool = False
) -> list[Box]:
    boxes = []
    for line_number, line in lines_of(file, limits.BOXES) if file else []:
        with problems.at(place := f"{file}, line {line_number}"):
            boxes.append(read_box(place, line, class_count, has_keypoints))
    return boxes


def count_classes(images: list[Path], folders: Folders) -> int:
    """Counts the classes over all splits, for data in which no file names them."""
    labels, unreported = {0}, Problems()
    for image in images:
        with unreported.at():
            boxes = read_boxes(folders.label_file(image, ".txt"), limits.CLASSES.most, unreported)
            labels |= {box.label for box in boxes}
    return max(labels) + 1


def checked_names(names: Any, file: Path) -> list[str]:
    if isinstance(names, dict):
        numbers = [str(label) for label in range(len(names))]
        if set(names) != set(numbers):
            raise ValueError(f"{file}: the names must be numbered from 0, without gaps.")
        names = [names[label] for label in numbers]
    if not isinstance(names, list) or not names or not all(isinstance(n, str) for n in names):
        raise ValueError(f"{file}: the class names must be a list, such as `names: [cat, dog]`.")
    limits.CLASSES.check(len(names), file)
    names = list(map(clean_name, names))
    if "" in names:
        raise ValueError(f"{file}: class {names.index('')} has no name; give it one.")
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise ValueError(f"{file}: the class name {twice!r} appears twice; rename one.")
    check_spelling(names, repeat(file))
    return names


def names_from_text(root: Path, image: Path, folders: Folders) -> list[str] | None:
    nearby = folders.label_folders(image.parent)
    for folder in [*nearby, *(folder.parent for folder in nearby if folder != root), root]:
        if file := folders.child(folder, *NAME_FILES):
            text = read_label_text(file, encoding=folders.encoding)
            names = [line.strip() for line in text.rstrip().splitlines()] or [""]
            if "" in names:
                raise ValueError(f"{file}, line {names.index('') + 1}: a class name is missing.")
            return checked_names(names, file)
    return None


def locate(written: str, bases: list[Path]) -> Path | None:
    written = written.replace("\\", "/")
    # For train/images beside the file, Roboflow writes ../train/images, or FOLDER/train/images.
    paths = (written.removeprefix("../"), written, written.removeprefix(f"{bases[-1].name}/"))
    # CVAT's lists begin each line with data/, for Darknet's folder.
    tries = [base / path for path in (*paths, written.removeprefix("data/")) for base in bases]
    return next((absolute(path) for path in tries if os.path.exists(path)), None)


def configured_images(
    file: Path, config: dict[str, Any], key: str, problems: Problems
) -> list[Path]:
    """Lists the images of a split that `file` gives as folders, or as files that list images."""
    top = config.get("path")
    # `path` is often another machine's.
    bases = [file.parent / top, file.parent] if isinstance(top, str) else [file.parent]
    paths: dict[Path, None] = {}  # A path that is given again is not listed again.
    for entry in config[key] if isinstance(config[key], list) else [config[key]]:
        if not isinstance(entry, str) or not (path := locate(entry, bases)):
            shown = repr(entry) if isinstance(entry, str) else "no path"
            raise FileNotFoundError(f"{file}: `{key}` is {shown}, which is not in {file.parent}.")
        paths[path] = None
    images = []
    for path in paths:
        if path.is_dir():
            images += list_images(path)
            continue
        for line_number, line in lines_of(path):
            if image := locate(line, [path.parent, *bases]):
                images.append(image)
            else:
                problems.unusable.append(f"{path}, line {line_number}: there is no image {line!r}")
    return list(dict.fromkeys(images))


def recognise(
    root: Path, images: list[Path], folders: Folders, config_file: Path | None = None
) -> Source | None:
    config_file = config_file or find_config(root, folders)
    config = read_config(config_file, folders.encoding) if config_file else {}
    labelled = next((image for image in images if folders.label_file(image, ".txt")), None)
    configured = {
        name: key
        for key in config
        if (name := split_named(key)) and config[key] not in ("", "~", "null", "Null", "NULL")
    }
    if not (labelled or configured):
        return None
    names = None
    if config_file:
        names = checked_names(config.get("names"), config_file)
        # A name left out of the list would silently shift all that follow it.
        if (stated := config.get("nc")) and number(stated, f"{config_file}: `nc`") != len(names):
            raise ValueError(
                f"{config_file}: `nc` is {stated}, but `names` lists {len(names)}; correct one."
            )
    elif labelled:
        names = names_from_text(root, labelled, folders)

    def read_split(split: str | list[Path], problems: Problems) -> Annotations:
        if isinstance(split, str):
            assert config_file
            split = configured_images(config_file, config, split, problems)
        # A split may number the classes in its own order.
        own = names
        if split and not config_file:
            own = names_from_text(root, split[0], folders) or names
        samples, limit = [], len(own) if own else limits.CLASSES.most
        for image, file in folders.pair(split, ".txt", problems):
            with problems.at():
                boxes = read_boxes(file, limit, problems, "kpt_shape" in config)
                samples.append(make_sample(image, boxes, problems, fractions=True))
        return Annotations(samples, own, len(own) if own else count_classes(images, folders))

    splits = configured or split_by_folder(images, root)
    return Source("yolo", {name: partial(read_split, split) for name, split in splits.items()})
