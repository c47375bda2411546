"""Manages a command's training run: its output folder, its backup and its results."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import logging
import os
import re
import reprlib
import sys
import time
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ipukeras as ik
from ipukeras.applications import outputs
from ipukeras.applications.base import Application
from ipukeras.applications.cli import is_first_process, plain
from ipukeras.applications.common import splits
from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import disk, printable
from ipukeras.engine.compile_options import Role, having
from ipukeras.saving import formats
from ipukeras.saving.backups import bases_in

MODEL_FILE = "model.pt"
BEST_FILE = "best.pt"
RECORD_FILE = "run.json"
_RECORD_VERSION = 2
_MOST_CLASSES_SHOWN = 20
_BACKUP_FILES = ("backup/backup.pt", "backup/previous.pt")
_LOG_FOLDERS = ("train", "validation", "detections")
# These may differ between a run and its continuation.
_FREE_SETTINGS = {
    *("run", "show", "json", "verbose", "debug", "action"),
    *("output", "output_is_ours", "overwrite", "epochs", "backup_every", "workers", "patience"),
}
# These may differ while it is unfinished, as after running out of memory.
EXECUTION_SETTINGS = (
    *having(Role.EXECUTED),
    "steps_per_execution",
    "layers_per_ipu",
    "pad_to_multiple_of",
)


class InputWait(BuiltinCallback):
    """Logs the fraction of each epoch's training time that was spent waiting for data."""

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if logs is not None and self._fit_loop.seconds > 0:
            logs["input_wait"] = self._fit_loop.seconds_waiting / self._fit_loop.seconds


def is_headline(name: str) -> bool:
    """Tells whether a log is printed. A detector's seven terms are left to TensorBoard."""
    return not re.fullmatch(r"(val_)?((box|class)_p\d|objectness)", name)


class Progress(ik.callbacks.ProgbarLogger):
    """Shows no scores of an evaluation, since the command prints them itself."""

    def _format_logs(self, logs: Logs | None) -> list[str]:
        shown = {name: value for name, value in (logs or {}).items() if is_headline(name)}
        return super()._format_logs(shown) if self._is_fitting else []


def evaluate(
    model: Application, args: argparse.Namespace, data: Any, batch_size: int | None
) -> dict[str, Any]:
    options = {"verbose": args.verbose, "callbacks": [Progress()], "return_dict": True}
    return model.evaluate(data, batch_size=batch_size, **options)


