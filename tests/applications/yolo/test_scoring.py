import itertools
import json

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torchvision.ops import box_convert, box_iou

from ipukeras.applications.yolo.data import sources
from ipukeras.applications.yolo.data.datasets import DetectionData
from ipukeras.applications.yolo.detection import non_max_suppression
from ipukeras.applications.yolo.metrics import MeanAveragePrecision
from tests.applications.yolo.datasets import CATEGORY_IDS, Photo, random_photos, write, write_coco
from tests.applications.yolo.scorer import official_scores


def test_suppression_equals_the_greedy_rule():
    rows = torch.rand(2, 60, 8) * torch.tensor([20, 20, 10, 10, 1, 1, 1, 1])
    rows[..., 2:4] += 20
    detections, counts = non_max_suppression(rows.split([40, 15, 5], 1), 0.3, 0.5)
    assert detections.shape == (2, 300, 6)
    for image, found, count in zip(rows, detections, counts, strict=True):
        boxes, kept = box_convert(image[:, :4], "cxcywh", "xyxy"), []
        overlaps, scores = box_iou(boxes, boxes), image[:, 5:] * image[:, 4:5]
        for row, label in sorted((scores > 0.3).nonzero().tolist(), key=lambda i: -scores[*i]):
            if all(overlaps[row, other] <= 0.5 for other, same in kept if same == label):
                kept.append((row, label))
        assert len({row for row, _ in kept}) < len(kept) == count < (scores > 0.3).sum()
        expected = [[*boxes[row], scores[row, label], label] for row, label in kept]
        torch.testing.assert_close(found[:count], torch.tensor(expected))
        assert not found[count:].any()
    for most, overlap in itertools.product((2, 5, 12), (0.5, 0.1)):
        every, all_counts = non_max_suppression(rows, 0.3, overlap)
        best, counts = non_max_suppression(rows, 0.3, overlap, max_detections=most)
        assert torch.equal(best, every[:, :most]) and torch.equal(
            counts, all_counts.clamp(max=most)
        )
    with pytest.raises(ValueError, match="score_threshold=40 is out of range"):
        non_max_suppression(rows, 40)


def test_map_is_pycocotools_with_sparse_ids_a_crowd_and_an_empty_image(tmp_path):
    photos = [*random_photos(9, seed=0), Photo("empty", (90, 70), [])]
    file = write_coco(tmp_path, val=photos) / "annotations/instances_val.json"
    content = json.loads(file.read_text())
    content["annotations"][0] |= {"iscrowd": 1, "id": 900100329323}
    write(file, json.dumps(content))
    data = DetectionData(sources.read_split(sources.recognise(file), "val").samples, 64)
    rng, metric, results = np.random.default_rng(0), MeanAveragePrecision(), []
    for index, photo in enumerate(photos):
        targets = default_collate([data[index][1]])
        guesses = np.repeat(photo.boxes or [(0, 5, 5, 30, 30)], 3, 0).astype(float)
        guesses[:, 1:] += rng.normal(0, 2.5, (len(guesses), 4))
        left, top, right, bottom = targets["frame"][0].tolist()
        scale = np.tile(np.divide([right - left, bottom - top], photo.size), 2)
        boxes = box_convert(
            torch.tensor(guesses[:, 1:] * scale + [left, top] * 2), "xyxy", "cxcywh"
        )
        scores = torch.tensor(rng.random((len(guesses), 1)))
        rows = torch.cat([boxes, scores, torch.eye(3)[guesses[:, 0].astype(int)]], 1)[None]
        metric.update({"predictions": rows}, targets)
        found, (count,) = non_max_suppression(rows, 0.001)
        for *box, score, label in found[0, :count].tolist():
            x1, y1, x2, y2 = ((np.array(box) - [left, top] * 2) / scale).clip(0, photo.size * 2)
            where = {"image_id": 7 * index + 5, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            results.append(where | {"category_id": CATEGORY_IDS[int(label)], "score": score})
    expected = official_scores(file, results)
    assert 0.1 < expected["map"] < expected["map_50"] < 1
    assert {k: v.item() for k, v in metric.compute().items()} == pytest.approx(expected, abs=1e-6)


def test_map_is_pycocotools_among_many_false_boxes_with_equal_scores(tmp_path):
    rng, metric, labels, results = np.random.default_rng(1), MeanAveragePrecision(), [], []
    for image, count in enumerate([6, 0, 3, 6]):
        truth = np.column_stack([rng.integers(0, 80, (count, 2)), rng.integers(8, 40, (count, 2))])
        classes, crowds = rng.integers(2, size=count), np.arange(count) == 4
        near = np.repeat(truth, 5, 0) + rng.integers(-4, 5, (5 * count, 4))
        boxes = np.concatenate([near, rng.integers(1, 60, (330, 4))])
        guessed = np.concatenate([np.repeat(classes, 5), rng.choice(3, 330, p=[0.6, 0.2, 0.2])])
        scores = rng.integers(1, 9, len(boxes)) / 8
        found = np.column_stack([boxes, scores, guessed])[np.argsort(-scores, kind="stable")]
        for rows, state, into, key in [
            (np.column_stack([truth, crowds, classes]), metric.labelled, labels, "iscrowd"),
            (found, metric.found, results, "score"),
        ]:
            for *box, value, label in rows.tolist():
                where = {"image_id": image, "bbox": box, "area": box[2] * box[3]}
                into.append(where | {"id": len(into) + 1, "category_id": int(label), key: value})
            rows[:, 2:4] += rows[:, :2]
            state.append(torch.tensor(rows).float())
    listed = {"images": [{"id": n} for n in range(4)], "categories": [{"id": n} for n in range(3)]}
    write(tmp_path / "truth.json", json.dumps(listed | {"annotations": labels, "info": {}}))
    expected = official_scores(tmp_path / "truth.json", results)
    assert 0.001 < expected["map"] < expected["map_50"] < 1
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert {k: v.item() for k, v in metric.compute().items()} == pytest.approx(expected, 1e-12)


def test_finding_nothing_scores_zero():
    metric = MeanAveragePrecision()
    targets = {"boxes": torch.tensor([[[1.0, 1, 9, 9]]]), "labels": torch.tensor([[0]])}
    metric.update({"predictions": torch.zeros(1, 5, 6)}, targets)
    assert metric.compute() == {"map": 0, "map_50": 0}
