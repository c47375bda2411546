"""Defines the flags of `ipukeras yolo`. Nothing here imports torch."""

import argparse
from collections import Counter
from typing import Any

from ipukeras.applications.common import flags

AUGMENTATIONS = {
    "mosaic": "the probability of joining four images",
    "flip": "the probability of a left-right flip",
    "vertical-flip": "the probability of an upside-down flip",
    "scale": "the largest relative change of size",
    "translate": "the largest shift, as a fraction of the side",
    "hue": "the largest turn, as a fraction of the colour circle",
    "saturation": "the largest relative change of saturation",
    "brightness": "the largest relative change of brightness",
}


def show_detections(results: flags.Results) -> None:
    for entry in results["predictions"]:
        counts = Counter(found["name"] for found in entry["detections"])
        summary = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        flags.show_line(f"{entry['file']}: {summary or 'nothing'}")
    flags.show_values(results)


def add_training_flags(train: argparse.ArgumentParser) -> None:
    train.set_defaults(epochs=20, batch_size=4)
    train.add_argument(
        "--backbone",
        metavar="NAME",
        help="a pretrained timm network, such as timm/resnet18.a1_in1k",
    )
    train.add_argument("--norm", "--norm-type", choices=["batch", "group"], help="default: batch")
    train.add_argument(
        "--keep-anchors", action="store_true", help="do not fit the anchors to the data"
    )
    held_out = train.add_mutually_exclusive_group()
    held_out.add_argument(
        "--validation-data", metavar="DATA", help="default: the val split of --data, if it has one"
    )
    held_out.add_argument(
        "--validation-split",
        type=flags.fraction,
        metavar="FRACTION",
        help="validate on this fraction of the training images instead; 0 for no validation",
    )
    group = train.add_argument_group("augmentation (each from 0, which is off, to 1)")
    for name, meaning in AUGMENTATIONS.items():
        group.add_argument(f"--{name}", type=flags.fraction, metavar="X", help=meaning)


def add_actions(actions: Any) -> None:
    train, evaluate, predict, export = flags.add_standard_actions(
        actions,
        "yolo.actions",
        data="a folder in VOC, YOLO or COCO form, a YOLO .yaml file or a COCO .json file",
        new_data="an image, a folder of images, or with --split a labelled data set",
        predictions="a folder for predictions.json and the drawn pictures",
    )
    predict.set_defaults(show=show_detections)
    for parser in (train, evaluate, predict, export):
        parser.add_argument(
            "--variant",
            choices=["full", "small", "nano"],
            help="the network's size (default: full; with --backbone, small)",
        )
        parser.add_argument(
            "--image-size", type=flags.count, help="the side of the input, a multiple of 32"
        )
    for parser in (train, evaluate, predict):
        parser.add_argument(
            "--format", choices=["voc", "yolo", "coco"], help="where --data holds several"
        )
        flags.add_reading_flags(parser)
    for parser in (train, evaluate):
        parser.add_argument(
            "--workers", type=flags.number(int, 0), default=0, help="processes that read images"
        )
    for parser in (evaluate, predict):
        parser.set_defaults(batch_size=8)
    add_training_flags(train)
    add = predict.add_argument
    add("--score-threshold", type=flags.fraction, default=0.4, help="least score (default: 0.4)")
    add(
        "--iou-threshold",
        type=flags.fraction,
        help="most overlap of two boxes of a class (default: 0.65; on a backbone, 0.5)",
    )
    add("--max-detections", type=flags.count, default=300, help="in one image (default: 300)")
    add("--no-pictures", action="store_true", help="write only JSON to --output")
