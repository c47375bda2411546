"""The commands replace only what they wrote, keep what they train, and refuse what is too large."""

import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ipukeras as ik
from ipukeras.applications import cli
from ipukeras.applications.common.images import read_image
from ipukeras.compiler_core import disk
from tests.applications.bert import samples
from tests.applications.resnet.conftest import narrow  # noqa: F401
from tests.support.commands import Refused, command, write_noise

pytestmark = [
    pytest.mark.usefixtures("in_own_folder", "narrow"),
    pytest.mark.filterwarnings("ignore"),
]
RESNET = "resnet train --data data --image-size 32 --epochs 1 --no-jit-compile --workers 0"
YOLO = "yolo train --data data --variant nano --image-size 64 --epochs 1 --no-jit-compile"


def pets(names=("cat", "dog")):
    for number in range(12):
        write_noise(f"data/{names[number % 2]}/{number}.png", number)


def cells():
    Path("data/labels").mkdir(parents=True)
    for number in range(4):
        write_noise(f"data/images/{number}.png", number, 64)
        Path(f"data/labels/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")


def detector():
    ik.applications.YOLOv4P5(classes=["cell"], variant="nano", image_size=64).save("model.pt")


def test_runs_without_an_output_each_get_a_folder_and_score_only_unseen_images():
    pets()
    first, second = command(RESNET), command(RESNET)
    assert [run["checkpoint"] for run in (first, second)] == [
        f"runs/resnet-{number}/model.pt" for number in (1, 2)
    ]
    shutil.copytree("data", "moved")
    scores = command("resnet evaluate --checkpoint runs/resnet-1 --data moved")
    assert (scores["split"], scores["loss"]) == ("val", pytest.approx(first["val_loss"]))


def test_overwrite_spares_the_users_files_and_removes_the_earlier_runs():
    pets()
    own = [Path("backup/thesis.tex"), Path("logs/train/events.out.tfevents.1.mine")]
    for file in own:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    command(f"{RESNET} --output .")
    earlier = set(Path("logs").glob("*/events*")) - set(own)
    command(f"{RESNET} --output . --overwrite --seed 1")
    assert [file.read_text() for file in own] == ["mine", "mine"]
    assert earlier and not any(file.exists() for file in earlier)


@pytest.mark.parametrize("name", ["model.pt", "run.json"])
def test_a_file_of_the_users_in_our_place_is_never_replaced(name):
    pets()
    Path(name).write_text("{}")
    with pytest.raises(Refused, match=f"{name} that ipukeras did not write"):
        command(f"{RESNET} --output . --overwrite")
    assert Path(name).read_text() == "{}"


@pytest.mark.parametrize(
    ("name", "flags"),
    [("model.pt", "--epochs 2"), ("model.pt", "--overwrite"), ("best.pt", "--overwrite")],
)
def test_another_runs_model_that_was_put_in_the_folder_is_kept(name, flags):
    pets()
    command(f"{RESNET} --output out")
    command(f"{RESNET} --output out {flags}")
    assert not list(Path("out").glob("*earlier*"))
    ik.Model(torch.nn.Linear(1, 1)).save(f"out/{name}")
    theirs = Path("out", name).read_bytes()
    command(f"{RESNET} --output out {flags}")
    assert Path("out", name.replace(".", ".earlier-1.")).read_bytes() == theirs


def test_a_command_that_trains_nothing_does_not_take_the_users_best_for_its_own():
    pets()
    command(line := f"{RESNET} --output out")
    ik.Model(torch.nn.Linear(1, 1)).save("out/best.pt")
    theirs = Path("out/best.pt").read_bytes()
    command(line), command(f"{line} --overwrite")
    assert Path("out/best.earlier-1.pt").read_bytes() == theirs


def test_another_runs_checkpoint_among_the_epochs_is_kept():
    pets()
    line = f"{RESNET} --epochs 3 --checkpoint-output-dir saved"
    command(line)
    ik.Model(torch.nn.Linear(1, 1)).save("saved/resnet18_data_2.pt")
    command(line)
    assert [file.name for file in Path("saved").glob("*earlier*")] == [
        "resnet18_data_2.earlier-1.pt"
    ]


def test_two_runs_never_share_an_output():
    pets()
    with disk.claimed(Path("out/run.json")), pytest.raises(Refused, match="another run"):
        command(f"{RESNET} --output out")


def test_a_finished_run_does_not_hide_corrected_labels():
    cells()
    command(f"{YOLO} --output out")
    Path("data/labels/2.txt").write_text("0 0.5 0.5 0.3 0.4\n")
    with pytest.raises(Refused, match="labels have changed"):
        command(f"{YOLO} --output out")


def test_training_images_that_the_yaml_lists_as_val_are_not_scored():
    cells()
    Path("data/data.yaml").write_text("train: data/images\nval: images\ntest: ~\nnames: [cell]\n")
    assert not [key for key in command(YOLO) if key.startswith("val_")]


def test_drawings_replace_earlier_drawings_and_nothing_else():
    write_noise("pictures/a.jpg", 1, 64), write_noise("new/a.jpg", 2, 64), detector()
    before = Path("pictures/a.jpg").read_bytes()
    for _ in range(2):
        command("yolo predict --checkpoint model.pt --data new --output .")
    assert sorted(os.listdir("pictures")) == ["a-2.jpg", "a.jpg"]
    assert Path("pictures/a.jpg").read_bytes() == before
    Path("predictions.json").write_text("[]")
    with pytest.raises(Refused, match="did not write"):
        command("yolo predict --checkpoint model.pt --data new --output .")


