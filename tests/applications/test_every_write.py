"""No command replaces its input, another run's file or the user's."""

import argparse
import ast
import os
import shutil
from pathlib import Path

import pytest
import torch

import ipukeras as ik
from ipukeras.applications import cli
from tests.applications.bert import samples
from tests.applications.image.test_image import save_transformers
from tests.applications.resnet.conftest import narrow  # noqa: F401
from tests.support.commands import Refused, command, write_noise

pytestmark = [
    pytest.mark.usefixtures("in_own_folder", "narrow"),
    pytest.mark.filterwarnings("ignore"),
]
ROOT = Path(__file__).parents[2]
QUICK = "--epochs 1 --no-jit-compile"
TRAINER = f"resnet train --image-size 32 --workers 0 --validation-mode none {QUICK}"


def image_classifier():
    save_transformers("vit")
    return ik.applications.ImageClassifier("vit", ["cat", "dog"])


MODELS = {
    "image": image_classifier,
    "resnet": lambda: ik.applications.ResNet(classes=["cat", "dog"], image_size=32),
    "bert": lambda: ik.applications.Bert(
        weights=samples.write_checkpoint(Path("encoder")), classes=["cat", "dog"]
    ),
    "yolo": lambda: ik.applications.YOLOv4P5(classes=["cell"], variant="nano", image_size=64),
}
DATA = {"image": "pets", "resnet": "pets", "bert": "texts.csv", "yolo": "cells"}
# For each action, values of its output flag, and the files that it would then write.
WRITES = {
    "train": {"--output out": ["out/model.pt", "out/run.json", "out/best.pt"]},
    "evaluate": {"--output out": ["out/report/classes.csv"]},
    "predict": {"--output out/a.csv": ["out/a.csv"], "--output out/a.jsonl": ["out/a.jsonl"]},
    "export": {
        "--output out/a.onnx": ["out/a.onnx", "out/a.onnx.json"],
        "--output out/a.pt2": ["out/a.pt2", "out/a.pt2.json"],
    },
}
OWN_WRITES = {
    "yolo predict": {"--output out": ["out/predictions.json", "out/pictures/0.jpg"]},
    "bert export": WRITES["export"]
    | {"--output out": ["out/model.safetensors", "out/config.json", "out/tokenizer.json"]},
}
TRAINERS_ACTIONS = {"restore", "validate", "weight-avg"}  # which have a test of their own


