"""Carries out `ipukeras image train`. The other actions are shared with `ipukeras resnet`."""

import math
from argparse import Namespace

import torch

import ipukeras as ik
from ipukeras.applications.common import flags, runs
from ipukeras.applications.common.report import Report
from ipukeras.applications.image import actions
from ipukeras.applications.image.model import ImageClassifier

_WARMUP_FRACTION = 0.1


def train(args: Namespace) -> flags.Results:
    if not (args.weights or args.checkpoint):
        raise ValueError("Give --weights, such as facebook/dinov2-small or timm/resnet18.a1_in1k.")
    if args.learning_rate == 0:
        raise ValueError("--learning-rate 0 would train nothing.")
    torch.manual_seed(args.seed)
    source = actions.source_of(args)
    classes = source.class_names() if source else None
    options = {"image_size": args.image_size, "label_smoothing": args.label_smoothing}
    model = ImageClassifier(runs.weights_of(args), classes, **options)
    data = actions.training_data(model, args, source)
    validation = None
    # Another split than train may hold the validation images.
    if source and args.split in (None, "train") and source.read("val", model.holdout).labels:
        validation = actions.load_split(model, args, source, "val")
    rate = args.learning_rate or model.config["learning_rate"]
    updates = args.epochs * math.ceil(len(data) / args.batch_size)
    schedule = ik.schedules.CosineDecay(rate, warmup_steps=_WARMUP_FRACTION).over(updates)
    model.compile(learning_rate=schedule, **flags.execution_options(args))
    body = [name for name, _ in model.module.named_parameters() if name not in model.config["head"]]
    for glob in args.freeze or ():
        model.freeze(*(body if glob == "backbone" else [glob]))
    options = actions.describe_data(model, args, source, data, validation)
    runs.ensure_output(args)
    options |= {"epochs": args.epochs, "batch_size": args.batch_size, "validation_data": validation}
    results = runs.train(model, args, data, **options)
    report = Report.of_training(args, model.history)
    if validation:
        actions.score(model, validation, args, report)
    return runs.held_out_first(results)


def trained_model(args: Namespace) -> ImageClassifier:
    return ImageClassifier(runs.weights_of(args), image_size=args.image_size)
