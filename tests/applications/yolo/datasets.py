"""One small data set of coloured rectangles, and writers for the three formats."""

import json
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageDraw

NAMES = ["blue", "green", "red"]
COLOURS = [(0, 0, 255), (0, 255, 0), (255, 0, 0)]
CATEGORY_IDS = [0, 3, 90]
# What turns an upright picture into the pixels that a camera stores under each tag.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


class Photo(NamedTuple):
    stem: str
    size: tuple
    boxes: list  # label, x1, y1, x2, y2
    orientation: int = 1


CLEAN = [
    Photo("a", (80, 60), [(0, 10, 12, 30, 40), (2, 44, 5, 70, 25)]),
    Photo("b", (50, 90), [(1, 8, 50, 40, 80)]),
    Photo("c", (64, 64), [(2, 20, 20, 50, 44)]),
]


def random_photos(count, seed):
    rng = np.random.default_rng(seed)
    photos = []
    for index in range(count):
        width, height = rng.integers(70, 100, 2).tolist()
        boxes = []
        for left in (2, width // 2):  # One box in each half, so that none hides another.
            x, y = left + int(rng.integers(6)), int(rng.integers(height - 40))
            w, h = int(rng.integers(16, 28)), int(rng.integers(16, 40))
            boxes.append((int(rng.integers(3)), x, y, x + w, y + h))
        photos.append(Photo(f"{seed}-{index:02}", (width, height), boxes))
    return photos


def save_photo(photo, folder):
    folder.mkdir(parents=True, exist_ok=True)
    picture = Image.new("RGB", photo.size, "black")
    for label, x1, y1, x2, y2 in photo.boxes:
        if x2 > x1 and y2 > y1:
            ImageDraw.Draw(picture).rectangle((x1, y1, x2 - 1, y2 - 1), COLOURS[label])
    exif = Image.Exif()
    if photo.orientation != 1:
        picture = picture.transpose(STORED_AS[photo.orientation])
        exif[ExifTags.Base.Orientation] = photo.orientation
    picture.save(folder / f"{photo.stem}.jpg", exif=exif, quality=98, subsampling=0)


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    return file


def voc_xml(photo):
    objects = "".join(
        f"<object><name>{NAMES[label]}</name><difficult>0</difficult><bndbox>\n"
        f"<xmin>{x1 + (x2 > x1)}</xmin><ymin>{y1 + (y2 > y1)}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for label, x1, y1, x2, y2 in photo.boxes
    )
    size = "<size><width>{}</width><height>{}</height></size>".format(*photo.size)
    return f"<annotation>\n{size}\n{objects}</annotation>\n"


def yolo_lines(photo):
    w, h = photo.size
    return "".join(
        f"{label} {(x1 + x2) / 2 / w} {(y1 + y2) / 2 / h} {(x2 - x1) / w} {(y2 - y1) / h}\n"
        for label, x1, y1, x2, y2 in photo.boxes
    )


def coco_content(photos):
    images, annotations = [], []
    for index, photo in enumerate(photos):
        image_id, (width, height) = 7 * index + 5, photo.size
        name = f"{photo.stem}.jpg"
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        for label, x1, y1, x2, y2 in photo.boxes:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": CATEGORY_IDS[label],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                }
            )
    categories = [{"id": i, "name": name} for i, name in zip(CATEGORY_IDS, NAMES, strict=True)]
    return {
        "info": {},
        "images": images,
        "annotations": annotations,
        "categories": categories[::-1],
    }


def write_voc(root, **splits):
    for split, photos in splits.items():
        write(root / f"ImageSets/Main/{split}.txt", "".join(f"{p.stem}\n" for p in photos))
        for photo in photos:
            save_photo(photo, root / "JPEGImages")
            write(root / f"Annotations/{photo.stem}.xml", voc_xml(photo))
    return root


def write_yolo(root, **splits):
    folders = "".join(f"{split}: images/{split}\n" for split in splits)
    write(root / "data.yaml", f"{folders}names: [{', '.join(NAMES)}]\n")
    for split, photos in splits.items():
        for photo in photos:
            save_photo(photo, root / "images" / split)
            write(root / f"labels/{split}/{photo.stem}.txt", yolo_lines(photo))
    return root


def write_coco(root, **splits):
    for split, photos in splits.items():
        write(root / f"annotations/instances_{split}.json", json.dumps(coco_content(photos)))
        for photo in photos:
            save_photo(photo, root / split)
    return root


WRITERS = {"voc": write_voc, "yolo": write_yolo, "coco": write_coco}
