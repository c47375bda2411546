"""Computes mean average precision, by the official COCO scorer."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from ipukeras.applications.yolo.detection import IOU_THRESHOLD, non_max_suppression
from ipukeras.applications.yolo.loss import DIFFICULT, Targets

SCORE_THRESHOLD = 0.001


def _as_arrays(images: list[Tensor]) -> list[np.ndarray]:
    return [rows.numpy(force=True) for rows in images]


class MeanAveragePrecision(Metric):
    """Computes `map` (IoU 0.50 to 0.95) and `map_50`, over the classes that have labelled boxes.

    Boxes are compared on the network's square: scaling an axis changes no IoU.
    """

    validation_only = True
    higher_is_better = True
    found: list[Tensor]  # for each image, rows of x1, y1, x2, y2, score and class
    labelled: list[Tensor]  # the same, with "is a crowd" for the score
    precision: dict[int, np.ndarray]  # from `compute`: by class, at 10 IoUs and 101 recalls

    def __init__(self, iou_threshold: float = IOU_THRESHOLD) -> None:
        super().__init__(sync_on_compute=False)
        self.iou_threshold = iou_threshold
        self.add_state("found", [])
        self.add_state("labelled", [])

    def update(self, output: Mapping[str, Any], targets: Targets) -> None:
        detections, counts = non_max_suppression(
            output["predictions"], SCORE_THRESHOLD, self.iou_threshold
        )
        targets = {name: value.cpu() for name, value in targets.items()}
        crowds = targets.get("crowd", torch.zeros_like(targets["labels"])).long()
        if "difficult" in targets:
            crowds = crowds.masked_fill(targets["difficult"], DIFFICULT)
        for image, count in enumerate(counts.tolist()):
            found = detections[image, :count].cpu().clone()
            if "frame" in targets:
                low, high = targets["frame"][image].to(found.dtype).view(2, 2).repeat(1, 2)
                found[:, :4] = found[:, :4].clamp(low, high)
            self.found.append(found[(found[:, 2:4] > found[:, :2]).all(1)])
            labels = targets["labels"][image]
            rows = torch.column_stack([targets["boxes"][image].double(), crowds[image], labels])
            self.labelled.append(rows[labels >= 0])

    def compute(self) -> dict[str, Tensor]:
        from ipukeras.applications.yolo.coco_scoring import Scorer

        with contextlib.redirect_stdout(io.StringIO()):
            scorer = Scorer(_as_arrays(self.labelled), _as_arrays(self.found))
            scorer.evaluate()
            scorer.accumulate()

        def mean(precision: np.ndarray) -> Tensor:
            scored = precision[precision > -1]
            return torch.tensor(scored.mean() if scored.size else 0.0, dtype=torch.float64)

        precision = scorer.eval["precision"]
        labels = map(int, scorer.params.catIds)
        self.precision = {label: precision[:, :, at, 0, 0] for at, label in enumerate(labels)}
        return {"map": mean(precision), "map_50": mean(precision[0])}
