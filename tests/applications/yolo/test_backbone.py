import csv
from pathlib import Path

import pytest
import timm
import torch

import ipukeras as ik
from ipukeras.applications import YOLOv4P5
from ipukeras.applications.yolo import reporting
from tests.applications.image.test_image import save_timm
from tests.applications.yolo.datasets import NAMES, random_photos, write_voc


def test_the_neck_gets_timms_own_features(tmp_path):
    save_timm(tmp_path)
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, features_only=True).eval()
    backbone = YOLOv4P5(classes=2, backbone=tmp_path, variant="nano").module.backbone
    backbone.adapters = torch.nn.ModuleList(torch.nn.Identity() for _ in range(3))
    images = torch.rand(2, 3, 64, 64)
    mean, std = (torch.tensor(theirs.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    torch.testing.assert_close(
        backbone.train()(images), theirs((images - mean) / std)[2:], atol=1e-3, rtol=1e-3
    )


def test_a_backbone_without_the_three_strides_is_refused(tmp_path):
    save_timm(tmp_path, "test_vit")
    with pytest.raises(ValueError, match="strides"):
        YOLOv4P5(backbone=tmp_path)


def test_it_trains_reports_and_loads_without_the_backbones_files(ipukeras, tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "body", safe_serialization=True)
    write_voc(tmp_path / "data", train=random_photos(4, 0), val=random_photos(3, 1))
    line = "yolo train --data data --backbone body --variant nano --image-size 64 --epochs 2"
    trained = ipukeras(f"{line} --output out")
    assert max(map(len, trained.printed.splitlines()[:-1])) < 160
    Path("body").rename("gone")
    scored = ipukeras("yolo evaluate --checkpoint out/best.pt --data data")
    assert scored.map == pytest.approx(trained.best_map, abs=1e-4)
    assert ik.load_model("out/model.pt").class_names == sorted(NAMES)
    rows = list(
        csv.DictReader(Path("out/evaluation/classes.csv").read_text("utf-8-sig").splitlines())
    )
    assert sum(float(row["ap_50"]) for row in rows) / len(rows) == pytest.approx(
        scored.map_50, abs=1e-3
    )
    pictures = {file.stem for file in Path("out/report").glob("*.png")}
    assert pictures == {
        "curves",
        "confusion_matrix",
        "precision_recall",
        "mistakes",
        "training_batch",
    }


def test_boxes_are_paired_for_the_confusion_matrix():
    labelled = torch.tensor([[0, 0, 9, 9, 0, 0], [20, 0, 29, 9, 0, 1], [40, 0, 49, 9, 0, 1.0]])
    found = torch.tensor([[0, 0, 9, 8, 0.9, 0], [0, 0, 9, 9, 0.8, 0], [20, 0, 29, 9, 0.7, 0]])
    assert reporting._pairs(found, labelled.double(), 2) == [(0, 0), (2, 0), (1, 0), (1, 2)]
