import contextlib
import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.ops import box_iou

import ipukeras as ik
from ipukeras.applications import YOLOv4P5
from ipukeras.applications.cli import main
from ipukeras.applications.yolo.network import VARIANTS, Variant
from tests.applications.yolo.datasets import (
    CATEGORY_IDS,
    CLEAN,
    NAMES,
    Photo,
    random_photos,
    save_photo,
    write,
    write_coco,
    write_voc,
)
from tests.applications.yolo.scorer import official_scores

SMALL = ["--variant", "nano", "--image-size", 64]
HELD_OUT = [*random_photos(3, seed=1), Photo("empty", (90, 60), [])]


def run(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["yolo", *words, "--json"]) == 0
    return json.loads(printed.getvalue().splitlines()[-1])


@pytest.fixture(scope="module", autouse=True)
def without_bottlenecks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(VARIANTS, "nano", Variant(8, (0, 0, 1, 0, 0), 0, 224))
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = write_coco(tmp_path_factory.mktemp("data"), train=random_photos(5, 0), val=HELD_OUT)
    file = root / "annotations/instances_val.json"
    write(file, file.read_text().replace('"iscrowd": 0', '"iscrowd": 1', 1))
    return root


def train(data, output, *words):
    options = ["--epochs", 2, "--batch-size", 3, *SMALL, *words]
    return run("train", "--data", data, "--output", output, *options)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    output = tmp_path_factory.mktemp("out")
    return output, train(data, output)


def test_training_scores_saves_and_shows_detections(trained, data):
    output, results = trained
    model = ik.load_model(output / "model.pt")
    assert (model.class_names, model.config["category_ids"]) == (NAMES, CATEGORY_IDS)
    assert 10 <= model.module.anchors.min() <= model.module.anchors.max() <= 37
    scores = run("evaluate", "--checkpoint", output, "--data", data)
    assert (scores["split"], scores["images"]) == ("val", 4)
    assert scores["loss"] == pytest.approx(results["loss"], rel=1e-4)
    assert "train_map" not in results and 0 <= results["map"] <= results["map_50"] <= 1
    events = EventAccumulator(str(output / "logs/detections")).Reload()
    assert [event.step for event in events.Images("detections/3")] == [0, 1]
    shown = events.Images("detections/3")[0]
    assert Image.open(io.BytesIO(shown.encoded_image_string)).size == (shown.width, shown.height)


