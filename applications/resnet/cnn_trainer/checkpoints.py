"""Keeps the CNN trainer's checkpoints: a `save` archive per epoch, named MODEL_DATA_EPOCH.pt."""

import argparse
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ipukeras.applications import outputs
from ipukeras.applications.cli import build_parser
from ipukeras.applications.common import runs, splits
from ipukeras.applications.resnet.model import ResNet
from ipukeras.callbacks import WeightAveraging
from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import disk, load_optimizer_state
from ipukeras.saving import archives, formats, plain

Archive = dict[str, Any]

_NAME = re.compile(r"(?P<stem>resnet\d+_.+)_(?P<epoch>\d+)(?P<averaged>_averaged)?\.pt")
_EXPONENTIAL_DECAY = 0.99
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# Where things are, how long they go on and how they are executed does not make another run.
_PLACES = ("data", "checkpoint_input_dir", "checkpoint_output_dir")
_FREE = (*_PLACES, "rows", "epochs", "workers", *runs.EXECUTION_SETTINGS)


def _without_paths(settings: Archive) -> Archive:
    """A model's file gets passed on, so of a path it keeps the last name, or only a hash."""
    hidden = {name: settings[name] and Path(settings[name]).name for name in _PLACES}
    for name in ("weights", "checkpoint"):
        if os.sep in (settings.get(name) or ""):
            hidden[name] = splits.digest([settings[name]])
    return settings | hidden


def _key(stored: Archive) -> bytes:
    return json.dumps(stored, sort_keys=True).encode()


def _require_same_run(file: Path, settings: Archive) -> None:
    stored, data = read(file)["args"], settings["data"]
    changes = runs.changes(_without_paths(stored), _without_paths(settings), _FREE)
    if "rows" in stored and "rows" in settings:
        is_same_data = stored["rows"] == settings["rows"]
    else:  # Earlier releases stored the data's path, and no hash.
        is_same_data = "rows" in stored or stored["data"] in (data, Path(data).name)
    if changes := changes + ([] if is_same_data else ["it was trained on other data"]):
        raise FileExistsError(
            f"{file} is from another run ({'; '.join(changes)}). Choose another folder for the "
            "checkpoints, or in `train` add --overwrite."
        )


class EpochCheckpoints(BuiltinCallback):
    """Saves each epoch. `data` is the data's absolute path or name, and `rows` a hash of them."""

    def __init__(self, args: argparse.Namespace, data: str, rows: str, stem: str) -> None:
        self.folder: Path = args.checkpoint_output_dir
        self.stem = stem
        self.overwrites: bool = args.overwrite
        read_from = args.checkpoint_input_dir
        self.settings = runs.settings_of(args) | {
            "epochs": args.epochs,
            "workers": args.workers,
            "data": data,
            "rows": rows,
            "data_dir": None,
            "checkpoint_output_dir": str(self.folder.resolve()),
            "checkpoint_input_dir": read_from and str(read_from.resolve()),
        }
        self.restored: str | None = self.settings.pop("checkpoint_input_path", None)
        self.args = _without_paths(self.settings)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Fails now if the folder cannot be written, or if that would cost another run."""
        self._fit_loop.resources.enter_context(disk.claimed(self.folder / self.stem))
        held = [file for name, file in _listed(self.folder) if name["stem"] == self.stem]
        settings = self.settings
        if self.restored:  # the user may have said where its data have moved
            held = [file for file in held if not file.samefile(self.restored)]
            settings = settings | {"data": read(Path(self.restored))["args"]["data"]}
            _require_same_run(Path(self.restored), settings)
        self._own = settings
        for file in held:
            disk.permit(file, formats.is_sealed_archive(file))
        if self.overwrites:  # The earlier run's later epochs would pass for this one's.
            disk.remove(*held)
        else:
            for file in {*held[:1], *held[-1:]}:  # reading them all might take minutes
                _require_same_run(file, settings)
        outputs.remember(_key(self.args), {name: self.settings[name] for name in _PLACES})

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        assert logs is not None and isinstance(self.model, ResNet)
        extra = {"loss": logs["loss"], "train_accuracy": 100 * logs["accuracy"], "args": self.args}
        file = self.folder / f"{self.stem}_{epoch + 1}.pt"
        if file.exists():
            try:
                _require_same_run(file, self._own)
            except (FileExistsError, ValueError):
                disk.keep(file)
        archives.write(self.model._state, file, extra)


def stem_of(file: Path) -> str | None:
    """Returns the MODEL_DATA of a checkpoint's name."""
    name = _NAME.fullmatch(file.name)
    return name["stem"] if name else None


def _listed(folder: Path) -> list[tuple[re.Match[str], Path]]:
    """Lists the checkpoints by epoch, with an average after its last epoch."""
    named = [(name, file) for file in folder.iterdir() if (name := _NAME.fullmatch(file.name))]
    return sorted(named, key=lambda pair: (int(pair[0]["epoch"]), bool(pair[0]["averaged"])))