@pytest.mark.parametrize(
    "line",
    [
        "yolo predict --checkpoint model.pt --data new --output out --score-threshold 0",
        "yolo export --checkpoint model.pt --output out/model.pt2",
        "bert export --checkpoint bert.pt --output out",
    ],
)
def test_a_full_disk_names_the_file_and_leaves_the_earlier_one(line):
    write_noise("new/a.jpg", 2, 64), detector()
    ik.applications.Bert(weights=samples.write_checkpoint(Path("encoder"))).save("bert.pt")
    command(line)
    before = {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600, limits[1]))
    try:
        with pytest.raises(Refused, match=r"Cannot write out/.*too large"):
            command(line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()} == before


def test_names_reach_the_terminal_as_one_line_of_text(capsys):
    write_noise("new/a\nb\x1b[2J.png", 1)
    ik.applications.ResNet(classes=["c\td", "e\nf"], image_size=32).save("model.pt")
    cli.main(["resnet", "predict", "--checkpoint", "model.pt", "--data", "new", "--top-k", "2"])
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("new/a\\nb\\x1b[2J.png\t") and line.count("\t") == 4


def test_coco_results_are_in_the_pixels_of_the_labels():
    from ipukeras.applications.yolo.actions import coco_results
    from ipukeras.applications.yolo.data import sources

    for orientation in (5, 6, 7, 8):
        exif = Image.Exif()
        exif[274] = orientation
        Image.new("RGB", (200, 100)).save("a.jpg", exif=exif)
        tables = {
            "images": [{"id": 1, "file_name": "a.jpg", "width": 200, "height": 100}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": [120, 10, 60, 30]}],
            "categories": [{"id": 1, "name": "cell"}],
        }
        Path("a.json").write_text(json.dumps(tables))
        found = sources.read_split(sources.recognise("a.json"), "all")
        detection = {"name": "cell", "score": 1, "box": found.samples[0].boxes[0].tolist()}
        assert coco_results(found, [{"detections": [detection]}])[0]["bbox"] == [120, 10, 60, 30]


@pytest.mark.parametrize(("is_difficult", "score"), [(True, 0.5), (False, 1)])
def test_a_difficult_object_forgives_only_boxes_that_match_it(is_difficult, score):
    from ipukeras.applications.yolo.metrics import MeanAveragePrecision

    rows = [[15, 15, 10, 10, 0.9, 1], [50, 50, 100, 100, 0.7, 1], [220, 220, 40, 40, 0.5, 1]]
    targets = {
        "boxes": torch.tensor([[[0, 0, 100, 100], [200, 200, 240, 240]]]),
        "labels": torch.tensor([[0, 0]]),
        "crowd": torch.tensor([[True, False]]),
        "difficult": torch.tensor([[is_difficult, False]]),
    }
    metric = MeanAveragePrecision()
    metric.update({"predictions": torch.tensor([rows])}, targets)
    assert metric.compute()["map_50"].item() == pytest.approx(score)


def test_a_rotated_jpeg_with_an_odd_tag_is_read():
    exif = Image.Exif()
    exif[274], exif[270] = 6, "72"
    data = exif.tobytes().replace(b"\x01\x0e\x00\x02", b"\x01\x1a\x00\x02")  # XResolution as text
    Image.new("RGB", (20, 10)).save("a.jpg", exif=data)
    assert read_image("a.jpg").size == (10, 20)


def test_images_that_would_hang_fill_memory_or_have_no_scale_are_refused():
    os.mkfifo("pipe.png")
    Image.new("1", (1, 70_000)).save("thin.png")
    Image.fromarray(np.full((2, 2), 200, np.float32)).save("float.tif")
    for name, cause in (("pipe.png", "ordinary"), ("thin.png", "side"), ("float.tif", "white")):
        with pytest.raises(ValueError, match=cause):
            read_image(name)


def test_label_files_past_a_limit_are_refused():
    cells()
    Path("data/labels/0.txt").write_text("0 .5 .5 .1 .1\n" * 10_001)
    with pytest.raises(Refused, match="more than 10,000 boxes"):
        command(YOLO)
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(9)]
    Path("data/data.yaml").write_text("\n".join(["a0: &a0 x", *levels, "nc: *a9", "names: [a]"]))
    with pytest.raises(Refused, match="not a number"):
        command(YOLO)


def test_tables_and_configurations_past_a_limit_are_refused():
    import transformers

    rows = (json.dumps({"text": "a", "label": "b", f"key{n}": 1}) for n in range(1000))
    Path("a.jsonl").write_text("\n".join(rows))
    with pytest.raises(ValueError, match="1,000 different keys"):
        ik.applications.Bert.read("a.jsonl")
    for sizes in ({"num_hidden_layers": 10**6}, {"vocab_size": 10**11}):
        with pytest.raises(ValueError, match="the limits are"):
            ik.applications.Bert(architecture=transformers.BertConfig(**sizes))


def test_the_start_of_a_long_text_has_the_tokens_of_the_whole():
    tokens = samples.row_format(16).tokens
    texts = ["cat is " * 9000, " " * 9000 + "cat " * 9000, "cat"]
    for start, whole in zip(tokens.first_ids(texts, 14), tokens.ids(texts), strict=True):
        assert start[:15].tolist() == whole[:15].tolist() and len(start) < 4000


def test_funnel_has_no_positions_and_classifies():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(samples.write_checkpoint(Path("bert")))
    sizes = {"d_model": 8, "n_head": 1, "d_head": 8, "d_inner": 8, "block_sizes": [1, 1]}
    shape = transformers.FunnelConfig(vocab_size=len(tokenizer), **sizes)
    model = ik.applications.Bert(architecture=shape, tokenizer=tokenizer, classes=["a", "b"])
    assert model.classify(["the cat is a cat"])[0]["label"] in "ab"
