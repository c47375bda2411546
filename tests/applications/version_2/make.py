"""Wrote this folder's files, with the release 1741afc. `recorded.json` has what that then did.

Run as `python -m tests.applications.version_2.make`. The data and most first weights are those of
version 1. Nearly all their values are zero and stay so, which lets real networks compress.
"""

import collections
import contextlib
import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import torch

import ipukeras as ik
from tests.support.commands import Refused, command
from tests.support.old_files import anonymous_folder, pack, snapshot, unpack

HERE = Path(__file__).parent
FILES = ["finished/model.pt", "finished/best.pt", "interrupted/backup/backup.pt"]
TIMED = {"seconds", "input_wait", "train_input_wait"}
COMMON = "--epochs 2 --no-jit-compile --device cpu --backup-every 1"
PETS = "--data pets --image-size 32 --batch-size 4 --workers 0"


def of_images(application, flags):
    return {
        "train": f"{application} train {PETS} --validation-fraction 0.4 {flags} {COMMON}",
        "evaluate": f"{application} evaluate --data pets --split val",
        "predict": f"{application} predict --data pets/cat/cat0.png --top-k 2",
    }


def of_texts(data, flags="", new="new.txt"):
    given = f"--weights start --learning-rate 0.01 --batch-size 4 --validation-split 0.3 {flags}"
    return {
        "train": f"bert train --data {data} {given.strip()} {COMMON}",
        "evaluate": f"bert evaluate --data {data}",
        "predict": f"bert predict --data {new}",
    }


RUNS = {
    "image": of_images("image", "--weights vit --learning-rate 0.01"),
    "timm": of_images("image", "--weights timm_start --learning-rate 0.001"),
    "resnet": of_images("resnet", "--weights start.pth --learning-rate 0.01 --freeze layer[34]"),
    "bert": of_texts("classes.csv"),
    "multi-label": of_texts("several.csv"),
    "regression": of_texts("numbers.csv"),
    "token-classification": of_texts("tags.jsonl"),
    "question-answering": of_texts("questions.jsonl", "--task question-answering", "asked.jsonl"),
    "pretraining": of_texts("corpus.txt", "--task pretraining"),
    "yolo": {
        "train": "yolo train --data cells --weights start.safetensors --image-size 64 "
        f"--batch-size 2 --validation-split 0.3 --workers 0 {COMMON}",
        "evaluate": "yolo evaluate --data cells",
        "predict": "yolo predict --data cells/images/0.png --score-threshold 0.001 "
        "--max-detections 3 --output found",
    },
}


def summary(path):
    """What `load_model` gives, with the sum of the magnitudes for each kind of tensor."""
    found, sums, rates = snapshot(ik.load_model(path)), collections.Counter(), set()
    tensors = [(name.rpartition(".")[2], each) for name, each in found.pop("weights").items()]
    for each in found.pop("optimizer").values():
        tensors += each["state"].items()
        rates.add((float(each["lr"]), float(each["weight_decay"])))
    for kind, tensor in tensors:
        sums[kind] += torch.as_tensor(tensor).abs().sum(dtype=torch.float64).item()
    return found | {"frozen": len(found["frozen"]), "sums": sums, "rates": sorted(rates)}


def write_inputs(application):
    """Makes the application's folder, with its data and first weights."""
    source = "resnet" if application == "image" else application
    unpack(HERE.parent / f"version_1/{source}.tar.xz", "old")
    kept = {
        "image": "pets",
        "resnet": "pets start.pth",
        "bert": "start corpus.txt questions.jsonl new.txt",
        "yolo": "cells start.safetensors",
    }
    Path(application).mkdir()
    for name in kept[application].split():
        shutil.move(f"old/{source}/{name}", application)
    with contextlib.chdir(application):
        {"image": write_image_networks, "bert": write_texts}.get(application, lambda: None)()


