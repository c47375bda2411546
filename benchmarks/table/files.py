"""Writes data sets and models with random weights, as the applications' commands read them."""

import csv
import string
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.table import models
from benchmarks.table.data import token_lists

CLASSES = [f"class{number}" for number in range(10)]
_NAMES = {"id2label": dict(enumerate(CLASSES))}
_WORDS = 30_000


def _photograph(file: Path, random: np.random.Generator) -> None:
    """Smooth colours with grain make a JPEG of a photograph's size, about 50 kB."""
    coarse = Image.fromarray(random.integers(16, 240, (12, 16, 3), np.uint8))
    pixels = np.asarray(coarse.resize((500, 375), Image.Resampling.BILINEAR))
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels + random.integers(0, 16, (375, 500, 1), np.uint8)).save(file, quality=88)


def image_folders(counts: dict[str, int]) -> None:
    random = np.random.default_rng(0)
    for split, count in counts.items():
        for row in range(count):
            _photograph(Path("data", split, CLASSES[row % 10], f"{row}.jpg"), random)


def detection_folders(counts: dict[str, int]) -> None:
    random = np.random.default_rng(0)
    for split, count in counts.items():
        Path("data/labels", split).mkdir(parents=True)
        for row in range(count):
            _photograph(Path("data/images", split, f"{row}.jpg"), random)
            boxes = random.uniform([0.25, 0.25, 0.1, 0.1], [0.75, 0.75, 0.5, 0.5], (4, 4))
            labelled = np.column_stack([random.integers(10, size=4), boxes])
            np.savetxt(f"data/labels/{split}/{row}.txt", labelled, "%g")
    Path("data/classes.txt").write_text("\n".join(CLASSES))


def _word(number: int) -> str:
    return "".join(string.ascii_lowercase[int(digit)] for digit in str(number))


def text_tables(counts: dict[str, int]) -> None:
    Path("data").mkdir()
    for split, count in counts.items():
        texts = [" ".join(map(_word, row.tolist())) for row in token_lists(_WORDS, count=count)]
        with Path("data", f"{split}.csv").open("w", newline="") as file:
            rows = [(text, CLASSES[row % 10]) for row, text in enumerate(texts)]
            csv.writer(file).writerows([("text", "label"), *rows])


def resnet18() -> None:
    import transformers

    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    module = models.transformer("ResNetForImageClassification", **sizes, **_NAMES)
    models.with_statistics(module, torch.randn(4, 3, 224, 224)).save_pretrained("weights")
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 224}, resample=2)
    processor.save_pretrained("weights")


def minilm() -> None:
    import transformers

    module = models.transformer("BertForSequenceClassification", **models.MINILM, **_NAMES)
    module.save_pretrained("weights")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(_word, range(_WORDS))]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary).save_pretrained("weights")


def detector() -> float:
    """Returns a threshold at which this untrained detector finds a few boxes in an image."""
    import ipukeras as ik

    model = ik.applications.YOLOv4P5(classes=CLASSES, variant="nano")
    data = model.load_data("data", "val")
    images = torch.stack([data[row][0] for row in range(8)])
    with torch.no_grad():
        rows = torch.cat(models.with_statistics(model.module, images).eval()(images), 1)
    model.save("detector.pt")
    return float((rows[..., 5:] * rows[..., 4:5]).flatten().topk(5 * len(images)).values[-1])
