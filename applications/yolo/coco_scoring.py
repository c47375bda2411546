"""Holds all that needs pycocotools. It is imported only when a detector is scored."""

from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from ipukeras.applications.yolo.loss import DIFFICULT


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


class Scorer(COCOeval):
    """VOC's difficult object forgives only the boxes that match it, not all that lie inside it."""

    def computeIoU(self, imgId: int, catId: int) -> Any:
        difficult = [each for each in self._gts[imgId, catId] if each["iscrowd"] == DIFFICULT]
        for each in difficult:
            each["iscrowd"] = 0
        overlaps = super().computeIoU(imgId, catId)
        for each in difficult:
            each["iscrowd"] = DIFFICULT
        return overlaps
