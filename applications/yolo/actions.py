"""Carries out `ipukeras yolo train`, `evaluate`, `predict` and `export`."""

import contextlib
import io
import json
import math
import os
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import ipukeras as ik
from ipukeras.applications import outputs
from ipukeras.applications.common import flags, runs, splits, version_1
from ipukeras.applications.common.images import (
    IMAGE_SUFFIXES,
    check_image,
    image_size,
    list_images,
    read_image,
)
from ipukeras.applications.common.report import Report
from ipukeras.applications.yolo import reporting
from ipukeras.applications.yolo.data import sources
from ipukeras.applications.yolo.data.augmentation import GREY, Augmentation
from ipukeras.applications.yolo.data.labels import Annotations, Problems, Source, as_labelled
from ipukeras.applications.yolo.detection import draw_detections
from ipukeras.applications.yolo.model import ENOUGH_COVERAGE, YOLOv4P5
from ipukeras.compiler_core import disk

WARMUP_FRACTION = 0.05
FINAL_RATE_FRACTION = 0.02
PREDICTIONS_FILE = "predictions.json"
COCO_RESULTS_FILE = "coco_results.json"
_RESULTS_START = b'{"format_version": 1, "images": '
_COCO_RESULTS_START = re.compile(rb'\[(\]|\{"image_id": [^,]*, "bbox": )')
_SIGNATURE = b"detections drawn by ipukeras"


def make_model(args: Namespace, **options: Any) -> YOLOv4P5:
    weights = runs.weights_of(args)
    return YOLOv4P5(weights, variant=args.variant, image_size=args.image_size, **options)


def inference_model(args: Namespace) -> YOLOv4P5:
    model = make_model(args).optimize_for_inference()
    model.compile(**flags.execution_options(args))
    return model


def _read(args: Namespace, preferred: Sequence[str]) -> tuple[Source, str, Annotations]:
    source = sources.recognise(args.data, args.format, args.encoding)
    split = sources.choose_split(source, args.split, preferred)
    return source, split, sources.read_split(source, split, args.skip_unusable)


def _without(found: Annotations, files: set[Path]) -> Annotations:
    return replace(found, samples=[s for s in found.samples if s.file.resolve() not in files])


def _held_files(args: Namespace, found: Annotations, record: splits.Record) -> set[Path]:
    files, fraction = [sample.file.resolve() for sample in found.samples], args.validation_split
    if fraction == 1:
        return set(files)
    if record.split_version == 1:
        return {files[row] for row in version_1.held_scenes(len(files), fraction)}
    keys = list(map(splits.file_key, files))
    return set(compress(files, splits.held_out(keys, fraction, record=record)))


def split_off_validation(
    args: Namespace, source: Source, found: Annotations, record: splits.Record
) -> tuple[Annotations, Annotations | None]:
    files = {sample.file.resolve() for sample in found.samples}
    if args.validation_split:
        held = _held_files(args, found, record)
        if held in (files, set()):
            raise ValueError(
                f"--validation-split {args.validation_split} leaves none of the {len(files)} "
                "images on one side; give a smaller fraction, or more images."
            )
        return _without(found, held), _without(found, files - held)
    name = "val" if args.validation_split is None and "val" in source.splits else None
    if args.validation_data is not None:
        source = sources.recognise(args.validation_data, args.format, args.encoding)
        name = sources.choose_split(source, None, sources.FOR_SCORING)
    if name:
        given = sources.read_split(source, name, args.skip_unusable)
        unseen = _without(given, files)
        if seen := len(given.samples) - len(unseen.samples):
            message = f"{seen} validation image(s) are training images too, and are not scored."
            runs.note(args, message)
        if unseen.samples:
            return found, unseen
    if args.validation_split is None:
        runs.note(args, "No images are held out; --validation-split 0.1 would score each epoch.")
    return found, None


