import copy
import multiprocessing
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

import ipukeras as ik
from ipukeras.applications import ResNet
from ipukeras.applications.common import confusion
from ipukeras.applications.common.images import read_image
from ipukeras.applications.image.data import preprocessing
from ipukeras.applications.image.data.preprocessing import AUGMENTATIONS, Preprocessing
from ipukeras.applications.resnet.optimizers import TensorFlowRMSprop
from tests.applications.resnet import samples

pytestmark = pytest.mark.usefixtures("narrow")


def small(classes=3, **options):
    model = ResNet(classes=classes, image_size=32, **options)
    for parameter in model.module.parameters():  # No branch starts switched off.
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("norm", "smoothing", "options"),
    [
        ({"norm": "batch"}, 0.0, {}),
        ({"norm": "batch"}, 0.1, {"recompute": ["*conv*", "*bn*"]}),
        ({"norm": "group"}, 0.5, {"micro_batch_size": 3, "recompute": True}),
        ({"norm": "none"}, 1.0, {}),
        ({"fixed_statistics": True}, 0.1, {"micro_batch_size": 2}),
    ],
)
def test_fit_equals_a_plain_loop(norm, smoothing, options):
    model = small(label_smoothing=smoothing, **norm)
    model.module.double()
    plain = copy.deepcopy(model.module)
    x, y = torch.randn(7, 3, 40, 40).double(), torch.arange(7) % 3
    optimizer = torch.optim.SGD(plain.parameters(), 0.01)
    for rows, labels in zip(x.split(4), y.split(4), strict=True):
        optimizer.zero_grad()
        logs = plain(rows).log_softmax(1)
        likelihood = logs[torch.arange(len(rows)), labels].mean()
        (-(1 - smoothing) * likelihood - smoothing * logs.mean()).backward()
        optimizer.step()
    model.compile("sgd", learning_rate=0.01, jit_compile=False, **options)
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    torch.testing.assert_close(model.module.state_dict(), plain.state_dict())


def test_fixed_statistics_stay_and_a_last_row_alone_trains():
    x, y = torch.randn(5, 3, 32, 32), torch.arange(5) % 3
    for fixed in (True, False):
        model = small(fixed_statistics=fixed)
        model.fit(x, y, batch_size=4, verbose=0)
        assert bool(model.module.bn1.running_mean.any()) != fixed


def test_compile_overrides_only_what_it_is_given():
    model, x, y = small(label_smoothing=0.3), torch.randn(4, 3, 32, 32), torch.arange(4) % 3
    model.compile(lambda parameters: torch.optim.SGD(parameters, 0.25))
    scores = model.evaluate(x, y, verbose=0, return_dict=True)
    expected = cross_entropy(model.module.eval()(x), y, label_smoothing=0.3).item()
    assert scores["loss"] == pytest.approx(expected, rel=1e-5) and "accuracy" in scores
    assert model.learning_rate == 0.25


def test_labels_follow_the_training_names_which_are_saved(tmp_path):
    data = samples.write_splits(tmp_path / "data")
    shutil.copytree(data / "train/red", data / "train/.ipynb_checkpoints")
    shutil.rmtree(data / "val/blue")
    (data / "val/red").rename(data / "val/Red")
    (data / "train/empty").mkdir()
    model = small()
    assert model.load_data(data, "val").labels == [2, 2, 1, 1]
    model.save(tmp_path / "model.pt")
    loaded = ik.load_model(tmp_path / "model.pt")
    assert loaded.class_names == ["blue", "green", "red"]
    assert loaded.load_data(data / "val", "all").labels == [2, 2, 1, 1]
    assert loaded.classify(data / "val/Red/0.png", 3) == model.classify(data / "val/Red/0.png", 3)


def test_a_class_missing_from_training_is_named(tmp_path):
    data = samples.write_splits(tmp_path)
    shutil.rmtree(data / "train/green")
    with pytest.raises(ValueError, match="val has the class 'green'"):
        small(ResNet.classes_in(data)).load_data(data, "val")
    with pytest.raises(ValueError, match="has 2 classes, but the model has 5"):
        small(5).load_data(data)


def test_a_broken_image_is_reported_before_training_or_left_out(tmp_path):
    data = samples.write_splits(tmp_path)
    (data / "train/green/1.png").write_text("<html>")
    with pytest.raises(ValueError, match=r"green.1\.png cannot be read"):
        small().load_data(data)
    with pytest.warns(UserWarning, match=r"1\.png"):
        assert small().load_data(data, skip_broken=True).labels == [0] * 4 + [1] * 3 + [2] * 4


def test_other_processes_decode_and_give_the_same_weights(tmp_path, monkeypatch):
    if multiprocessing.get_start_method() != "fork":
        pytest.skip("workers are the default only where processes are forked")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**30))
    folder, states, read = samples.write_classes(tmp_path, 22), [], []
    monkeypatch.setattr(
        preprocessing, "read_image", lambda *given: read.append(given) or read_image(*given)
    )
    for workers, read_here in ((None, 0), (0, 66)):
        torch.manual_seed(0)
        model = ResNet(classes=3, image_size=16)
        rows = model.load_data(folder, "all", augmentation="strong", num_workers=workers)
        model.fit(rows, verbose=0)
        assert len(read) == read_here
        states.append(model.module.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_classify_takes_files_pictures_and_arrays(colours):
    model, file = small(list("xyz")), colours / "val/red/0.png"
    with Image.open(file) as picture:
        answers = [model.classify(x, 5) for x in (file, [str(file)], picture, np.array(picture))]
        shares = model.module.eval()(model.preprocessing.transform()(picture)[None]).softmax(1)
    assert all(answer == answers[0] for answer in answers)
    assert dict(answers[0][0]) == pytest.approx(dict(zip("xyz", shares[0].tolist(), strict=True)))


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_augmentation_varies_and_follows_torchs_seed(augmentation):
    transform, picture = Preprocessing(24).transform(augmentation), samples.picture((99, 99, 99))

    def draw(seed):
        torch.manual_seed(seed)
        return torch.stack([transform(picture) for _ in range(3)])

    assert torch.equal(draw(0), draw(0))
    assert torch.equal(draw(0), draw(1)) == (augmentation == "none")
    for size in ((1, 1), (50_000, 1)):
        assert transform(Image.new("RGB", size)).shape == (3, 24, 24)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 19},
        {"classes": 1},
        {"classes": "flowers"},
        {"classes": ["a", "a"]},
        {"norm": "layer"},
        {"groups": 4},
        {"groups": 5, "norm": "group"},
        {"image_size": 10**6},
        {"label_smoothing": 2},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ResNet(**options)


def test_tensorflows_rmsprop():
    weight = torch.nn.Parameter(torch.tensor(1.0))
    optimizer = TensorFlowRMSprop([{"params": [weight], "lr": 0.1}], momentum=0.5, alpha=0.5, eps=4)
    for gradient in (3.0, 0.0):  # The mean square becomes 5, so the first move is 0.1 * 3 / 3.
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    assert weight.item() == pytest.approx(1 - 0.1 - 0.05)


def test_the_confusion_matrix_counts_and_keeps_the_most_confused_of_many():
    matrix, _ = confusion.count([0, 0, 1, 2], [0, 1, 1, 0], "abc")
    assert matrix.tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 0]]
    matrix, names = confusion.count([998, 998, 500], [999, 999, 500], [str(n) for n in range(1000)])
    assert matrix[names.index("998"), names.index("999")] == 2 and matrix[-1, -1] == 1
