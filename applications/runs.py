"""A command's training run: its output folder, its backup and its results."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ipukeras as ik
from ipukeras.applications.cli import plain

if TYPE_CHECKING:
    from ipukeras.applications.base import Application

MODEL_FILE = "model.pt"
_RECORD_FILE = "run.json"
_RECORD_VERSION = 1
# These may differ between a run and its continuation.
_FREE_SETTINGS = {
    *("run", "show", "json", "verbose", "debug", "action"),
    *("output", "overwrite", "epochs", "backup_every", "workers"),
}


def note(args: argparse.Namespace, message: str) -> None:
    """Tells the user something that is no result."""
    if args.verbose != 0 and is_first_process():
        print(message, file=sys.stderr, flush=True)


def say(line: str) -> None:
    """Prints a result, once however many processes run."""
    if is_first_process():
        print(line, flush=True)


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


def train(
    model: Application,
    args: argparse.Namespace,
    data: Any,
    *,
    epochs: int,
    callbacks: Iterable[Any] = (),
    **fit_options: Any,
) -> dict[str, Any]:
    """Fits under `--output`, resuming if it can, saves, and returns the last epoch's logs."""
    callbacks = list(callbacks)
    output: Path | None = args.output
    if output:
        _claim(output, args, len(data), epochs)
        callbacks += [
            ik.callbacks.TensorBoard(output / "logs"),
            # Kept at the end, so that the same command finds its work done and more epochs go on.
            ik.callbacks.BackupAndRestore(
                output / "backup", save_freq=args.backup_every or "epoch", delete_checkpoint=False
            ),
        ]
    start = time.perf_counter()
    history = model.fit(
        data, epochs=epochs, callbacks=callbacks, verbose=args.verbose, **fit_options
    )
    results = {key: values[-1] for key, values in history.history.items() if values}
    results |= {"epochs": epochs, "seconds": time.perf_counter() - start}
    if output:
        model.save(output / MODEL_FILE)
        results["checkpoint"] = output / MODEL_FILE
    return results


def held_out_first(results: dict[str, Any]) -> dict[str, Any]:
    """Where there was validation, gives its scores the plain names and marks training's."""
    scores = {key[4:]: value for key, value in results.items() if key.startswith("val_")}
    training = {f"train_{key}": results[key] for key in scores if key in results}
    return scores | training | {key: value for key, value in results.items() if key not in scores}


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _claim(output: Path, args: argparse.Namespace, rows: int, epochs: int) -> None:
    """Makes `output` this run's folder, unless that would cost another run."""
    if output.exists() and not output.is_dir():
        raise NotADirectoryError(f"--output {output} is a file; give a folder.")
    if not is_first_process():
        return
    settings = {key: value for key, value in vars(args).items() if key not in _FREE_SETTINGS}
    settings = json.loads(json.dumps(plain(settings | {"rows": rows}), default=str))
    earlier = _read_record(output / _RECORD_FILE)
    backed_up = any((output / "backup").glob("*"))
    if args.overwrite:
        # Folders are ours to delete only beside our record. model.pt stays until it is replaced.
        for folder in ("backup", "logs") if earlier else ():
            shutil.rmtree(output / folder, ignore_errors=True)
    elif backed_up or (output / MODEL_FILE).exists():
        if obstacle := _obstacle(earlier, settings, epochs):
            raise FileExistsError(
                f"--output {output} holds {obstacle}. Choose another folder, or add --overwrite."
            )
        if backed_up:
            note(args, f"Resuming the run in {output}.")
    output.mkdir(parents=True, exist_ok=True)
    record = {"format_version": _RECORD_VERSION, "epochs": epochs, "settings": settings}
    draft = output / f".{_RECORD_FILE}.draft"
    draft.write_text(json.dumps(record, indent=1), encoding="utf-8")
    draft.replace(output / _RECORD_FILE)


def _read_record(file: Path) -> dict[str, Any] | None:
    try:
        record = json.loads(file.read_bytes())
        return {"epochs": int(record["epochs"]), "settings": dict(record["settings"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _obstacle(earlier: dict[str, Any] | None, settings: dict[str, Any], epochs: int) -> str | None:
    if earlier is None:
        return f"a model or backup without a readable {_RECORD_FILE}"
    before = earlier["settings"]
    changes = [
        f"{key.replace('_', '-')} was {before.get(key)} and is now {settings.get(key)}"
        for key in sorted(before.keys() | settings.keys())
        if before.get(key) != settings.get(key)
    ]
    if epochs < earlier["epochs"]:
        changes.append(f"epochs was {earlier['epochs']} and is now {epochs}")
    return f"another run ({'; '.join(changes)})" if changes else None
