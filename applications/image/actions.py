"""Carries out `evaluate`, `predict` and `export`, for `ipukeras image` and `ipukeras resnet`."""

import argparse
import contextlib
import dataclasses
import json
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ipukeras.applications import outputs
from ipukeras.applications.common import flags, predictions, report, runs, splits
from ipukeras.applications.common.images import IMAGE_SUFFIXES, list_images, read_image
from ipukeras.applications.image.classifier import Classifier
from ipukeras.applications.image.data.datasets import (
    GeneratedImages,
    LabelledImages,
    without_broken,
)
from ipukeras.applications.image.data.folders import ImageFiles, ImageFolders
from ipukeras.applications.image.data.locate import GENERATED, open_source
from ipukeras.applications.image.data.sources import Source, Split, split_part
from ipukeras.applications.image.data.tables import ImageTables
from ipukeras.compiler_core import disk
from ipukeras.engine.devices import resolve_device

BATCH_SIZE = 32
ITERATIONS = 100
_PICTURES_COMPARED = 2048
_PREDICTION_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")


def source_of(args: argparse.Namespace, model: Classifier | None = None) -> Source | None:
    """Opens `--data`, reading a table as `model` remembers. Returns None for generated data."""
    if args.data in GENERATED:
        return None
    if getattr(args, "iterations", None):
        raise ValueError(f"--iterations is for generated and synthetic data, not {args.data}.")
    column, encoding = getattr(args, "label_column", None), getattr(args, "encoding", None)
    source = open_source(
        args.data,
        getattr(args, "data_dir", None),
        label_column=column or (model and model.config.get("label_column")),
        encoding=encoding,
        skip_unusable=args.skip_broken,
    )
    if isinstance(source, ImageTables):
        disk.protect(*source.places.values())
    elif column or encoding:
        raise ValueError(f"--label-column and --encoding are for tables, and {args.data} is none.")
    return source


def training_data(model: Classifier, args: argparse.Namespace, source: Source | None) -> Any:
    """Loads the rows to train on. A run that resumes holds out what it did before."""
    if (earlier := runs.earlier_split(args)) != splits.Record():
        model.config.update(dataclasses.asdict(earlier))
    augmentation = args.augmentation or model.default_augmentation
    options = {"augmentation": augmentation, "validation_fraction": args.validation_fraction}
    return load_split(model, args, source, args.split or "train", **options)


def load_split(
    model: Classifier, args: argparse.Namespace, source: Source | None, split: str, **options: Any
) -> Any:
    if source:
        return model.load_data(
            source, split, skip_broken=args.skip_broken, num_workers=args.workers, **options
        )
    return GeneratedImages(
        (getattr(args, "iterations", None) or ITERATIONS) * (args.batch_size or BATCH_SIZE),
        model.preprocessing.image_size,
        model.config["classes"],
        resolve_device(getattr(args, "device", "auto")) if args.data == "synthetic" else None,
        args.workers,
    )


