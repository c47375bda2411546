"""Writes a module's own `save_pretrained` folder safely, with a record of which files are ours."""

import filecmp
import json
import tempfile
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ipukeras import integrations
from ipukeras.compiler_core import disk, listed
from ipukeras.engine.state import ModelState

_RECORD = "ipukeras.json"  # in a folder: the files that we wrote, their checksums, and the score
_WEIGHTS = ("*model*.safetensors", "*model*.bin")


def _record(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / _RECORD).read_bytes())
    except (OSError, ValueError):
        return {"files": [], "checksums": [], "score": None}


def listed_files(folder: Path) -> list[str]:
    """Those that the record lists, and then the record."""
    names = _record(folder)["files"]
    files = (folder / name for name in (*names, _RECORD) if names and ".." not in Path(name).parts)
    return [str(f.relative_to(folder)) for f in files if f.is_relative_to(folder) and f.is_file()]


def _weights_in(folder: Path) -> list[Path]:
    """Those at its top, and ours in its subfolders, where named adapters go."""
    files = {*folder.glob("*"), *(folder / name for name in listed_files(folder))}
    return sorted(file for file in files if any(map(file.match, _WEIGHTS)))


def scored_files(folder: Path) -> list[Path]:
    """While these stay as they are, so does the folder's score."""
    return [file for file in (*_weights_in(folder), folder / _RECORD) if file.is_file()]


def _unchanged(folder: Path) -> dict[str, str]:
    """Returns the checksums of the files that are still as we wrote them, by name."""
    known = _record(folder).get("checksums")  # earlier releases kept none
    found = {name: disk.checksum(folder / name) for name in listed_files(folder) if known}
    return {name: each for name, each in found.items() if known and each in known}


def _other_weights(folder: Path, ours: Container[str]) -> list[str]:
    names = (file.relative_to(folder).as_posix() for file in _weights_in(folder))
    return [name for name in names if name not in ours]


def score_in(folder: Path) -> Any:
    record = _record(folder)
    is_stale = "checksums" in record and _other_weights(folder, _unchanged(folder))
    return None if is_stale else record["score"]


def _remove_if_empty(folder: Path) -> None:
    if folder.is_dir() and not (folder.is_symlink() or any(folder.iterdir())):
        folder.rmdir()


def remove_folder(folder: Path) -> None:
    if "checksums" in _record(folder):  # or else nothing shows that they are still ours
        for name in (*_unchanged(folder), _RECORD):
            if (file := folder / name).resolve().is_relative_to(folder.resolve()):
                disk.permit(file, is_ours=True)
                disk.remove(file)
                _remove_if_empty(file.parent)
    _remove_if_empty(folder)


def require_savable(module: nn.Module, folder: Path) -> None:
    if not hasattr(module, "save_pretrained"):
        raise TypeError(
            f"A {type(module).__name__} has no save_pretrained, as Transformers' and PEFT's "
            "models do. Use save or save_weights."
        )
    if integrations.adapter_for(module).has_base_in(folder):
        raise FileExistsError(
            f"{folder} holds the base model that this adapter needs. Choose another folder."
        )
    _require_no_other_model(folder, _record(folder)["files"])


def _require_no_other_model(folder: Path, ours: Container[str]) -> None:
    if theirs := _other_weights(folder, ours):
        raise FileExistsError(
            f"{folder} holds {listed(theirs)}, which ipukeras did not write. Choose another folder."
        )


def _says_more(theirs: Path, ours: Path) -> bool:
    try:
        return not json.loads(theirs.read_bytes()).items() <= json.loads(ours.read_bytes()).items()
    except (ValueError, AttributeError):
        return True


def _make_room(
    folder: Path, made: dict[str, Path], ours: Container[str], extras: Container[str]
) -> None:
    """Scripts often save settings or a tokenizer there, which must not cost them the weights."""
    present = [name for name in made if name not in ours and (folder / name).is_file()]
    theirs = [name for name in present if not filecmp.cmp(made[name], folder / name, shallow=False)]
    never_ours = set(theirs).difference(_record(folder)["files"])
    for name in made:
        if name in never_ours and (name.endswith("config.json") or name in extras):
            disk.permit(folder / name)  # which a command refuses
        else:
            disk.permit(folder / name, name not in never_ours)
    for name in theirs:
        if _says_more(folder / name, made[name]):
            disk.keep(folder / name)


def _files_in(folder: str) -> dict[str, Path]:
    return {f.relative_to(folder).as_posix(): f for f in Path(folder).rglob("*") if f.is_file()}


def save(model: ModelState, folder: Path, names: Sequence[str], merge: bool) -> None:
    require_savable(model.module, folder)
    processor = model.collators_processor if model.processor is None else model.processor

    scoring = model.setup.training if model.setup else None
    # A library's model notes for itself which loss it has chosen.
    activation = None if scoring is None or scoring.owns_loss else scoring.heads[0].loss.activation

    def write(aside: str) -> None:
        integrations.write_model(model.module, aside, names, model.generation, merge, activation)

    save_folder(model, folder, write, processor)


def save_folder(
    model: ModelState, folder: Path, write: Callable[[str], Any], processor: Any = None
) -> None:
    """Each file is replaced whole. The record comes first, so that a kill leaves none unlisted."""
    earlier, ours = _record(folder), _unchanged(folder)
    is_unproved = "checksums" not in earlier
    _require_no_other_model(folder, earlier["files"] if is_unproved else ours)
    disk.require_writable_folder(folder)
    model.synchronise()

    def note(score: Any, *groups: dict[str, str]) -> None:
        files = sorted({name for group in groups for name in group})
        checksums = sorted(each for group in groups for each in group.values())
        record = {"files": files, "checksums": checksums, "score": score}
        disk.write_text(folder / _RECORD, json.dumps(record))

    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as aside, disk.naming(folder):
        if processor is not None:
            processor.save_pretrained(aside)
        extras = _files_in(aside)
        with model.modes.caches.on():
            write(aside)
        made = _files_in(aside)
        # Files that are left over would be loaded with the new ones, as an adapter's are.
        if (is_unproved or ours.keys() - made.keys()) and (names := listed_files(folder)):
            disk.keep(folder, names)
            ours, earlier["score"] = {}, None
        if (folder / "README.md").exists() and "README.md" not in ours:
            made.pop("README.md", None)  # the user's own card
        disk.permit(folder / _RECORD, bool(earlier["files"]))
        _make_room(folder, made, ours, extras)
        checksums = {name: disk.checksum(file) for name, file in made.items()}
        note(earlier["score"], ours, checksums)
        for name, file in made.items():
            with disk.replacing(folder / name) as draft:
                file.replace(draft)
    note(model.score, checksums)
