import csv
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ipukeras as ik
from ipukeras.applications import ImageClassifier
from ipukeras.applications.common import fonts
from ipukeras.applications.image.data.datasets import Images
from ipukeras.applications.image.data.locate import open_source
from ipukeras.applications.image.data.preprocessing import as_timm_does
from ipukeras.applications.image.data.sources import Holdout
from tests.applications.resnet import samples

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
SIZES |= {"image_size": 32, "patch_size": 8}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 255, (9, 13, 3), np.uint8)).resize(
    (131, 90), 3
)


def save_transformers(folder, kind="ViTForImageClassification"):
    family = getattr(transformers, kind)
    network = family(
        family.config_class(**SIZES, id2label=dict(enumerate("abc")), initializer_range=0.2)
    )
    network.save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 35}, "crop_size": {"height": 32, "width": 32}}
    processor = transformers.BitImageProcessor(**sizes)
    processor.save_pretrained(folder)
    return network.eval(), lambda image: processor(image, return_tensors="pt").pixel_values


def save_timm(folder, name="test_resnet"):
    network = timm.create_model(name, num_classes=3)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return network.eval(), lambda image: transform(image)[None]


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (save_transformers, "ViTForImageClassification"),
        (save_timm, "test_resnet"),
        (save_timm, "test_vit"),
    ],
)
def test_a_classifier_predicts_as_in_its_own_library(save, name, tmp_path):
    network, prepare = save(tmp_path, name)
    ImageClassifier(tmp_path).save(tmp_path / "ours.pt")
    model, output = ik.load_model(tmp_path / "ours.pt"), network(prepare(PHOTO))
    # Transformers resizes tensors, and we pictures, which round differently.
    torch.testing.assert_close(
        model.preprocessing.transform()(PHOTO)[None], prepare(PHOTO), atol=0.04, rtol=0
    )
    expected = dict(
        zip(
            model.class_names, getattr(output, "logits", output)[0].softmax(0).tolist(), strict=True
        )
    )
    assert dict(model.classify(PHOTO, top_k=3)[0]) == pytest.approx(expected, abs=2e-3)


def test_timms_arguments_may_shape_the_network_but_load_nothing(tmp_path):
    network, _ = save_timm(tmp_path, "test_vit3")
    settings = json.loads((tmp_path / "config.json").read_text())

    def load(arguments, **options):
        arguments = settings.get("model_args", {}) | arguments
        (tmp_path / "config.json").write_text(json.dumps(settings | {"model_args": arguments}))
        return ImageClassifier(tmp_path, **options).module.eval()

    x = torch.randn(1, 3, 160, 160)
    torch.testing.assert_close(load({"drop_path_rate": 0.1})(x), network(x))
    assert load({"dynamic_img_size": True}, image_size=64)(x[..., :64, :64]).shape == (1, 3)
    with pytest.raises(ValueError, match="cannot take image_size=64"):
        load({}, image_size=64)
    with pytest.raises(ValueError, match="'checkpoint_path', which would load other files"):
        load({"checkpoint_path": "other.pt"})


def test_a_crop_larger_than_the_scaled_picture_is_padded_as_in_timm():
    stated = {"input_size": [3, 64, 64], "crop_pct": 1.15, "crop_mode": "squash"}
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=stated))
    torch.testing.assert_close(as_timm_does(stated).transform()(PHOTO), theirs(PHOTO))


def test_weights_that_the_file_lacks_are_named(tmp_path):
    network, _ = save_transformers(tmp_path)
    state = network.state_dict()
    network.save_pretrained(tmp_path, state_dict={k: state[k] for k in state if "cls" not in k})
    with pytest.warns(UserWarning, match=r"lacks 'vit\.embeddings\.cls_token'"):
        ImageClassifier(tmp_path)
    network.save_pretrained(tmp_path, state_dict={"other": torch.ones(1)})
    with pytest.raises(ValueError, match="do not fit its config"):
        ImageClassifier(tmp_path)


def test_a_trained_classifier_is_built_without_running_it(tmp_path):
    save_timm(tmp_path)
    calls = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *given: calls.append(1)):
        ImageClassifier(tmp_path)
    assert not calls


def test_the_same_classes_in_another_order_keep_their_rows(tmp_path):
    save_transformers(tmp_path)
    found = (
        ImageClassifier(tmp_path, list(names)).classify(PHOTO, 3)[0] for names in ("abc", "cab")
    )
    assert dict(next(found)) == pytest.approx(dict(next(found)))


@pytest.mark.parametrize("kind", ["Dinov2Model", "ViTMAEModel"])
def test_a_backbone_gets_a_head_and_keeps_its_weights(kind, tmp_path):
    network, _ = save_transformers(tmp_path, kind)
    with pytest.raises(ValueError, match="has no head"):
        ImageClassifier(tmp_path)
    model = ImageClassifier(tmp_path, 4)
    torch.testing.assert_close(model.module.body.base_model.state_dict(), network.state_dict())
    assert model.module(torch.randn(2, 3, 32, 32)).shape == (2, 4)


