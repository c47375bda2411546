"""The detector under `fit`'s execution options and under the PopTorch front end."""

import copy

import pytest
import torch
from torch.utils.data import default_collate

from ipukeras import poptorch
from ipukeras.applications import YOLOv4P5
from ipukeras.applications.yolo.network import Network
from tests.yolo_tests.datasets import NAMES, Photo, random_photos, write_yolo
from tests.yolo_tests.networks import settled


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    photos = [*random_photos(2, seed=0), Photo("empty", (70, 70), [])]
    return write_yolo(tmp_path_factory.mktemp("data"), train=photos)


@pytest.mark.parametrize(
    ("norm", "options"),
    [
        ("batch", {"recompute": True}),
        ("group", {"micro_batch_size": 2}),
    ],
    ids=str,
)
def test_an_update_equals_the_plain_loop(folder, norm, options):
    model = YOLOv4P5(classes=NAMES, variant="nano", norm=norm, image_size=64)
    data, plain = model.load_data(folder), copy.deepcopy(model.module)
    model.compile("sgd", learning_rate=0.1, clip_norm=None, jit_compile=False, **options)
    history = model.fit(data, batch_size=3, shuffle=False, verbose=0)

    images, targets = default_collate(list(data))
    counts = plain.loss_denominators(images, targets)
    sums = plain(images, targets)["loss"]
    loss = sum(sums[term] / counts[term].clamp(min=1) for term in sums)
    loss.backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert history.history["loss"] == [pytest.approx(loss.item(), rel=1e-5)]
    torch.testing.assert_close(model.module.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_full_size_inference_in_half_precision_through_poptorch():
    model = poptorch.inferenceModel(YOLOv4P5().module.half().eval())
    outputs = model(torch.rand(1, 3, 64, 64).half())
    shapes = model.output_shape((64, 64))
    for output, name, rows in zip(outputs, ("p3", "p4", "p5"), (256, 64, 16), strict=True):
        batch, anchors, height, width, values = shapes[name]
        assert output.shape == (batch, anchors * height * width, values) == (1, rows, 85)
        assert output.dtype == torch.float16 and output.isfinite().all()


def test_a_fused_network_compiles_ahead_and_runs_in_half_precision_through_poptorch():
    network, images = settled(Network(3, "nano")), torch.rand(2, 3, 64, 64)
    expected = network(images)
    network.optimize_for_inference()
    model = poptorch.inferenceModel(network.half(), poptorch.Options().deviceIterations(2))
    model.compile(images.half())
    for _ in range(2):
        outputs = [level.float() for level in model(images.half())]
        torch.testing.assert_close(outputs, expected, rtol=0.03, atol=0.1)