def test_an_interrupted_run_resumes_to_the_same_weights(trained, data, tmp_path, monkeypatch):
    def interrupt(*args, **options):
        if (tmp_path / "logs/detections").exists():
            raise KeyboardInterrupt
        return [[]] * 4

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="130"):
        patch.setattr(YOLOv4P5, "detect", interrupt)
        train(data, tmp_path)
    train(data, tmp_path)
    resumed, whole = (
        torch.load(f / "model.pt")["model_state_dict"] for f in (tmp_path, trained[0])
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_exported_results_keep_the_ids_and_get_our_scores_from_pycocotools(trained, data, tmp_path):
    model = ["--checkpoint", trained[0] / "model.pt", "--data", data, "--split", "val"]
    scores = run("evaluate", *model)
    run("predict", *model, "--output", tmp_path, "--score-threshold", 0.001, "--no-pictures")
    results = json.loads((tmp_path / "coco_results.json").read_text())
    assert {row["category_id"] for row in results} == set(CATEGORY_IDS)
    official = official_scores(data / "annotations/instances_val.json", results)
    assert official["map"] > 1e-4
    assert official == pytest.approx({name: scores[name] for name in official}, abs=1e-6)
    assert not (tmp_path / "pictures").exists()


def test_predict_writes_json_and_upright_pictures(trained, tmp_path):
    save_photo(CLEAN[1]._replace(orientation=6), tmp_path / "in/one")
    save_photo(CLEAN[0]._replace(stem="b"), tmp_path / "in/two")
    options = ["--output", tmp_path / "out", "--score-threshold", 0, "--max-detections", 40]
    results = run("predict", "--checkpoint", trained[0], "--data", tmp_path / "in", *options)
    stored = json.loads((tmp_path / "out/predictions.json").read_text())
    assert stored["predictions"] == results["predictions"]
    for entry, size in zip(results["predictions"], [(50, 90), (80, 60)], strict=True):
        with Image.open(entry["picture"]) as picture:
            assert picture.size == (entry["width"], entry["height"]) == size
        boxes = np.array([found["box"] for found in entry["detections"]])
        assert 0 < len(boxes) <= 40 and (boxes >= 0).all() and (boxes <= size * 2).all()


def test_the_exported_file_gives_the_rows_of_predict_in_onnxruntime(trained, data, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    results = run("export", "--checkpoint", trained[0], "--output", tmp_path / "detector.onnx")
    assert (results["image_size"], results["class_names"]) == (64, NAMES)
    model = ik.load_model(trained[0] / "model.pt")
    images = np.stack([image / 255 for image, _ in model.load_data(data, "train")])
    session = onnxruntime.InferenceSession(results["output"], providers=["CPUExecutionProvider"])
    for rows in (images, images[:1]):
        levels = session.run(None, {"images": rows})
        for level, expected in zip(levels, model.predict(rows, verbose=0), strict=True):
            np.testing.assert_allclose(level, expected, rtol=1e-4, atol=1e-4)
    assert YOLOv4P5.non_max_suppression(levels, score_threshold=0)[1].item() > 0


def test_detect_maps_boxes_back_to_the_upright_picture(tmp_path, monkeypatch):
    def box_around_red(batch):
        rows, columns = (batch[0, 0].int() - batch[0, 1] > 128).nonzero().T.float()
        x1, y1, x2, y2 = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        return [np.array([[[(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, 0.9, 0, 0, 1]]])]

    model = YOLOv4P5(classes=NAMES, variant="nano", image_size=128)
    monkeypatch.setattr(model, "predict_on_batch", box_around_red)
    save_photo(Photo("a", (200, 400), [(2, 20, 100, 120, 350)], orientation=8), tmp_path)
    with Image.open(tmp_path / "a.jpg") as opened:
        pictures = [tmp_path / "a.jpg", opened, np.rot90(np.array(opened))]
        for (found,) in model.detect(pictures, batch_size=1):
            assert (found["name"], found["label"], found["score"]) == ("red", 2, pytest.approx(0.9))
            assert box_iou(torch.tensor([found["box"]]), torch.tensor([[20, 100, 120, 350]])) > 0.95
    with pytest.raises(TypeError, match="detect got a Tensor"):
        model.detect(torch.zeros(1, 3, 64, 64))


def test_fine_tuning_on_other_classes_with_a_validation_split(trained, tmp_path):
    photos = [CLEAN[0], CLEAN[2], CLEAN[0]._replace(stem="d")]
    options = ["--weights", trained[0] / "model.pt", "--validation-split", 0.3, "--lr", 0]
    results = train(write_voc(tmp_path / "data", train=photos), tmp_path / "out", *options)
    before, after = (YOLOv4P5(folder) for folder in (trained[0], tmp_path / "out"))
    assert "map_50" in results and after.class_names == ["blue", "red"]
    assert torch.equal(after.module.anchors, before.module.anchors)
    torch.testing.assert_close(*(list(m.module.model[:31].parameters()) for m in (after, before)))


def test_mistakes_give_one_line(trained, data, tmp_path, capsys):
    shutil.copytree(data, tmp_path / "renamed")
    file = tmp_path / "renamed/annotations/instances_val.json"
    write(file, file.read_text().replace('"red"', '"pink"'))
    write(tmp_path / "broken/a.png", "no picture")
    save_photo(CLEAN[0], tmp_path / "pictures")
    model = ["--checkpoint", trained[0]]
    for words, message in [
        (["train", "--data", data, "--validation-split", 1], "leaves none of the 5 images"),
        (["train", "--data", data, "--image-size", 100], "not a multiple of 32"),
        (["train", "--data", write_voc(tmp_path / "e", train=HELD_OUT[-1:])], "no boxes to learn"),
        (["evaluate", *model, "--data", data, "--split", "test"], "choose one of train, val"),
        (["evaluate", *model, "--data", file], "does not know the classes pink"),
        (["evaluate", "--checkpoint", tmp_path / "gone.pt", "--data", data], "no checkpoint at"),
        (["predict", *model, "--data", tmp_path / "broken"], "a.png cannot be read"),
        (["predict", *model, "--data", tmp_path / "pictures", "--output", tmp_path], "are drawn"),
    ]:
        assert main(["yolo", *words]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
