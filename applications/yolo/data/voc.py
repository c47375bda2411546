"""Reads Pascal VOC: an XML file per image, with corners that count from 1."""

import re
from functools import partial
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers import expat

from ipukeras.applications.common import limits
from ipukeras.applications.common.image_finder import ImageFinder
from ipukeras.applications.common.labels import check_spelling, class_key, clean_name
from ipukeras.applications.common.splits import split_named
from ipukeras.applications.yolo.data.folders import (
    Folders,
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

_OTHER_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w-]+)""", re.IGNORECASE)


def parse(file: Path) -> ElementTree.Element:
    """Returns the <annotation> element, with tags in lower case and without namespaces."""
    with file.open("rb") as stream:
        declared = _OTHER_ENCODING.match(stream.read(99))
    data = read_label_text(file, encoding=declared[1].decode() if declared else None)
    builder, parser, depth = ElementTree.TreeBuilder(), expat.ParserCreate(), 0

    def start(tag: str, _: object) -> None:
        nonlocal depth
        depth += 1
        limits.NESTING.check(depth, file)
        builder.start(tag.rpartition(":")[2].lower(), {})

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse(*_: object) -> None:
        # With either, a small file can stand for a huge one.
        raise ValueError(f"{file} declares XML entities or attributes, which are not read")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.AttlistDeclHandler = parser.SkippedEntityHandler = refuse
    try:
        parser.Parse(data.strip(), True)
    except expat.ExpatError as error:
        raise ValueError(f"{file} is not valid XML ({error})") from None
    root = builder.close()
    if root.tag != "annotation":
        raise ValueError(f"{file} holds <{root.tag}>, where VOC has <annotation>")
    return root


def text(element: ElementTree.Element, path: str) -> str | None:
    return clean_name(element.findtext(path, "")) or None


def read_box(place: str, element: ElementTree.Element, labels: dict[str, int]) -> Box:
    if (name := text(element, "name")) is None:
        raise ValueError("<name> is missing")
    tags = ("xmin", "ymin", "xmax", "ymax")
    x1, y1, x2, y2 = (number(text(element, f"bndbox/{tag}"), f"<{tag}>") for tag in tags)
    if x2 < x1 or y2 < y1:
        raise ValueError(f"its corners ({x1:g}, {y1:g}) and ({x2:g}, {y2:g}) are swapped")
    # Equal corners come from a stray click, not from an object one pixel wide.
    corners = (x1 - 1, y1 - 1, x2, y2) if x1 < x2 and y1 < y2 else (x1, y1, x2, y2)
    difficult = (text(element, "difficult") or "").lower() in ("1", "true", "yes")
    return Box(place, corners, labels[name], difficult, difficult)


def class_names(split: list[Path], everything: list[Path], folders: Folders) -> list[str]:
    """Collects the names over all splits, so that a class missing from one shifts no number."""
    names: set[str] = set()
    own: dict[str, Path] = {}
    in_split = set(split)
    for image in everything:
        if file := folders.label_file(image, ".xml"):
            with Problems().at():  # Reported with the split that holds the file.
                found = [text(element, "name") for element in parse(file).findall("object")]
                for name in filter(None, found):
                    names.add(name)
                    if image in in_split:
                        own.setdefault(name, file)
    check_spelling(own, own.values())
    # The split's own spelling takes the place of any other.
    return list({class_key(name): name for name in (*sorted(names), *own)}.values())


def listed_images(listing: Path, images: list[Path], problems: Problems) -> list[Path]:
    find, found = ImageFinder(images, listing, split_named(listing.stem)), []
    for line_number, line in lines_of(listing):
        with problems.at(f"{listing}, line {line_number}"):
            found.append(find(line))
    return list(dict.fromkeys(found))


def read_split(
    split: Path | list[Path], everything: list[Path], folders: Folders, problems: Problems
) -> Annotations:
    images = listed_images(split, everything, problems) if isinstance(split, Path) else split
    names = class_names(images, everything, folders)
    labels = {name: label for label, name in enumerate(names)}
    samples = []
    for image, file in folders.pair(images, ".xml", problems):
        with problems.at():
            root = parse(file) if file else ElementTree.Element("annotation")
            boxes = []
            for index, element in enumerate(root.findall("object"), 1):
                with problems.at(place := f"{file}, object {index}"):
                    boxes.append(read_box(place, element, labels))
            stated = {tag: text(root, f"size/{tag}") or 0 for tag in ("width", "height")}
            size = tuple(number(value, f"{file}: <{tag}>") for tag, value in stated.items())
            sample = make_sample(image, boxes, problems, stated_size=size, stated_in=str(file))
            samples.append(sample)
    return Annotations(samples, names, len(names))


def _is_mask(image: Path) -> bool:
    return image.parts[0].lower() in ("segmentationclass", "segmentationobject")


def recognise(root: Path, images: list[Path], folders: Folders) -> Source | None:
    # The masks of VOC's segmentation folders are images too.
    if photographs := folders.child(root, "JPEGImages"):
        images = [image for image in images if image.is_relative_to(photographs)]
    if not any(folders.label_file(image, ".xml") for image in images):
        return None
    splits: dict[str, Path | list[Path]] = {}
    if sets := folders.child(root, "ImageSets"):
        images = [image for image in images if not _is_mask(image.relative_to(root))]
        for listing in folders.with_suffix(folders.child(sets, "Main") or sets, ".txt"):
            if name := split_named(listing.stem):
                splits[listing.stem if name in splits else name] = listing
    if not splits:
        splits.update(split_by_folder(images, root))
    readers = {name: partial(read_split, split, images, folders) for name, split in splits.items()}
    return Source("voc", dict(readers))
