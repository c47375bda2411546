"""Keeps the files that a release wrote, and compares what they give with what that recorded."""

import contextlib
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import ipukeras as ik


@contextlib.contextmanager
def anonymous_folder():
    """A working folder, in which TensorBoard's files do not get this machine's name."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch("socket.gethostname", lambda: "host"),
    ):
        yield


def pack(folder, path):
    """By size, which brings files that are alike together."""
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    with tarfile.open(path, "w:xz", format=tarfile.GNU_FORMAT) as archive:
        for file in sorted(files, key=lambda file: (file.stat().st_size, file)):
            entry = tarfile.TarInfo(file.as_posix())
            entry.size = file.stat().st_size
            with file.open("rb") as content:
                archive.addfile(entry, content)


def unpack(path, folder="."):
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")


def assert_agree(found, recorded, rtol=0.0, atol=0.0, ignored=(), place=""):
    """`found` may have more keys, since a later release may log or keep more."""
    if isinstance(recorded, dict):
        keys = [key for key in recorded if key not in ignored]
        assert [key for key in keys if key not in found] == [], place
        assert bool(found) == bool(recorded), place
    elif isinstance(recorded, list | tuple):
        assert len(found) == len(recorded), place
        keys = range(len(recorded))
    elif isinstance(recorded, torch.Tensor):
        close = {"rtol": rtol, "atol": atol, "msg": lambda text: f"{place}: {text}"}
        return torch.testing.assert_close(found, recorded, **close)
    else:
        keys = ()
        is_float = type(recorded) is float
        assert found == (pytest.approx(recorded, rtol, atol) if is_float else recorded), place
    for key in keys:
        assert_agree(found[key], recorded[key], rtol, atol, ignored, f"{place}/{key}")


def optimizer_state(model):
    """Each trained parameter's settings and state, by name, however the groups are arranged."""
    names = {weight: name for name, weight in model.module.named_parameters()}
    optimizers = model.optimizer if isinstance(model.optimizer, dict) else {"": model.optimizer}
    return {
        names[weight]: {
            "optimizer": [key, type(optimizer).__name__],
            **{n: group[n] for n in ("lr", "weight_decay", "momentum", "betas") if n in group},
            "state": dict(optimizer.state.get(weight, {})),
        }
        for key, optimizer in optimizers.items()
        for group in optimizer.param_groups
        for weight in group["params"]
        if weight.requires_grad
    }


def snapshot(model: ik.Model):
    """All that the manual lets a user see of a model. Its tensors are the model's own."""
    history, weights = model.history, model.module.named_parameters()
    return {
        "weights": dict(model.module.state_dict()),
        "frozen": [name for name, weight in weights if not weight.requires_grad],
        "optimizer": optimizer_state(model),
        "history": history and dict(history.history),
        "epochs": history and [list(history.epoch), list(history.val_epoch)],
        "class_names": model.class_names and list(model.class_names),
    }