def commands():
    for application in cli.APPLICATIONS:
        parser = cli.build_parser(application)
        for name in (application, None):
            (choices,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
            parser = choices.choices.get(name)
        yield from ((application, each) for each in choices.choices if each not in TRAINERS_ACTIONS)


def pets(folder="pets", first=0):
    for number in range(6):
        write_noise(f"{folder}/{('cat', 'dog')[number % 2]}/{number}.png", first + number)


def prepare(application):
    pets()
    Path("texts.csv").write_text("text,label\n" + "the cat,cat\na dog,dog\n" * 2)
    Path("cells/labels").mkdir(parents=True)
    for number in range(2):
        write_noise(f"cells/images/{number}.png", number, 64)
        Path(f"cells/labels/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    MODELS[application]().save("start.pt")


def contents(*folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files}


def as_users(file):
    Path(file).write_text('{"text": "mine", "value": 1}\n')


def as_link(file):
    os.symlink(Path("start.pt").resolve(), file)


def as_another_runs(file):
    ik.Model(torch.nn.Linear(1, 1)).save("other.pt")
    shutil.move("other.pt", file)


@pytest.mark.parametrize(("application", "action"), list(commands()))
def test_no_command_replaces_a_file_that_is_not_its_own(application, action):
    prepare(application)
    line = f"{application} {action} --checkpoint start.pt"
    line += {"train": f" {QUICK}", "export": ""}.get(action, " --no-jit-compile")
    line += "" if action == "export" else f" --data {DATA[application]}"
    model = Path("start.pt").read_bytes()
    for flag, files in OWN_WRITES.get(f"{application} {action}", WRITES[action]).items():
        for file in files:
            is_main = file == files[0] and action != "evaluate"
            for put in (as_users, as_link, as_another_runs) if is_main else (as_users,):
                shutil.rmtree("out", ignore_errors=True)
                Path(file).parent.mkdir(parents=True)
                put(file)
                before = Path(file).read_bytes()
                insists = action == "train" and put is not as_another_runs
                try:
                    command(f"{line} {flag}{' --overwrite' * insists}")
                except Refused as refusal:
                    assert Path(file).name in str(refusal) or "run.json" in str(refusal)
                assert Path(file).read_bytes() == before, (file, put.__name__)
                assert Path("start.pt").read_bytes() == model
    if action == "predict":
        shutil.rmtree("out")
        assert command(f"{line} {flag}") == command(f"{line} {flag}")


def test_earlier_results_are_replaced_unless_the_command_reads_them():
    prepare("bert")
    ik.applications.Bert("regression", "encoder").save("scorer.pt")
    Path("new.txt").write_text("the cat\n")
    for checkpoint in ("scorer.pt", "scorer.pt", "start.pt"):
        command(f"bert predict --checkpoint {checkpoint} --data new.txt --output data/test.csv")
    command("bert export --checkpoint start.pt --output shared")
    command(f"bert train --checkpoint start.pt --data texts.csv {QUICK} --output run")
    for _ in range(2):
        command("bert export --checkpoint run --output run")
    before = contents("data", "shared", "run")
    for line in (
        "predict --checkpoint start.pt --data data --output data/test.csv",
        "export --weights shared --output shared",
        f"train --checkpoint run --data texts.csv {QUICK} --output run --overwrite",
    ):
        with pytest.raises(Refused, match="this command reads it"):
            command(f"bert {line}")
    assert contents("data", "shared", "run") == before
    command("bert evaluate --checkpoint start.pt --data texts.csv --output run")
    assert before.items() <= contents("data", "shared", "run").items()


def test_the_cnn_trainer_tells_runs_apart_by_their_pictures_and_stores_no_path(monkeypatch):
    prepare("resnet")
    here = Path.cwd()
    for season, first in (("spring", 0), ("autumn", 9)):
        pets(f"{season}/pets", first)
        line = f"{TRAINER} --data {here}/{season}/pets --checkpoint {here}/start.pt --epochs 2"
        command(f"{line} --checkpoint-output-dir {here}/{season}/saved")
    average = "resnet weight-avg --checkpoint-output-path spring/saved --checkpoint-input-path"
    for _ in range(2):
        command(f"{average} spring/saved")
    before, first = contents("spring/saved"), "spring/saved/resnet18_pets_1.pt"
    for other in (
        f"{line} --checkpoint-output-dir spring/saved",
        f"{average} autumn/saved",
        f"resnet restore --checkpoint {first} --data autumn/pets",
    ):
        with pytest.raises(Refused, match="other data"):
            command(other)
    with pytest.raises(Refused, match="this command reads it"):
        line = f"{TRAINER} --data pets --weights {first}"
        command(f"{line} --checkpoint-output-dir spring/saved --overwrite")
    assert contents("spring/saved") == before
    assert not [file for file, data in before.items() if here.name.encode() in data]
    scores = command(f"resnet validate --checkpoint {first} --data spring/pets")
    monkeypatch.chdir("cells")
    assert command(f"resnet validate --checkpoint ../{first}")["loss"] == scores["loss"]


@pytest.mark.parametrize("application", ["bert", "resnet"])
def test_a_run_on_other_validation_rows_or_pictures_changes_nothing(application):
    prepare(application)
    shutil.copy("texts.csv", "held.csv")
    line = f"{application} train --checkpoint start.pt {QUICK} --output out"
    line += f" --data {DATA[application]}" + " --validation-data held.csv" * (application == "bert")
    line += " --validation-fraction 0" * (application == "resnet")
    command(line)
    before = contents("out")
    pets(first=30), Path("held.csv").write_text("text,label\nthe cat,dog\na dog,cat\n")
    with pytest.raises(Refused, match="the data or its labels have changed"):
        command(f"{line} --epochs 2")
    assert contents("out") == before


CHANGES = {"write_text", "write_bytes", "unlink", "rename", "truncate", "rmtree", "copyfile"}
CHANGES |= {"savefig", "save_file", "tofile", "export_chrome_trace", "copytree", "copy2"}
OF_MODULES = {
    "os.replace",
    "os.remove",
    "shutil.copy",
    "shutil.move",
    "torch.save",
    "np.save",
    "onnx.save",
}
# These touch only a draft, a buffer, or a file that they have just made under a new name.
EXEMPT = {
    "compiler_core/utils/disk.py",
    "compiler_core/distributed/",  # the ranks' temporary folder
    "compiler_core/jit/",  # the cache of programs
    "compiler_core/kernels/",
    "ipukeras/export.py:_save_pt2",
    "ipukeras/popart/files.py:_move_weights_out",
    "ipukeras/saving/plain.py:pack",
    "applications/common/report.py:figure",
    "callbacks/_tensorboard/event_files.py",  # files with this run's random suffix
}


def changes_a_file(call):
    name = ast.unparse(call.func)
    last = name.rpartition(".")[2]
    if last == "open":
        given = (each.value for each in ast.walk(call) if isinstance(each, ast.Constant))
        return any(mode in ("w", "wb", "a", "ab", "x", "xb", "r+", "r+b", "rb+") for mode in given)
    is_renaming = last == "replace" and len(call.args) == 1 and not call.keywords
    return not name.startswith("disk.") and (last in CHANGES or name in OF_MODULES or is_renaming)


def unguarded(node, place):
    """The calls that change a file, other than within a draft or a temporary folder."""
    if isinstance(node, ast.With):
        opened = " ".join(map(ast.unparse, node.items))
        if any(each in opened for each in ("replacing(", "written_aside(", "tempfile.")):
            return
    if isinstance(node, ast.Call) and changes_a_file(node):
        yield f"{place}: {ast.unparse(node)}"
    for child in ast.iter_child_nodes(node):
        is_function = isinstance(child, ast.FunctionDef)
        yield from unguarded(child, f"{place}:{child.name}" if is_function else place)


def test_no_source_changes_a_file_without_passing_the_gate():
    found = [
        call
        for folder in ("applications", "callbacks", "compiler_core", "ipukeras")
        for file in (ROOT / folder).rglob("*.py")
        for call in unguarded(ast.parse(file.read_text()), file.relative_to(ROOT).as_posix())
    ]
    assert [call for call in found if not call.startswith(tuple(EXEMPT))] == []
    for source in (
        "open(a, 'w')",
        "a.open('ab')",
        "a.replace(b)",
        "torch.save(a, b)",
        "a.unlink()",
    ):
        assert list(unguarded(ast.parse(source), "new.py"))
