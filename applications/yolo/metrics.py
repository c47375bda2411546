"""Mean average precision, by the official COCO scorer."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchmetrics import Metric

from ipukeras.applications.yolo.detection import non_max_suppression
from ipukeras.applications.yolo.loss import Targets

SCORE_THRESHOLD = 0.001
SCORED_PER_CLASS_AND_IMAGE = 100
_DIFFICULT = 2  # as a value of "iscrowd"


def as_coco(images: list[Tensor], extra: str) -> COCO:
    """Indexes each image's rows of x1, y1, x2, y2, `extra` and class."""
    annotations: list[dict[str, Any]] = []
    for image, rows in enumerate(images):
        for x1, y1, x2, y2, value, label in rows.tolist():
            width, height = x2 - x1, y2 - y1
            where = {"image_id": image, "bbox": [x1, y1, width, height], "area": width * height}
            # The scorer takes id 0 for "unmatched".
            what = {"id": len(annotations) + 1, "category_id": int(label), extra: value}
            annotations.append(where | what)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in {row["category_id"] for row in annotations}],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


class _Scorer(COCOeval):
    """VOC's difficult object forgives only the boxes that match it, not all that lie inside it."""

    def computeIoU(self, imgId: int, catId: int) -> Any:
        difficult = [each for each in self._gts[imgId, catId] if each["iscrowd"] == _DIFFICULT]
        for each in difficult:
            each["iscrowd"] = 0
        overlaps = super().computeIoU(imgId, catId)
        for each in difficult:
            each["iscrowd"] = _DIFFICULT
        return overlaps


class MeanAveragePrecision(Metric):
    """`map` (IoU 0.50 to 0.95) and `map_50`, over the classes that have labelled boxes.

    Boxes are compared on the network's square: scaling an axis changes no IoU.
    """

    validation_only = True
    full_state_update = False
    higher_is_better = True
    found: list[Tensor]
    labelled: list[Tensor]

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)
        self.add_state("found", [])
        self.add_state("labelled", [])

    def update(self, output: Mapping[str, Any], targets: Targets) -> None:
        detections, counts = non_max_suppression(output["predictions"], SCORE_THRESHOLD)
        targets = {name: value.cpu() for name, value in targets.items()}
        crowds = targets.get("crowd", torch.zeros_like(targets["labels"])).long()
        if "difficult" in targets:
            crowds = crowds.masked_fill(targets["difficult"], _DIFFICULT)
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
        with contextlib.redirect_stdout(io.StringIO()):
            truth, found = as_coco(self.labelled, "iscrowd"), as_coco(self.found, "score")
            scorer = _Scorer(truth, found, "bbox")
            # The breakdowns by size and count would take most of the time, and are not reported.
            scorer.params.areaRng, scorer.params.areaRngLbl = scorer.params.areaRng[:1], ["all"]
            scorer.params.maxDets = [SCORED_PER_CLASS_AND_IMAGE]
            scorer.evaluate()
            scorer.accumulate()

        def mean(precision: np.ndarray) -> Tensor:
            scored = precision[precision > -1]
            return torch.tensor(scored.mean() if scored.size else 0.0, dtype=torch.float64)

        precision = scorer.eval["precision"]
        return {"map": mean(precision), "map_50": mean(precision[0])}