def fingerprint(data: Any) -> str:
    """Hashes the labels, and the contents of evenly spaced pictures."""
    pictures: Any = getattr(data, "pictures", [])
    sample = pictures[:: len(pictures) // _PICTURES_COMPARED + 1]
    are_files = not isinstance(sample, np.ndarray)
    keys = map(splits.file_key, sample) if are_files else [zlib.crc32(sample.tobytes())]
    return splits.digest([list(map(int, data.labels)), *keys])


def describe_data(
    model: Classifier, args: argparse.Namespace, source: Source | None, data: Any, validation: Any
) -> dict[str, Any]:
    """Shows what was read. Returns the arguments of `runs.train` that describe the data."""
    names = model.class_names
    held_out = f", validating on {len(validation)}" if validation else ""
    if validation and source:
        split = source.evaluation_split
        held_out += " held out from them" if split == "all" else f" of the {split} split"
    runs.note(args, f"Training on {len(data)} images of {len(names)} classes{held_out}.")
    if isinstance(source, ImageTables):
        model.config["label_column"] = source.label_column
        column = f", column {source.label_column!r}" if source.label_column else ""
        runs.note(args, f"The labels are from {source.places['train']}{column}.")
    if source:
        runs.note_classes(args, names, (names[label] for label in data.labels))
    contents: list[Any] = [list(data.labels)]
    if isinstance(source, ImageFiles):  # sizes, since reading them all may take an hour
        contents.append([file.stat().st_size for file in data.pictures])
    used = {name: model.config[name] for name in ("label_smoothing", "validation_fraction")}
    used |= {"image_size": model.preprocessing.image_size}
    used |= {"augmentation": args.augmentation or model.default_augmentation}
    used |= {"learning_rate": args.learning_rate or model.config["learning_rate"]}
    return {
        "contents": contents,
        "more_contents": map(fingerprint, filter(None, (data, validation))),
        "used": used,
        "split": model.holdout.record,
        "monitor": "accuracy",
    }


def score(
    model: Classifier, data: Any, args: argparse.Namespace, into: report.Report | None = None
) -> flags.Results:
    batch_size = args.batch_size or BATCH_SIZE
    if into is None or not isinstance(data, LabelledImages):
        return runs.evaluate(model, args, data, batch_size)
    order = range(len(data))
    scores, logits = report.scores_and_outputs(model, args, data, order, batch_size)
    if not logits:
        return scores
    are_files, names = not isinstance(data.pictures, np.ndarray), model.class_names
    inputs = list(map(str, data.pictures)) if are_files else order
    tiles = []
    mistakes = into.classification(inputs, data.labels, torch.stack(logits), names)
    for row, found in mistakes[: report.MOST_PICTURES]:
        given, label = data.pictures[row], data.labels[row]
        picture = read_image(given, report.TILE) if are_files else Image.fromarray(given)
        lines = {"label": (names[label], label), "predicted": (names[found], found)}
        tiles.append(report.captioned(picture, lines))
    into.sheet("mistakes", tiles)
    return scores


def evaluate(args: argparse.Namespace) -> flags.Results:
    model = args.trained_model(args)
    source = source_of(args, model)
    model.compile(**flags.execution_options(args))
    split = args.split or (model.scoring_split(source) if source else "val")
    data = load_split(model, args, source, split, augmentation="none")
    scores = score(model, data, args, report.Report.of_evaluation(args))
    return scores | {"images": len(data), "split": split}


def predict(args: argparse.Namespace) -> flags.Results:
    model = args.trained_model(args)
    output = args.output and _predictions_file(args.output)
    model.compile(**flags.execution_options(args))
    listed, columns = _pictures(args, model)
    if output and runs.is_first_process():
        outputs.permit_predictions(output)
    # Each picture's label stands for its row, which says what is left after the broken ones.
    row_numbers = [str(row) for row in range(len(listed))]
    kept = without_broken(Split(listed, row_numbers, args.data), args.skip_broken)
    if not kept.labels:
        raise ValueError(f"There are no images in {args.data}.")
    with contextlib.redirect_stdout(sys.stderr):  # The predictions alone go down a pipe.
        options = {"batch_size": args.batch_size, "verbose": args.verbose}
        ranked = model.classify(kept.pictures, args.top_k, **options)
    rows = []
    for row, classes in zip(map(int, kept.labels), ranked, strict=True):
        top = [{"class": name, "probability": value} for name, value in classes]
        image = str(listed[row]) if isinstance(listed[row], Path) else row
        results = {"image": image, **top[0], "top": top}
        rows.append(predictions.with_results(columns[row] if columns else {}, results))
    if output and runs.is_first_process():
        if output.suffix.lower() == ".json":
            disk.write_text(output, json.dumps(rows, indent=1))
        else:
            is_table = output.suffix.lower() in predictions.DELIMITERS
            predictions.write(output, list(map(_flat, rows)) if is_table else rows)
    return {"predictions": rows} | ({"output": output} if output else {})


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    others = enumerate(row["top"][1:], 2)
    later = {f"{name}_{rank}": value for rank, item in others for name, value in item.items()}
    return predictions.with_results({name: row[name] for name in row if name != "top"}, later)


def export(args: argparse.Namespace) -> flags.Results:
    model = args.trained_model(args)
    size = model.preprocessing.image_size
    runs.permit_export(args.output)
    model.export(args.output, torch.zeros(2, 3, size, size))
    details = {"class_names": model.class_names, "preprocessing": model.preprocessing.as_dict()}
    return {"output": args.output, "details": runs.write_details(args.output, details)}


def _pictures(args: argparse.Namespace, model: Classifier) -> tuple[Any, list[dict[str, Any]]]:
    """Returns the pictures to predict, and their rows if a table lists them."""
    path = Path(args.data).expanduser()
    if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        if args.split:
            raise ValueError(f"{path} is one image, and has no --split {args.split}.")
        return [path], []
    if (source := source_of(args, model)) is None:
        raise ValueError(f"{args.data} data are for measuring speed with train and evaluate.")
    part = args.split and split_part(args.split)
    if isinstance(source, ImageTables) and (part in source.places or (path.is_file() and not part)):
        return source.listed(part or "train")
    if isinstance(source, ImageFolders | ImageTables) and not part:
        return list_images(source.location), []
    return source.read(part or source.evaluation_split, model.holdout).pictures, []


def _predictions_file(output: Path) -> Path:
    if output.is_dir() or not output.suffix:
        output = output / "predictions.json"
    if output.suffix.lower() not in _PREDICTION_SUFFIXES:
        raise ValueError(
            f"--output {output} must end in .csv or .json, .tsv or .jsonl, or be a folder."
        )
    return output
