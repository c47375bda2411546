"""The flags of `ipukeras image`, some of which `ipukeras resnet` shares. No torch is imported."""

from __future__ import annotations

import argparse
from typing import Any

from ipukeras.applications.common import flags

_DATA = "a folder with a folder of images per class, or with train/ and val/; or a table of files"


def add_actions(actions: Any) -> None:
    train = flags.add_action(
        actions, "train", flags.later("image.training", "train"), data_help=_DATA
    )
    train.set_defaults(epochs=5, batch_size=16)
    add = train.add_argument
    add(
        "--freeze",
        nargs="+",
        metavar="GLOB",
        help="modules not to train; backbone: all but the head",
    )
    add("--label-smoothing", type=flags.fraction, help="default: 0.1")
    add_augmentation_flag(train)
    add_data_flags(train, training=True)
    evaluate = flags.add_action(
        actions,
        "evaluate",
        flags.later("image.training", "evaluate"),
        data_help=_DATA,
        output_help=flags.REPORT_HELP,
    )
    add_data_flags(evaluate, training=False)
    predict = add_predict(actions, "image.training")
    export = flags.add_action(actions, "export", flags.later("image.training", "export"))
    for parser in (train, evaluate, predict, export):
        parser.add_argument("--image-size", type=flags.count, help="default: that of the weights")


def add_predict(actions: Any, module: str) -> argparse.ArgumentParser:
    predict = flags.add_action(
        actions,
        "predict",
        flags.later(module, "predict"),
        data_help="an image, a folder of images, or any data that evaluate takes",
        output_help="a .csv, .tsv, .jsonl or .json file, or a folder for predictions.json",
        show=_show_predictions,
    )
    predict.add_argument("--top-k", type=flags.count, default=1, help="classes per image")
    _add_reading_flags(predict)
    return predict


def add_augmentation_flag(group: Any) -> None:
    group.add_argument(
        "--augmentation",
        choices=["none", "shift", "crop", "strong"],
        help="default: crop; shift up to 64 pixels",
    )


def _add_reading_flags(group: Any) -> None:
    add = group.add_argument
    add(
        "--skip-unusable",
        "--skip-broken",
        dest="skip_broken",
        action="store_true",
        help="leave out unreadable images and rows",
    )
    add("--encoding", help="of a table, if neither Unicode nor Windows-1252")


def add_data_flags(parser: argparse.ArgumentParser, *, training: bool) -> Any:
    """Returns their group."""
    group = parser.add_argument_group("data")
    add = group.add_argument
    _add_reading_flags(group)
    add("--label-column", metavar="COLUMN", help="of a table: a name, or a number from 1")
    add(
        "--workers",
        "--dataloader-worker",
        type=flags.number(int, 0),
        help="loader processes (default: by the cores and the data)",
    )
    if training:
        add(
            "--validation-fraction",
            type=flags.fraction,
            metavar="SHARE",
            help="held out where there is no val or test (default: 0.2)",
        )
    return group


def _show_predictions(results: flags.Results) -> None:
    if "output" in results:
        flags.show_line(f"Wrote {len(results['predictions'])} predictions to {results['output']}")
        return
    for row in results["predictions"]:
        cells = ((item["class"], f"{item['probability']:.4f}") for item in row["top"])
        flags.show_line(row["image"], *(cell for pair in cells for cell in pair))