def note_classes(args: argparse.Namespace, names: Sequence[str], labels: Iterable[str]) -> None:
    """Shows the classes as they were read, so that a wrong one is seen before training."""
    counts = Counter(labels)
    ranked = sorted(names, key=lambda name: -counts[name])
    shown = [f"{name[:60]!r} ({counts[name]:,})" for name in ranked]
    if len(shown) > _MOST_CLASSES_SHOWN:  # mistakes are likeliest among the rarest
        shown[_MOST_CLASSES_SHOWN // 2 : -_MOST_CLASSES_SHOWN // 2] = ["..."]
    note(args, f"{len(names):,} classes: {', '.join(shown)}")


def permit_export(file: Path) -> None:
    if is_first_process():  # another might find it half written
        outputs.permit_export(file)


def write_details(export: Path, details: Mapping[str, Any]) -> Path:
    """Writes, beside an exported file, what a program needs to feed it and to read its outputs."""
    file = outputs.details_file(export)
    if is_first_process():
        disk.write_text(file, json.dumps(plain(details), indent=1, ensure_ascii=False))
    return file


def note(args: argparse.Namespace, message: str) -> None:
    """Tells the user something that is no result."""
    if args.verbose != 0 and is_first_process():
        print(printable(message), file=sys.stderr, flush=True)


def say(line: str) -> None:
    """Prints a result, once however many processes run."""
    if is_first_process():
        print(printable(line), flush=True)


def checkpoint_file(path: Path) -> Path:
    """Finds the file that `--checkpoint` names, directly or by its output folder."""
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {file}; give a model.pt from `train`.")
    disk.protect(file)
    return file


def weights_of(args: argparse.Namespace) -> Any:
    return args.weights if args.checkpoint is None else checkpoint_file(args.checkpoint)


def ensure_output(args: argparse.Namespace) -> None:
    """Makes a new folder for the run, such as runs/bert-3, if `--output` was not given."""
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


def earlier_split(args: argparse.Namespace) -> splits.Record:
    """Returns what the run in `--output` held out, or an empty record if the run is new."""
    earlier = args.output and not args.overwrite and _read_record(args.output / RECORD_FILE)
    return earlier["split"] if earlier else splits.Record()


def train(
    model: Application,
    args: argparse.Namespace,
    data: Any,
    *,
    epochs: int,
    contents: Iterable[Any],
    more_contents: Iterable[Any],
    split: splits.Record,
    monitor: str,
    used: Mapping[str, Any],
    callbacks: Iterable[Any] = (),
    **fit_options: Any,
) -> dict[str, Any]:
    """Fits under `--output`, resuming if it can, saves, and returns the last epoch's logs.

    `contents` stands for the training rows and their labels, to tell whether they have changed.
    `more_contents` has what earlier releases left out of that, such as the validation rows.
    `split` says which rows were held out, `monitor` is the score that chooses the best epoch, and
    `used` holds the values that the defaults came to.
    """
    callbacks = [*callbacks, InputWait(), Progress()]
    validates = fit_options.get("validation_data") is not None
    watched: dict[str, Any] = {"monitor": f"val_{monitor}"}
    watched["mode"] = "min" if monitor == "loss" else "max"
    if args.patience:
        if not validates:
            raise ValueError("--patience needs validation data, and this run has none.")
        callbacks.append(ik.callbacks.EarlyStopping(patience=args.patience, **watched))
    output: Path | None = args.output
    with contextlib.ExitStack() as claims:
        if output and output.exists() and not output.is_dir():
            raise NotADirectoryError(f"--output {output} is a file; give a folder.")
        if output and is_first_process():
            claims.enter_context(disk.claimed(output / RECORD_FILE))
            settings = settings_of(args) | {"rows": len(data), "class_names": model.class_names}
            used = {"epochs": epochs, "batch_size": fit_options["batch_size"], **used}
            record = {
                "settings": _values_used(model, settings, used),
                "flags": {name: value for name, value in settings.items() if value is not None},
                "contents": splits.digest(contents),
                "more_contents": splits.digest(more_contents),
                **dataclasses.asdict(split),
            }
            record = _begin(output, record, epochs, args.overwrite)
            best_found = _seal(output / BEST_FILE)
        if output and validates:
            best = str(output / BEST_FILE).replace("{", "{{").replace("}", "}}")
            best_only = {"save_best_only": True, "include_optimizer": False, **watched}
            callbacks.append(ik.callbacks.ModelCheckpoint(best, **best_only))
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
        done = history.epoch[-1] + 1 if history.epoch else epochs
        results |= {"epochs": done, "seconds": time.perf_counter() - start}
        if output:
            if is_first_process():
                _spare_unless_recorded(output / MODEL_FILE, record)
            model.save(output / MODEL_FILE)
            if is_first_process():
                seals = {name: _seal(output / name) for name in (MODEL_FILE, BEST_FILE)}
                if seals[BEST_FILE] == best_found:
                    seals[BEST_FILE] = _recorded_seal(output / BEST_FILE, record)
                _write_record(output, record | {"epochs": epochs, "seals": seals})
            results["checkpoint"] = output / MODEL_FILE
            if scores := history.history.get(watched["monitor"]):
                results[f"best_{monitor}"] = (min if monitor == "loss" else max)(scores)
            if scores and (output / BEST_FILE).is_file():
                results["best_checkpoint"] = output / BEST_FILE
    return results


def _values_used(model: Application, *settings: Mapping[str, Any]) -> dict[str, Any]:
    given = model._state.compiled("train").arguments
    options = {name: given[name] for name in having(Role.FLAG)}
    items = (item for each in (options, *settings) for item in plain(each).items())
    return {name: value for name, value in items if value is not None}


def held_out_first(results: dict[str, Any]) -> dict[str, Any]:
    """Where there was validation, gives its scores the plain names and marks training's."""
    scores = {key[4:]: value for key, value in results.items() if key.startswith("val_")}
    training = {f"train_{key}": results[key] for key in scores if key in results}
    return scores | training | {key: value for key, value in results.items() if key not in scores}


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags that tell one run from another, as plain data."""
    settings = {key: value for key, value in vars(args).items() if key not in _FREE_SETTINGS}
    for key in ("data", "weights"):  # A shell's completion may add a slash.
        if isinstance(settings.get(key), str):
            settings[key] = os.path.normpath(settings[key])
    return plain(settings)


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


def _begin(output: Path, run: dict[str, Any], epochs: int, overwrite: bool) -> dict[str, Any]:
    """Makes `output` this run's folder, unless that would cost another run. Returns its record."""
    earlier = _read_record(output / RECORD_FILE)
    models = [name for name in (MODEL_FILE, *_BACKUP_FILES) if (output / name).is_file()]
    archives = [name for name in (*models, BEST_FILE) if (output / name).is_file()]
    # A run's own backup may be damaged, and then it resumes from the one before.
    unverified = [name for name in archives if not (earlier and name in _BACKUP_FILES)]
    foreign = [name for name in unverified if not formats.is_sealed_archive(output / name)]
    start = outputs.start_of(output / RECORD_FILE)
    if earlier is None and start and not (models and _is_damaged_record(start)):
        foreign.append(RECORD_FILE)
    if foreign:
        raise FileExistsError(
            f"--output {output} holds a {foreign[0]} that ipukeras did not write. Choose another "
            "folder."
        )
    record: dict[str, Any] = {
        "epochs": 0,  # that the run's model.pt has had, so 0 until it first finishes
        "keeps_best": True,
        "foreign_logs": earlier["foreign_logs"] if earlier else sorted(_event_files(output)),
        # Of what the run has written. Earlier releases kept none, and best.pt is about to change.
        "seals": {MODEL_FILE: _recorded_seal(output / MODEL_FILE, earlier)},
        **run,
    }
    if models and not overwrite:
        if obstacle := _why_not_resumable(earlier, record, epochs, models != [MODEL_FILE]):
            raise FileExistsError(
                f"--output {output} holds {obstacle}. Choose another folder, or add --overwrite."
            )
        record["epochs"] = earlier["epochs"] if earlier else 0
        if (ours := _recorded_seal(output / BEST_FILE, earlier)) != _seal(output / BEST_FILE):
            record["seals"][BEST_FILE] = ours  # so that the one which is there stays the user's
    logs = _event_files(output).difference(record["foreign_logs"])
    stale = [*(output / name for name in (*logs, *_BACKUP_FILES)), *bases_in(output / "backup")]
    for file in (*stale, *(output / name for name in (MODEL_FILE, BEST_FILE, RECORD_FILE))):
        disk.permit(file, is_ours=True)
    if overwrite:  # model.pt stays until it is replaced
        if earlier and earlier.get("keeps_best"):
            _spare_unless_recorded(output / BEST_FILE, earlier)
            stale.append(output / BEST_FILE)
        disk.remove(*stale)
    _write_record(output, record)
    return record


def _seal(file: Path) -> str | None:
    return formats.seal_of(file) if file.is_file() else None


def _recorded_seal(file: Path, record: Mapping[str, Any] | None) -> str | None:
    """Where the record does not say, the file that is there counts as the run's."""
    seals = record.get("seals") if record else None
    return seals[file.name] if isinstance(seals, dict) and file.name in seals else _seal(file)


def _spare_unless_recorded(file: Path, record: Mapping[str, Any]) -> None:
    """The user may have put another run's model in its place."""
    if file.is_file() and _seal(file) != _recorded_seal(file, record):
        disk.keep(file)


def _is_damaged_record(start: bytes) -> bool:
    """Another program's run.json is whole JSON."""
    try:
        json.loads(start)
    except (ValueError, RecursionError):
        return True
    return False


def _write_record(output: Path, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": _RECORD_VERSION, **record}, indent=1)
    disk.write_text(output / RECORD_FILE, text)


def _read_record(file: Path) -> dict[str, Any] | None:
    try:
        record = {"foreign_logs": []} | json.loads(file.read_bytes())
        return record | {
            "epochs": int(record["epochs"]),
            "flags": dict(record.get("flags", record["settings"])),
            "split": splits.Record.stored_in(record),
        }
    except (OSError, ValueError, KeyError, TypeError):
        logging.getLogger("ipukeras").debug("%s is no record of a run", file, exc_info=True)
        return None


def _why_not_resumable(
    earlier: dict[str, Any] | None, record: dict[str, Any], epochs: int, backed_up: bool
) -> str | None:
    if earlier is None:
        return f"a model or backup without a readable {RECORD_FILE}"
    has_work = epochs > earlier["epochs"]
    found = changes(earlier["flags"], record["flags"], EXECUTION_SETTINGS if has_work else ())
    digests = ("contents", "more_contents")
    if not found and any(earlier.get(name) not in (None, record[name]) for name in digests):
        found.append("the data or its labels have changed")
    if epochs < earlier["epochs"]:
        found.append(f"epochs was {earlier['epochs']} and is now {epochs}")
    if found:
        return f"another run ({'; '.join(found)})"
    return None if backed_up else f"a {MODEL_FILE}, but no backup to go on from"
