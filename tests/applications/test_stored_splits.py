"""A run goes on with the rows that it held out, whatever rule a later release has for choosing."""

import hashlib
import json
from pathlib import Path

import pytest

import ipukeras as ik
from ipukeras.applications.common import splits
from tests.applications.bert import samples
from tests.applications.image.test_image import save_timm
from tests.applications.resnet.conftest import narrow  # noqa: F401
from tests.support.commands import command, write_noise

pytestmark = [
    pytest.mark.usefixtures("in_own_folder", "narrow"),
    pytest.mark.filterwarnings("ignore"),
]
PICTURES = "--data pets --image-size 32 --workers 0 --validation-fraction 0.3"
TEXTS = "bert train --weights encoder --max-length 24 --validation-split 0.3"
RUNS = {
    "image": f"image train --weights backbone {PICTURES}",
    "resnet": f"resnet train {PICTURES}",
    "yolo": "yolo train --data cells --variant nano --image-size 64 --validation-split 0.3",
    "texts": f"{TEXTS} --data texts.csv",
    "tags": f"{TEXTS} --data words.conll",
    "questions": f"{TEXTS} --data questions.json --task question-answering",
    "corpus": f"{TEXTS} --data corpus.txt --task pretraining",
}


@pytest.fixture(autouse=True)
def files(in_own_folder):
    Path("cells/labels").mkdir(parents=True)
    for number in range(12):
        write_noise(f"pets/{('cat', 'dog')[number % 2]}/{number}.png", number)
        write_noise(f"cells/images/{number}.png", number, 64)
        Path(f"cells/labels/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    save_timm(Path("backbone"))
    samples.write_checkpoint(Path("encoder"))
    samples.write_table(Path("texts.csv"), 24)
    samples.write_json(Path("questions.json"), samples.squad(12))
    Path("corpus.txt").write_text("\n\n".join(samples.documents(12)))
    Path("words.conll").write_text("\n".join("the O\n" * n + "fox B-X\n" for n in range(12)))


def change_the_rule(monkeypatch):
    choose = splits._choose
    monkeypatch.setattr(splits, "_choose", lambda rows, fraction, seed: choose(rows, fraction, 7))


def stored_keys():
    return json.loads(Path("out/run.json").read_text())["held_out_keys"]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_keeps_its_split_under_another_rule(name, monkeypatch):
    line = f"{RUNS[name]} --epochs 1 --no-jit-compile --output out"
    first, keys = command(line), stored_keys()
    change_the_rule(monkeypatch)
    assert command(line)["val_loss"] == first["val_loss"] and stored_keys() == keys
    command(f"{line} --overwrite")
    assert set(stored_keys()) != set(keys)


def test_a_classifier_remembers_its_held_out_images_by_their_hashes_alone(monkeypatch):
    model = ik.applications.ResNet(classes=["cat", "dog"], image_size=32)
    trained_on = set(model.load_data("pets", "train", validation_fraction=0.3).pictures)
    model.save("model.pt")
    change_the_rule(monkeypatch)
    loaded = ik.load_model("model.pt")
    held_out = set(loaded.load_data("pets", "val").pictures)
    assert held_out == set(Path("pets").rglob("*.png")) - trained_on
    contents = (file.read_bytes() for file in held_out)
    hashes = (hashlib.sha256(b"%d" % len(each) + each).digest()[:7] for each in contents)
    assert set(loaded.config["held_out_keys"]) == set(map(int.from_bytes, hashes))
    assert "pets" not in str(loaded.config) and "png" not in str(loaded.config)


def test_the_keys_of_texts_never_change():
    expected = hashlib.sha256(b"[['a', 'film'], ['good']]").digest()[:7]
    assert splits.text_key("A  film", "good") == int.from_bytes(expected)
