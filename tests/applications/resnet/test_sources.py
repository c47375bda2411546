import os
import pickle
import shutil
import tarfile
import urllib.error

import numpy as np
import pytest
import torchvision

from ipukeras.applications.image.data import locate
from ipukeras.applications.image.data.locate import open_source
from ipukeras.applications.image.data.sources import Holdout
from tests.applications.resnet import samples

RANDOM = np.random.default_rng(0)
TRAIN = RANDOM.integers(0, 256, (11, 32, 32, 3), dtype=np.uint8), RANDOM.integers(0, 10, 11)
TEST = RANDOM.integers(0, 256, (3, 32, 32, 3), dtype=np.uint8), np.array([9, 0, 4])
GREY_TRAIN, GREY_TEST = ((pictures[..., 0], labels) for pictures, labels in (TRAIN, TEST))


def assert_holds(source, train, test):
    for name, (pictures, labels) in (("train", train), ("val", test), ("test", test)):
        split = source.read(name, Holdout(0.2))
        assert np.array_equal(split.pictures, pictures)
        assert split.labels == [source.class_names()[label] for label in labels]


@pytest.mark.parametrize(("binary", "protocol"), [(False, 2), (False, 5), (True, None)])
def test_cifar_is_read_from_its_folder_its_parent_or_its_archive(tmp_path, binary, protocol):
    folder = samples.write_cifar(tmp_path / "in", TRAIN, TEST, binary, protocol)
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for place in (folder, folder.parent, tmp_path, tmp_path / "cifar-10-python.tar.gz"):
        assert_holds(open_source(place), TRAIN, TEST)
    assert open_source(folder).read("test", 0).labels == ["truck", "airplane", "deer"]


def test_a_cifar_pickle_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = samples.write_cifar(tmp_path, TRAIN, TEST)
    (folder / "test_batch").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(ValueError, match=r"test_batch is not a CIFAR-10 batch.*mkdir"):
        open_source(folder).read("test", 0)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("binary", [False, True])
def test_a_damaged_cifar_file_is_named(tmp_path, binary):
    folder = samples.write_cifar(tmp_path, TRAIN, (TEST[0], np.array([1, 10, 2])), binary)
    (file,) = folder.glob("data_batch_2*")
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(ValueError, match="data_batch_2"):
        open_source(folder).read("train", 0)
    with pytest.raises(ValueError, match="row 2: label 10"):
        open_source(folder).read("test", 0)


@pytest.mark.parametrize("zipped", [False, True])
def test_idx_files_are_read_and_damage_is_named(tmp_path, zipped):
    folder = samples.write_idx(tmp_path / "clothes", GREY_TRAIN, GREY_TEST, zipped)
    assert_holds(open_source(folder), GREY_TRAIN, GREY_TEST)
    (file,) = folder.glob("t10k-images*")
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(ValueError, match="t10k-images"):
        open_source(folder).read("test", 0)


def test_the_real_fashion_mnist(fashion_mnist):
    test = open_source("fashion-mnist", fashion_mnist.parent).read("test", 0)
    assert test.pictures.shape == (10000, 28, 28)
    assert test.labels[:3] == ["Ankle boot", "Pullover", "Trouser"]


def test_named_data_are_downloaded_once_and_a_failure_gives_the_way_out(tmp_path, monkeypatch):
    def offline(folder, download):
        raise urllib.error.URLError("no route")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(locate, "_SYSTEM_DATA", tmp_path / "system")
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", offline)
    with pytest.raises(OSError, match="Give the local folder"):
        open_source("cifar10")
    monkeypatch.setattr(
        torchvision.datasets, "CIFAR10", lambda to, download: samples.write_cifar(to, TRAIN, TEST)
    )
    open_source("cifar10")
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", offline)
    assert_holds(open_source("CIFAR-10"), TRAIN, TEST)


def test_one_folder_is_divided_by_content_wherever_it_lies(tmp_path):
    def names(folder, split):
        files = open_source(folder).read(split, Holdout(0.2)).pictures
        return {file.relative_to(folder) for file in files}

    first = samples.write_classes(tmp_path / "first", 10)
    held, moved = names(first, "val"), shutil.copytree(first, tmp_path / "moved")
    assert 2 <= len(held) <= 12
    assert names(first, "train") == names(first, "all") - held
    for name in names(first, "all"):
        shutil.copy(moved / name, moved / name.with_stem(f"copy of {name.stem}"))
    assert names(moved, "val") == held | {name.with_stem(f"copy of {name.stem}") for name in held}


@pytest.mark.parametrize("folder", ["Validation", "valid", "test"])
def test_other_names_of_splits(tmp_path, folder):
    samples.write_classes(tmp_path / "Train", 2)
    samples.write_classes(tmp_path / folder, 1)
    source = open_source(tmp_path)
    assert [len(source.read(split, Holdout(0.2)).labels) for split in ("train", "val", "all")] == [
        6,
        3,
        9,
    ]


def test_a_class_may_be_called_train(tmp_path):
    samples.write_classes(tmp_path, 1)
    (tmp_path / "red").rename(tmp_path / "train")
    assert open_source(tmp_path).class_names() == ["blue", "green", "train"]


def test_images_in_no_class_are_reported(tmp_path):
    samples.write_classes(tmp_path, 1)
    shutil.copy(tmp_path / "red/0.png", tmp_path / "stray.png")
    with pytest.warns(UserWarning, match="stray.png"):
        assert len(open_source(tmp_path).read("all", 0).labels) == 3


def test_wrong_layouts_are_explained(tmp_path):
    data = samples.write_splits(tmp_path / "download/colours")
    for place, message in [
        (data.parent, "one level down; give .*colours"),
        (data / "train/red", "no folders of images"),
        (data / "train/red/0.png", "is a file"),
        (data / "absent", "no data at"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            open_source(place).class_names()
    with pytest.raises(ValueError, match="no test split"):
        open_source(data).read("test", 0)
