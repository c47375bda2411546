"""Turns the network's rows into boxes by non-maximum suppression, and draws them."""

import colorsys
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ipukeras.applications.common.fonts import drawable
from ipukeras.applications.yolo.loss import at_least_float32
from ipukeras.compiler_core import require_count

SCORE_THRESHOLD = 0.4
IOU_THRESHOLD = 0.65
MAX_DETECTIONS = 300
MAX_CANDIDATES = 2000


def non_max_suppression(
    predictions: Tensor | Sequence[Tensor],
    score_threshold: float = SCORE_THRESHOLD,
    iou_threshold: float = IOU_THRESHOLD,
    max_detections: int = MAX_DETECTIONS,
) -> tuple[Tensor, Tensor]:
    """Suppresses overlapping boxes of the same class in the network's evaluation output.

    Args:
        predictions: The network's rows, or its three levels of them.
        score_threshold: The least score of a box.
        iou_threshold: The most overlap of two boxes of a class.
        max_detections: The most boxes in an image.

    Returns:
        Zero-padded rows (B, max_detections, 6) of x1, y1, x2, y2, score and class, best first, and
        their counts (B,). A box may be returned for several classes.

    Example:
        rows, counts = model.non_max_suppression(model.predict(torch.rand(1, 3, 64, 64)))
    """
    for name, value in [("score_threshold", score_threshold), ("iou_threshold", iou_threshold)]:
        if not 0 <= value <= 1:
            raise ValueError(f"{name}={value!r} is out of range; give a fraction from 0 to 1.")
    require_count("max_detections", max_detections)
    if not isinstance(predictions, Tensor):
        predictions = torch.cat([torch.as_tensor(level) for level in predictions], 1)
    predictions = at_least_float32(predictions.detach())
    detections = predictions.new_zeros(len(predictions), max_detections, 6)
    counts = torch.zeros(len(predictions), dtype=torch.long, device=predictions.device)
    for image, rows in enumerate(predictions):
        rows = rows[rows[:, 4] > score_threshold]  # no score is above its objectness
        likeliest = rows[:, 4].argsort(descending=True, stable=True)
        rows = rows[likeliest[: max(MAX_CANDIDATES, max_detections)]]
        boxes = torch.cat([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1)
        scores = rows[:, 5:] * rows[:, 4:5]
        row, label = _survivors(boxes, scores, score_threshold, iou_threshold, max_detections)
        best = scores[row, label].argsort(descending=True, stable=True)[:max_detections]
        row, label = row[best], label[best]
        detections[image, : len(best)] = torch.column_stack([boxes[row], scores[row, label], label])
        counts[image] = len(best)
    return detections, counts


def _survivors(
    boxes: Tensor, scores: Tensor, score_threshold: float, iou_threshold: float, enough: int
) -> tuple[Tensor, Tensor]:
    """Returns the rows and classes that suppression keeps: all, or at least the best `enough`.

    No box suppresses a better one, so the worse are only looked at if the better leave too few.
    """
    from torchvision.ops import batched_nms

    rows, labels = (scores > score_threshold).nonzero(as_tuple=True)
    values, count = scores[rows, labels], 2 * enough
    while True:
        is_all = count >= len(values)
        best = slice(None) if is_all else values >= values.topk(count, sorted=False).values.min()
        row, label = rows[best], labels[best]
        kept = batched_nms(boxes[row], values[best], label, iou_threshold).sort().values
        if is_all or len(kept) >= enough:
            return row[kept], label[kept]
        count *= 4


def class_colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring classes far apart on the colour circle.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.9, 0.7))


@functools.lru_cache(1024)
def _caption(text: str, font: ImageFont.FreeTypeFont, colour: tuple[int, ...]) -> Image.Image:
    """Setting the text takes far longer than drawing a box, and the same ones recur."""
    _, _, width, height = font.getbbox(text)
    caption = Image.new("RGB", (int(width) + 4, int(height) + 3), colour)
    ImageDraw.Draw(caption).text((2, 0), text, "white", font)
    return caption


def draw_detections(picture: Image.Image, detections: Sequence[Mapping[str, Any]]) -> Image.Image:
    """Returns a copy of `picture` with each detection's box, class name and score."""
    picture = picture.copy()
    pen = ImageDraw.Draw(picture)
    line = max(1, max(picture.size) // 320)
    for found in detections:
        pen.rectangle(found["box"], outline=class_colour(found["label"]), width=line)
    for found in reversed(detections):  # Captions over boxes, and the surest on top.
        name, font = drawable(found["name"], found["label"], max(10, max(picture.size) // 48))
        text = f"{name} {found['score']:.2f}" if "score" in found else name
        caption = _caption(text, font, class_colour(found["label"]))
        left = max(0, min(found["box"][0], picture.width - caption.width))
        picture.paste(caption, (int(left), int(max(0, found["box"][1] - caption.height + 1))))
    return picture
