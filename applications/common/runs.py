"""A command's training run: its output folder, its backup and its results."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import reprlib
import sys
import time
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ipukeras as ik
from ipukeras.applications.cli import is_first_process, plain
from ipukeras.applications.common import splits
from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import disk, printable
from ipukeras.engine.compile_options import Role, having
from ipukeras.saving import formats

if TYPE_CHECKING:
    from ipukeras.applications.base import Application

MODEL_FILE = "model.pt"
_RECORD_FILE = "run.json"
_RECORD_VERSION = 2
_BACKUP_FILES = ("backup/backup.pt", "backup/previous.pt")
_LOG_FOLDERS = ("train", "validation", "detections")
# These may differ between a run and its continuation.
_FREE_SETTINGS = {
    *("run", "show", "json", "verbose", "debug", "action"),
    *("output", "output_is_ours", "overwrite", "epochs", "backup_every", "workers"),
}
# These may differ while it is unfinished, as after running out of memory.
EXECUTION_SETTINGS = (
    *having(Role.EXECUTED),
    "steps_per_execution",
    "layers_per_ipu",
    "pad_to_multiple_of",
)


class InputWait(BuiltinCallback):
    """Logs the share of each epoch's training time that was spent waiting for data."""

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if logs is not None and self._fit_loop.seconds > 0:
            logs["input_wait"] = self._fit_loop.seconds_waiting / self._fit_loop.seconds


def note(args: argparse.Namespace, message: str) -> None:
    """Tells the user something that is no result."""
    if args.verbose != 0 and is_first_process():
        print(printable(message), file=sys.stderr, flush=True)


def say(line: str) -> None:
    """Prints a result, once however many processes run."""
    if is_first_process():
        print(printable(line), flush=True)


def checkpoint_file(path: Path) -> Path:
    """The file that `--checkpoint` names, directly or by its output folder."""
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {file}; give a model.pt from `train`.")
    return file


def load_checkpoint(path: Path, name: str) -> Any:
    """The application `name` as `train` saved it."""
    file = checkpoint_file(path)
    model = ik.load_model(file)
    held = model.application["name"] if model.application else None
    if held != name:
        raise ValueError(f"{file} holds a {held} model; use `ipukeras {held}`, not `{name}`.")
    return model


def ensure_output(args: argparse.Namespace) -> None:
    """Without `--output`, the model goes to a new folder, such as runs/bert-3."""
    if args.output is not None:
        return
    for number in itertools.count(1):
        args.output, args.output_is_ours = Path("runs", f"{args.application}-{number}"), True
        with contextlib.suppress(FileExistsError):
            if is_first_process():
                disk.require_writable_folder(args.output.parent)
                args.output.mkdir()
            break
    note(args, f"Writing to {args.output}; --output chooses another folder.")


def split_version(args: argparse.Namespace) -> int:
    """A run that goes on holds out the rows that it held out before."""
    record = args.output and not args.overwrite and _read_record(args.output / _RECORD_FILE)
    return record["split_version"] if record else splits.VERSION


def train(
    model: Application,
    args: argparse.Namespace,
    data: Any,
    *,
    epochs: int,
    contents: Iterable[Any],
    callbacks: Iterable[Any] = (),
    **fit_options: Any,
) -> dict[str, Any]:
    """Fits under `--output`, resuming if it can, saves, and returns the last epoch's logs.

    `contents` stands for the training rows and their labels, to tell whether they have changed.
    """
    callbacks = [*callbacks, InputWait()]
    output: Path | None = args.output
    with contextlib.ExitStack() as claims:
        if output and output.exists() and not output.is_dir():
            raise NotADirectoryError(f"--output {output} is a file; give a folder.")
        if output and is_first_process():
            claims.enter_context(disk.claimed(output / _RECORD_FILE))
            settings = settings_of(args) | {"rows": len(data)}
            settings["class_names"] = plain(getattr(model, "class_names", None))
            record = _begin(output, args, settings, splits.digest(contents), epochs)
        if output:
            # The backup is kept at the end, so that the same command finds its work done.
            every = args.backup_every or "epoch"
            callbacks += [
                ik.callbacks.TensorBoard(output / "logs"),
                ik.callbacks.BackupAndRestore(output / "backup", every, delete_checkpoint=False),
            ]
        start = time.perf_counter()
        history = model.fit(
            data, epochs=epochs, callbacks=callbacks, verbose=args.verbose, **fit_options
        )
        results = {key: values[-1] for key, values in history.history.items() if values}
        results |= {"epochs": epochs, "seconds": time.perf_counter() - start}
        if output:
            model.save(output / MODEL_FILE)
            if is_first_process():
                _write_record(output, record | {"epochs": epochs})
            results["checkpoint"] = output / MODEL_FILE
    return results


