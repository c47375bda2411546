"""Defines the flags of `ipukeras resnet`. Nothing here imports torch."""

import argparse
from typing import Any

from ipukeras.applications.common import flags
from ipukeras.applications.common.flags import choice, count, fraction, path, switch, value
from ipukeras.applications.image import command as image

_DATA = (
    "a folder with a folder of images per class, or with train/ and val/; the files of CIFAR-10 "
    "or Fashion-MNIST; or cifar10, fashion-mnist, imagenet, generated, synthetic"
)
_ACTIONS = "resnet.cnn_trainer.actions"
_MODEL = {
    "--model/--depth": choice(
        [f"resnet{depth}" for depth in (18, 34, 50, 101, 152)],
        "or the depth alone (default: that of the weights, or resnet18)",
        type=lambda text: f"resnet{text}" if text.isdecimal() else text.lower(),
    ),
}
_NAMED_DATA = {
    "--data-dir/--imagenet-data-path": value(path, "where named data are kept"),
    "--iterations": value(count, "steps per epoch of generated or synthetic (100)"),
}
_VALIDATION = {
    "--validation-mode": choice(
        ["each", "during", "after", "none"],
        "each epoch (the default), every fourth, after the last, or never",
    ),
}
_NORM = {
    "--norm-type/--norm": choice(["batch", "group", "none"], "default: batch"),
    "--norm-num-groups N": value(count, "of group norm (default: 32)"),
    "--fixed-statistics": switch(
        "train with batch norm's stored statistics (default: on for pretrained weights)",
        action=argparse.BooleanOptionalAction,
    ),
}
_MIXING = {
    "--mixup-alpha": value(flags.amount, "0 turns mixup off", default=0.0),
    "--cutmix-lambda-low": value(fraction, "least fraction left in place", default=0.0),
    "--cutmix-lambda-high": value(fraction, "0 turns cutmix off", default=0.0),
    "--half-res-training": switch("train --epochs at half the image size"),
    "--fine-tune-epoch N": value(count, "further epochs, at full size"),
    "--fine-tune-first-trainable-layer LAYER": value(str, "those freeze the layers before"),
}
_OPTIMIZER = {
    "--optimizer": choice(
        ["adamw", "sgd", "sgd_combined", "rmsprop", "rmsprop_tf"],
        "default: AdamW, tuned to the weights. Naming one selects the CNN trainer's "
        "defaults: a constant rate of 0.01, no momentum, decay 0.0001, no label smoothing",
    ),
    "--lr-schedule": choice(["cosine", "linear", "constant"], "default: cosine"),
    "--momentum": value(fraction, "of SGD and RMSprop (default: 0)"),
    "--weight-decay": value(flags.amount, "spares biases and norms (0.01)"),
    "--gradient-accumulation N": value(
        count, "micro-batches per replica and update; the batch is their product"
    ),
}
_CHECKPOINTS = {
    "--checkpoint-output-dir": value(path, "for MODEL_DATA_EPOCH.pt"),
    "--checkpoint-input-dir": value(path, "checkpoints to average and validate"),
}


def add_actions(actions: Any) -> None:
    train, evaluate, predict, export = image.add_classifier_actions(actions, _ACTIONS, _DATA)
    train.set_defaults(show=_show_run)
    evaluate.set_defaults(run=flags.lazy_function(_ACTIONS, "evaluate"), show=_show_scores)
    flags.add(train, _MODEL | _NAMED_DATA | _VALIDATION)
    flags.add(train.add_argument_group("norm (default: as in the weights)"), _NORM)
    flags.add(train.add_argument_group("mixing and resolution"), _MIXING)
    flags.add(train.add_argument_group("optimizer"), _OPTIMIZER)
    checkpoints = train.add_argument_group("a checkpoint per epoch, and weight averaging")
    flags.add(checkpoints, _CHECKPOINTS | _averaging(["none", "mean", "exponential"]))
    flags.add(evaluate, _MODEL | _NAMED_DATA)
    flags.add(predict, _MODEL)
    flags.add(export, _MODEL)
    _add_checkpoint_actions(actions)


def _averaging(strategies: list[str]) -> dict[str, flags.Flag]:
    return {
        "--weight-avg-strategy/--weight-averaging": choice(
            strategies, "over the epochs' weights (default: %(default)s)", default=strategies[0]
        ),
        "--weight-avg-N N": value(
            lambda text: None if text == "-1" else count(text),
            "the last N epochs (default: -1, all)",
            dest="weight_avg_n",
        ),
        "--weight-avg-exp-decay DECAY": value(fraction, "default: 0.99"),
    }


def _add_checkpoint_actions(actions: Any) -> None:
    def add_action(name: str, purpose: str, show: Any, takes: str) -> argparse.ArgumentParser:
        parser = flags.add_action(actions, name, _ACTIONS, purpose)
        parser.set_defaults(show=show)
        source = value(path, takes, required=True)
        flags.add(parser, {"--checkpoint-input-path/--checkpoint": source})
        return parser

    file = "a file of --checkpoint-output-dir"
    restore = add_action("restore", "go on from an epoch's checkpoint", _show_run, file)
    validate = add_action("validate", "score checkpoints", _show_scores, f"{file}, or that folder")
    average = add_action("weight-avg", "average checkpoints", flags.show_values, "their folder")
    for parser in (restore, validate):
        parser.add_argument("--data", help="where the data are now, if they have moved")
    target = value(path, "a folder for the average", required=True)
    flags.add(average, {"--checkpoint-output-path": target} | _averaging(["mean", "exponential"]))


def _show_run(results: flags.Results) -> None:
    flags.show_values({key: results[key] for key in results if key.endswith("checkpoint")})


def _show_scores(results: flags.Results) -> None:
    # The accuracy has been printed. Scripts read the last "accuracy:", so it must not come again.
    if "top_5_accuracy" in results:
        print(f"Among the top 5: {results['top_5_accuracy'] * 100:.2f}%")
    flags.show_values({key: results[key] for key in ("loss", "images")})
