"""The detector under `fit`'s execution options and under the PopTorch front end."""

import copy

import pytest
import torch
from torch.utils.data import default_collate

import ipukeras as ik
from ipukeras import poptorch
from ipukeras.applications import YOLOv4P5
from ipukeras.applications.yolo.network import Network
from tests.applications.yolo.datasets import NAMES, Photo, random_photos, write_yolo
from tests.applications.yolo.networks import settled


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    photos = [*random_photos(2, seed=0), Photo("empty", (70, 70), [])]
    return write_yolo(tmp_path_factory.mktemp("data"), train=photos)


def assert_same_update(ours, theirs, before):
    """In this deep network float32 is itself off by 3e-4 of an update, so that is the measure."""
    vector = torch.nn.utils.parameters_to_vector
    error = vector(ours.parameters()) - vector(theirs.parameters())
    change = vector(theirs.parameters()) - vector(before.parameters())
    assert error.norm() < 3e-3 * change.norm()
    torch.testing.assert_close(list(ours.buffers()), list(theirs.buffers()), rtol=1e-4, atol=1e-5)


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
    before = copy.deepcopy(plain)
    model.compile("sgd", learning_rate=0.1, clip_norm=None, jit_compile=False, **options)
    history = model.fit(data, batch_size=3, shuffle=False, verbose=0)

    images, targets = default_collate(list(data))
    counts = plain.loss_denominators(images, targets)
    sums = plain(images, targets)["loss"]
    loss = sum(sums[term] / counts[term].clamp(min=1) for term in sums)
    loss.backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert history.history["loss"] == [pytest.approx(loss.item(), rel=2e-5)]
    assert_same_update(model.module, plain, before)


def test_full_size_inference_in_half_precision_through_poptorch():
    model = poptorch.inferenceModel(YOLOv4P5().module.half().eval())
    outputs = model(torch.rand(1, 3, 64, 64).half())
    shapes = model.output_shape((64, 64))
    for output, name, rows in zip(outputs, ("p3", "p4", "p5"), (256, 64, 16), strict=True):
        batch, anchors, height, width, values = shapes[name]
        assert output.shape == (batch, anchors * height * width, values) == (1, rows, 85)
        assert output.dtype == torch.float16 and output.isfinite().all()


def test_loaded_and_fused_weights_compile_ahead_and_run_through_poptorch(folder, tmp_path):
    network = settled(Network(3, "nano"))
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    detector = YOLOv4P5(tmp_path / "weights.pt", NAMES, image_size=64).optimize_for_inference()
    options = poptorch.Options().deviceIterations(3)
    images, _ = next(iter(poptorch.DataLoader(options, detector.load_data(folder), batch_size=1)))
    model = poptorch.inferenceModel(detector.module.eval(), options)
    model.compile(images)
    for _ in range(2):
        torch.testing.assert_close(model(images), network(images), rtol=1e-3, atol=1e-2)
    boxes, counts = YOLOv4P5.non_max_suppression(model(images), score_threshold=0)
    assert boxes.shape == (3, 300, 6) and counts.tolist() == [300] * 3

    # Random weights magnify a few roundings, so the typical error is judged.
    halved = poptorch.inferenceModel(detector.module.half())((images / 255).half())
    ours, exact = torch.cat(halved, 1), torch.cat(network(images), 1)
    assert ((ours - exact) / exact).abs().median() < 0.01


class WithLoss(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images, boxes, labels):
        loss = self.network.mean_loss(images, {"boxes": boxes, "labels": labels})
        return poptorch.identity_loss(loss, "none")


def test_training_through_poptorch_equals_fit(folder):
    detector = YOLOv4P5(classes=NAMES, variant="nano", image_size=64)
    images, targets = default_collate(list(detector.load_data(folder)))
    before = copy.deepcopy(detector.module)
    module = WithLoss(copy.deepcopy(before))
    model = poptorch.trainingModel(module, optimizer=torch.optim.SGD(module.parameters(), 0.1))
    loss = model(images, targets["boxes"], targets["labels"])
    detector.compile("sgd", learning_rate=0.1, clip_norm=None, jit_compile=False)
    assert detector.train_on_batch(images, targets)[0] == pytest.approx(loss.item(), rel=2e-5)
    assert_same_update(module.network, detector.module, before)


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "float16"])
def test_half_precision_trains_and_survives_fusion(folder, precision):
    model = YOLOv4P5(classes=NAMES, variant="nano", norm="batch", image_size=64)
    data, plain = model.load_data(folder), copy.deepcopy(model.module)
    model.compile(precision=precision, jit_compile=False)
    history = model.fit(data, batch_size=3, verbose=0)
    expected = plain.mean_loss(*default_collate(list(data))).item()
    assert history.history["loss"] == [pytest.approx(expected, rel=0.05)]
    before = model.evaluate(data, verbose=0)[0]
    assert model.optimize_for_inference().evaluate(data, verbose=0)[0] == pytest.approx(
        before, 0.02
    )
    weight = next(model.module.parameters())
    assert weight.dtype == (torch.float16 if precision == "float16" else torch.float32)


def test_it_learns_to_find_rectangles(tmp_path):
    model = YOLOv4P5(classes=NAMES, variant="nano", image_size=64)
    data = model.load_data(write_yolo(tmp_path, train=random_photos(4, seed=2)))
    model.fit_anchors(data)
    for norm in model.module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 0.5  # The usual one needs a hundred updates to settle.
    model.compile(learning_rate=ik.schedules.CosineDecay(0.005, 40), jit_compile=False)
    history = model.fit(
        data, batch_size=4, epochs=40, validation_data=data, validation_freq=[1, 40], verbose=0
    )
    first, last = history.history["val_map_50"]
    assert first < 0.2 and last > 0.6