def write_image_networks():
    import timm
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 32, "patch_size": 4}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "qkv_bias": False}
    config = transformers.ViTConfig(**sizes, initializer_range=0.2)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    network = timm.create_model("test_resnet", num_classes=3)
    for weight in network.parameters():
        if weight.dim() > 1:
            weight.data.zero_()[:2, :2].uniform_(-0.2, 0.6)
    timm.models._hub.save_for_hf(network, "timm_start", safe_serialization=True)


def write_texts():
    config = json.loads(Path("start/config.json").read_text())
    config |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    Path("start/config.json").write_text(json.dumps(config))
    rows = [("abc"[row % 3], row) for row in range(18)]
    tables = {
        "classes.csv": ["text,label", *(f"{word} {n},{word * 2}" for word, n in rows)],
        "several.csv": ["text,labels", *(f"{w} {n},{w};{'xy'[n % 2]}" for w, n in rows)],
        "numbers.csv": ["text,label", *(f"{word} {n},{n / 4 + 0.1}" for word, n in rows)],
        "tags.jsonl": [
            json.dumps({"tokens": [word, str(n)], "tags": [f"B-{word}", "O"]}) for word, n in rows
        ],
        "asked.jsonl": Path("questions.jsonl").read_text().splitlines()[:2],
    }
    for name, lines in tables.items():
        Path(name).write_text("\n".join(lines) + "\n")


def interrupt(line):
    """Ctrl-C after the first update of the second epoch."""
    hook, firsts = ik.callbacks.BackupAndRestore.on_train_batch_end, []

    def interrupting(callback, batch, logs=None):
        hook(callback, batch, logs)
        firsts.append(batch == 0)
        if batch == 0 and sum(firsts) == 2:
            signal.raise_signal(signal.SIGINT)

    with (
        mock.patch.object(ik.callbacks.BackupAndRestore, "on_train_batch_end", interrupting),
        contextlib.suppress(Refused),
    ):
        command(line)
        raise AssertionError(f"{line} was not interrupted")


def thin_out(run, keeps_pictures):
    """Deletes what takes much room and that nothing reads."""
    shutil.rmtree(run / "evaluation", ignore_errors=True)
    (run / "backup/previous.pt").unlink()
    for file in () if keeps_pictures else [*run.glob("report/*"), *run.glob("logs/*/*")]:
        if b"\x89PNG" in file.read_bytes():
            file.unlink()


def results(line):
    return {key: value for key, value in command(line).items() if key not in TIMED}


def record(name, runs):
    commands = RUNS[name]
    found = {"commands": commands}
    found["train"] = results(f"{commands['train']} --output {runs}/finished")
    interrupt(f"{commands['train']} --output {runs}/interrupted")
    for action in ("evaluate", "predict"):
        found[action] = results(f"{commands[action]} --checkpoint {runs}/finished")
    shutil.rmtree("found", ignore_errors=True)
    for state in ("finished", "interrupted"):
        thin_out(Path(runs, state), keeps_pictures=name == "image")
    found["files"] = {file: summary(f"{runs}/{file}") for file in FILES}
    if name == "resnet":
        flags = "--weights start.pth --optimizer sgd --momentum 0.9 --learning-rate 0.01"
        given = "--epochs 2 --no-jit-compile --checkpoint-output-dir saved --output trainer"
        trained = results(f"resnet train {PETS} {flags} {given}")
        of_the_folder = ("checkpoint", "best_")  # `restore` has none
        found["trainer"] = {k: v for k, v in trained.items() if not k.startswith(of_the_folder)}
        shutil.rmtree("trainer")
        Path("saved/resnet18_pets_2.pt").unlink()
        first = "saved/resnet18_pets_1.pt"
        found["validate"] = results(f"resnet validate --checkpoint {first} --data pets")
        found["files"][first] = summary(first)
    return found


def main():
    recorded = {}
    for application in ("image", "resnet", "bert", "yolo"):
        with anonymous_folder():
            write_inputs(application)
            with contextlib.chdir(application):
                for name, commands in RUNS.items():
                    if commands["train"].startswith(application):
                        recorded[name] = record(name, "." if name == application else name)
            pack(application, HERE / f"{application}.tar.xz")
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in recorded.items())
    (HERE / "recorded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
