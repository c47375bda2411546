"""Tells `disk.permit` what a command reads, and which files are results of an earlier one."""

import argparse
import contextlib
import csv
import functools
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ipukeras.compiler_core import disk, log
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
    with disk.guarded() as checksums:
        for flag in _INPUT_FLAGS:
            if given := getattr(args, flag, None):
                path = Path(given).expanduser()
                disk.protect(path)
                for pattern in _WEIGHTS_IN_A_FOLDER if flag in _PRETRAINED_FLAGS else ():
                    disk.protect(*path.glob(pattern))
        try:
            yield
        finally:
            _remember_checksums(checksums)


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


def _remember_checksums(checksums: Mapping[Path, str | None]) -> None:
    by_folder = defaultdict[Path, dict[str, str]](dict)
    for file, checksum in checksums.items():
        if checksum:
            by_folder[file.parent][file.name] = checksum
    for folder, new in by_folder.items():
        old = {name: each for name, each in _noted_in(folder).items() if (folder / name).exists()}
        remember(bytes(folder), old | new)


def _noted_in(folder: Path) -> dict[str, str]:
    """Returns the checksums of the results that commands last wrote there, by name."""
    return recalled(bytes(folder)) or {}


def permit_results(looks_ours: Mapping[Path, bool]) -> None:
    """A result is replaced if it is as we wrote it, kept if it only looks so, or else an error."""
    noted_in = functools.cache(_noted_in)
    for file, is_ours in looks_ours.items():
        target = file.resolve()
        noted = noted_in(target.parent).get(target.name)
        disk.permit(file, is_ours or (os.path.isfile(file) and disk.checksum(file) == noted))
        disk.expect(file, noted)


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
    permit_results({file: _has_result_columns(start_of(file))})


def details_file(export: Path) -> Path:
    return export.with_name(f"{export.name}.json")


def permit_export(file: Path) -> None:
    """An ONNX file names its producer. A .pt2 file is known by the details beside it."""
    details = start_of(details_file(file))
    has_details = all(b'\n "%s": ' % key in details for key in (b"class_names", b"preprocessing"))
    files = {file: has_details, details_file(file): has_details}
    if file.suffix.lower() == ".onnx":
        is_ours = PRODUCER.encode() in start_of(file)[:32]
        files |= {file: is_ours, file.with_name(f"{file.name}.data"): is_ours}
    permit_results(files)
