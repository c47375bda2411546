import csv
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ipukeras as ik
from examples import resnet_flowers
from ipukeras.applications.cli import build_parser, main, plain
from ipukeras.applications.common import flags
from ipukeras.applications.image.data.datasets import LabelledImages
from ipukeras.applications.image.data.locate import open_source
from tests.applications.resnet import samples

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
    root = Path(__file__).parents[3]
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
        f"train --data {colours} {SMALL} --norm group --norm-num-groups 2 --epochs 6 "
        "--output out --json"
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
    assert "confusion_matrix" in tags["images"] and "epoch_accuracy" in tags["scalars"]
    waits = EventAccumulator("out/logs/train").Reload().Scalars("epoch_input_wait")
    assert len(waits) == 6 and 0 < waits[-1].value == pytest.approx(trained["input_wait"])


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
    assert main(f"resnet {line} parts".split()) == 130
    assert not Path("parts/model.pt").exists()
    for _ in ("the rest", "nothing left"):
        again = command(f"{line} parts")
        assert "Epoch 1/2" not in again.out and again.results["loss"] == whole["loss"]
        torch.testing.assert_close(
            weights("parts/model.pt"), weights("whole/model.pt"), rtol=0, atol=0
        )


def test_another_run_never_replaces_one_by_accident(command, colours):
    line = f"train --data {colours} {SMALL} --validation-mode none --output out --epochs"
    command(f"{line} 1")
    before = Path("out/model.pt").read_bytes()
    assert "seed was 0 and is now 1" in command(f"{line} 1 --seed 1", status=1)
    assert "precision was not set" in command(f"{line} 1 --precision 16.16", status=1)
    assert Path("out/model.pt").read_bytes() == before
    longer = command(f"{line} 2 --data {colours}/ --micro-batch-size 3")
    assert "Epoch 1/2" not in longer.out and "Epoch 2/2" in longer.out
    assert "ipukeras: warning: Since the backup, micro_batch_size was" in longer.err
    assert "epochs was 2 and is now 1" in command(f"{line} 1", status=1)
    shutil.rmtree("out/backup")
    assert "no backup" in command(f"{line} 3", status=1)
    assert "Epoch 1/1" in command(f"{line} 1 --seed 1 --overwrite").out


def test_a_renamed_class_does_not_resume_with_shifted_labels(command):
    samples.write_classes(Path("data"), 2)
    line = f"train --data data {SMALL} --output out --epochs"
    command(f"{line} 1")
    Path("data/blue").rename("data/sky")
    assert "class-names was ['blue', 'green', 'red']" in command(f"{line} 2", status=1)


