"""Defines the YOLOv4-P5 application."""

import os
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from ipukeras.applications.base import Application
from ipukeras.applications.common import limits, rates
from ipukeras.applications.common.images import image_size, to_rgb
from ipukeras.applications.common.labels import parse_classes
from ipukeras.applications.common.weights import Checkpoint, PathOrHubId
from ipukeras.applications.yolo.anchors import STRIDES, cluster_anchors, coco_anchors, coverage
from ipukeras.applications.yolo.backbone import read_backbone
from ipukeras.applications.yolo.data import sources
from ipukeras.applications.yolo.data.augmentation import (
    Augmentation,
    letterbox,
    letterbox_frame,
    move_boxes,
)
from ipukeras.applications.yolo.data.datasets import DetectionData, as_tensor, read_shrunk, relabel
from ipukeras.applications.yolo.data.labels import Annotations
from ipukeras.applications.yolo.detection import (
    IOU_THRESHOLD,
    MAX_DETECTIONS,
    SCORE_THRESHOLD,
    non_max_suppression,
)
from ipukeras.applications.yolo.metrics import MeanAveragePrecision
from ipukeras.applications.yolo.network import VARIANTS, Network
from ipukeras.applications.yolo.pretrained import build_network, load_pretrained, read_pretrained
from ipukeras.applications.yolo.preview import DetectionPreview
from ipukeras.compiler_core import require_count
from ipukeras.optimizers import decay_groups

Picture = str | os.PathLike[str] | Image.Image | np.ndarray
Detection = dict[str, Any]
Augment = bool | Augmentation

LEARNING_RATES = {"nano": 3e-3, "small": 2e-3, "full": 1e-3}
FINE_TUNING_FACTOR = 0.25
# Without its norms, a fused network tolerates only small steps.
FUSED_LEARNING_RATE = 5e-5
WEIGHT_DECAY = 0.05
LARGEST_IMAGE_SIZE = 8192
# Pretrained anchors are kept while they can predict this fraction of the new boxes.
ENOUGH_COVERAGE = 0.98
KEPT_WHEN_FUSING = (
    "precision",
    "micro_batch_size",
    "replicas",
    "pipeline",
    "jit_compile",
    "device",
)


def class_settings(classes: int | Sequence[str], inherited: dict[str, Any]) -> dict[str, Any]:
    count, names = parse_classes(classes, fewest=1)
    if count > limits.CLASSES.most:
        raise ValueError(f"classes gives {count} classes; give 1 to {limits.CLASSES.most:,}.")
    if count == inherited["class_count"] and names in (None, inherited["class_names"]):
        return {}
    return {"class_count": count, "class_names": names, "category_ids": None}


def make_config(
    pretrained: Checkpoint | None, classes: int | Sequence[str] | None, **given: Any
) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value is not None}
    if pretrained:
        config = pretrained.config | {"pretrained": True}
        for name in ("variant", "norm"):
            if given.get(name, config[name]) != config[name]:
                raise ValueError(
                    f"{name}={given[name]!r} does not fit {pretrained.file}, which was made with "
                    f"{name}={config[name]!r}; leave the option out."
                )
    else:
        config = {"variant": "full", "norm": "batch", "fused": False, "pretrained": False}
        config |= {"class_count": 80, "class_names": None, "category_ids": None}
        config["image_size"] = VARIANTS.get(given.get("variant", ""), VARIANTS["full"]).image_size
    config |= given | ({} if classes is None else class_settings(classes, config))
    size, step = config["image_size"], STRIDES[-1]
    # At one cell on the last level, batch norm could not train on a single image.
    if not isinstance(size, int) or size % step or not 2 * step <= size <= LARGEST_IMAGE_SIZE:
        raise ValueError(
            f"image_size={size!r} is not a multiple of {step} from {2 * step} to "
            f"{LARGEST_IMAGE_SIZE}; try 256 or 640."
        )
    return config


def open_picture(picture: Picture, side: int) -> tuple[Image.Image, tuple[int, int]]:
    """Returns the picture on the network's square, and its own upright size."""
    if isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.shape[2:] not in ((), (3,), (4,)):
            raise ValueError(
                f"detect got a {picture.dtype} array of shape {picture.shape}; give uint8 pixels "
                "of shape (height, width, 3)."
            )
        picture = Image.fromarray(picture)
    if isinstance(picture, Image.Image):
        upright = to_rgb(picture)
        return letterbox(upright, side), upright.size
    if not isinstance(picture, str | os.PathLike):
        raise TypeError(
            f"detect got a {type(picture).__name__}; give files, PIL images or uint8 arrays."
        )
    size = image_size(picture)
    return letterbox(read_shrunk(Path(picture), size, side), side), size


