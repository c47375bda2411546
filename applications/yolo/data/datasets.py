"""Defines the data set that `fit` and `evaluate` read."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ipukeras.applications.common.images import read_image
from ipukeras.applications.common.labels import class_finder
from ipukeras.applications.yolo.data.augmentation import (
    MOSAIC_TILES,
    Augmentation,
    Scene,
    augment,
    letterbox,
    letterbox_frame,
    move_boxes,
)
from ipukeras.applications.yolo.data.labels import Annotations, Sample, some_of

CACHE_BYTES = 512 * 2**20


def as_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def read_shrunk(file: Path, size: tuple[int, int], side: int) -> Image.Image:
    """Reads a picture of upright `size` at the square's scale, without decoding all of it."""
    left, top, right, bottom = letterbox_frame(*size, side)
    picture = read_image(file, min_side=2 * side)
    return picture.resize((right - left, bottom - top), Image.Resampling.BILINEAR)


def relabel(found: Annotations, names: Sequence[str] | None, count: int) -> list[Sample]:
    """Returns the samples with a model's class numbers: by name, where both sides have names."""
    used = np.unique(np.concatenate([sample.labels for sample in found.samples])).tolist()
    if names is None or found.class_names is None:
        if used and used[-1] >= count:
            raise ValueError(
                f"The data has {found.class_count} classes and the model {count}; "
                f"make the model with classes={found.class_count}."
            )
        return found.samples
    places = map(class_finder(names), found.class_names)
    new = np.array([-1 if place is None else place for place in places], np.int64)
    if unknown := [label for label in used if new[label] < 0]:
        example = next(sample.file for sample in found.samples if unknown[0] in sample.labels)
        shown = some_of([found.class_names[label] for label in unknown])
        raise ValueError(
            f"The model does not know the classes {shown} (first in the labels of {example}); "
            f"it knows {some_of(names)}. Correct the labels, or train on these classes."
        )
    return [replace(sample, labels=new[sample.labels]) for sample in found.samples]


class DetectionData(Dataset):
    """Serves rows of a uint8 image (3, side, side) and its targets, all of one shape.

    The targets are "boxes" (M, 4) in the square's pixels, "labels" (M,) with -1 as padding,
    "crowd" and "difficult" (M,), and "frame" (4,), the part of the square that the picture covers.
    M is the most that any row can need, so no box is ever cut off. It is rounded up to a power of
    two, so that similar data sets share a compiled step.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        image_size: int,
        augmentation: Augmentation | None = None,
        num_workers: int = 0,
    ):
        self.samples = list(samples)
        self.image_size = image_size
        self.augmentation = augmentation
        self.num_workers = num_workers
        counts = sorted((len(sample.labels) for sample in samples), reverse=True)
        if augmentation and augmentation.mosaic:
            repeated = len(counts) < MOSAIC_TILES
            most = counts[0] * MOSAIC_TILES if repeated else sum(counts[:MOSAIC_TILES])
        else:
            most = counts[0]
        self.max_boxes = 1 << max(0, most - 1).bit_length()
        self._pictures: dict[int, Image.Image] = {}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        sample, side = self.samples[index], self.image_size
        if self.augmentation:
            is_mosaic = random.random() < self.augmentation.mosaic
            indices = self._mosaic_with(index) if is_mosaic else [index]
            scenes = list(map(self._scene, indices))
            picture, boxes, labels = augment(scenes, side, self.augmentation)
            crowd, frame = np.zeros(len(labels), bool), (0, 0, side, side)
            difficult = crowd
        else:
            picture = letterbox(self._picture(index), side)
            frame = letterbox_frame(*sample.size, side)
            boxes = move_boxes(sample.boxes, (0, 0, *sample.size), frame)
            labels, crowd, difficult = sample.labels, sample.crowd, sample.crowd & sample.difficult
        padding = (0, self.max_boxes - len(labels))
        return as_tensor(picture), {
            "boxes": torch.from_numpy(np.pad(boxes, (padding, (0, 0)))).float(),
            "labels": torch.from_numpy(np.pad(labels, padding, constant_values=-1)),
            "crowd": torch.from_numpy(np.pad(crowd, padding)),
            "difficult": torch.from_numpy(np.pad(difficult, padding)),
            "frame": torch.tensor(frame),
        }

    def box_sizes(self) -> Tensor:
        """Returns the width and height (N, 2) of every box to learn, on the network's square."""
        sizes = [
            (sample.boxes[:, 2:] - sample.boxes[:, :2])[~sample.crowd] / max(sample.size)
            for sample in self.samples
        ]
        return torch.from_numpy(np.concatenate(sizes)) * self.image_size

    def _mosaic_with(self, index: int) -> list[int]:
        count = len(self.samples)
        if count < MOSAIC_TILES:
            steps = random.choices(range(count), k=MOSAIC_TILES - 1)
        else:
            steps = random.sample(range(1, count), MOSAIC_TILES - 1)
        return random.sample([(index + step) % count for step in (0, *steps)], MOSAIC_TILES)

    def _scene(self, index: int) -> Scene:
        sample, picture = self.samples[index], self._picture(index)
        boxes = move_boxes(sample.boxes[~sample.crowd], (0, 0, *sample.size), (0, 0, *picture.size))
        return Scene(picture, boxes, sample.labels[~sample.crowd])

    def _picture(self, index: int) -> Image.Image:
        if index in self._pictures:
            return self._pictures[index]
        sample = self.samples[index]
        picture = read_shrunk(sample.file, sample.size, self.image_size)
        if (len(self._pictures) + 1) * 4 * self.image_size**2 <= CACHE_BYTES:
            self._pictures[index] = picture
        return picture