def test_from_a_table_to_the_best_epoch_a_report_and_predictions(ipukeras, tmp_path):
    save_transformers("weights", "Dinov2Model")
    names = {"blue": "синий", "green": "绿|=", "red": "rößt"}
    for split, count in (("train", 6), ("val", 2), ("test", 1)):
        samples.write_classes(tmp_path / f"data/{split}_images", count, first_seed=count * 10)
        rows = [
            (f"-{n}", "x", f"{colour}/{n}", names[colour]) for colour in names for n in range(count)
        ]
        lines = [("id", "kind", "file", "shade"), *rows]
        text = "".join(",".join(line[: 3 if split == "test" else 4]) + "\n" for line in lines)
        (tmp_path / f"data/{split}.csv").write_text(text, "utf-8")
    train = "image train --data data --weights weights --output out --batch-size 4 --lr 0.003"
    train += " --label-column shade --epochs 30 --patience 3"
    trained = ipukeras(train)
    assert trained.best_accuracy == 1 and trained.epochs < 30 and "'синий' (6)" in trained.notes
    assert Path("out/best.pt").stat().st_size < 0.6 * Path("out/model.pt").stat().st_size
    before = torch.load("out/model.pt")["model_state_dict"]
    assert ipukeras(train).epochs == trained.epochs
    torch.testing.assert_close(torch.load("out/model.pt")["model_state_dict"], before)
    settings = json.loads(Path("out/run.json").read_text())["settings"]
    assert None not in settings.values() and settings["image_size"] == 32
    assert {"curves", "confusion_matrix"} <= set(
        EventAccumulator("out/logs/validation").Reload().Tags()["images"]
    )

    table = tmp_path / "data/val.csv"
    table.write_text(table.read_text("utf-8").replace("blue/0,синий", "blue/0,rößt"), "utf-8")
    assert ipukeras(
        "image evaluate --checkpoint out/best.pt --data data"
    ).accuracy == pytest.approx(5 / 6)
    (mistake,) = read("out/evaluation/mistakes.csv")
    assert (mistake["input"], mistake["label"]) == ("data/val_images/blue/0.png", "rößt")
    recalls = {row["class"]: float(row["recall"]) for row in read("out/evaluation/classes.csv")}
    assert recalls == {"rößt": 0.6667, "синий": 1, "绿|=": 1}

    ipukeras("image predict --checkpoint out/best.pt --data data/test.csv --output p.csv")
    assert [(row["id"], row["class"]) for row in read("p.csv")] == [
        ("-0", name) for name in names.values()
    ]
    details = ipukeras("image export --checkpoint out --output out.pt2").details
    assert json.loads(Path(details).read_bytes())["class_names"] == sorted(names.values())


def read(file):
    return list(csv.DictReader(Path(file).read_text("utf-8-sig").splitlines()))


def test_a_report_leaves_a_folder_of_the_users_alone(ipukeras, tmp_path):
    save_timm(tmp_path / "weights")
    samples.write_splits(tmp_path / "data")
    (tmp_path / "out/report").mkdir(parents=True)
    (tmp_path / "out/report/classes.csv").write_text("mine")
    ipukeras("image train --data data --weights weights --output out --epochs 1 --image-size 32")
    assert Path("out/report/classes.csv").read_text() == "mine"
    assert len(read("out/report-2/classes.csv")) == 3


@pytest.mark.parametrize("split", ["train", "all"])
def test_any_split_is_augmented_for_training(split, ipukeras, tmp_path):
    save_timm(tmp_path / "weights")
    samples.write_classes(tmp_path / "data", 5)
    line = f"image train --data data --weights weights --epochs 1 --image-size 32 --split {split}"
    default, shift, none = (
        ipukeras(f"{line} --output {name} {flag}").loss
        for name, flag in [("a", ""), ("b", "--augmentation shift"), ("c", "--augmentation none")]
    )
    assert default == shift != none


@pytest.mark.parametrize(
    "folders", [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test")]
)
def test_splits_are_not_taken_for_classes(folders, tmp_path):
    for folder, count in zip(folders, (2, 1), strict=True):
        samples.write_classes(tmp_path / folder, count)
    source = open_source(tmp_path)
    assert source.read("val", Holdout(0.2)).labels == source.class_names() == list(samples.COLOURS)


def test_folders_of_loose_images_ask_for_a_table(tmp_path):
    for name in ("train_images", "test_images"):
        (tmp_path / name).mkdir()
        PHOTO.save(tmp_path / name / "a.png")
    with pytest.raises(ValueError, match=r"train\.csv"):
        open_source(tmp_path)
    (tmp_path / "train.csv").write_text("file,label\na.png,cat\nb.png,dog\n")
    with pytest.raises(ValueError, match=r"line 3: there is no image 'b.png'.*--skip-unusable"):
        open_source(tmp_path).class_names()


def test_a_name_is_drawn_in_its_letters_or_as_its_number():
    assert fonts.drawable("größe кошка", 3, 12)[0] == "größe кошка"
    assert fonts.drawable("\U000f0123", 3, 12)[0] == "#3"


@pytest.mark.parametrize(("cores", "threads", "workers"), [(2, 2, 0), (2, 1, 1), (8, 8, 1)])
def test_no_worker_competes_with_the_step_for_a_few_cores(cores, threads, workers, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr("os.path.isdir", lambda _: False)
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: "fork")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Images(range(1000), str).num_workers == workers