def train(args: Namespace) -> flags.Results:
    source, split, found = _read(args, sources.FOR_TRAINING)
    if not any((~sample.crowd).any() for sample in found.samples):
        raise ValueError(f"{args.data} has no boxes to learn from; check its label files.")
    record = runs.earlier_split(args)
    found, held_out = split_off_validation(args, source, found, record)

    torch.manual_seed(args.seed)
    classes = found.class_names or found.class_count
    model = make_model(args, classes=classes, backbone=args.backbone, norm=args.norm)
    model.config["category_ids"] = found.category_ids or model.config["category_ids"]
    given = {field.name: getattr(args, field.name) for field in fields(Augmentation)}
    augmentation = Augmentation(**{name: x for name, x in given.items() if x is not None})
    data = model._dataset(found, augmentation, args.workers)
    validation = model._dataset(held_out, False, args.workers) if held_out else None
    names = model.class_names
    origin = f"({source.format}, split {split}), at {data.image_size} pixels"
    runs.note(args, f"Training on {len(data)} images of {len(names)} classes {origin}.")
    runs.note_classes(args, names, (names[n] for s in data.samples for n in s.labels[~s.crowd]))
    if not args.keep_anchors and (fraction := model.fit_anchors(data)) < ENOUGH_COVERAGE:
        runs.note(
            args, f"{1 - fraction:.1%} of the boxes fit no anchor; try a larger --image-size."
        )

    rate = args.learning_rate
    rate = model.compile_defaults()["learning_rate"] if rate is None else rate
    updates = args.epochs * math.ceil(len(data) / args.batch_size)
    schedule = ik.schedules.CosineDecay(rate, None, FINAL_RATE_FRACTION, WARMUP_FRACTION)
    model.compile(learning_rate=schedule.over(updates), **flags.execution_options(args))
    runs.ensure_output(args)
    callbacks = [model.preview_callback(args.output / "logs", validation)] if validation else []
    used = {name: model.config[name] for name in ("variant", "norm", "image_size")}
    used |= {"learning_rate": rate, "format": source.format, "split": split, **asdict(augmentation)}
    results = runs.train(
        model,
        args,
        data,
        epochs=args.epochs,
        batch_size=args.batch_size,
        validation_data=validation,
        callbacks=callbacks,
        split=record,
        monitor="map",
        used=used,
        contents=_contents(data),
        more_contents=_contents(validation) if validation else (),
    )
    report = Report.of_training(args, model.history)
    reporting.training_batch(report, data, names)
    if validation:
        reporting.score(model, args, validation, report)
    return runs.held_out_first(results)


def _contents(data: Any) -> Iterator[Any]:
    return ((splits.file_key(s.file), s.boxes.tolist(), s.labels.tolist()) for s in data.samples)


def evaluate(args: Namespace) -> flags.Results:
    _, split, found = _read(args, sources.FOR_SCORING)
    if not any((~sample.crowd).any() for sample in found.samples):
        raise ValueError(f"The split {split!r} of {args.data} has no boxes to score against.")
    model = inference_model(args)
    data = model._dataset(found, False, args.workers)
    logs = reporting.score(model, args, data, Report.of_evaluation(args))
    scores = {name: logs[name] for name in ("map", "map_50", "loss")}
    return scores | {"split": split, "images": len(data)}


