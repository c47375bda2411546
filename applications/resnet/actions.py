"""`ipukeras resnet evaluate`, `predict` and `export`."""

from __future__ import annotations

import argparse
import contextlib
import csv
import io
import json
import sys
from pathlib import Path
from typing import Any

import torch

from ipukeras.applications.common import flags, runs
from ipukeras.applications.common.images import IMAGE_SUFFIXES, list_images
from ipukeras.applications.resnet.confusion import write_confusion_matrix
from ipukeras.applications.resnet.data.datasets import GeneratedImages, without_broken
from ipukeras.applications.resnet.data.folders import ImageFolders
from ipukeras.applications.resnet.data.locate import GENERATED, open_source
from ipukeras.applications.resnet.data.mixing import Mixing
from ipukeras.applications.resnet.data.sources import Source, Split, split_part
from ipukeras.applications.resnet.model import ResNet
from ipukeras.compiler_core import disk
from ipukeras.engine.training_setup import resolve_device

BATCH_SIZE = 32
ITERATIONS = 100


def depth_of(args: argparse.Namespace) -> int | None:
    return int(args.model.removeprefix("resnet")) if args.model else None


def source_of(args: argparse.Namespace) -> Source | None:
    """None for the data that are made up."""
    if args.data in GENERATED:
        return None
    if args.iterations:
        raise ValueError(f"--iterations is for generated and synthetic data, not {args.data}.")
    return open_source(args.data, args.data_dir)


def load_split(
    model: ResNet, args: argparse.Namespace, source: Source | None, split: str, **options: Any
) -> Any:
    if source:
        return model.load_data(
            source, split, skip_broken=args.skip_broken, num_workers=args.workers, **options
        )
    return GeneratedImages(
        (args.iterations or ITERATIONS) * (args.batch_size or BATCH_SIZE),
        model.preprocessing.image_size,
        model.config["classes"],
        Mixing(),
        resolve_device(getattr(args, "device", "auto")) if args.data == "synthetic" else None,
        args.workers,
    )


def score(model: ResNet, data: Any, args: argparse.Namespace) -> flags.Results:
    batch_size = args.batch_size or BATCH_SIZE
    return model.evaluate(data, batch_size=batch_size, verbose=args.verbose, return_dict=True)


def print_test_accuracy(scores: flags.Results) -> None:
    runs.say(f"Accuracy on test set: {scores['accuracy'] * 100:.2f}%")


def log_confusion(model: ResNet, data: Any, log_dir: Path, step: int, batch_size: int) -> None:
    predicted = model.predict(data, batch_size=batch_size, verbose=0).argmax(1)
    if runs.is_first_process():
        write_confusion_matrix(log_dir, data.labels, predicted, model.class_names, step)


def evaluate(args: argparse.Namespace) -> flags.Results:
    source = source_of(args)
    model = _load_model(args)
    split = args.split or (model.scoring_split(source) if source else "val")
    data = load_split(model, args, source, split, augmentation="none")
    scores = score(model, data, args)
    if args.output:
        log_confusion(model, data, args.output, 0, args.batch_size or BATCH_SIZE)
    print_test_accuracy(scores)
    return scores | {"images": len(data), "split": split}


def predict(args: argparse.Namespace) -> flags.Results:
    output = args.output and _predictions_file(args.output)
    model = _load_model(args)
    pictures = without_broken(_pictures(args, model), args.skip_broken).pictures
    if not len(pictures):
        raise ValueError(f"There are no images in {args.data}.")
    with contextlib.redirect_stdout(sys.stderr):  # The predictions alone go down a pipe.
        options = {"batch_size": args.batch_size, "verbose": args.verbose}
        ranked = model.classify(pictures, args.top_k, **options)
    rows = []
    for row, (picture, classes) in enumerate(zip(pictures, ranked, strict=True)):
        top = [{"class": name, "probability": share} for name, share in classes]
        rows.append(
            {"image": str(picture) if isinstance(picture, Path) else row, **top[0], "top": top}
        )
    if output and runs.is_first_process():
        text = _as_csv(rows) if output.suffix.lower() == ".csv" else json.dumps(rows, indent=1)
        disk.write_text(output, text)
    return {"predictions": rows} | ({"output": output} if output else {})


def export(args: argparse.Namespace) -> flags.Results:
    model = _load_model(args)
    size = model.preprocessing.image_size
    model.export(args.output, torch.zeros(2, 3, size, size))
    details = {"class_names": model.class_names, "preprocessing": model.preprocessing.as_dict()}
    details_file = args.output.with_name(f"{args.output.name}.json")
    disk.write_text(details_file, json.dumps(details, indent=1))
    return {"output": args.output, "details": details_file}


def _load_model(args: argparse.Namespace) -> ResNet:
    weights = args.weights if args.checkpoint is None else runs.checkpoint_file(args.checkpoint)
    model = ResNet(depth_of(args), weights=weights, image_size=args.image_size)
    model.compile(**flags.execution_options(args))
    return model


def _pictures(args: argparse.Namespace, model: ResNet) -> Split:
    path = Path(args.data).expanduser()
    if args.data in GENERATED:
        raise ValueError(f"{args.data} data are for measuring speed with train and evaluate.")
    if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        if args.split:
            raise ValueError(f"{path} is one image, and has no --split {args.split}.")
        return Split([path], [""], str(path))
    source = open_source(args.data)
    if isinstance(source, ImageFolders) and not args.split:
        files = list_images(source.location)
        return Split(files, [""] * len(files), str(path))
    part = split_part(args.split or source.evaluation_split)
    return source.read(part, model.holdout)


def _predictions_file(output: Path) -> Path:
    if output.is_dir() or not output.suffix:
        output = output / "predictions.json"
    if output.suffix.lower() not in (".csv", ".json"):
        raise ValueError(f"--output {output} must end in .csv or .json, or be a folder.")
    disk.require_writable(output)
    return output


def _as_csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image", "rank", "class", "probability"])
    for row in rows:
        for rank, item in enumerate(row["top"], 1):
            writer.writerow(
                [
                    disk.csv_cell(row["image"]),
                    rank,
                    disk.csv_cell(item["class"]),
                    item["probability"],
                ]
            )
    return text.getvalue()