def find(folder: Path, *, averaged: bool = False, run: tuple[str, int] | None = None) -> list[Path]:
    """Lists one run's checkpoints, oldest first. `run` picks them by MODEL_DATA and last epoch."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is no folder; give a --checkpoint-output-dir.")
    found = [pair for pair in _listed(folder) if averaged or not pair[0]["averaged"]]
    if run:
        stem, last_epoch = run
        found = [(n, f) for n, f in found if n["stem"] == stem and int(n["epoch"]) <= last_epoch]
    if not found:
        raise FileNotFoundError(f"{folder} has no checkpoint named like resnet18_cifar10_1.pt.")
    if len(stems := sorted({name["stem"] for name, _ in found})) > 1:
        raise ValueError(
            f"{folder} has the checkpoints of several runs ({', '.join(stems)}); give each run a "
            "folder of its own."
        )
    return [file for _, file in found]


def read(file: Path) -> Archive:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is no checkpoint; give a file like resnet18_cifar10_1.pt.")
    archive = formats.read_archive(file)
    if not isinstance(archive.get("args"), dict):
        raise ValueError(
            f"{file} was not written by --checkpoint-output-dir. Score a model.pt with `evaluate`, "
            "and resume a run in --output by giving its `train` command again."
        )
    return archive


def reopen(file: Path, given: argparse.Namespace) -> tuple[Archive, ResNet, argparse.Namespace]:
    """Reads `file`, with its run's untrained model and flags. Newer flags have their defaults."""
    archive = read(file)
    stored = archive["args"] | (outputs.recalled(_key(archive["args"])) or {})
    stored.pop("rows", None)
    args = build_parser("resnet").parse_args(["resnet", "train", "--data", "stored"])
    vars(args).update(stored, verbose=given.verbose, data=given.data or stored["data"])
    # The folder may have moved since.
    args.checkpoint_output_dir = file.parent
    if read_from := stored["checkpoint_input_dir"]:
        is_own = read_from == stored["checkpoint_output_dir"]
        args.checkpoint_input_dir = file.parent if is_own else Path(read_from)
    return archive, ResNet.from_config(archive["application"]["config"]), args


def restore(model: ResNet, archive: Archive, file: Path) -> None:
    """Brings a model that was compiled from the stored flags to the end of the stored epoch."""
    model.load_weights(file)
    load_optimizer_state(model.optimizer, archive["optimizer_state_dict"])
    model._state.compiled("restoring").load_state_dict(plain.restored(archive["progress"]))
    model._state.refresh()


def _decay(args: argparse.Namespace) -> float | None:
    if args.weight_avg_strategy != "exponential":
        return None
    return _EXPONENTIAL_DECAY if args.weight_avg_exp_decay is None else args.weight_avg_exp_decay


def average(files: Sequence[Path], folder: Path, args: argparse.Namespace) -> Path:
    """Writes the average of `files` that the flags ask for, and returns that file.

    All else in it, batch norm's statistics included, is the last file's.
    """
    files = files[-args.weight_avg_n :] if args.weight_avg_n else files
    decay = _decay(args)
    total: dict[str, torch.Tensor] = {}
    shapes = []
    for count, file in enumerate(files, 1):
        archive = read(file)
        state = archive["model_state_dict"]
        values = {key: state[key].double() for key in state if not key.endswith(_STATISTICS)}
        shapes.append({key: value.shape for key, value in values.items()})
        if shapes[-1] != shapes[0]:
            raise ValueError(f"{file} holds another network than {files[0]}.")
        fraction = 1 / count if decay is None else 1 - decay
        total = {key: total[key].lerp(values[key], fraction) for key in total} if total else values
    state.update({key: value.to(state[key].dtype) for key, value in total.items()})
    result = folder / f"{files[-1].stem}_averaged.pt"
    if is_ours := result.is_file() and formats.is_sealed_archive(result):
        _require_same_run(result, archive["args"])
    disk.permit(result, is_ours)
    places = outputs.recalled(_key(archive["args"])) or {n: archive["args"][n] for n in _PLACES}
    archive["args"] = _without_paths(archive["args"])
    outputs.remember(_key(archive["args"]), places)
    formats.write_archive(result, archive)
    return result


class EpochAveraging(WeightAveraging):
    """Gives what `average` would, in a run of `epochs` that keeps no checkpoints to average."""

    def __init__(self, args: argparse.Namespace, epochs: int) -> None:
        super().__init__(_decay(args), "epoch", max(epochs - (args.weight_avg_n or epochs), 0))

    def _tensors(self) -> dict[str, torch.Tensor]:
        return dict(self.model.module.named_parameters())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"first_epoch": self.start_from_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["first_epoch"] == self.start_from_epoch:
            super().load_state_dict(state)
        elif self.start_from_epoch < state["first_epoch"] + state["samples"]:
            raise ValueError(
                f"--weight-avg-N now averages from epoch {self.start_from_epoch + 1}, which has "
                f"passed, but the backup's average is from epoch {state['first_epoch'] + 1}. Give "
                "the earlier --epochs, or at least N more than have been trained."
            )
