"""Fits and matches anchors, the box sizes that the network's predictions are relative to."""

import torch
from torch import Tensor

LEVELS = ("p3", "p4", "p5")
STRIDES = (8, 16, 32)
ANCHORS_PER_LEVEL = 4
# A prediction is at most this many times its anchor, so no other box can be matched to it.
LARGEST_RATIO = 4.0

COCO_IMAGE_SIZE = 896
COCO_ANCHORS = (
    ((13, 17), (31, 25), (24, 51), (61, 45)),
    ((48, 102), (119, 96), (97, 189), (217, 184)),
    ((171, 384), (324, 451), (616, 618), (800, 800)),
)


def whole_pixels(sizes: Tensor) -> Tensor:
    """Makes anchors integers, so that casting a module to 16 bits cannot round them."""
    return sizes.round().clamp(min=1).long()


def coco_anchors(image_size: int = COCO_IMAGE_SIZE) -> Tensor:
    return whole_pixels(torch.tensor(COCO_ANCHORS) * (image_size / COCO_IMAGE_SIZE))


def matches(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Tells which of `anchors` (A, 2) can predict each of `sizes` (..., 2): booleans (..., A)."""
    sizes = sizes.unsqueeze(-2)
    return ((sizes < anchors * LARGEST_RATIO) & (anchors < sizes * LARGEST_RATIO)).all(-1)


def coverage(sizes: Tensor, anchors: Tensor) -> float:
    """Returns the fraction of `sizes` (N, 2) that some anchor can predict."""
    return matches(sizes, anchors.reshape(-1, 2)).any(-1).double().mean().item()


def cluster_anchors(sizes: Tensor) -> Tensor:
    """Finds anchors (3, 4, 2) for box `sizes` (N, 2), by k-means on their logarithms.

    Logarithms, because matching goes by ratios. Nothing is random, so a resumed run finds the
    same anchors.
    """
    points = sizes.double().clamp(min=1).log()
    points = points[points.sum(1).argsort(stable=True)]
    count = len(LEVELS) * ANCHORS_PER_LEVEL
    centres = points[((torch.arange(count) + 0.5) * len(points) / count).long()]
    for _ in range(100):
        nearest = torch.cdist(points, centres).argmin(1)
        members = nearest.bincount(minlength=count).unsqueeze(1)
        means = torch.zeros_like(centres).index_add(0, nearest, points) / members.clamp(min=1)
        previous, centres = centres, torch.where(members > 0, means, centres)
        if torch.equal(previous, centres):
            break
    by_area = centres[centres.sum(1).argsort(stable=True)]
    return whole_pixels(by_area.exp()).view(len(LEVELS), ANCHORS_PER_LEVEL, 2)
