import pytest
import torch

import ipukeras as ik
from ipukeras.applications import YOLOv4P5
from ipukeras.applications.yolo.anchors import coco_anchors
from ipukeras.applications.yolo.network import Network
from ipukeras.applications.yolo.pretrained import read_pretrained
from tests.applications.yolo.datasets import NAMES
from tests.applications.yolo.networks import published_layout, settled


@pytest.fixture
def images():
    return torch.rand(2, 3, 64, 64)


@pytest.mark.parametrize("naming", ["key", "graphcore_key"])
@pytest.mark.parametrize("layout", ["yolov4-p5-keys.tsv", "yolov4-p5-keys-unfused.tsv"])
def test_both_published_layouts_load_by_position(shared_data, tmp_path, layout, naming):
    rows = [row for row in published_layout(shared_data, layout) if row[naming] != "-"]
    # Each tensor is its own position, expanded, which keeps the file tiny.
    stored = {
        row[naming]: torch.tensor(i).half().expand(row["shape"]) for i, row in enumerate(rows)
    }
    torch.save(stored, tmp_path / "yolov4-p5-sd.pt")
    pretrained = read_pretrained(tmp_path / "yolov4-p5-sd.pt")
    for position, row in enumerate(rows):
        if row["shape"] and "anchor" not in row["key"]:
            assert pretrained.state[row["key"]].max() == position
    assert torch.equal(pretrained.state["model.31.anchor_sizes"], coco_anchors())
    config = pretrained.config
    assert (config["variant"], config["image_size"]) == ("full", 896)
    assert config["fused"] == ("unfused" not in layout)
    assert (config["class_names"][11], config["category_ids"][11]) == ("stop sign", 13)


@pytest.mark.parametrize("fused", [False, True])
def test_foreign_names_give_the_same_outputs_and_new_classes_a_new_head(tmp_path, images, fused):
    network = settled(Network(2, "nano"))
    network.anchors.add_(3)
    expected = network(images)
    state = (network.optimize_for_inference() if fused else network).state_dict()
    anchors = state.pop("model.31.anchor_sizes").float()
    foreign = {f"layer{index}": value for index, value in enumerate(state.values())}
    foreign["anchors"] = anchors / torch.tensor([8, 16, 32]).view(3, 1, 1)
    foreign["anchor_grid"] = anchors.view(3, 1, 4, 1, 1, 2)
    torch.save(foreign, file := tmp_path / "weights.pt")
    torch.testing.assert_close(YOLOv4P5(file).module.eval()(images), expected, rtol=1e-4, atol=1e-4)
    new = YOLOv4P5(file, classes=NAMES).module.state_dict()
    changed = [key for key, old in state.items() if old.ndim and not torch.equal(new[key], old)]
    assert changed == [f"model.31.m.{i}.{part}" for i in range(3) for part in ("weight", "bias")]
    assert new["model.31.m.0.bias"].shape == (4 * 8,)


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_our_own_files(tmp_path, images, norm):
    model = YOLOv4P5(classes=NAMES, variant="nano", norm=norm, image_size=96)
    expected = settled(model.module)(images)
    model.save_weights(tmp_path / "weights.safetensors")
    model.save(tmp_path / "model.pt")
    model.optimize_for_inference().save(tmp_path / "fused.pt")
    bare, whole = YOLOv4P5(tmp_path / "weights.safetensors"), ik.load_model(tmp_path / "fused.pt")
    assert (whole.class_names, whole.config["image_size"]) == (NAMES, 96)
    for loaded in (bare, whole):
        torch.testing.assert_close(loaded.module.eval()(images), expected, rtol=1e-4, atol=1e-4)
    reordered = YOLOv4P5(tmp_path / "model.pt", classes=NAMES[::-1]).module.eval()(images)
    torch.testing.assert_close(reordered[0], expected[0][..., [0, 1, 2, 3, 4, 7, 6, 5]])
    with pytest.raises(ValueError, match=r"variant='full' does not fit .*model\.pt"):
        YOLOv4P5(tmp_path / "model.pt", variant="full")


def test_other_weights_are_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), file := tmp_path / "weights.pt")
    with pytest.raises(ValueError, match=r"weights\.pt does not hold YOLOv4-P5 weights"):
        YOLOv4P5(file)
    values = list(Network(1, "nano").state_dict().values())
    values[1], values[6] = values[6], values[1]
    torch.save({f"t{i}": value for i, value in enumerate(values) if value.shape != (3, 4, 2)}, file)
    with pytest.raises(ValueError, match=r"t1 has shape \(16, 8, 3, 3\), where \(8,\) is needed"):
        YOLOv4P5(file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 0}, "0 classes"),
        ({"classes": "cat"}, "neither a count nor a list"),
        ({"classes": ["cat", "cat"]}, "a name twice"),
        ({"variant": "tiny"}, "variant='tiny' is unknown"),
        ({"norm": "layer"}, "norm='layer' is unknown"),
        ({"image_size": 100}, "image_size=100 is not a multiple of 32"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        YOLOv4P5(**options)