def images_to_predict(args: Namespace) -> tuple[list[Path], Annotations | None]:
    """Returns the files, and their labels if they are a COCO split."""
    path = Path(args.data).expanduser()
    if args.split or args.format or path.suffix.lower() in (".json", ".yaml", ".yml"):
        source, _, found = _read(args, sources.FOR_SCORING)
        return [sample.file for sample in found.samples], found if source.format == "coco" else None
    if not args.data or not path.exists():
        raise FileNotFoundError(f"There is no data at {args.data!r}; give an image or a folder.")
    files, problems = [], Problems()
    for file in list_images(path) if path.is_dir() else [path]:
        with problems.at():
            check_image(file)
            files.append(file)
    problems.report(args.skip_unusable)
    if not files:
        raise ValueError(f"{path} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    return files, None


def coco_results(found: Annotations, predictions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Makes the list that pycocotools's `loadRes` reads, with the data's own ids."""
    category_of = found.category_finder()
    results = []
    for sample, entry in zip(found.samples, predictions, strict=True):
        for detection in entry["detections"]:
            if (category := category_of(detection["name"])) is not None:
                x1, y1, x2, y2 = as_labelled(sample, detection["box"])
                where = {"image_id": sample.image_id, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                results.append(where | {"category_id": category, "score": detection["score"]})
    return results


def _is_foreign(picture: Path) -> bool:
    with contextlib.suppress(OSError, ValueError), Image.open(picture) as image:
        return image.info.get("comment") != _SIGNATURE
    return os.path.lexists(picture)


def draw_pictures(predictions: list[dict[str, Any]], folder: Path) -> None:
    """Draws each image's detections. A name gets a number if a file of the user's has it."""
    taken: set[str] = set()
    copies: Counter[str] = Counter()
    for entry in predictions:
        name = stem = Path(entry["file"]).stem
        while name.lower() in taken or _is_foreign(folder / f"{name}.jpg"):
            copies[stem] += 1
            name = f"{stem}-{copies[stem] + 1}"
        taken.add(name.lower())
        entry["picture"] = str(folder / f"{name}.jpg")
    outputs.permit_results({Path(entry["picture"]): True for entry in predictions})
    for entry in predictions:
        picture = draw_detections(read_image(entry["file"]), entry["detections"])
        data = io.BytesIO()  # Pillow does not notice a write that a full disk cuts short
        picture.save(data, "JPEG", quality=90, comment=_SIGNATURE)
        disk.write_bytes(Path(entry["picture"]), data.getvalue())


def _permit_results(output: Path, has_coco: bool) -> None:
    is_ours = outputs.start_of(output / PREDICTIONS_FILE).startswith(_RESULTS_START)
    files = {output / PREDICTIONS_FILE: is_ours}
    if has_coco:
        file = output / COCO_RESULTS_FILE
        files[file] = is_ours and bool(_COCO_RESULTS_START.match(outputs.start_of(file)))
    outputs.permit_results(files)


def predict(args: Namespace) -> flags.Results:
    files, coco = images_to_predict(args)
    pictures = args.output and (args.output / "pictures").resolve()
    if pictures and any(file.resolve().parent == pictures for file in files):
        raise ValueError(
            f"--data includes {pictures}, where pictures are drawn; choose another --output."
        )
    if not (args.output and runs.is_first_process()):
        return _detected(args, files, coco)
    with disk.claimed(args.output / PREDICTIONS_FILE):
        _permit_results(args.output, coco is not None)
        results = _detected(args, files, coco)
        if not args.no_pictures:
            draw_pictures(results["predictions"], args.output / "pictures")
        disk.write_text(args.output / PREDICTIONS_FILE, json.dumps({"format_version": 1} | results))
        if coco:
            for_scorer = coco_results(coco, results["predictions"])
            disk.write_text(args.output / COCO_RESULTS_FILE, json.dumps(for_scorer))
    return results | {"output": args.output}


def _detected(args: Namespace, files: list[Path], coco: Annotations | None) -> flags.Results:
    model = inference_model(args)
    if coco:
        if not model.config["class_names"] and coco.class_count == model.config["class_count"]:
            model.config["class_names"] = coco.class_names
        model._dataset(coco, False, 0)  # Refuses classes that the model does not know.
    detections = model.detect(
        files,
        score_threshold=args.score_threshold,
        iou_threshold=args.iou_threshold,
        max_detections=args.max_detections,
        batch_size=args.batch_size,
    )
    sizes = map(image_size, files)
    predictions = [
        {"file": str(file), "width": width, "height": height, "detections": boxes}
        for file, (width, height), boxes in zip(files, sizes, detections, strict=True)
    ]
    return {"images": len(files), "predictions": predictions}


def export(args: Namespace) -> flags.Results:
    model = make_model(args).optimize_for_inference()
    side = model.config["image_size"]
    runs.permit_export(args.output)
    model.export(args.output, torch.zeros(2, 3, side, side))
    details = {"image_size": side, "class_names": model.class_names}
    preprocessing = {"letterbox": side, "padding": GREY, "channels": "RGB", "divide_by": 255}
    file = runs.write_details(args.output, details | {"preprocessing": preprocessing})
    return {"output": args.output, "details": file} | details