def test_a_changed_byte_in_a_checkpoint_is_noticed(command, colours):
    ik.applications.ResNet(classes=3, image_size=16).save("model.pt")
    content = bytearray(Path("model.pt").read_bytes())
    content[len(content) // 2] ^= 1
    Path("model.pt").write_bytes(content)
    assert "damaged" in command(f"evaluate --checkpoint model.pt --data {colours}", status=1)


def test_a_name_is_printed_in_a_narrow_encoding(colours, tmp_path, monkeypatch):
    ik.applications.ResNet(classes=["猫", "犬"], image_size=16).save(tmp_path / "model.pt")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert (
        main(["resnet", "predict", "--checkpoint", tmp_path, "--data", colours, "--top-k", 2]) == 0
    )
    assert rb"\u732b" in sys.stdout.buffer.getvalue()


def test_the_example(colours, tmp_path, capsys):
    ik.applications.ResNet(classes=7, image_size=16).save(tmp_path / "start.pt")
    resnet_flowers.main(f"{colours} {tmp_path} --epochs 4 --weights {tmp_path}/start.pt".split())
    assert ik.load_model(tmp_path / "best.pt").class_names == ["blue", "green", "red"]
    assert re.search(r"0\.png: (blue|green|red) \(\d+%\)$", capsys.readouterr().out)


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
    assert [row["image"] for row in rows] == ["'@1.png"]
    assert {rows[0]["class"], rows[0]["class_2"]} == {"'=1+1", 'a,"b"'}


def test_export_writes_the_network_and_its_preprocessing(command):
    model = ik.applications.ResNet(classes=["a", "b"], image_size=16)
    model.save("model.pt")
    command("export --checkpoint model.pt --output net.pt2")
    x = torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(torch.export.load("net.pt2").module()(x), model.module.eval()(x))
    details = json.loads(Path("net.pt2.json").read_text())
    assert details["class_names"] == ["a", "b"] and details["preprocessing"]["image_size"] == 16


def test_an_exported_onnx_file_gives_the_predictions_of_predict(command, colours):
    onnxruntime = pytest.importorskip("onnxruntime")
    command(f"train --data {colours} {SMALL} --epochs 2 --precision 16.16 --recompute --output out")
    command("export --checkpoint out --output served/net.onnx")
    rows = command(f"predict --checkpoint out --data {colours}/val --top-k 3 --json").results
    details = json.loads(Path("served/net.onnx.json").read_text())
    recipe = details["preprocessing"]
    assert (recipe["image_size"], recipe["crop_fraction"]) == (16, 1)

    def prepared(file):  # From 40 by 32 pixels, with nothing but the details.
        with Image.open(file) as picture:
            small = picture.resize((20, 16), Image.Resampling[recipe["interpolation"].upper()])
        pixels = (np.asarray(small)[:, 2:18] / 255 - recipe["mean"]) / recipe["std"]
        return pixels.transpose(2, 0, 1).astype(np.float32)

    session = onnxruntime.InferenceSession("served/net.onnx")
    x = np.stack([prepared(row["image"]) for row in rows["predictions"]])
    (logits,) = session.run(None, {session.get_inputs()[0].name: x})
    for row, shares in zip(rows["predictions"], torch.tensor(logits).softmax(1), strict=True):
        expected = {item["class"]: item["probability"] for item in row["top"]}
        served = dict(zip(details["class_names"], shares.tolist(), strict=True))
        assert served == pytest.approx(expected, abs=1e-5)


def test_it_learns_fashion_mnist(command, fashion_mnist, tmp_path):
    source = open_source(fashion_mnist)
    test = source.read("test", 0)
    labels = np.array([source.class_names().index(name) for name in test.labels[:1200]])
    samples.write_idx(
        tmp_path / "part",
        (test.pictures[:1000], labels[:1000]),
        (test.pictures[1000:1200], labels[1000:]),
    )
    line = "train --data part --epochs 1 --batch-size 20 --lr 0.01 --augmentation none --workers 0"
    assert command(f"{line} --no-jit-compile --json").results["accuracy"] > 0.45  # Chance is 0.1.


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train", 2, "--data"),
        ("train --data DATA --epochs 0", 2, "--epochs"),
        ("train --data DATA --lr nan", 2, "--lr"),
        ("train --data DATA --precision half", 2, "mixed_bfloat16"),
        ("evaluate --data DATA", 2, "--checkpoint"),
        ("train --data absent", 1, "no data at 'absent'"),
        ("train --data DATA --split extra", 1, "split='extra'"),
        ("train --data DATA --freeze layer9", 1, "layer9"),
        ("train --data DATA --momentum 0.9", 1, "--momentum needs --optimizer"),
        ("train --data DATA --iterations 3", 1, "--iterations is for generated"),
        ("train --data DATA --batch-size 9 --gradient-accumulation 2", 1, "not the product"),
        ("train --data DATA --checkpoint-input-dir absent", 1, "absent"),
        ("restore --checkpoint-input-path absent.pt", 1, "absent.pt is no checkpoint"),
        ("evaluate --data DATA --checkpoint absent.pt", 1, "no checkpoint at absent.pt"),
        ("evaluate --data DATA --checkpoint DATA/val/red/0.png", 1, "0.png"),
    ],
)
def test_a_mistake_gives_one_line(command, colours, line, status, message):
    assert message in command(line.replace("DATA", str(colours)), status)