class YOLOv4P5(Application):
    """An object detector. It computes its own loss, and scores `map` and `map_50` on validation.

    Args:
        weights: `yolov4-p5-sd.pt` or any checkpoint of ours. It supplies the other arguments'
            defaults.
        classes: A count, 80 by default, or the names. A new count replaces the head alone.
        backbone: The hub id or folder of a pretrained timm network, to put the neck and head on.
        variant: "full", "small" or "nano". The default is "full", or with `backbone` "small".
        norm: "batch" or "group".
        image_size: The side of the square that pictures are fitted to, a multiple of 32.

    Example:
        classes = YOLOv4P5.classes_in("bccd")
        model = YOLOv4P5(classes=classes, variant="nano", image_size=64)
    """

    name = "yolo"
    module: Network
    Augmentation = Augmentation
    non_max_suppression = staticmethod(non_max_suppression)
    _build_module = staticmethod(build_network)

    def __init__(
        self,
        weights: PathOrHubId | None = None,
        classes: int | Sequence[str] | None = None,
        *,
        backbone: PathOrHubId | None = None,
        variant: str | None = None,
        norm: str | None = None,
        image_size: int | None = None,
    ) -> None:
        if backbone is not None and weights is not None:
            raise ValueError("weights= brings its own backbone; give only one of the two.")
        variant = variant or (None if backbone is None else "small")
        pretrained = None if weights is None else read_pretrained(weights)
        config = make_config(pretrained, classes, variant=variant, norm=norm, image_size=image_size)
        if backbone is not None:
            config["backbone"], state = read_backbone(backbone)
        network = build_network(config)
        if backbone is not None:
            network.get_submodule("backbone.body").load_state_dict(state)
        if pretrained:
            load_pretrained(network, pretrained, config["class_names"])
        else:
            network.anchors.copy_(coco_anchors(config["image_size"]))
        super().__init__(network, config)

    def compile_defaults(self) -> dict[str, Any]:
        rate = LEARNING_RATES[self.config["variant"]]
        if self.config["pretrained"]:
            rate *= FINE_TUNING_FACTOR
        return {
            "optimizer": self._adamw,
            "learning_rate": FUSED_LEARNING_RATE if self.config["fused"] else rate,
            "metrics": [MeanAveragePrecision(self.iou_threshold)],
            "clip_norm": 10.0,
        }

    @property
    def iou_threshold(self) -> float:
        """Returns Scaled-YOLOv4's threshold, or less for short runs, which leave double boxes."""
        return 0.5 if self.config.get("backbone") else IOU_THRESHOLD

    def _adamw(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        if not self.module.backbone:
            groups = decay_groups(list(parameters), WEIGHT_DECAY)
            return torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        body = list(self.module.get_submodule("backbone.body").parameters())
        pretrained, rate = set(body), LEARNING_RATES[self.config["variant"]]
        new = [(each, rate) for each in parameters if each not in pretrained]
        old = rates.by_depth(rates.quarters(body), self.config["backbone"]["rate"])
        return rates.adamw([*new, *old], WEIGHT_DECAY)

    @property  # type: ignore[misc]
    def class_names(self) -> list[str]:
        """Lists the class names. Numbers stand in where the classes have none."""
        return list(self.config["class_names"] or map(str, range(self.config["class_count"])))

    @staticmethod
    def classes_in(
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        skip_unusable: bool = False,
        encoding: str | None = None,
    ) -> list[str] | int:
        """Gives a data set's class names, or their count where it has no names.

        Args:
            path: A VOC, YOLO or COCO data set.
            format: "voc", "yolo" or "coco", where a folder holds several.
            skip_unusable: Leave out unusable labels and images, with a warning.
            encoding: That of the class names, if neither Unicode nor Windows-1252.

        Example:
            print(YOLOv4P5.classes_in("bccd"))
        """
        source = sources.recognise(path, format, encoding)
        split = sources.choose_split(source, None, (*sources.FOR_TRAINING, *source.splits))
        found = sources.read_split(source, split, skip_unusable)
        return found.class_names or found.class_count

    def load_data(
        self,
        path: str | os.PathLike[str],
        split: str | None = None,
        *,
        augment: Augment = False,
        format: str | None = None,
        skip_unusable: bool = False,
        num_workers: int = 0,
        encoding: str | None = None,
    ) -> DetectionData:
        """Makes a data set for `fit` and `evaluate`.

        Args:
            path: A VOC, YOLO or COCO data set.
            split: By default "train", or the only one.
            augment: True, or a `YOLOv4P5.Augmentation` with the values of the command's flags.
            format: "voc", "yolo" or "coco", where a folder holds several.
            skip_unusable: Leave out unusable labels and images, with a warning.
            num_workers: Processes that read images.
            encoding: That of the class names, if neither Unicode nor Windows-1252.

        Example:
            data = model.load_data("bccd", "train", augment=True)
        """
        source = sources.recognise(path, format, encoding)
        split = sources.choose_split(source, split, sources.FOR_TRAINING)
        return self._dataset(sources.read_split(source, split, skip_unusable), augment, num_workers)

    def _dataset(self, found: Annotations, augment: Augment, num_workers: int) -> DetectionData:
        config = self.config
        samples = relabel(found, config["class_names"], config["class_count"])
        if found.category_ids and not config["category_ids"]:
            ids = list(map(found.category_finder(), self.class_names))
            if None not in ids:
                config["category_ids"] = ids
        augmentation = Augmentation() if augment is True else augment or None
        return DetectionData(samples, config["image_size"], augmentation, num_workers)

    def fit_anchors(self, data: DetectionData) -> float:
        """Fits the anchors to the boxes, and returns the share that they can predict.

        Call it before training. Pretrained anchors stay where they suit 98% of the boxes.

        Args:
            data: The training data.

        Example:
            model.fit_anchors(data)
        """
        sizes, anchors = data.box_sizes(), self.module.anchors
        if not len(sizes):
            raise ValueError("The data has no boxes to learn from; check its label files.")
        before, fitted = coverage(sizes, anchors.cpu()), cluster_anchors(sizes)
        after = coverage(sizes, fitted)
        if self.config["pretrained"] and before >= min(ENOUGH_COVERAGE, after):
            return before
        anchors.copy_(fitted)
        return after

    def optimize_for_inference(self) -> Self:
        """Folds batch norms into convolutions, with equal outputs.

        Precision, device, micro-batches, replicas, pipeline and `jit_compile` stay, and the rest of
        `compile` returns to its defaults.

        Example:
            model.optimize_for_inference()
        """
        given = self._state.compiled("optimize_for_inference").arguments
        self.config["fused"] = self.module.optimize_for_inference().fused
        self.compile(**{name: given[name] for name in KEPT_WHEN_FUSING})
        return self

    def detect(
        self,
        images: Picture | Iterable[Picture],
        *,
        score_threshold: float = SCORE_THRESHOLD,
        iou_threshold: float | None = None,
        max_detections: int = MAX_DETECTIONS,
        batch_size: int = 8,
    ) -> list[list[Detection]]:
        """Gives what was found in each image, best first.

        A detection has `box` (x1, y1, x2, y2 in the upright picture's pixels), `score`, `label`,
        `name` and, where the classes came from COCO files, `category_id`.

        Args:
            images: One or several files, PIL images or uint8 arrays.
            score_threshold: The least score of a box.
            iou_threshold: The most overlap of two boxes of a class: 0.65, or with a `backbone` 0.5.
            max_detections: The most boxes in an image.
            batch_size: The images in one step.

        Example:
            print(model.detect("rose.jpg"))
        """
        require_count("batch_size", batch_size)
        is_single = isinstance(images, str | os.PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4
        )
        several: Any = [images] if is_single else images
        pending = iter(several)
        iou_threshold = self.iou_threshold if iou_threshold is None else iou_threshold
        side, results = self.config["image_size"], []
        while opened := [open_picture(picture, side) for picture in islice(pending, batch_size)]:
            batch = torch.stack([as_tensor(square) for square, _ in opened])
            rows, counts = non_max_suppression(
                self.predict_on_batch(batch), score_threshold, iou_threshold, max_detections
            )
            for (_, size), found, count in zip(opened, rows, counts, strict=True):
                results.append(self._describe(found[:count].double().numpy(), size))
        return results

    def _describe(self, rows: np.ndarray, size: tuple[int, int]) -> list[Detection]:
        frame = letterbox_frame(*size, self.config["image_size"])
        boxes = move_boxes(rows[:, :4], frame, (0, 0, *size)).clip(0, size * 2)
        names, ids = self.class_names, self.config["category_ids"]
        scores, labels = rows[:, 4].tolist(), rows[:, 5].astype(int).tolist()
        return [
            {"box": box, "score": score, "label": label, "name": names[label]}
            | ({"category_id": ids[label]} if ids else {})
            for box, score, label in zip(boxes.tolist(), scores, labels, strict=True)
            if box[2] > box[0] and box[3] > box[1]
        ]

    def preview_callback(self, log_dir: str | os.PathLike[str], data: DetectionData) -> Any:
        """Makes a callback that shows each epoch's detections on four images in TensorBoard.

        Args:
            log_dir: TensorBoard's folder.
            data: The data set to take them from.

        Example:
            model.fit(data, batch_size=4, callbacks=[model.preview_callback("logs", data)])
        """
        return DetectionPreview(self.detect, log_dir, [sample.file for sample in data.samples])
