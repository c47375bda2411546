"""Computes the detection loss, as sums with their own denominators.

Every box has a slot for each anchor and each of its three cells, and a mask says which slots are
positives. So no shape depends on the data, and the step can be compiled.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from ipukeras.applications.yolo.anchors import LEVELS, STRIDES, matches

BOX_GAIN = 0.05
CLASS_GAIN = 0.5
OBJECTNESS_GAINS = (4.0, 1.0, 0.4)
EPSILON = 1e-9

# "boxes" (B, M, 4): x1, y1, x2, y2 in the input's pixels. "labels" (B, M): -1 marks padding.
# "crowd" (B, M), optional: regions that are neither learned nor scored.
DIFFICULT = 2  # as a value of COCO's "iscrowd"
Targets = Mapping[str, Tensor]


class Slots(NamedTuple):
    """Has a slot for M boxes, A anchors and 3 cells: the centre's and its nearer neighbours."""

    positive: Tensor  # (B, M, A, 3)
    cell: Tensor  # (B, M, 1, 3, 2): column and row, always inside the grid


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def centres_and_sizes(targets: Targets) -> tuple[Tensor, Tensor]:
    low, high = at_least_float32(targets["boxes"]).chunk(2, -1)
    return (low + high) / 2, high - low


def assign(targets: Targets, anchors: Tensor, stride: int, height: int, width: int) -> Slots:
    """Finds the positives on one level, whose grid has `height` x `width` cells."""
    centres, sizes = centres_and_sizes(targets)
    real = targets["labels"] >= 0
    if "crowd" in targets:
        real = real & (targets["crowd"] == 0)

    def own_and_neighbour(position: Tensor, cells: int) -> tuple[Tensor, Tensor, Tensor]:
        own = position.floor().clamp(0, cells - 1)
        neighbour = torch.where(position - own < 0.5, own - 1, own + 1)
        inside = (neighbour >= 0) & (neighbour < cells)
        return own.long(), neighbour.clamp(0, cells - 1).long(), real & inside

    column, next_column, beside = own_and_neighbour(centres[..., 0] / stride, width)
    row, next_row, above_or_below = own_and_neighbour(centres[..., 1] / stride, height)
    columns = torch.stack([column, next_column, column], -1)
    rows = torch.stack([row, row, next_row], -1)
    usable = torch.stack([real, beside, above_or_below], -1)
    positive = matches(sizes, anchors).unsqueeze(3) & usable.unsqueeze(2)
    return Slots(positive, torch.stack([columns, rows], -1).unsqueeze(2))


def decode_boxes(
    logits: Tensor, cell: Tensor, anchor: Tensor, stride: int
) -> tuple[Tensor, Tensor]:
    """Returns centres and sizes in pixels, from the first four of the last axis of `logits`."""
    doubled = 2 * logits[..., :4].sigmoid()
    return (doubled[..., :2] - 0.5 + cell) * stride, doubled[..., 2:].square() * anchor


def complete_iou(centre: Tensor, size: Tensor, true_centre: Tensor, true_size: Tensor) -> Tensor:
    """Computes the CIoU (Zheng et al., arXiv:1911.08287) of boxes as centres and sizes (..., 2).

    torchvision's indexes by a mask, so it cannot be captured, and it is NaN for padding.
    """

    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    def angle(sides: Tensor) -> Tensor:
        return torch.atan(sides[..., 0] / (sides[..., 1] + EPSILON))

    low, high = centre - size / 2, centre + size / 2
    true_low, true_high = true_centre - true_size / 2, true_centre + true_size / 2
    shared = area((torch.minimum(high, true_high) - torch.maximum(low, true_low)).clamp(min=0))
    iou = shared / (area(size) + area(true_size) - shared + EPSILON)
    hull = torch.maximum(high, true_high) - torch.minimum(low, true_low)
    distance = (centre - true_centre).square().sum(-1) / (hull.square().sum(-1) + EPSILON)
    shape = (4 / math.pi**2) * (angle(true_size) - angle(size)).square()
    return iou - distance - (shape / (1 - iou + shape + EPSILON)).detach() * shape


