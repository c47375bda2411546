import itertools
import math

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot
from torchvision.ops import complete_box_iou_loss

from ipukeras.applications.yolo.anchors import coco_anchors
from ipukeras.applications.yolo.loss import loss_denominators, loss_sums

HEIGHT, WIDTH, CLASSES = 64, 96, 3
ANCHORS = coco_anchors(128)


def random_targets(images, slots=4):
    size = torch.tensor([WIDTH, HEIGHT])
    corners = (torch.rand(images, slots, 2, 2, dtype=torch.float64) * size).sort(2).values
    labels = torch.randint(-1, CLASSES, (images, slots))
    return {"boxes": corners.flatten(2), "labels": labels, "crowd": torch.rand(images, slots) < 0.2}


def random_logits(images):
    shapes = [(images, 4, HEIGHT // s, WIDTH // s, 5 + CLASSES) for s in (8, 16, 32)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def our_loss(levels, targets):
    counts = loss_denominators(torch.empty(len(levels[0]), 3, HEIGHT, WIDTH), targets, ANCHORS)
    sums = loss_sums(levels, targets, ANCHORS)
    assert sums.keys() == counts.keys()
    return sum(sums[term] / counts[term].clamp(min=1) for term in sums)


def positives(targets, anchors, stride):
    for image, slot in ((targets["labels"] >= 0) & ~targets["crowd"]).nonzero().tolist():
        x1, y1, x2, y2 = targets["boxes"][image, slot].tolist()
        x, y = (x1 + x2) / 2 / stride, (y1 + y2) / 2 / stride
        column, row = math.floor(x), math.floor(y)
        beside, above_or_below = (-1 if x % 1 < 0.5 else 1), (-1 if y % 1 < 0.5 else 1)
        cells = [(column, row), (column + beside, row), (column, row + above_or_below)]
        for (a, (w, h)), (i, j) in itertools.product(enumerate(anchors.tolist()), cells):
            ratio = max((x2 - x1) / w, w / (x2 - x1), (y2 - y1) / h, h / (y2 - y1))
            if ratio < 4 and 0 <= i < WIDTH // stride and 0 <= j < HEIGHT // stride:
                yield image, slot, a, i, j


def loss_box_by_box(levels, targets):
    total = 0
    for logits, anchors, stride, gain in zip(
        levels, ANCHORS, (8, 16, 32), (4, 1, 0.4), strict=True
    ):
        wanted, losses = torch.zeros_like(logits[..., 4]), []
        for image, slot, a, i, j in positives(targets, anchors, stride):
            row = logits[image, a, j, i]
            centre = (2 * row[:2].sigmoid() - 0.5 + torch.tensor([i, j])) * stride
            half = (2 * row[2:4].sigmoid()) ** 2 * anchors[a] / 2
            box = torch.cat([centre - half, centre + half])
            box_loss = complete_box_iou_loss(box, targets["boxes"][image, slot])
            label = one_hot(targets["labels"][image, slot], CLASSES).double()
            losses.append(0.05 * box_loss + 0.5 * binary_cross_entropy_with_logits(row[5:], label))
            wanted[image, a, j, i] = max(wanted[image, a, j, i].item(), 1 - box_loss.item())
        total += gain * binary_cross_entropy_with_logits(logits[..., 4], wanted)
        total += sum(losses) / max(1, len(losses))
    return total


@pytest.mark.parametrize(("seed", "slots"), [(0, 1), (1, 4), (2, 9)])
def test_loss_and_gradients_equal_a_box_by_box_loop(seed, slots):
    torch.manual_seed(seed)
    levels, targets = random_logits(3), random_targets(3, slots)
    # A box in the corner, whose neighbouring cells are outside the grid.
    targets["boxes"][0, 0] = torch.tensor([0, 0, 5, 6])
    targets["labels"][0, 0], targets["crowd"][0, 0] = 1, False
    ours, expected = our_loss(levels, targets), loss_box_by_box(levels, targets)
    torch.testing.assert_close(ours, expected)
    gradients = torch.autograd.grad(ours, levels), torch.autograd.grad(expected, levels)
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-7)


def test_sums_and_denominators_add_up_over_micro_batches():
    levels, targets = random_logits(5), random_targets(5)

    def terms(rows):
        part = {name: value[rows] for name, value in targets.items()}
        counts = loss_denominators(torch.empty(5, 3, HEIGHT, WIDTH)[rows], part, ANCHORS)
        sums = loss_sums([level[rows] for level in levels], part, ANCHORS)
        return torch.stack([*sums.values(), *counts.values()])

    torch.testing.assert_close(terms(slice(0, 2)) + terms(slice(2, 5)), terms(slice(0, 5)))


def test_empty_images_and_saturated_logits_give_finite_gradients():
    levels = [(200 * level).detach().float().requires_grad_() for level in random_logits(2)]
    targets = {"boxes": torch.zeros(2, 3, 4), "labels": torch.full((2, 3), -1)}
    sums = loss_sums(levels, targets, ANCHORS)
    assert [term for term, value in sums.items() if value != 0] == ["objectness"]
    targets["boxes"][0, 0], targets["labels"][0, 0] = torch.tensor([3, 4, 20, 30]), 0
    for gradient in torch.autograd.grad(our_loss(levels, targets), levels):
        assert gradient.isfinite().all()


def test_the_loss_is_one_graph_whatever_the_boxes_are():
    graphs = []
    traced = torch.compile(
        our_loss, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for _ in range(2):
        levels, targets = random_logits(2), random_targets(2)
        torch.testing.assert_close(traced(levels, targets), loss_box_by_box(levels, targets))
    assert len(graphs) == 1


def test_a_crowded_image_with_many_classes_keeps_no_tensor_of_boxes_by_classes():
    levels = [torch.zeros(1, 4, 64 // s, 64 // s, 505, requires_grad=True) for s in (8, 16, 32)]
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        loss_sums(levels, random_targets(1, slots=500), ANCHORS)
    assert max(sizes) <= levels[0].numel()
