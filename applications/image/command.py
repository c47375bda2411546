"""Defines the flags of `ipukeras image`, and those that `resnet` shares. It imports no torch."""

import argparse
from typing import Any

from ipukeras.applications.common import flags

_DATA = "a folder with a folder of images per class, or with train/ and val/; or a table of files"


def add_actions(actions: Any) -> None:
    train, *_ = add_classifier_actions(actions, "image.training", _DATA)
    train.set_defaults(epochs=5, batch_size=16)


def add_classifier_actions(actions: Any, module: str, data: str) -> list[argparse.ArgumentParser]:
    """Adds the four actions. `module` has `train`, and the `trained_model` that the others use."""
    train, evaluate, predict, export = flags.add_standard_actions(
        actions,
        "image.actions",
        data=data,
        new_data="an image, a folder of images, or any data that evaluate takes",
        predictions="a .csv, .tsv, .jsonl or .json file, or a folder for predictions.json",
    )
    train.set_defaults(run=flags.lazy_function(module, "train"))
    for parser in (evaluate, predict, export):
        parser.set_defaults(trained_model=flags.lazy_function(module, "trained_model"))
    predict.set_defaults(show=_show_predictions)
    predict.add_argument("--top-k", type=flags.count, default=1, help="classes per image")
    for parser in (train, evaluate, predict, export):
        parser.add_argument("--image-size", type=flags.count, help="default: the weights', or 224")
    for parser in (train, evaluate, predict):
        flags.add_reading_flags(parser, "--skip-broken", dest="skip_broken")
    for parser in (train, evaluate):
        add = parser.add_argument
        add("--label-column", metavar="COLUMN", help="of a table: a name, or a number from 1")
        add(
            "--workers",
            "--dataloader-worker",
            type=flags.number(int, 0),
            help="loader processes (default: by the cores and the data)",
        )
    _add_training_flags(train)
    return [train, evaluate, predict, export]


def _add_training_flags(train: argparse.ArgumentParser) -> None:
    add = train.add_argument
    add("--freeze", nargs="+", metavar="GLOB", help="modules to freeze; backbone: all but the head")
    add("--label-smoothing", type=flags.fraction, help="default: 0.1")
    add(
        "--augmentation",
        choices=["none", "shift", "crop", "strong"],
        help="default: crop; shift up to 64 pixels",
    )
    add(
        "--validation-fraction",
        type=flags.fraction,
        metavar="FRACTION",
        help="held out where there is no val or test (default: 0.2)",
    )


def _show_predictions(results: flags.Results) -> None:
    if "output" in results:
        flags.show_line(f"Wrote {len(results['predictions'])} predictions to {results['output']}")
        return
    for row in results["predictions"]:
        cells = ((item["class"], f"{item['probability']:.4f}") for item in row["top"])
        flags.show_line(row["image"], *(cell for pair in cells for cell in pair))
