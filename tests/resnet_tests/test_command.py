import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import ipukeras as ik
from ipukeras.applications import flags
from ipukeras.applications.cli import build_parser, plain
from ipukeras.applications.resnet.data import LabelledImages
from ipukeras.applications.resnet.locate import open_source
from tests.resnet_tests import samples

pytestmark = pytest.mark.usefixtures("narrow")
SMALL = "--image-size 16 --batch-size 5 --no-jit-compile"


def weights(file):
    return torch.load(file, weights_only=True)["model_state_dict"]


def test_help_does_not_import_torch():
    script = (
        "import sys; from ipukeras.applications.cli import APPLICATIONS, main\n"
        "for name in APPLICATIONS:\n"
        "    for action in ('train', 'evaluate', 'predict', 'export'):\n"
        "        assert main([name, action, '--help']) == 0\n"
        "assert not {'torch', 'numpy', 'transformers'} & set(sys.modules)"
    )
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script], check=True, cwd=root, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        (
            "--precision 16.32 --loss-scaling none",
            {"precision": "mixed_float16", "loss_scaling": None},
        ),
        (
            "--recompute --pipeline 2 --jit-compile",
            {"recompute": True, "pipeline": 2, "jit_compile": True},
        ),
        ("--pipeline-splits layer3,layer4/0", {"pipeline": ["layer3", "layer4.0"]}),
        (
            "--memory-limit 4096 --no-stochastic-rounding",
            {"memory_limit": 4096, "stochastic_rounding": False},
        ),
    ],
)
def test_execution_flags_become_arguments_of_compile(line, expected):
    args = build_parser("resnet").parse_args(f"resnet train --data x {line}".split())
    assert flags.execution_options(args) == expected | {"seed": 0}


def test_results_are_strict_json():
    results = {"a": np.float32("nan"), "b": [Path("x"), torch.ones(1)]}
    assert plain(results) == {"a": None, "b": ["x", [1.0]]}


def test_train_evaluate_predict(command, colours):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trained = command(
        f"train --data {colours} {SMALL} --norm group --norm-num-groups 2 --epochs 6 --output out --json"
    ).results
    scored = command(f"evaluate --checkpoint out/model.pt --data {colours} --json").results
    assert trained["accuracy"] == scored["accuracy"] == 1 and scored["images"] == 6
    assert trained["loss"] == pytest.approx(scored["loss"], rel=1e-5)
    assert (
        command(f"evaluate --checkpoint out --data {colours} --split train --json").results[
            "images"
        ]
        == 12
    )
    rows = command(f"predict --checkpoint out --data {colours / 'val'} --json").results[
        "predictions"
    ]
    assert [row["class"] for row in rows] == ["blue", "blue", "green", "green", "red", "red"]
    one = command(f"predict --checkpoint out --data {rows[-1]['image']}")
    assert one.out.split("\t")[:2] == [rows[-1]["image"], "red"]
    tags = EventAccumulator("out/logs/validation").Reload().Tags()
    assert tags["images"] == ["confusion_matrix"] and tags["scalars"]


def test_the_same_command_resumes_exactly(command, colours, monkeypatch):
    line = f"train --data {colours} {SMALL} --epochs 2 --mixup-alpha 0.4 --json --output"
    whole = command(f"{line} whole").results
    collate, batches, interrupt_at = LabelledImages.collate, [], 8

    def interrupted(self, rows):
        batches.append(rows)
        if len(batches) == interrupt_at:
            raise KeyboardInterrupt
        return collate(self, rows)

    monkeypatch.setattr(LabelledImages, "collate", interrupted)
    assert ik.applications.cli.main(f"resnet {line} parts".split()) == 130
    assert not Path("parts/model.pt").exists()
    for _ in ("the rest", "nothing left"):
        again = command(f"{line} parts")
        assert "Resuming" in again.err and again.results["loss"] == whole["loss"]
        torch.testing.assert_close(
            weights("parts/model.pt"), weights("whole/model.pt"), rtol=0, atol=0
        )


