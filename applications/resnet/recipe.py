"""Turns the flags of `train` into a compiled model, its data and its callbacks."""

import argparse
import dataclasses
import math
from typing import Any

import torch

import ipukeras as ik
from ipukeras.applications.common import flags, runs
from ipukeras.applications.image import actions as image_actions
from ipukeras.applications.image.classifier import WEIGHT_DECAY
from ipukeras.applications.image.data.cifar_mnist import FashionMnist
from ipukeras.applications.image.data.mixing import Mixing
from ipukeras.applications.image.data.sources import Source
from ipukeras.applications.resnet.model import ResNet
from ipukeras.applications.resnet.network import layers_before
from ipukeras.applications.resnet.optimizers import make_optimizer

_FASHION_IMAGE_SIZE = 32
_WARMUP_FRACTION = 0.1
_TRAINER_LEARNING_RATE = 0.01
_TRAINER_WEIGHT_DECAY = 1e-4


def fill_defaults(args: argparse.Namespace) -> None:
    """Fills in the flags whose defaults depend on others, and refuses those that conflict."""
    if args.fine_tune_first_trainable_layer is not None and not args.fine_tune_epoch:
        raise ValueError("--fine-tune-first-trainable-layer needs --fine-tune-epoch.")
    if args.momentum is not None and not args.optimizer:
        raise ValueError("--momentum needs --optimizer.")
    if args.momentum is not None and args.optimizer == "adamw":
        raise ValueError("--momentum is for SGD and RMSprop; AdamW has its own.")
    check_averaging(args)
    if args.data in image_actions.GENERATED:
        for flag in ("augmentation", "half_res_training", "split", "validation_fraction"):
            if getattr(args, flag):
                raise ValueError(f"--{flag.replace('_', '-')} does not apply to {args.data} data.")
    fine_tunes = args.weights is not None or args.checkpoint is not None
    args.epochs = args.epochs or (5 if fine_tunes else 10)
    _choose_batch_size(args, 16 if fine_tunes else 64)


def check_averaging(args: argparse.Namespace) -> None:
    if args.weight_avg_n and args.weight_avg_strategy == "none":
        raise ValueError("--weight-avg-N needs --weight-avg-strategy mean or exponential.")
    if args.weight_avg_exp_decay is not None and args.weight_avg_strategy != "exponential":
        raise ValueError("--weight-avg-exp-decay needs --weight-avg-strategy exponential.")


def _choose_batch_size(args: argparse.Namespace, default: int) -> None:
    micro, steps = getattr(args, "micro_batch_size", None), args.gradient_accumulation
    parts = (steps or 1) * getattr(args, "replicas", 1)
    if args.batch_size is None:
        args.batch_size = (micro or 1) * parts if micro or steps else default
    if steps:
        args.micro_batch_size = micro or max(args.batch_size // parts, 1)
        if args.micro_batch_size * parts != args.batch_size:
            raise ValueError(
                f"--batch-size {args.batch_size} is not the product of the micro-batch, "
                f"--gradient-accumulation {steps} and the replicas; leave one of them out."
            )


def depth_of(args: argparse.Namespace) -> int | None:
    return int(args.model.removeprefix("resnet")) if args.model else None


def total_epochs(args: argparse.Namespace) -> int:
    return args.epochs + (args.fine_tune_epoch or 0)


def new_model(args: argparse.Namespace, source: Source | None) -> ResNet:
    torch.manual_seed(args.seed)
    weights = runs.weights_of(args)
    small = isinstance(source, FashionMnist) and weights is None
    return ResNet(
        depth_of(args),
        weights=weights,
        classes=source.class_names() if source else None,
        norm=args.norm_type,
        groups=args.norm_num_groups,
        image_size=args.image_size or (_FASHION_IMAGE_SIZE if small else None),
        fixed_statistics=args.fixed_statistics,
        label_smoothing=_given(args.label_smoothing, 0.0 if args.optimizer else 0.1),
    )


def training_data(model: ResNet, args: argparse.Namespace, source: Source | None) -> Any:
    augmentation = args.augmentation or model.default_augmentation
    data = image_actions.training_data(model, args, source)
    data.mixing = Mixing(
        args.mixup_alpha,
        (args.cutmix_lambda_low, args.cutmix_lambda_high),
        min(getattr(args, "micro_batch_size", args.batch_size), args.batch_size),
    )
    if args.half_res_training:
        full = model.preprocessing
        half = dataclasses.replace(full, image_size=full.image_size // 2)
        data.transforms = {0: half.transform(augmentation), args.epochs: data.transform}
    return data


def compile_for_training(model: ResNet, args: argparse.Namespace, rows: int) -> dict[str, Any]:
    """Compiles the model from the flags, and returns the values that the defaults came to."""
    rate, decay, factors = model.config["learning_rate"], WEIGHT_DECAY, model.config["rate_factors"]
    if args.optimizer:
        rate, decay, factors = _TRAINER_LEARNING_RATE, _TRAINER_WEIGHT_DECAY, {}
    rate, decay = _given(args.learning_rate, rate), _given(args.weight_decay, decay)
    if not rate:
        raise ValueError("--learning-rate 0 would train nothing.")
    name = args.optimizer or "adamw"
    optimizer = make_optimizer(name, model.module, rate, decay, args.momentum or 0.0, factors)
    schedule = _schedule(args, rate, total_epochs(args) * math.ceil(rows / args.batch_size))
    model.compile(optimizer, learning_rate=schedule, **flags.execution_options(args))
    for glob in args.freeze or ():
        model.freeze(*(layers_before(model.module, "fc") if glob == "backbone" else [glob]))
    return {
        "model": f"resnet{model.config['depth']}",
        "norm_type": model.config["norm"],
        "fixed_statistics": model.config["fixed_statistics"],
        "optimizer": name,
        "learning_rate": rate,
        "weight_decay": decay,
    }


def _schedule(args: argparse.Namespace, rate: float, updates: int) -> Any:
    name = args.lr_schedule or ("constant" if args.optimizer else "cosine")
    if name == "constant":
        return rate
    kind = ik.schedules.CosineDecay if name == "cosine" else ik.schedules.LinearDecay
    return kind(rate, warmup_steps=_WARMUP_FRACTION).over(updates)


def fine_tuning_callbacks(model: ResNet, args: argparse.Namespace) -> list[Any]:
    first = args.fine_tune_first_trainable_layer
    layers = layers_before(model.module, first) if first else []

    def freeze(epoch: int, logs: Any = None) -> None:
        if epoch >= args.epochs:
            model.freeze(*layers)

    return [ik.callbacks.LambdaCallback(on_epoch_begin=freeze)] if layers else []


def _given(value: float | None, default: float) -> float:
    return default if value is None else value
