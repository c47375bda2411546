"""Defines the flags of `ipukeras yolo`. Nothing here imports torch."""

from collections import Counter
from typing import Any

from ipukeras.applications.common import flags
from ipukeras.applications.common.flags import choice, count, fraction, switch, value

_NETWORK = {
    "--variant": choice(
        ["full", "small", "nano"], "the network's size (default: full; with --backbone, small)"
    ),
    "--image-size": value(count, "the side of the input, a multiple of 32"),
}
_READING = {
    "--format": choice(["voc", "yolo", "coco"], "where --data holds several"),
    "--skip-unusable": switch("warn of unusable labels and images and leave them out"),
}
_WORKERS = {"--workers": value(flags.number(int, 0), "processes that read images", default=0)}
_TRAINING = {
    "--backbone NAME": value(str, "a pretrained timm network, such as timm/resnet18.a1_in1k"),
    "--norm/--norm-type": choice(["batch", "group"], "default: batch"),
    "--keep-anchors": switch("do not fit the anchors to the data"),
}
_HELD_OUT = {
    "--validation-data DATA": value(str, "default: the val split of --data, if it has one"),
    "--validation-split FRACTION": value(
        fraction, "validate on this fraction of the training images instead; 0 for no validation"
    ),
}
_AUGMENTATION = {
    "--mosaic X": value(fraction, "the probability of joining four images"),
    "--flip X": value(fraction, "the probability of a left-right flip"),
    "--vertical-flip X": value(fraction, "the probability of an upside-down flip"),
    "--scale X": value(fraction, "the largest relative change of size"),
    "--translate X": value(fraction, "the largest shift, as a fraction of the side"),
    "--hue X": value(fraction, "the largest turn, as a fraction of the colour circle"),
    "--saturation X": value(fraction, "the largest relative change of saturation"),
    "--brightness X": value(fraction, "the largest relative change of brightness"),
}
_PREDICTING = {
    "--score-threshold": value(fraction, "least score (default: 0.4)", default=0.4),
    "--iou-threshold": value(
        fraction, "most overlap of two boxes of a class (default: 0.65; on a backbone, 0.5)"
    ),
    "--max-detections": value(count, "in one image (default: 300)", default=300),
    "--no-pictures": switch("write only JSON to --output"),
}


def show_detections(results: flags.Results) -> None:
    for entry in results["predictions"]:
        counts = Counter(found["name"] for found in entry["detections"])
        summary = ", ".join(f"{boxes} {name}" for name, boxes in counts.most_common())
        flags.show_line(f"{entry['file']}: {summary or 'nothing'}")
    flags.show_values(results)


def add_actions(actions: Any) -> None:
    train, evaluate, predict, export = flags.add_standard_actions(
        actions,
        "yolo.actions",
        data="a folder in VOC, YOLO or COCO form, a YOLO .yaml file or a COCO .json file",
        new_data="an image, a folder of images, or with --split a labelled data set",
        predictions="a folder for predictions.json and the drawn pictures",
    )
    train.set_defaults(epochs=20, batch_size=4)
    evaluate.set_defaults(batch_size=8)
    predict.set_defaults(batch_size=8, show=show_detections)
    flags.add(train, _NETWORK | _READING | _WORKERS | _TRAINING)
    flags.add(train.add_mutually_exclusive_group(), _HELD_OUT)
    augmentation = train.add_argument_group("augmentation (each from 0, which is off, to 1)")
    flags.add(augmentation, _AUGMENTATION)
    flags.add(evaluate, _NETWORK | _READING | _WORKERS)
    flags.add(predict, _NETWORK | _READING | _PREDICTING)
    flags.add(export, _NETWORK)
