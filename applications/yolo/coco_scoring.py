"""Holds all that needs pycocotools. It is imported only when a detector is scored."""

from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ipukeras.applications.yolo.loss import DIFFICULT

SCORED_PER_CLASS_AND_IMAGE = 100
_LEAST_COVERED = 0.49  # of a box with an IoU of 0.5, less a margin for rounding


def _as_coco(images: list[np.ndarray], extra: str) -> COCO:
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


def _may_match(found: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Tells for each found box whether a labelled one of its class covers half of it."""
    boxes = found[:, None].astype(np.float64)
    low = np.maximum(boxes[..., :2], labelled[:, :2])
    high = np.minimum(boxes[..., 2:4], labelled[:, 2:4])
    shared, areas = (high - low).clip(0).prod(2), (boxes[..., 2:4] - boxes[..., :2]).prod(2)
    return ((shared >= _LEAST_COVERED * areas) & (boxes[..., 5] == labelled[:, 5])).any(1)


class Scorer(COCOeval):
    """Takes each image's rows. Those of `found` come best first.

    Most found boxes lie on no labelled one. Those are false at every IoU, so they skip the
    matching, which runs in Python.
    """

    def __init__(self, labelled: list[np.ndarray], found: list[np.ndarray]) -> None:
        self._found = found
        self._are_near = list(map(_may_match, found, labelled))
        near = [rows[are_near] for rows, are_near in zip(found, self._are_near, strict=True)]
        super().__init__(_as_coco(labelled, "iscrowd"), _as_coco(near, "score"), "bbox")
        # The breakdowns by size and count would take most of the time, and are not reported.
        self.params.areaRng, self.params.areaRngLbl = self.params.areaRng[:1], ["all"]
        self.params.maxDets = [SCORED_PER_CLASS_AND_IMAGE]

    def computeIoU(self, imgId: int, catId: int) -> Any:
        """VOC's difficult object forgives only the boxes that match it, not all inside it."""
        difficult = [each for each in self._gts[imgId, catId] if each["iscrowd"] == DIFFICULT]
        for each in difficult:
            each["iscrowd"] = 0
        overlaps = super().computeIoU(imgId, catId)
        for each in difficult:
            each["iscrowd"] = DIFFICULT
        return overlaps

    def evaluateImg(self, imgId: int, catId: int, aRng: Any, maxDet: int) -> Any:
        """Returns what `accumulate` reads, with the false boxes back in their places."""
        matched = super().evaluateImg(imgId, catId, aRng, maxDet)
        rows = np.flatnonzero(self._found[imgId][:, 5] == catId)[:maxDet]
        if not len(rows):
            return matched
        result = {"dtScores": self._found[imgId][rows, 4]}
        result["gtIgnore"] = matched["gtIgnore"] if matched else np.zeros(0)
        near = np.flatnonzero(self._are_near[imgId][rows])
        for key in ("dtMatches", "dtIgnore"):
            result[key] = np.zeros((len(self.params.iouThrs), len(rows)), bool)
            if len(near):
                result[key][:, near] = matched[key][:, : len(near)]
        return result