def held_out_first(results: dict[str, Any]) -> dict[str, Any]:
    """Where there was validation, gives its scores the plain names and marks training's."""
    scores = {key[4:]: value for key, value in results.items() if key.startswith("val_")}
    training = {f"train_{key}": results[key] for key in scores if key in results}
    return scores | training | {key: value for key, value in results.items() if key not in scores}


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that tell one run from another, as plain data."""
    settings = {key: value for key, value in vars(args).items() if key not in _FREE_SETTINGS}
    for key in ("data", "weights"):  # A shell's completion may add a slash.
        if isinstance(settings.get(key), str):
            settings[key] = os.path.normpath(settings[key])
    return json.loads(json.dumps(plain(settings), default=str))


def changes(before: Mapping[str, Any], now: Mapping[str, Any], free: Container[str]) -> list[str]:
    def shown(value: Any) -> str:
        if value is None:
            return "not set"
        return reprlib.repr(value) if isinstance(value, list) else str(value)

    return [
        f"{key.replace('_', '-')} was {shown(before.get(key))} and is now {shown(now.get(key))}"
        for key in sorted(before.keys() | now.keys())
        if key not in free and before.get(key) != now.get(key)
    ]


def _event_files(output: Path) -> set[str]:
    folders = (output / "logs" / name for name in _LOG_FOLDERS)
    found = (file for folder in folders for file in folder.glob("events.out.tfevents.*"))
    return {file.relative_to(output).as_posix() for file in found}


def _begin(
    output: Path, args: argparse.Namespace, settings: dict[str, Any], contents: str, epochs: int
) -> dict[str, Any]:
    """Makes `output` this run's folder, unless that would cost another run. Returns its record."""
    earlier = _read_record(output / _RECORD_FILE)
    models = [name for name in (MODEL_FILE, *_BACKUP_FILES) if (output / name).is_file()]
    if earlier is None:
        foreign = [name for name in models if not formats.is_sealed_archive(output / name)]
        foreign += [_RECORD_FILE] if (output / _RECORD_FILE).exists() and not models else []
        if foreign:
            raise FileExistsError(
                f"--output {output} holds a {foreign[0]} that ipukeras did not write. Choose "
                "another folder."
            )
    record: dict[str, Any] = {
        "epochs": 0,  # that the run's model.pt has had, so 0 until it first finishes
        "settings": settings,
        "contents": contents,
        "split_version": split_version(args),
        "foreign_logs": earlier["foreign_logs"] if earlier else sorted(_event_files(output)),
    }
    if args.overwrite:  # model.pt stays until it is replaced
        for name in _event_files(output).difference(record["foreign_logs"]).union(_BACKUP_FILES):
            (output / name).unlink(missing_ok=True)
    elif models:
        if obstacle := _obstacle(earlier, record, epochs, models != [MODEL_FILE]):
            raise FileExistsError(
                f"--output {output} holds {obstacle}. Choose another folder, or add --overwrite."
            )
        record["epochs"] = earlier["epochs"] if earlier else 0
    _write_record(output, record)
    return record


def _write_record(output: Path, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": _RECORD_VERSION, **record}, indent=1)
    disk.write_text(output / _RECORD_FILE, text)


def _read_record(file: Path) -> dict[str, Any] | None:
    try:
        version_1: dict[str, Any] = {"contents": None, "split_version": 1, "foreign_logs": []}
        record = version_1 | json.loads(file.read_bytes())
        return record | {"epochs": int(record["epochs"]), "settings": dict(record["settings"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _obstacle(
    earlier: dict[str, Any] | None, record: dict[str, Any], epochs: int, backed_up: bool
) -> str | None:
    if earlier is None:
        return f"a model or backup without a readable {_RECORD_FILE}"
    has_work = epochs > earlier["epochs"]
    found = changes(earlier["settings"], record["settings"], EXECUTION_SETTINGS if has_work else ())
    if not found and earlier["contents"] not in (None, record["contents"]):
        found.append("the data or its labels have changed")
    if epochs < earlier["epochs"]:
        found.append(f"epochs was {earlier['epochs']} and is now {epochs}")
    if found:
        return f"another run ({'; '.join(found)})"
    return None if backed_up else f"a {MODEL_FILE}, but no backup to go on from"
