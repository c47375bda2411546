"""Data sets as labelling tools write them."""

import json

import pytest

from ipukeras.applications import YOLOv4P5
from ipukeras.applications.yolo.data import sources
from tests.applications.yolo.datasets import NAMES, Photo, coco_content, save_photo, write

CAT, DOG = "кошка", "пёс"
PHOTO = Photo("a", (100, 100), [(0, 60, 60, 80, 80)])


def boxes(root, split="train"):
    found = sources.read_split(sources.recognise(root), split)
    (sample,) = found.samples
    return found.class_names[sample.labels[0]], sample.boxes[0].round(3).tolist()


@pytest.mark.parametrize(
    ("config", "rest"),
    [
        ("train: images/train\nkpt_shape: [2, 2]\nnames: [cat]", " 0.68 0.68 0.72 0.72"),
        ("train: train.txt\npath: .\nnames:\n  0: cat", " 12"),
        ("```yaml\ntrain:\xa0images/train\nnames:\n\xa0\xa0- cat\n```", ""),
    ],
    ids=["keypoints", "CVAT", "pasted"],
)
def test_a_box_is_read(config, rest, tmp_path):
    save_photo(PHOTO, tmp_path / "images/train")
    write(tmp_path / "data.yaml", config)
    write(tmp_path / "train.txt", "data/images/train/a.jpg\n")
    write(tmp_path / "labels/train/a.txt", f"0 0.7 0.7 0.2 0.2{rest}\n")
    assert boxes(tmp_path) == ("cat", [60, 60, 80, 80])


def test_each_split_has_its_own_order_of_names_in_any_encoding(tmp_path):
    for split, names in (("train", CAT + "\n" + DOG), ("val", DOG + "\n" + CAT)):
        save_photo(PHOTO, tmp_path / split)
        write(tmp_path / split / "a.txt", "0 0.7 0.7 0.2 0.2")
        (tmp_path / split / "classes.txt").write_text(names, "cp1251")
    names = YOLOv4P5.classes_in(tmp_path, encoding="cp1251")
    data = YOLOv4P5(classes=names, variant="nano").load_data(tmp_path, "val", encoding="cp1251")
    assert names[data.samples[0].labels[0]] == DOG


def test_roboflows_parent_category_is_no_class(tmp_path):
    content = coco_content([PHOTO])
    for row in content["categories"]:
        row["supercategory"] = NAMES[0]
    content["categories"].append({"id": 999, "name": NAMES[0], "supercategory": "none"})
    save_photo(PHOTO, tmp_path / "train")
    write(tmp_path / "train/_annotations.coco.json", json.dumps(content))
    assert YOLOv4P5.classes_in(tmp_path) == NAMES
