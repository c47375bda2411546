"""Writes a detector's report: curves of precision and recall, confusions and the worst images."""

import random
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from ipukeras.applications.common import flags, report, runs
from ipukeras.applications.common.fonts import drawable
from ipukeras.applications.yolo.data.datasets import DetectionData
from ipukeras.applications.yolo.detection import SCORE_THRESHOLD, draw_detections
from ipukeras.applications.yolo.metrics import MeanAveragePrecision
from ipukeras.applications.yolo.model import YOLOv4P5

_PICTURES = 8
_MOST_CURVES = 10


def _drawn(image: Tensor, rows: Iterable[dict[str, Any]], names: Sequence[str]) -> Image.Image:
    boxes = [row | {"name": names[row["label"]]} for row in rows if row["label"] >= 0]
    return draw_detections(Image.fromarray(image.permute(1, 2, 0).numpy()), boxes)


def training_batch(into: report.Report, data: DetectionData, names: Sequence[str]) -> None:
    """Draws the pictures as the network gets them, with their labels."""
    tiles = []
    for row in random.sample(range(len(data)), min(_PICTURES, len(data))):
        image, targets = data[row]
        pairs = zip(targets["boxes"].tolist(), targets["labels"].tolist(), strict=True)
        tiles.append(_drawn(image, ({"box": box, "label": label} for box, label in pairs), names))
    into.sheet("training_batch", tiles)


def _pairs(found: Tensor, labelled: Tensor, background: int) -> list[tuple[int, int]]:
    """Pairs each box's true and predicted class, matching the surest first at an IoU of 0.5."""
    overlaps = box_iou(found[:, :4].double(), labelled[:, :4])
    overlaps += (found[:, 5:] == labelled[:, 5]) * (overlaps >= 0.5)  # its own class comes first
    pairs, free = [], torch.ones(len(labelled), dtype=torch.bool)
    for row, label in zip(overlaps, found[:, 5].long().tolist(), strict=True):
        best = int((row * free).argmax()) if len(row) else None
        if best is None or row[best] * free[best] < 0.5:
            pairs.append((background, label))
        elif not labelled[best, 4]:
            free[best] = False
            pairs.append((int(labelled[best, 5]), label))
    missed = labelled[free & (labelled[:, 4] == 0), 5].long().tolist()
    return pairs + [(label, background) for label in missed]


def _curves(precision: dict[int, np.ndarray], names: Sequence[str]) -> Any:
    figure = Figure((7, 4.5), layout="constrained")
    axes: Any = figure.subplots()
    axes.set(title="At an IoU of 0.5", xlabel="recall", ylabel="precision", ylim=(0, 1.02))
    recall, fonts = np.linspace(0, 1, 101), []
    for label in sorted(precision, key=lambda label: precision[label][0].mean())[:_MOST_CURVES]:
        name, font = drawable(names[label][:30], label, 10)
        axes.plot(recall, precision[label][0], label=f"{precision[label][0].mean():.3f} {name}")
        fonts.append(FontProperties(fname=str(font.path)))
    mean = np.mean([each[0] for each in precision.values()], 0)
    axes.plot(recall, mean, "k", linewidth=2, label=f"{mean.mean():.3f} all classes")
    legend = figure.legend(loc="outside right upper")
    for text, font_file in zip(legend.get_texts(), fonts, strict=False):
        text.set(fontproperties=font_file, parse_math=False)
    return figure


def score(
    model: YOLOv4P5, args: Namespace, data: DetectionData, into: report.Report | None
) -> flags.Results:
    """Evaluates, and writes any report. It compiles the model again, so save it first."""
    metric = MeanAveragePrecision(model.iou_threshold)
    model.compile(metrics=[metric], **flags.execution_options(args))
    scores = runs.evaluate(model, args, data, args.batch_size)
    if into and metric.found:  # Under torchrun, only the first process sees the outputs.
        _describe(into, metric, data, model.class_names)
    return scores


def _describe(
    into: report.Report, scored: MeanAveragePrecision, data: DetectionData, names: list[str]
) -> None:
    none = len(names)
    sure = [rows[rows[:, 4] > SCORE_THRESHOLD] for rows in scored.found]
    by_image = [_pairs(*each, none) for each in zip(sure, scored.labelled, strict=True)]
    true, found = np.array([pair for pairs in by_image for pair in pairs], int).reshape(-1, 2).T
    into.confusion(true.tolist(), found.tolist(), [*names, "(background)"])
    precision = {label: each for label, each in scored.precision.items() if each.min() >= 0}
    counts = np.bincount(true, minlength=none).tolist()
    lines = [
        [label, names[label], counts[label], round(each[0].mean(), 4), round(each.mean(), 4)]
        for label, each in sorted(precision.items())
    ]
    into.table("classes", [["number", "class", "boxes", "ap_50", "ap"], *lines])
    if precision:
        into.figure("precision_recall", _curves(precision, names))
    wrong = [sum(true != found for true, found in pairs) for pairs in by_image]

    def line(row: int) -> list[Any]:
        true, found = zip(*by_image[row], strict=True)
        return [str(data.samples[row].file), found.count(none), true.count(none), wrong[row]]

    worst = into.mistakes(["image", "missed", "extra", "all_mistakes"], wrong, line)
    tiles = []
    for row in worst[:_PICTURES]:
        boxes = ({"box": r[:4], "score": r[4], "label": int(r[5])} for r in sure[row].tolist())
        tiles.append(_drawn(data[row][0], boxes, names))
    into.sheet("mistakes", tiles)
