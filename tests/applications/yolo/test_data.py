import random

import numpy as np
import pytest
import torch
from torchvision.ops import masks_to_boxes

from ipukeras.applications.yolo.anchors import cluster_anchors, coco_anchors, coverage
from ipukeras.applications.yolo.data import sources
from ipukeras.applications.yolo.data.augmentation import Augmentation
from ipukeras.applications.yolo.data.datasets import DetectionData, relabel
from tests.applications.yolo.datasets import CLEAN, COLOURS, Photo, random_photos, write_yolo


def labelled(folder, photos):
    return sources.read_split(sources.recognise(write_yolo(folder, train=photos)), "train")


def test_letterboxing_centres_the_picture_on_grey(tmp_path):
    found = labelled(
        tmp_path, [Photo("a", (128, 64), [(2, 20, 8, 60, 40)]), CLEAN[0]._replace(stem="b")]
    )
    image, targets = DetectionData(found.samples, 64)[0]
    assert image.dtype == torch.uint8
    assert (image[:, :16] == 114).all() and (image[:, 48:] == 114).all()
    assert image[:, 16, 0].max() < 5
    assert targets["frame"].tolist() == [0, 16, 64, 48]
    assert targets["boxes"].tolist() == [[10, 20, 30, 36], [0, 0, 0, 0]]
    assert targets["labels"].tolist() == [2, -1]


def test_a_photo_decoded_at_a_smaller_size_keeps_its_boxes(tmp_path):
    photo = Photo("a", (803, 1601), [(2, 200, 400, 600, 1000)], orientation=6)
    image, targets = DetectionData(labelled(tmp_path, [photo]).samples, 64)[0]
    red = image[0].int() - image[1] > 128
    torch.testing.assert_close(masks_to_boxes(red[None]), torch.tensor([[24.0, 16, 39, 39]]))
    assert targets["boxes"].round().tolist() == [[24, 16, 40, 40]]


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("mosaic", [0, 1])
def test_augmented_boxes_stay_on_their_objects(tmp_path, mosaic, count):
    photos = [p._replace(orientation=i + 3) for i, p in enumerate(random_photos(count, seed=1))]
    options = Augmentation(mosaic=mosaic, vertical_flip=0.5, scale=0.5, translate=0.3)
    data = DetectionData(labelled(tmp_path, photos).samples, 128, options)
    random.seed(0)
    checked = 0
    for draw in range(40):
        image, targets = data[draw % count]
        assert targets["boxes"].shape == (8 if mosaic else 2, 4)
        channels = image.int()
        coloured = channels.amax(0) - channels.amin(0) > 50
        unexplained = coloured.clone()
        for box, label in zip(targets["boxes"].round().int(), targets["labels"], strict=True):
            x1, y1, x2, y2 = box.tolist()
            unexplained[max(0, y1 - 2) : y2 + 2, max(0, x1 - 2) : x2 + 2] = False  # Scaling blurs.
            if label >= 0 and min(x2 - x1, y2 - y1) > 2:
                inside = np.s_[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1]
                assert coloured[inside].all()
                assert (channels.argmax(0)[inside] == np.argmax(COLOURS[label])).all()
                checked += 1
        # Only slivers at the square's edges may have lost their boxes.
        assert not unexplained[40:-40, 40:-40].any()
    assert checked > 50


def test_augmentation_follows_the_seed_and_can_be_turned_off(tmp_path):
    samples = labelled(tmp_path, CLEAN).samples
    data, images = DetectionData(samples, 64, Augmentation()), []
    for seed in (1, 1, 2):
        random.seed(seed)
        images.append(data[0][0])
    assert torch.equal(images[0], images[1]) and not torch.equal(images[0], images[2])
    off, plain = (
        DetectionData(samples, 64, Augmentation(*[0] * 8))[1],
        DetectionData(samples, 64)[1],
    )
    assert torch.equal(off[0], plain[0])
    torch.testing.assert_close(off[1]["boxes"], plain[1]["boxes"])
    with pytest.raises(ValueError, match="mosaic=2 is out of range"):
        Augmentation(mosaic=2)


def test_labels_follow_the_models_names(tmp_path):
    found = labelled(tmp_path, CLEAN)
    assert relabel(found, ["red", "other", "green", "blue"], 4)[0].labels.tolist() == [3, 0]
    with pytest.raises(ValueError, match=r"does not know the classes green .*b\.jpg"):
        relabel(found, ["red", "blue"], 2)
    with pytest.raises(ValueError, match="has 3 classes and the model 2"):
        relabel(found, None, 2)


def test_anchors_find_the_sizes_in_the_data():
    true = torch.tensor([[round(10 * 1.4**i), 6 + 3 * i] for i in range(12)])
    sizes = true.repeat(20, 1) * (1 + 0.001 * torch.randn(240, 2))
    assert torch.equal(cluster_anchors(sizes).view(12, 2), true)
    assert coverage(torch.tensor([[4, 5], [3, 5], [800, 20], [90, 90]]), coco_anchors()) == 0.5
    assert cluster_anchors(torch.tensor([[0.2, 30.0]])).unique().tolist() == [1, 30]
