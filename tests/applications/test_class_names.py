"""One rule says which names are one class, wherever the classes come from."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from ipukeras.applications import Bert, ResNet, YOLOv4P5
from ipukeras.applications.bert.data.tagged import Sentences, TaggedRows
from ipukeras.applications.bert.data.texts import Texts
from ipukeras.applications.image.data.datasets import label_indices
from ipukeras.applications.image.data.locate import open_source
from ipukeras.applications.yolo.actions import coco_results
from ipukeras.applications.yolo.data import sources
from ipukeras.applications.yolo.data.datasets import relabel
from tests.applications.bert import samples
from tests.applications.yolo.datasets import write

pytestmark = pytest.mark.usefixtures("in_own_folder")
BOX = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox>"


def picture(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8)).save(name)


def lines(name, records):
    return write(Path(name), "\n".join(map(json.dumps, records)))


# Each source returns the classes that it has, and a function that numbers its rows for a model.
def images():
    source = open_source("data")
    return source.class_names(), lambda known: label_indices(source.read("all", None), known)


def folders(names):
    for number, name in enumerate(names):
        picture(f"data/{name}/{number}.png")
    return images()


def image_table(names):
    for number in range(len(names)):
        picture(f"data/{number}.png")
    lines("data/train.jsonl", [{"file": f"{n}.png", "label": c} for n, c in enumerate(names)])
    return images()


def text_table(names):
    texts = Bert.read(lines("a.jsonl", [{"text": "a", "label": name} for name in names]))
    return texts.classes, texts.class_indices


def text_lists(names):
    texts = Texts(["a"], [names], task="multi-label")
    return texts.classes, lambda known: texts.class_indices(known)[0]


def tagged(sentences):
    def numbers(known):
        return TaggedRows(sentences, known, samples.row_format(16)).pieces[0][2]

    return sentences.classes, numbers


def conll(names):
    file = write(Path("a.conll"), "".join(f"cat\t{name}\n" for name in names))
    return tagged(Bert.read(file, "token-classification"))


def tag_lists(names):
    return tagged(Sentences([["cat"] * len(names)], [names]))


def detections(split=None):
    found = sources.read_split(
        source := sources.recognise("data"), split or next(iter(source.splits))
    )
    return found.class_names, lambda known: relabel(found, known, len(known))[0].labels.tolist()


def voc(names, split="train"):
    picture(f"data/{split}/a.png")
    objects = "".join(f"<object><name>{name}</name>{BOX}</object>" for name in names)
    write(Path(f"data/{split}/a.xml"), f"<annotation>{objects}</annotation>")
    return detections(split)


def coco(names):
    picture("data/a.png")
    numbers = range(len(names))
    content = {
        "images": [{"id": 0, "file_name": "a.png"}],
        "annotations": [{"image_id": 0, "category_id": n, "bbox": [1, 1, 3, 3]} for n in numbers],
        "categories": [{"id": n, "name": names[n]} for n in numbers],
    }
    lines("data/instances.json", [content])
    return detections()


def yolo_names(names):
    picture("data/a.png")
    write(Path("data/a.txt"), "".join(f"{n} .5 .5 .5 .5\n" for n in range(len(names))))
    write(Path("data/classes.txt"), "\n".join(names))
    return detections()


def yolo_yaml(names):
    lines("data/data.yaml", [{"names": names}])
    picture("data/a.png")
    write(Path("data/a.txt"), "".join(f"{n} .5 .5 .5 .5\n" for n in range(len(names))))
    return detections()


NAMED_BY_EACH_ROW = [folders, image_table, text_table, text_lists, conll, tag_lists, voc]
each_source = pytest.mark.parametrize("source", [*NAMED_BY_EACH_ROW, coco, yolo_names, yolo_yaml])


@each_source
@pytest.mark.parametrize("other", ["Cat", "cat.", "\uff43\uff41\uff54"])
def test_two_spellings_in_a_split_are_refused(source, other):
    with pytest.raises(ValueError, match="differ only in case"):
        source(["cat", "dog", other])


@pytest.mark.parametrize("source", NAMED_BY_EACH_ROW)
def test_spacing_and_unicode_form_do_not_count(source):
    classes, _ = source(["caf\xe9 noir", "cafe\u0301 noir", "caf\xe9  noir ", "caf\xe9\xa0noir"])
    assert classes == ["caf\xe9 noir"]


@each_source
def test_a_label_finds_the_models_class_in_another_spelling(source):
    _, numbers = source(["A", "CAF\xc9", "Cardigan", "a", "sea lion"])
    known = ["cardigan", "Sea  Lion", "a", "cafe\u0301", "Cardigan", "A"]
    assert numbers(known) == [5, 3, 4, 2, 1]


def test_splits_that_share_their_classes_may_spell_them_differently():
    assert voc(["cat", "dog"])[0] == ["cat", "dog"]
    _, numbers = voc(["Dog"], "val")
    assert numbers(detections("train")[0]) == [detections("train")[0].index("dog")]


def test_results_have_the_coco_id_of_a_class_in_another_spelling():
    coco(["dog", "CAT"])
    found = sources.read_split(sources.recognise("data"), "all")
    detection = {"name": "cat", "box": [0, 0, 1, 1], "score": 1}
    assert coco_results(found, [{"detections": [detection]}])[0]["category_id"] == 1


@pytest.mark.parametrize("application", ["resnet", "yolo", "bert"])
def test_a_pretrained_heads_rows_follow_their_classes_in_another_spelling(application):
    def make(classes, weights=None):
        if application == "bert":
            model = Bert(weights=weights or samples.write_checkpoint(Path("b")), classes=classes)
            return model, model.module.classifier.weight
        if application == "resnet":
            model = ResNet(weights=weights, classes=classes)
            return model, model.module.fc.weight
        model = YOLOv4P5(weights, classes, variant="nano")
        return model, model.module.state_dict()["model.31.m.0.weight"][5:7]

    first, rows = make(["NO", "YES"])
    first.save("w.pt")
    assert torch.equal(make(["yes", "no"], "w.pt")[1], rows.flip(0))
