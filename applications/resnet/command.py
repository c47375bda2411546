"""Defines the flags of `ipukeras resnet`. Nothing here imports torch."""

import argparse
from typing import Any

from ipukeras.applications.common import flags
from ipukeras.applications.image import command as image

_DATA = (
    "a folder with a folder of images per class, or with train/ and val/; the files of CIFAR-10 "
    "or Fashion-MNIST; or cifar10, fashion-mnist, imagenet, generated, synthetic"
)
_ACTIONS = "resnet.cnn_trainer.actions"
_DEPTHS = (18, 34, 50, 101, 152)


def add_actions(actions: Any) -> None:
    train, evaluate, predict, export = image.add_classifier_actions(actions, _ACTIONS, _DATA)
    train.set_defaults(show=_show_run)
    evaluate.set_defaults(run=flags.lazy_function(_ACTIONS, "evaluate"), show=_show_scores)
    for parser in (train, evaluate, predict, export):
        parser.add_argument(
            "--model",
            "--depth",
            type=lambda text: f"resnet{text}" if text.isdecimal() else text.lower(),
            choices=[f"resnet{depth}" for depth in _DEPTHS],
            help="or the depth alone (default: that of the weights, or resnet18)",
        )
    for parser in (train, evaluate):
        add = parser.add_argument
        add("--data-dir", "--imagenet-data-path", type=flags.path, help="where named data are kept")
        add("--iterations", type=flags.count, help="steps in an epoch of generated data (100)")
    train.add_argument(
        "--validation-mode",
        choices=["each", "during", "after", "none"],
        help="each epoch (the default), every fourth, after the last, or never",
    )
    _add_norm_flags(train)
    _add_augmentation_flags(train)
    _add_optimizer_flags(train)
    _add_checkpoint_flags(train)
    _add_checkpoint_actions(actions)


def _add_norm_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("norm (default: as in the weights)").add_argument
    add("--norm-type", "--norm", choices=["batch", "group", "none"], help="default: batch")
    add("--norm-num-groups", type=flags.count, metavar="N", help="of group norm (default: 32)")
    add(
        "--fixed-statistics",
        action=argparse.BooleanOptionalAction,
        help="train with batch norm's stored statistics (default: on for pretrained weights)",
    )


def _add_augmentation_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("mixing and resolution").add_argument
    add("--mixup-alpha", type=flags.number(float, 0), default=0.0, help="0 turns mixup off")
    add(
        "--cutmix-lambda-low", type=flags.fraction, default=0.0, help="least fraction left in place"
    )
    add("--cutmix-lambda-high", type=flags.fraction, default=0.0, help="0 turns cutmix off")
    add("--half-res-training", action="store_true", help="train --epochs at half the image size")
    add("--fine-tune-epoch", type=flags.count, metavar="N", help="further epochs, at full size")
    add("--fine-tune-first-trainable-layer", metavar="LAYER", help="those freeze the layers before")


def _add_optimizer_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("optimizer").add_argument
    add(
        "--optimizer",
        choices=["adamw", "sgd", "sgd_combined", "rmsprop", "rmsprop_tf"],
        help="default: AdamW, tuned to the weights. Naming one selects the CNN trainer's "
        "defaults: a constant rate of 0.01, no momentum, decay 0.0001, no label smoothing",
    )
    add("--lr-schedule", choices=["cosine", "linear", "constant"], help="default: cosine")
    add("--momentum", type=flags.fraction, help="of SGD and RMSprop (default: 0)")
    add("--weight-decay", type=flags.number(float, 0), help="spares biases and norms (0.01)")
    add(
        "--gradient-accumulation",
        type=flags.count,
        metavar="N",
        help="micro-batches per replica and update; the batch is their product",
    )


def _add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a checkpoint per epoch, and weight averaging")
    add = group.add_argument
    add("--checkpoint-output-dir", type=flags.path, help="for MODEL_DATA_EPOCH.pt")
    add("--checkpoint-input-dir", type=flags.path, help="checkpoints to average and validate")
    _add_averaging_flags(group, ["none", "mean", "exponential"])


def _add_averaging_flags(group: Any, strategies: list[str]) -> None:
    add = group.add_argument
    add(
        "--weight-avg-strategy",
        "--weight-averaging",
        choices=strategies,
        default=strategies[0],
        help=f"over the epochs' weights (default: {strategies[0]})",
    )
    add(
        "--weight-avg-N",
        dest="weight_avg_n",
        type=lambda text: None if text == "-1" else flags.count(text),
        metavar="N",
        help="the last N epochs (default: -1, all)",
    )
    add("--weight-avg-exp-decay", type=flags.fraction, metavar="DECAY", help="default: 0.99")


def _add_checkpoint_actions(actions: Any) -> None:
    def add_action(name: str, purpose: str, show: Any, takes: str) -> argparse.ArgumentParser:
        parser = flags.add_action(actions, name, _ACTIONS, purpose)
        parser.set_defaults(show=show)
        parser.add_argument(
            "--checkpoint-input-path", "--checkpoint", type=flags.path, required=True, help=takes
        )
        return parser

    file = "a file of --checkpoint-output-dir"
    restore = add_action("restore", "go on from an epoch's checkpoint", _show_run, file)
    validate = add_action("validate", "score checkpoints", _show_scores, f"{file}, or that folder")
    average = add_action("weight-avg", "average checkpoints", flags.show_values, "their folder")
    for parser in (restore, validate):
        parser.add_argument("--data", help="where the data are now, if they have moved")
    average.add_argument(
        "--checkpoint-output-path", type=flags.path, required=True, help="a folder for the average"
    )
    _add_averaging_flags(average, ["mean", "exponential"])


def _show_run(results: flags.Results) -> None:
    flags.show_values({key: results[key] for key in results if key.endswith("checkpoint")})


def _show_scores(results: flags.Results) -> None:
    # The accuracy has been printed. Scripts read the last "accuracy:", so it must not come again.
    if "top_5_accuracy" in results:
        print(f"Among the top 5: {results['top_5_accuracy'] * 100:.2f}%")
    flags.show_values({key: results[key] for key in ("loss", "images")})
