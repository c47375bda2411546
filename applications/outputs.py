"""Tells `disk.permit` what a command reads, and which files are results of an earlier one."""

import argparse
import contextlib
import csv
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ipukeras.compiler_core import disk, log, say
from ipukeras.export import PRODUCER

_INPUT_FLAGS = (
    *("data", "validation_data", "checkpoint", "checkpoint_input_path"),
    *("weights", "backbone", "tokenizer", "architecture"),
)
_PRETRAINED_FLAGS = ("weights", "backbone")  # of a run's folder, only model.pt is read
_WEIGHTS_IN_A_FOLDER = ("*.safetensors", "*.bin")
_START_BYTES = 2**20
# The last columns of predictions. A lone `value` or `tokens` might as well end a user's table.
_RESULTS = re.compile(
    r"(^|\n)(image\nclass\nprobability(\ntop|(\n(class|probability)_\d+)*)|label\nprobability"
    r"|labels\nprobabilities|tokens\ntags\nentities|answer\nstart\nend\nscore)$"
)


@contextlib.contextmanager
def guarded(args: argparse.Namespace) -> Iterator[None]:
    """Spans a command, which may then replace only the files that it shows to be its own."""
    with disk.guarded():
        for flag in _INPUT_FLAGS:
            if given := getattr(args, flag, None):
                path = Path(given).expanduser()
                disk.protect(path)
                for pattern in _WEIGHTS_IN_A_FOLDER if flag in _PRETRAINED_FLAGS else ():
                    disk.protect(*path.glob(pattern))
        yield


def _note_file(key: bytes) -> Path:
    folder = disk.cache_folder(os.environ.get("IPUKERAS_CACHE_DIR"))
    return folder / "notes" / hashlib.sha256(key).hexdigest()[:32]


def remember(key: bytes, value: Any) -> None:
    """Keeps in the user's cache what has no place in the file that it is about."""
    file = _note_file(key)
    with log.tolerating("the cache cannot be written"):
        file.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        disk.permit(file, is_ours=True)
        disk.write_text(file, json.dumps(value))


def recalled(key: bytes) -> Any:
    try:
        return json.loads(_note_file(key).read_bytes())
    except (OSError, ValueError):
        return None


def start_of(file: Path) -> bytes:
    """Returns no bytes if there is no such ordinary file."""
    if not os.path.isfile(file):
        return b""
    with file.open("rb") as stream:
        return stream.read(_START_BYTES)


def _has_result_columns(start: bytes) -> bool:
    text = start.decode(errors="replace").lstrip("[\n ")
    try:
        if text.startswith("{"):
            names = list(json.JSONDecoder().raw_decode(text)[0])
        else:
            header = text.partition("\n")[0]
            names = next(csv.reader([header], delimiter="\t" if "\t" in header else ","))
    except (ValueError, RecursionError, csv.Error):
        return False
    return bool(_RESULTS.search("\n".join(names)))


def permit_predictions(file: Path) -> None:
    disk.require_writable(file)
    start = start_of(file)
    disk.permit(file, _has_result_columns(start) or bool(recalled(start)))


def note_predictions(file: Path) -> None:
    """Call it after writing them, so that a later command may replace them."""
    if not _has_result_columns(start := start_of(file)):
        remember(start, True)


def details_file(export: Path) -> Path:
    return export.with_name(f"{export.name}.json")


def permit_export(file: Path) -> None:
    """An ONNX file names its producer. A .pt2 file is known by the details beside it."""
    details = start_of(details_file(file))
    has_details = all(b'\n "%s": ' % key in details for key in (b"class_names", b"preprocessing"))
    if file.suffix.lower() == ".onnx":
        is_ours = PRODUCER.encode() in start_of(file)[:32]
        disk.permit(file.with_name(f"{file.name}.data"), is_ours)
    else:
        is_ours = has_details
    disk.permit(file, is_ours)
    disk.permit(details_file(file), has_details)


def set_aside(file: Path) -> None:
    say(f"the earlier {file} was not written by this run, and is kept as {disk.set_aside(file)}")