def rows_at(values: Tensor, index: Tensor) -> Tensor:
    """Takes the cells `index` (B, slots) out of `values` (B, cells, C)."""
    return values.gather(1, index.unsqueeze(2).expand(-1, -1, values.shape[2]))


def class_losses_at(logits: Tensor, index: Tensor, labels: Tensor) -> Tensor:
    """Returns each slot's binary cross-entropy, averaged over classes: softplus less true logit.

    No tensor is larger than `logits`, however many boxes an image has.
    """
    cells, channels = logits.shape[1:]
    if index.shape[1] < cells:
        totals = softplus(rows_at(logits, index)[..., 5:]).sum(2)
    else:
        totals = softplus(logits[..., 5:]).sum(2).gather(1, index)
    true = logits.flatten(1).gather(1, index * channels + 5 + labels.clamp(min=0))
    return (totals - true) / (channels - 5)


def level_sums(
    logits: Tensor, targets: Targets, anchors: Tensor, stride: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums the box and class losses over positives, and objectness over images."""
    images, anchor_count, height, width, channels = logits.shape
    logits = at_least_float32(logits).reshape(images, -1, channels)
    positive, cell = assign(targets, anchors, stride, height, width)
    anchor = torch.arange(anchor_count, device=logits.device).unsqueeze(1)
    index = ((anchor * height + cell[..., 1]) * width + cell[..., 0]).flatten(1)
    chosen = rows_at(logits[..., :4], index).view(*positive.shape, 4)

    true_centre, true_size = (part[:, :, None, None] for part in centres_and_sizes(targets))
    centre, size = decode_boxes(chosen, cell, anchors.unsqueeze(1), stride)
    overlap = complete_iou(centre, size, true_centre, true_size)

    labels = targets["labels"][:, :, None, None].expand_as(positive).flatten(1)
    class_losses = class_losses_at(logits, index, labels).view_as(positive)

    # Where boxes share a slot the best overlap counts, so that their order does not matter.
    quality = torch.where(positive, overlap.detach(), 0).flatten(1).to(logits.dtype)
    objectness = logits[..., 4]
    wanted = torch.zeros_like(objectness).scatter_reduce(1, index, quality, "amax")
    return (
        torch.where(positive, 1 - overlap, 0).sum(),
        torch.where(positive, class_losses, 0).sum(),
        binary_cross_entropy_with_logits(objectness, wanted, reduction="none").mean(1).sum(),
    )


def loss_sums(levels: Sequence[Tensor], targets: Targets, anchors: Tensor) -> dict[str, Tensor]:
    """Returns each term's weighted sum, for three levels of logits (B, A, H, W, 5 + classes)."""
    sums, objectness = {}, []
    for level, name in enumerate(LEVELS):
        box, classes, cells = level_sums(levels[level], targets, anchors[level], STRIDES[level])
        sums[f"box_{name}"] = BOX_GAIN * box
        sums[f"class_{name}"] = CLASS_GAIN * classes
        objectness.append(OBJECTNESS_GAINS[level] * cells)
    return {**sums, "objectness": torch.stack(objectness).sum()}


def loss_denominators(images: Tensor, targets: Targets, anchors: Tensor) -> dict[str, Tensor]:
    """Counts what each sum is divided by: its level's positives, or the images for objectness."""
    device = targets["boxes"].device
    height, width = images.shape[-2:]
    counts = {}
    for name, stride, sizes in zip(LEVELS, STRIDES, anchors.to(device), strict=True):
        slots = assign(targets, sizes, stride, height // stride, width // stride)
        counts[f"box_{name}"] = counts[f"class_{name}"] = slots.positive.sum()
    return {**counts, "objectness": torch.full((), len(images), device=device)}
