"""Defines the flags of `ipukeras image`, and those that `resnet` shares. It imports no torch."""

import argparse
from typing import Any

from ipukeras.applications.common import flags
from ipukeras.applications.common.flags import choice, count, fraction, switch, value

_DATA = "a folder with a folder of images per class, or with train/ and val/; or a table of files"
_NETWORK = {"--image-size": value(count, "pixels per side (default: that of the weights, or 224)")}
_READING = {
    "--skip-unusable/--skip-broken": switch(
        "leave out unreadable images and rows", dest="skip_broken"
    ),
}
_LABELLED_DATA = {
    "--label-column COLUMN": value(str, "of a table: a name, or a number from 1"),
    "--workers/--dataloader-worker": value(
        flags.number(int, 0), "loader processes (default: by the cores and the data)"
    ),
}
_TRAINING = {
    "--freeze GLOB": value(str, "modules not to train; backbone: all but the head", nargs="+"),
    "--label-smoothing": value(fraction, "default: 0.1"),
    "--augmentation": choice(
        ["none", "shift", "crop", "strong"], "default: crop; shift up to 64 pixels"
    ),
    "--validation-fraction FRACTION": value(
        fraction, "held out where there is no val or test (default: 0.2)"
    ),
}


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
    flags.add(train, _NETWORK | _READING | _LABELLED_DATA | _TRAINING)
    flags.add(evaluate, _NETWORK | _READING | _LABELLED_DATA)
    flags.add(predict, _NETWORK | _READING)
    predict.add_argument("--top-k", type=count, default=1, help="classes per image")
    flags.add(export, _NETWORK)
    return [train, evaluate, predict, export]


def _show_predictions(results: flags.Results) -> None:
    if "output" in results:
        flags.show_line(f"Wrote {len(results['predictions'])} predictions to {results['output']}")
        return
    for row in results["predictions"]:
        cells = ((item["class"], f"{item['probability']:.4f}") for item in row["top"])
        flags.show_line(row["image"], *(cell for pair in cells for cell in pair))