def test_another_run_never_replaces_one_by_accident(command, colours):
    line = f"train --data {colours} {SMALL} --validation-mode none --output out --epochs"
    command(f"{line} 1")
    before = Path("out/model.pt").read_bytes()
    assert "seed was 0 and is now 1" in command(f"{line} 1 --seed 1", status=1)
    assert Path("out/model.pt").read_bytes() == before
    assert "Epoch 1/2" not in command(f"{line} 2").out
    assert "Epoch 1/1" in command(f"{line} 1 --seed 1 --overwrite").out


def test_freezing_trains_the_head_alone(command, colours):
    start = ik.applications.ResNet(classes=7, image_size=16)
    start.save("start.pt")
    command(f"train --data {colours} --weights start.pt --freeze backbone --epochs 1 --output out")
    before, after = weights("start.pt"), weights("out/model.pt")
    assert {k for k in after if not torch.equal(before[k], after[k])} == {"fc.weight", "fc.bias"}
    assert after["fc.weight"].any()


def test_names_stay_text_in_a_csv_file(command, colours):
    ik.applications.ResNet(classes=["=1+1", 'a,"b"'], image_size=16).save("model.pt")
    shutil.copy(colours / "val/red/0.png", "@1.png")
    command("predict --checkpoint model.pt --data @1.png --top-k 2 --output rows.csv")
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))
    assert {(row["image"], row["class"]) for row in rows} == {
        ("'@1.png", "'=1+1"),
        ("'@1.png", 'a,"b"'),
    }


def test_export_writes_the_network_and_its_preprocessing(command):
    model = ik.applications.ResNet(classes=["a", "b"], image_size=16)
    model.save("model.pt")
    command("export --checkpoint model.pt --output net.pt2")
    x = torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(torch.export.load("net.pt2").module()(x), model.module.eval()(x))
    details = json.loads(Path("net.pt2.json").read_text())
    assert details["class_names"] == ["a", "b"] and details["preprocessing"]["image_size"] == 16


def test_it_learns_fashion_mnist(command, fashion_mnist, tmp_path):
    source = open_source(fashion_mnist)
    test = source.read("test", 0)
    labels = np.array([source.class_names().index(name) for name in test.labels[:1000]])
    samples.write_idx(
        tmp_path / "part",
        (test.pictures[:800], labels[:800]),
        (test.pictures[800:1000], labels[800:]),
    )
    line = "train --data part --epochs 1 --batch-size 16 --lr 0.003 --no-jit-compile --json"
    assert command(line).results["accuracy"] > 0.5


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train", 2, "--data"),
        ("train --data DATA --epochs 0", 2, "--epochs"),
        ("train --data DATA --lr nan", 2, "--lr"),
        ("train --data DATA --precision half", 2, "mixed_bfloat16"),
        ("evaluate --data DATA", 2, "--checkpoint"),
        ("train --data absent", 1, "no data at 'absent'"),
        ("train --data DATA --split dev", 1, "split='dev'"),
        ("train --data DATA --freeze layer9", 1, "layer9"),
        ("train --data DATA --momentum 0.9", 1, "--momentum needs --optimizer"),
        ("train --data DATA --iterations 3", 1, "--iterations is for generated"),
        ("train --data DATA --batch-size 9 --gradient-accumulation 2", 1, "not the product"),
        ("train --data DATA --checkpoint-input-dir absent", 1, "absent"),
        ("evaluate --data DATA --checkpoint absent.pt", 1, "no checkpoint at absent.pt"),
        ("evaluate --data DATA --checkpoint DATA/val/red/0.png", 1, "0.png"),
    ],
)
def test_a_mistake_gives_one_line(command, colours, line, status, message):
    assert message in command(line.replace("DATA", str(colours)), status)
