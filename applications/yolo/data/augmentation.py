"""Puts pictures and their boxes on the network's square, with or without random changes."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from PIL import Image

GREY = (114, 114, 114)
MOSAIC_TILES = 4
# A box that cropping leaves smaller than this no longer shows its object.
LEAST_VISIBLE_FRACTION = 0.2
LEAST_SIDE_PIXELS = 2


@dataclass(frozen=True)
class Augmentation:
    """Says how training pictures are varied. Each value is from 0 (off) to 1.

    `mosaic`, `flip` and `vertical_flip` are probabilities. `scale`, `saturation` and `brightness`
    are the largest relative changes, `translate` is the largest shift as a fraction of the image's
    side, and `hue` the largest turn as a fraction of the colour circle.
    """

    mosaic: float = 0.5
    flip: float = 0.5
    vertical_flip: float = 0.0
    scale: float = 0.3
    translate: float = 0.1
    hue: float = 0.015
    saturation: float = 0.5
    brightness: float = 0.3

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 <= (value := getattr(self, field.name)) <= 1:
                raise ValueError(f"{field.name}={value!r} is out of range; give 0 (off) to 1.")


class Scene(NamedTuple):
    picture: Image.Image
    boxes: np.ndarray  # (N, 4): x1, y1, x2, y2 in the picture's pixels
    labels: np.ndarray  # (N,)


def letterbox_frame(width: int, height: int, side: int) -> tuple[int, int, int, int]:
    """Returns where a picture lies (x1, y1, x2, y2), when it is scaled and centred on a square."""
    width, height = (max(1, round(n * side / max(width, height))) for n in (width, height))
    left, top = (side - width) // 2, (side - height) // 2
    return left, top, left + width, top + height


def letterbox(picture: Image.Image, side: int) -> Image.Image:
    left, top, right, bottom = letterbox_frame(*picture.size, side)
    square = Image.new("RGB", (side, side), GREY)
    square.paste(
        picture.resize((right - left, bottom - top), Image.Resampling.BILINEAR), (left, top)
    )
    return square


def move_boxes(boxes: np.ndarray, source: Sequence[float], target: Sequence[float]) -> np.ndarray:
    """Moves boxes (N, 4) by the shift and scaling that takes rectangle `source` to `target`."""
    old, new = (np.asarray(corners, np.float64).reshape(2, 2) for corners in (source, target))
    moved = (boxes.reshape(-1, 2, 2) - old[0]) * ((new[1] - new[0]) / (old[1] - old[0])) + new[0]
    return moved.reshape(-1, 4)


def around_one(spread: float) -> float:
    return random.uniform(1 - spread, 1 + spread)


def flip_and_scale(scene: Scene, options: Augmentation) -> Scene:
    picture, boxes, labels = scene
    if random.random() < options.flip:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        boxes = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [picture.width, 0] * 2
    if random.random() < options.vertical_flip:
        picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        boxes = boxes[:, [0, 3, 2, 1]] * [1, -1, 1, -1] + [0, picture.height] * 2
    factor = around_one(options.scale)
    width, height = (max(1, round(n * factor)) for n in picture.size)
    boxes = move_boxes(boxes, (0, 0, *picture.size), (0, 0, width, height))
    return Scene(picture.resize((width, height), Image.Resampling.BILINEAR), boxes, labels)


def paste(square: Image.Image, scene: Scene, left: int, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws `scene` on `square`, and returns the boxes and labels that stay visible."""
    square.paste(scene.picture, (left, top))
    whole = scene.boxes + [left, top] * 2
    boxes = whole.clip(0, square.width)
    sizes, whole_sizes = boxes[:, 2:] - boxes[:, :2], whole[:, 2:] - whole[:, :2]
    visible = sizes.prod(1) >= LEAST_VISIBLE_FRACTION * whole_sizes.prod(1)
    visible &= (sizes >= np.minimum(LEAST_SIDE_PIXELS, whole_sizes)).all(1)
    return boxes[visible], scene.labels[visible]


def jitter_colour(picture: Image.Image, options: Augmentation) -> Image.Image:
    """Turns and scales colours about the grey axis: one matrix, so one pass over the pixels."""
    angle = 2 * math.pi * random.uniform(-options.hue, options.hue)
    grey = np.full((3, 3), 1 / 3)
    quarter_turn = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    colour = math.cos(angle) * (np.eye(3) - grey) + math.sin(angle) * quarter_turn
    matrix = around_one(options.brightness) * (grey + around_one(options.saturation) * colour)
    return picture.convert("RGB", tuple(np.pad(matrix, ((0, 0), (0, 1))).ravel().tolist()))


def augment(scenes: Sequence[Scene], side: int, options: Augmentation) -> Scene:
    """Puts one scene near the middle of a square, or four that meet at a random point."""
    scenes = [flip_and_scale(scene, options) for scene in scenes]
    sizes = [scene.picture.size for scene in scenes]
    if len(scenes) == 1:
        x, y = (round(side * random.uniform(-1, 1) * options.translate) for _ in range(2))
        corners = [(x + (side - sizes[0][0]) // 2, y + (side - sizes[0][1]) // 2)]
    else:
        x, y = (round(side * random.uniform(0.25, 0.75)) for _ in range(2))
        corners = [(x - w * (i % 2), y - h * (i // 2)) for i, (w, h) in enumerate(sizes)]
    square = Image.new("RGB", (side, side), GREY)
    pasted = [paste(square, scene, *at) for scene, at in zip(scenes, corners, strict=True)]
    boxes, labels = (np.concatenate(parts) for parts in zip(*pasted, strict=True))
    return Scene(jitter_colour(square, options), boxes, labels)
